"""Records a gate's rejection on the package. Otherwise it would look like an intermediate model that nobody judged."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.results.scores import finite
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.packages import APPROVED, GATE_METRICS_PROPERTY, MAX_VALUE_LENGTH
from airflow_agentrft.registry.verdict import Verdict

#: A property holds 256 characters, so a long reason goes on in the later ones.
_REASON_PROPERTIES = ("agentrft:gate-rejected", *(f"agentrft:gate-rejected-{part}" for part in range(2, 7)))


def note_rejection(sagemaker: Any, package_arn: str, scores: Mapping[str, Any], verdict: Verdict) -> None:
    """The approval status stays as it is, so that a person can still overrule the gate."""
    # SageMaker takes no commas, quotes or brackets in a property.
    reason = re.sub(r"[,')]", "", re.sub(r", | \(", " - ", " ".join(verdict.failures)))
    more = " ... The log of the gate has the rest."
    parts = textwrap.wrap(
        reason, MAX_VALUE_LENGTH, max_lines=len(_REASON_PROPERTIES), placeholder=more, break_on_hyphens=False
    )
    entries = _entries([verdict], parts)
    numbers = {name: number for name, value in scores.items() if (number := finite(value)) is not None}

    def plan(package: Json) -> Json:
        if package.get("ModelApprovalStatus") == APPROVED:  # It keeps the scores that it was approved with.
            return {}
        return packages.changes(package, None, entries, packages.scores_of(package) | numbers)

    packages.update_package(sagemaker, package_arn, plan)


def rejection_reason(package: Json) -> str | None:
    properties = packages.properties_of(package)
    return " ".join(properties[key] for key in _REASON_PROPERTIES if key in properties) or None


def passed_entries(verdicts: Sequence[Verdict]) -> dict[str, str | None]:
    """The metadata for a package that passed. It erases an earlier rejection, unless a person overruled the gate."""
    return _entries(verdicts, []) if verdicts else {}


def _entries(verdicts: Sequence[Verdict], reason_parts: list[str]) -> dict[str, str | None]:
    names = dict.fromkeys(name for verdict in verdicts for name in verdict.deciding_metrics)
    reason = dict(zip(_REASON_PROPERTIES, reason_parts, strict=False))
    return {**dict.fromkeys(_REASON_PROPERTIES), **reason, GATE_METRICS_PROPERTY: " + ".join(names)}
