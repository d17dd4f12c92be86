"""What a reviewer is shown, and how the answer is kept on the package."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_agentrft.aws.errors import error_message
from airflow_agentrft.errors import QualityGateError
from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.markdown import escaped, quoted, score_table, short_name
from airflow_agentrft.registry.packages import APPROVED, PENDING, REJECTED, short_model
from airflow_agentrft.registry.pairs import PairedRows, split_thinking
from airflow_agentrft.registry.verdict import Review, RowFiles, Verdict, still_approved

#: The package's properties, by the names that lineage gives them.
REVIEW_PROPERTIES = {"reviewer": "agentrft:reviewer", "decision": "agentrft:review", "at": "agentrft:reviewed-at"}
NO_REVIEWER = "nobody: the default applied"
QUESTION_KEY = "agentrft_question"

_ANSWERS_SHOWN = 3


@dataclass(frozen=True)
class Question(Stored):
    """What a review task has asked. Its state keeps this until the answer comes, and an XCom shows the panel."""

    stored_name = "question to a reviewer"

    package: str
    #: The approval status that the reviewer was shown.
    status: str | None
    in_use: str | None = None
    #: Those of the gates upstream. None if the question was asked before release 0.3.
    verdicts: list[Verdict] | None = None
    #: The tasks that follow the review directly.
    next_tasks: list[str] = field(default_factory=list)
    #: The tasks downstream that approve a package, and those that deploy one.
    promotions: list[str] = field(default_factory=list)
    deployments: list[str] = field(default_factory=list)
    #: The names of the assets that the promotions update.
    assets: list[str] = field(default_factory=list)
    #: An approval was refused, because the comparison had changed during the wait.
    out_of_date: bool = False

    @property
    def shown(self) -> list[str] | None:
        return None if self.verdicts is None else sorted(verdict.digest for verdict in self.verdicts)

    def abridged(self) -> Question:
        """With only the deciding metrics. A benchmark can have hundreds, and a task's state is small."""
        verdicts = [replace(each, rows=[row for row in each.rows if row.rule]) for each in self.verdicts or ()]
        return replace(self, verdicts=verdicts)

    def on_approval(self, *, assets_deploy: bool | None = None) -> str:
        """:param assets_deploy: Whether a DAG that deploys is scheduled on `assets`. A worker cannot find that out."""
        name, in_use = short_model(self.package), self.in_use
        approves = f"The task {', '.join(self.promotions)} approves {name}"
        if not self.promotions:
            runs = f"The run goes on with {', '.join(self.next_tasks)}." if self.next_tasks else "No task follows."
            effect = f"{runs} This task does not approve the package in the registry."
        elif in_use == self.package:
            effect = f"{name} stays the model in use."
        elif in_use and packages.version_of(in_use) > packages.version_of(self.package):
            effect = f"{approves}. {short_model(in_use)} stays in use, as the highest approved version."
        else:
            replaces = f" in place of {short_model(in_use)}" if in_use else ""
            effect = f"{approves}, which becomes the model in use{replaces}."
        if self.deployments:
            return f"{effect} A deployment follows, in the task {', '.join(self.deployments)}."
        assets = ", ".join(self.assets)
        if assets_deploy:
            return f"{effect} A deployment follows: the asset {assets} starts a DAG that deploys."
        if assets and assets_deploy is None:
            return f"{effect} That starts any DAG that is scheduled on the asset {assets}, which may deploy the model."
        return effect

    def on_rejection(self) -> str:
        if self.status == APPROVED:
            return f"Only your answer is recorded. {still_approved(self.package, self.in_use == self.package)}"
        return "The package is marked Rejected. The model in use does not change."


def refuse_outdated(candidate: str, status: str | None, in_use: str | None, verdicts: Sequence[Verdict]) -> None:
    """Raise if a gate compared with a model that is no longer in use. For an approved package nothing is at stake."""
    expected = (each for verdict in verdicts for each in verdict.expected_in_use if each.applies_to(candidate))
    if status != APPROVED and (stale := next((each for each in expected if each.package != in_use), None)):
        raise QualityGateError(stale.outdated(candidate, in_use))


