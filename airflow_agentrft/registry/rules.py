"""A gate's rules, held against two sets of scores."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_agentrft.jobs.results.scores import finite
from airflow_agentrft.registry import noise
from airflow_agentrft.registry.verdict import Row, Verdict
from airflow_agentrft.stopping.direction import usual_mode

Scores = Mapping[str, Any]


@dataclass(frozen=True)
class _Check:
    metric: str
    rule: str
    failure: str | None = None


@dataclass(frozen=True)
class Rules:
    """The arguments of `QualityGateOperator`. Call `judge` only if there are no `problems`."""

    floors: Scores = field(default_factory=dict)
    ceilings: Scores = field(default_factory=dict)
    min_gain: Scores = field(default_factory=dict)
    modes: Mapping[str, str] = field(default_factory=dict)
    confidence: Any = None

    def problems(self) -> list[str]:
        limits = {"floors": self.floors, "ceilings": self.ceilings, "min_gain": self.min_gain}
        if not any(limits.values()):
            return ["The gate has no rule, so it would pass anything. Give it floors, ceilings or min_gain."]
        problems = [
            f"{kind}[{metric!r}] must be a finite number, not {limit!r}."
            for kind, by_metric in limits.items()
            for metric, limit in by_metric.items()
            if finite(limit) is None
        ] + [
            f"Say which way {metric!r} is better: pass modes={{{metric!r}: 'max'}}, or 'min'."
            for metric in self.min_gain
            if self.mode(metric) not in ("min", "max")
        ]
        if self.confidence is not None and not 0.5 < (finite(self.confidence) or 0) < 1:
            problems.append(f"confidence must lie between 0.5 and 1, such as 0.95, not {self.confidence!r}.")
        if self.confidence is not None and not self.min_gain:
            problems.append("confidence applies to the metrics in min_gain. Name one there, with 0 for any gain.")
        return problems

    def mode(self, metric: str) -> str | None:
        return self.modes.get(metric) or usual_mode(str(metric))

    def judge(self, scores: Scores, baseline: Scores | None) -> Verdict:
        checks = [
            *(self._check_gain(metric, float(limit), scores, baseline) for metric, limit in self.min_gain.items()),
            *(_check_limit(metric, "at least", float(limit), scores) for metric, limit in self.floors.items()),
            *(_check_limit(metric, "at most", float(limit), scores) for metric, limit in self.ceilings.items()),
        ]
        failures = list(dict.fromkeys(check.failure for check in checks if check.failure))
        others = [name for name in (*scores, *(baseline or {})) if not str(name).endswith("_stderr")]
        metrics = dict.fromkeys([*(check.metric for check in checks), *others])
        return Verdict(not failures, failures, [self._row(name, checks, scores, baseline or {}) for name in metrics])

    def _gain(self, metric: str, before: float, after: float) -> float:
        return after - before if self.mode(metric) == "max" else before - after

    def _check_gain(self, metric: str, limit: float, scores: Scores, baseline: Scores | None) -> _Check:
        rule = f"gain {limit:g}" + (" (lower is better)" if self.mode(metric) == "min" else "")
        if (score := finite(scores.get(metric))) is None:
            return _Check(metric, rule, _unusable(metric, scores, "scores"))
        if baseline is None:
            return _Check(metric, f"{rule} (no baseline)")
        if (before := finite(baseline.get(metric))) is None:
            return _Check(metric, rule, _unusable(metric, baseline, "baseline"))
        gain = self._gain(metric, before, score)
        went = f"{metric} went from {before:g} to {score:g}, a gain of {gain:g}"
        # In floats, 0.82 - 0.8 is just short of 0.02.
        if gain < limit and not math.isclose(gain, limit):
            return _Check(metric, rule, f"{went}, under {limit:g}.")
        if self.confidence is None:
            return _Check(metric, rule)

        confidence = float(self.confidence)
        rule += f" at confidence {confidence:g}"
        for side, figures in {"scores": scores, "baseline": baseline}.items():
            if missing := noise.missing_figures(metric, figures):
                return _Check(metric, rule, f"To tell a gain from noise, confidence needs {missing} in the {side}.")
        # A limit below 0 allows a loss, and it is then that loss which noise must not hide.
        needed = min(limit, 0) + noise.margin(metric, (scores, baseline), confidence)
        failure = f"{went}, which could be noise. At confidence {confidence:g} it must be over {needed:.4g}."
        return _Check(metric, f"{rule} (over {needed:.4g})", None if gain > needed else failure)

    def _row(self, metric: str, checks: list[_Check], scores: Scores, baseline: Scores) -> Row:
        before, score = finite(baseline.get(metric)), finite(scores.get(metric))
        own = [check for check in checks if check.metric == metric]
        gain = self._gain(metric, before, score) if before is not None and score is not None else None
        return Row(
            str(metric),
            before,
            score,
            gain=finite(gain) if self.mode(metric) else None,
            rule=", ".join(check.rule for check in own),
            result=("FAIL" if any(check.failure for check in own) else "pass") if own else "",
        )


def _check_limit(metric: str, bound: str, limit: float, scores: Scores) -> _Check:
    rule = f"{bound} {limit:g}"
    if (score := finite(scores.get(metric))) is None:
        return _Check(metric, rule, _unusable(metric, scores, "scores"))
    holds = score >= limit if bound == "at least" else score <= limit
    return _Check(metric, rule, None if holds else f"{metric} is {score:.10g} and must be {rule}.")


def _unusable(metric: str, scores: Scores, where: str) -> str:
    if metric in scores:
        return f"{metric} is {scores[metric]!r} in the {where}, not a finite number."
    return f"{metric} is missing from the {where} (present: {', '.join(sorted(map(str, scores))) or 'nothing'})."
