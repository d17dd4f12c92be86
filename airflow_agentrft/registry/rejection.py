"""Records a gate's rejection on the package. Otherwise it would look like an intermediate model that nobody judged."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_agentrft.jobs.results.scores import finite
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.packages import APPROVED, GATE_METRICS_PROPERTY, MAX_VALUE_LENGTH, Json
from airflow_agentrft.registry.verdict import Verdict

REASON_PROPERTY = "agentrft:gate-rejected"


def note_rejection(sagemaker: Any, package_arn: str, scores: Mapping[str, Any], verdict: Verdict) -> None:
    """The approval status stays as it is, so that a person can still overrule the gate."""
    # SageMaker takes no commas, quotes or brackets in a property.
    reason = re.sub(r"[,')]", "", re.sub(r", | \(", " - ", " ".join(verdict.failures)))
    if len(reason) > MAX_VALUE_LENGTH:
        reason = f"{reason[: MAX_VALUE_LENGTH - 3].rpartition(' ')[0]}..."
    entries = {REASON_PROPERTY: reason, **metrics_entry([verdict])}
    numbers = {name: number for name, value in scores.items() if (number := finite(value)) is not None}

    def plan(package: Json) -> Json:
        if package.get("ModelApprovalStatus") == APPROVED:  # It keeps the scores that it was approved with.
            return {}
        return packages.changes(package, None, entries, packages.scores_of(package) | numbers)

    packages.update_package(sagemaker, package_arn, plan)


def passed_entries(verdicts: Sequence[Verdict]) -> dict[str, str | None]:
    """The metadata for a package that passed. It erases an earlier rejection, unless a person overruled the gate."""
    return {REASON_PROPERTY: None, **metrics_entry(verdicts)} if verdicts else {}


def metrics_entry(verdicts: Sequence[Verdict]) -> dict[str, str]:
    names = dict.fromkeys(name for verdict in verdicts for name in verdict.deciding_metrics)
    return {GATE_METRICS_PROPERTY: " + ".join(names)}