def as_markdown(
    question: Question, note: str | None, rows_url: str, read_pairs: Callable[[RowFiles], PairedRows]
) -> str:
    """The body of Airflow's form. What decides comes first, since the form shows only a few lines at once.

    :param note: The user's own Markdown.
    """
    verdicts, arn = question.verdicts or [], question.package
    parts = [line for verdict in verdicts for line in _headlines(verdict, arn)]
    if not verdicts:
        parts.append("No gate before this task has judged the candidate, so there are no scores to show.")
    parts += [f"**Warning:** {escaped(warning)}" for verdict in verdicts for warning in verdict.warnings]
    if question.status in (APPROVED, REJECTED):
        parts.append(f"**The candidate is {question.status} in the registry already.**")
    parts += [f"**Approve:** {escaped(question.on_approval())}", f"**Reject:** {escaped(question.on_rejection())}"]
    parts += [note or "", f"- **Candidate:** {escaped(arn)}\n- **In use:** {escaped(question.in_use or 'nothing yet')}"]
    for number, verdict in enumerate(verdicts):
        parts.append(_table(verdict, arn, question.in_use))
        parts += _worse_answers(verdict, read_pairs)
        if verdict.row_files:
            parts.append(f"[Compare the answers side by side]({rows_url}&verdict={number})")
    parts.append("Your name and your answer are recorded on the package.")
    return "\n\n".join(filter(None, parts))


def record(sagemaker: Any, review: Review, *, status_shown: str | None) -> Review:
    """A rejection sets the status. An approval leaves that to the promotion, which checks the baseline first.

    Returns the review, with `remains` set if it rejected a package that is approved. Only a rollback undoes that.
    """
    answer = APPROVED if review.approved else REJECTED
    values = {"reviewer": review.reviewer or NO_REVIEWER, "decision": answer, "at": review.decided_at}
    entries = {REVIEW_PROPERTIES[name]: value for name, value in values.items()}
    current = None

    def plan(package: Json) -> Json:
        nonlocal current
        current, status = package.get("ModelApprovalStatus"), None
        if not review.approved and current != APPROVED:
            status = REJECTED
        elif review.approved and review.reviewer and current == status_shown == REJECTED:
            status = PENDING  # The reviewer saw the rejection and overruled it.
        return packages.changes(package, status, entries)

    packages.update_package(sagemaker, review.package, plan)
    if review.approved or current != APPROVED:
        return replace(review, remains=None)
    in_use = packages.model_in_use(sagemaker, str(packages.group_of(review.package)))
    return replace(review, remains="in use" if in_use == review.package else "approved")


def _scored(verdict: Verdict, candidate: str) -> str:
    """A gate may have judged an earlier stage of the candidate."""
    models = verdict.candidates.values()
    return candidate if candidate in models else next(iter(models), candidate)


def _headlines(verdict: Verdict, candidate: str) -> list[str]:
    lines, scored = [], short_name(_scored(verdict, candidate))
    for row in (row for row in verdict.rows if row.rule):
        metric, before, after, gain, *_ = map(escaped, row.cells())
        if row.baseline is None:
            lines.append(f"**{metric}: {after}** for {scored}.")
        else:
            baseline = short_name(verdict.compared_with) if verdict.compared_with else "the baseline"
            lines.append(f"**{metric}: {before} → {after}{f' ({gain})' if gain else ''}** from {baseline} to {scored}.")
    return lines


def _table(verdict: Verdict, candidate: str, in_use: str | None) -> str:
    compared, scored = verdict.compared_with, _scored(verdict, candidate)
    baseline = f"{'In use' if compared == in_use else 'Baseline'} ({short_name(compared)})" if compared else "Baseline"
    heading = f"{'Candidate' if scored == candidate else 'Another model'} ({short_name(scored)})"
    return score_table(verdict.rows, baseline, heading) if verdict.rows else ""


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
    return parts
