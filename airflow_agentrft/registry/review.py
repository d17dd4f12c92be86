"""What a reviewer is shown, and how the answer is kept on the package."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.aws.errors import error_message
from airflow_agentrft.formats import Stored
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.markdown import escaped, quoted, score_table, short_name
from airflow_agentrft.registry.packages import APPROVED, PENDING, REJECTED, Json
from airflow_agentrft.registry.pairs import PairedRows, split_thinking
from airflow_agentrft.registry.verdict import Review, RowFiles, Verdict

log = logging.getLogger(__name__)

#: The package's properties, by the names that lineage gives them.
REVIEW_PROPERTIES = {"reviewer": "agentrft:reviewer", "decision": "agentrft:review", "at": "agentrft:reviewed-at"}
NO_REVIEWER = "nobody: the default applied"
QUESTION_KEY = "agentrft_question"

_ANSWERS_SHOWN = 3


@dataclass(frozen=True)
class Question(Stored):
    """What a review task has asked about, kept in its state until the answer comes."""

    stored_name = "question to a reviewer"

    package: str
    #: The approval status that the reviewer was shown.
    status: str | None


def question(
    package: Json,
    in_use: str | None,
    verdicts: Sequence[Verdict],
    *,
    promotions: Sequence[str],
    after: Sequence[str],
    read_pairs: Callable[[RowFiles], PairedRows],
) -> str:
    """:param promotions: The tasks downstream that approve a package.
    :param after: The tasks that follow the review directly.
    """
    arn, status = package["ModelPackageArn"], package.get("ModelApprovalStatus")
    parts = [f"- **Candidate:** {escaped(arn)}\n- **In use:** {escaped(in_use or 'nothing yet')}"]
    if status in (APPROVED, REJECTED):
        parts.append(f"**The candidate is {status} in the registry already.**")
    for verdict in verdicts:
        parts += _comparison(verdict, arn, in_use)
        parts += _worse_answers(verdict, read_pairs)
    if not verdicts:
        parts.append("No gate before this task has judged the candidate, so there are no scores to show.")
    rejecting = "It stays Approved in the registry." if status == APPROVED else "The package is marked Rejected."
    parts += [
        f"**Approve:** {_effect(arn, in_use, promotions, after)}",
        f"**Reject:** {rejecting} The model in use does not change.",
        "Your name and your answer are recorded on the package. "
        "If this task has been cleared, its latest log holds the current comparison.",
    ]
    return "\n\n".join(parts)


def record(sagemaker: Any, review: Review, *, status_shown: str | None) -> None:
    """A rejection sets the status. An approval leaves that to the promotion, which checks the baseline first."""
    answer = APPROVED if review.approved else REJECTED
    values = {"reviewer": review.reviewer or NO_REVIEWER, "decision": answer, "at": review.decided_at}
    entries = {REVIEW_PROPERTIES[name]: value for name, value in values.items()}

    def plan(package: Json) -> Json:
        current, status = package.get("ModelApprovalStatus"), None
        if not review.approved and current == APPROVED:
            log.warning("%s is Approved, and stays so. To take it out of use, roll back.", review.package)
        elif not review.approved:
            status = REJECTED
        elif review.reviewer and current == status_shown == REJECTED:
            status = PENDING  # The reviewer saw the rejection and overruled it.
        return packages.changes(package, status, entries)

    packages.update_package(sagemaker, review.package, plan)


def _comparison(verdict: Verdict, candidate: str, in_use: str | None) -> list[str]:
    compared = verdict.baseline_model or next((each.package for each in verdict.expected_in_use), None)
    baseline = f"{'In use' if compared == in_use else 'Baseline'} ({short_name(compared)})" if compared else "Baseline"
    scored = (
        candidate if candidate in verdict.candidates.values() else next(iter(verdict.candidates.values()), candidate)
    )
    heading = f"{'Candidate' if scored == candidate else 'Another model'} ({short_name(scored)})"
    warnings = list(verdict.warnings)
    if any(each.package != in_use and each.applies_to(candidate) for each in verdict.expected_in_use):
        warnings.append("The model in use has changed since this comparison, so the promotion will be refused.")
    table = [score_table(verdict.rows, baseline, heading)] if verdict.rows else []
    return [*table, *(f"**Warning:** {escaped(warning)}" for warning in warnings)]


def _worse_answers(verdict: Verdict, read_pairs: Callable[[RowFiles], PairedRows]) -> list[str]:
    """The worst few, for the first of the gate's metrics on which any row got worse."""
    row = next((row for row in verdict.rows if row.counts and row.counts.worse), None)
    if row is None or (files := verdict.row_files.get(row.metric)) is None:
        return []
    try:
        pairs = read_pairs(files).on(files.metric, lower_is_better=files.lower_is_better)
    except Exception as error:  # The reviewer can still decide on the scores.
        return [f"**Warning:** The answers that got worse could not be read. {escaped(error_message(error))}"]
    parts = [f"**The answers that lost most on {escaped(row.metric)}**"]
    for before, after in pairs.worse_rows(_ANSWERS_SHOWN):
        lines = [f"- Prompt: {quoted(after.messages[-1]['content'] if after.messages else '')}"]
        for side, each in (("Baseline", before), ("Candidate", after)):
            lines.append(
                f"  - {side}, scored {each.scores[files.metric]:.4g}: {quoted(split_thinking(each.answer)[1])}"
            )
        if reason := after.reasons.get(files.metric):
            lines.append(f"  - The judge: {quoted(reason)}")
        parts.append("\n".join(lines))
    return [*parts, f"To read them all: {quoted(files.command(verdict.slices), length=4000)}"]


def _effect(candidate: str, in_use: str | None, promotions: Sequence[str], after: Sequence[str]) -> str:
    if not promotions:
        runs = f"The run goes on with {escaped(', '.join(after))}." if after else "No task follows."
        return f"{runs} This task does not approve the package in the registry."
    approves = f"The task {escaped(', '.join(promotions))} approves {short_name(candidate)}"
    if in_use and packages.version_of(in_use) >= packages.version_of(candidate):
        return f"{approves}. {short_name(in_use)} stays in use, as the highest approved version."
    return f"{approves}, which becomes the model in use" + (f" in place of {short_name(in_use)}." if in_use else ".")
