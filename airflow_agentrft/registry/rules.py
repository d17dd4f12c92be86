"""Applies a gate's rules to two models' scores. A bad model gets a failing verdict, and a mistake in the DAG raises."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.results.scores import finite
from airflow_agentrft.registry import noise
from airflow_agentrft.registry.pairs import MIN_COVERAGE, MetricPairs, judge_slices
from airflow_agentrft.registry.verdict import Row, Verdict
from airflow_agentrft.stopping.direction import usual_mode

Scores = Mapping[str, Any]

_SLICES_NAMED = 5


@dataclass(frozen=True)
class _Check:
    metric: str
    rule: str
    failure: str | None = None
    warning: str | None = None


@dataclass(frozen=True)
class Rules:
    """The arguments of `QualityGateOperator`. Call `judge` only if there are no `problems`."""

    floors: Scores = field(default_factory=dict)
    ceilings: Scores = field(default_factory=dict)
    min_gain: Scores = field(default_factory=dict)
    modes: Mapping[str, str] = field(default_factory=dict)
    #: None means 0.95 for the metrics that have rows or errors. False turns the test off.
    confidence: Any = None
    slices: Sequence[str] = ()
    #: How many models get a chance to pass on the same rows.
    tries: int = 1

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
        for metric in self.floors.keys() & self.ceilings.keys():
            floor, ceiling = finite(self.floors[metric]), finite(self.ceilings[metric])
            if floor is not None and ceiling is not None and floor > ceiling:
                problems.append(f"No {metric} can be at least {floor:g} and at most {ceiling:g}. Swap the two limits.")
        if self._confidence_is_given and not 0.5 < (finite(self.confidence) or 0) < 1:
            problems.append(
                f"confidence must lie between 0.5 and 1, such as 0.95, or be False, not {self.confidence!r}."
            )
        for name, given in {"confidence": self._confidence_is_given, "slices": self.slices}.items():
            if given and not self.min_gain:
                problems.append(f"{name} applies to the metrics in min_gain. Name one there, with 0 for any gain.")
        return problems

    def mode(self, metric: str) -> str | None:
        return self.modes.get(metric) or usual_mode(str(metric))

    @property
    def tests_gains(self) -> bool:
        return self.confidence is not False

    @property
    def level(self) -> float:
        return float(self.confidence) if self._confidence_is_given else noise.DEFAULT_CONFIDENCE

    @property
    def _confidence_is_given(self) -> bool:
        return self.confidence is not None and self.tests_gains

    def judge(
        self,
        scores: Scores,
        baseline: Scores | None,
        paired: Mapping[str, MetricPairs] | None = None,
        coverage: Mapping[str, tuple[int, int]] | None = None,
    ) -> Verdict:
        """`paired` holds the rows of each metric in `min_gain` that has them on both sides.

        `coverage` says, for a metric with a floor or a ceiling, how many of how many rows have a score.
        """
        paired, coverage = paired or {}, coverage or {}
        if mistakes := list(self._wiring_mistakes(scores, baseline, paired)):
            raise InvalidInputError(mistakes)
        sides = {
            name: (finite((baseline or {}).get(name)), finite(scores.get(name)))
            for name in {**scores, **(baseline or {})}
        }
        for name, pairs in paired.items():
            # Without the test, the reported totals decide, unless they cover other rows than the pairs do.
            is_whole = pairs.counts.compared == pairs.total and not pairs.rows.trained_on
            if pairs.counts.compared and None not in sides[name] and (self.tests_gains or not is_whole):
                sides[name] = pairs.means
        checks = [
            *(self._check_gain(name, sides[name], scores, baseline, paired.get(name)) for name in self.min_gain),
            *self._check_slices(paired),
            *(
                _check_limit(name, bound, float(limit), scores, coverage.get(name))
                for bound, limits in (("at least", self.floors), ("at most", self.ceilings))
                for name, limit in limits.items()
            ),
        ]
        failures = list(dict.fromkeys(check.failure for check in checks if check.failure))
        warnings = list(dict.fromkeys(check.warning for check in checks if check.warning))
        if left_out := max((pairs.rows.trained_on for pairs in paired.values()), default=0):
            warnings.append(
                f"{left_out:,} of the test rows are left out, because one of the models was trained on them."
            )
        others = [name for name in sides if not str(name).endswith("_stderr")]
        metrics = dict.fromkeys([*(check.metric for check in checks), *others])
        rows = [self._row(name, sides[name], checks, paired.get(name)) for name in metrics]
        return Verdict(not failures, failures, rows, warnings, slices=list(self.slices))

    def _wiring_mistakes(
        self, scores: Scores, baseline: Scores | None, paired: Mapping[str, MetricPairs]
    ) -> Iterator[str]:
        for metric in dict.fromkeys([*self.min_gain, *self.floors, *self.ceilings]):
            if metric not in scores:
                yield missing_metric(metric, scores, "scores")
            elif baseline is None or metric not in self.min_gain or metric in paired:
                continue
            elif metric not in baseline:
                yield missing_metric(metric, baseline, "baseline")
            elif self._confidence_is_given and noise.UnpairedGain.of(metric, 0, scores, baseline) is None:
                yield (
                    f"To tell a gain from noise, confidence needs an evaluation's rows, or {metric}_stderr, on both "
                    "sides. Pass two evaluators' .output, or leave confidence out."
                )
        if self.slices and baseline is not None and not paired:
            yield "slices needs the scored rows of both sides. Pass two evaluators' .output as scores and baseline."

    def _gain(self, metric: str, before: float, after: float) -> float:
        return after - before if self.mode(metric) == "max" else before - after

    def _check_gain(
        self,
        metric: str,
        sides: tuple[float | None, float | None],
        scores: Scores,
        baseline: Scores | None,
        pairs: MetricPairs | None,
    ) -> _Check:
        (before, score), limit = sides, float(self.min_gain[metric])
        rule = f"gain {limit:g}" + (" (lower is better)" if self.mode(metric) == "min" else "")
        if score is None:
            return _Check(metric, rule, _not_finite(metric, scores, "scores"))
        if baseline is None:
            return self._check_first_model(metric, f"{rule} (no baseline)", score)
        if before is None:
            return _Check(metric, rule, _not_finite(metric, baseline, "baseline"))
        if pairs and (shortfall := _coverage_shortfall(metric, pairs)):
            return _Check(metric, rule, shortfall)

        gain = self._gain(metric, before, score)
        went = f"{metric} went from {before:.4g} to {score:.4g}, a gain of {gain:.4g}" + (
            f" ({pairs.counts})" if pairs else ""
        )
        # In floats, 0.82 - 0.8 is just short of 0.02.
        is_enough = gain >= limit or math.isclose(gain, limit)
        evidence = pairs.gain if pairs else noise.UnpairedGain.of(metric, gain, scores, baseline)
        if evidence is None or not self.tests_gains:
            untested = f"The gain in {metric} is not tested against noise. That needs rows or errors on both sides."
            failure = None if is_enough else f"{went}, under {limit:g}."
            return _Check(metric, rule, failure, untested if self.tests_gains else None)
        rule += f" at confidence {self.level:g}" + (f" over {self.tries} tries" if self.tries > 1 else "")
        bound, risk = min(limit, 0), (1 - self.level) / self.tries
        if is_enough and evidence.is_above(bound, risk):
            unseen = pairs.gain.unseen_loss(risk) if pairs and pairs.has_partial_changes else 0
            if gain - unseen > bound or not unseen:
                return _Check(metric, rule)
            return _Check(
                metric,
                rule,
                f"Too few rows to tell: {went}. {evidence.samples:g} independent rows could miss rare losses worth "
                f"{unseen:.2g}, so a gain this small needs {noise.rows_to_see_rare_losses(risk)}.",
            )
        return _Check(metric, rule, self._why_not(evidence, limit, went, pairs.counts.compared if pairs else None))

    def _check_first_model(self, metric: str, rule: str, score: float) -> _Check:
        if self.mode(metric) == "max" and score <= 0 and metric not in self.floors:
            return _Check(
                metric,
                rule,
                f"{metric} is {score:g}. With no baseline to beat, a model must score above 0, or meet a floor if "
                "you give one.",
            )
        return _Check(metric, rule)

    def _why_not(self, evidence: noise.Gain, limit: float, went: str, rows: int | None) -> str:
        """Tell a model that is worse from one that gains too little, and both from a test set that is too small."""
        bound, risk, fewest = min(limit, 0), 1 - self.level, noise.fewest_rows(self.level, self.tries)
        if evidence.is_below(bound, risk):
            return f"The candidate is worse{f' by more than {-bound:g}' if bound else ''}: {went}."
        if evidence.samples < fewest:
            return (
                f"Too few rows to tell: {went}. No gain can pass on fewer than {fewest} independent rows, "
                f"and there are {evidence.samples:g}."
            )
        if limit >= 0 and not evidence.stderr:
            return f"The candidate is no better: {went}."
        if limit > 0 and (
            evidence.is_above(0, risk / self.tries) or evidence.gain + noise.margin(evidence, risk) < limit
        ):
            return f"The candidate gains too little: {went}, under {limit:g}."
        advice = _advice_on_rows(evidence, limit, risk / self.tries, evidence.samples if rows is None else rows)
        return f"Too few rows to tell: {went}, which could be noise. {advice}"

    def _check_slices(self, paired: Mapping[str, MetricPairs]) -> Iterator[_Check]:
        if not self.slices:
            return
        # Not divided by `tries`: here a smaller risk would let more candidates pass.
        bounded = [(pairs, min(float(self.min_gain[name]), 0)) for name, pairs in paired.items()]
        judged, rule = judge_slices(bounded, self.slices, 1 - self.level), f"no worse by {', '.join(self.slices)}"
        for metric, pairs in paired.items():
            own = [each for each in judged if each.pairs.gains is pairs.gains]
            small = [f"{each.field}={_cut(each.value)}" for each in own if each.finding == "too small"]
            yield _Check(
                metric, rule, warning=f"Too few rows to judge these slices: {_some(small)}." if small else None
            )
            worse = sorted((each for each in own if each.finding == "worse"), key=lambda each: each.pairs.gain.gain)
            for each in worse[:_SLICES_NAMED]:
                (before, after), where = each.pairs.means, f"{each.field} is {_cut(each.value)!r}"
                went = f"{metric} went from {before:.4g} to {after:.4g} ({each.pairs.counts})"
                yield _Check(metric, rule, f"The candidate is worse where {where}: {went}.")
            if (more := len(worse) - _SLICES_NAMED) > 0:
                yield _Check(metric, rule, f"{metric} is worse in {more} more of the slices.")
        for metric in self.min_gain if paired else ():
            if metric not in paired:
                yield _Check(metric, "", warning=f"{metric} has no score for each row, so its slices are not checked.")

    def _row(
        self, metric: str, sides: tuple[float | None, float | None], checks: list[_Check], pairs: MetricPairs | None
    ) -> Row:
        before, score = sides
        own = [check for check in checks if check.metric == metric]
        gain = self._gain(metric, before, score) if before is not None and score is not None else None
        return Row(
            str(metric),
            before,
            score,
            gain=finite(gain) if self.mode(metric) else None,
            rule=", ".join(dict.fromkeys(check.rule for check in own if check.rule)),
            result=("FAIL" if any(check.failure for check in own) else "pass") if own else "",
            counts=pairs.counts if pairs else None,
        )


def _advice_on_rows(evidence: noise.Gain, limit: float, risk: float, rows: float) -> str:
    bound = min(limit, 0)
    reach = noise.reach(evidence, bound, risk)
    target = 0 if bound else max(evidence.gain, limit) or reach / 2
    growth = noise.growth_needed(evidence, target, bound, risk)
    needed = f"{float(f'{rows * growth:.2g}'):,.0f} rows" if rows < math.inf else f"{growth:,.1f} times the rows"
    shows, wanted = f"a gain of about {reach:.2g}", f"a gain of {target:.2g}"
    if bound:
        shows, wanted = f"that an equal model is within about {reach:.2g}", f"a margin of {-bound:g}"
    return f"This test set can show {shows}, and {wanted} needs about {needed}."


def _coverage_shortfall(metric: str, pairs: MetricPairs) -> str | None:
    compared, total = pairs.counts.compared, pairs.total
    if not total:
        return "Too few rows to tell: one of the models was trained on every test row. Score both on other data."
    return _too_few_scored(f"both sides have {metric}", compared, total)


def _too_few_scored(who_has: str, scored: int, total: int) -> str | None:
    if scored < MIN_COVERAGE * total:
        return (
            f"Too few rows to tell: {who_has} for only {scored:,} of {total:,} rows, and a pass needs "
            f"{math.ceil(MIN_COVERAGE * total):,}. Gate on a metric that applies to more of the rows."
        )
    return None


def _check_limit(metric: str, bound: str, limit: float, scores: Scores, coverage: tuple[int, int] | None) -> _Check:
    rule = f"{bound} {limit:g}"
    if (score := finite(scores[metric])) is None:
        return _Check(metric, rule, _not_finite(metric, scores, "scores"))
    if coverage and (shortfall := _too_few_scored(f"the candidate has {metric}", *coverage)):
        return _Check(metric, rule, shortfall)
    holds = score >= limit if bound == "at least" else score <= limit
    return _Check(metric, rule, None if holds else f"{metric} is {score:.10g} and must be {rule}.")


def _not_finite(metric: str, scores: Scores, where: str) -> str:
    return f"{metric} is {scores[metric]!r} in the {where}, not a finite number."


def missing_metric(metric: str, scores: Scores, where: str) -> str:
    present = ", ".join(sorted(map(str, scores))) or "nothing"
    return f"{metric} is missing from the {where} (present: {present}). Correct the name in the gate's rules."


def _cut(value: str) -> str:
    return value if len(value) <= 60 else f"{value[:60]}…"


def _some(names: list[str]) -> str:
    more = len(names) - _SLICES_NAMED
    return ", ".join(names[:_SLICES_NAMED]) + (f" and {more:,} more" if more > 0 else "")
