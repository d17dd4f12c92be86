"""The built-in stop conditions. Numbers may arrive as text, since that is what a template renders."""

import math
import os
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import ClassVar

from airflow_agentrft.stopping.base import AllOf, Joined, StopCondition
from airflow_agentrft.stopping.direction import direction_note, usual_mode
from airflow_agentrft.stopping.files import is_stop_file
from airflow_agentrft.stopping.history import History

# AgentRFT logs each step's own training tokens under this name, not a running total, so MaxTokens adds them up.
STEP_TOKENS = "training/total_tokens"


def _number(value: object) -> float:
    """NaN for whatever is not a finite number, so that it fails every comparison."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    try:
        number = float(str(value))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def _count_problems(what: str, value: object) -> list[str]:
    number = _number(value)
    if number >= 1 and number.is_integer() and not isinstance(value, timedelta):
        return []
    return [f"{what} must be a whole number of 1 or more, not {value!r}."]


@dataclass(frozen=True)
class Timeout(StopCondition):
    """Stop a job once it is this old. Neither a retry nor a restart of the triggerer resets the clock.

    :param seconds: A number of seconds, or a timedelta.
    """

    seconds: float | timedelta | str

    def reason(self, history: History) -> str | None:
        limit = _number(self.seconds)
        return f"the time limit of {timedelta(seconds=limit)} has passed" if history.elapsed >= limit else None

    def argument_problems(self) -> list[str]:
        if _number(self.seconds) > 0:
            return []
        return [f"Timeout takes a positive number of seconds or a timedelta, not {self.seconds!r}."]


@dataclass(frozen=True)
class StopFile(StopCondition):
    """Stop a job once a file exists.

    :param uri: An S3 URI, or an absolute path on the triggerer. For S3, the task's connection needs ``s3:GetObject``
        and ``s3:ListBucket``.
    """

    uri: str | os.PathLike[str]

    @property
    def files(self) -> frozenset[str]:
        return frozenset([str(self.uri)])

    def reason(self, history: History) -> str | None:
        return f"the stop file {self.uri} exists" if str(self.uri) in history.files else None

    def argument_problems(self) -> list[str]:
        if is_stop_file(str(self.uri)):
            return []
        return [f"StopFile takes s3://bucket/key or an absolute path, not {self.uri!r}."]


@dataclass(frozen=True)
class _OnMetric(StopCondition):
    metric: str
    _: KW_ONLY
    mode: str | None = None

    runs: ClassVar[tuple[str, ...]] = ("training", "agent", "verl", "prompt_search")

    @property
    def metrics(self) -> frozenset[str]:
        return frozenset([self.metric])

    @property
    def _sign(self) -> int:
        """0 if the direction is unclear. New tasks are refused then, but an earlier release may have stored one."""
        return {"min": -1, "max": 1}.get(self.mode or usual_mode(self.metric) or "", 0)

    def argument_problems(self) -> list[str]:
        name = type(self).__name__
        if not isinstance(self.metric, str) or not self.metric.strip():
            return [f"{name} takes a metric's name first, such as 'val/reward/mean', not {self.metric!r}."]
        if self.mode not in (None, "min", "max"):
            return [f"{name}'s mode must be 'min' or 'max', not {self.mode!r}."]
        if not (self.mode or usual_mode(self.metric)):
            return [f"{name} cannot tell whether {self.metric!r} should rise or fall. Pass mode='max' or mode='min'."]
        return []


def direction_notes(condition: StopCondition | None) -> list[str]:
    """For the log: which way is taken to be better, for each metric that the condition judges."""
    if isinstance(condition, Joined):
        return list(dict.fromkeys(note for part in condition.conditions for note in direction_notes(part)))
    return [direction_note(condition.metric, condition.mode)] if isinstance(condition, _OnMetric) else []


@dataclass(frozen=True)
class ScoreThreshold(_OnMetric):
    """Stop training once any measurement of a metric reaches a value. It does not apply to evaluations.

    :param metric: The metric's name in MLflow.
    :param threshold: The value to reach. NaN and infinity never reach it.
    :param mode: ``"max"`` if higher is better, or ``"min"`` if lower is. By default, the metric's name decides.
    """

    threshold: float | str

    def reason(self, history: History) -> str | None:
        threshold, sign = _number(self.threshold), self._sign
        for step, value, _ in history.series(self.metric):
            if sign and math.isfinite(value) and sign * value >= sign * threshold:
                return f"{self.metric} reached {value:g} at step {step} (threshold {threshold:g})"
        return None

    def argument_problems(self) -> list[str]:
        problems = super().argument_problems()
        if math.isnan(_number(self.threshold)):
            problems.append(f"ScoreThreshold's threshold must be a finite number, not {self.threshold!r}.")
        return problems


@dataclass(frozen=True)
class NoImprovement(_OnMetric):
    """Stop training once a metric has stopped improving. It does not apply to evaluations.

    :param metric: The metric's name in MLflow.
    :param patience: How many measurements in a row may fail to beat the best one.
    :param min_delta: By how much a measurement must beat the best one. Small gains add up: with 0.01, the values 0.500,
        0.506 and 0.512 count as one improvement.
    :param mode: ``"max"`` if higher is better, or ``"min"`` if lower is. By default, the metric's name decides.
    """

    patience: int | str = 3
    min_delta: float | str = 0.0

    def reason(self, history: History) -> str | None:
        sign, min_delta = self._sign, _number(self.min_delta)
        best, stale = None, 0
        for point in history.series(self.metric):
            if math.isfinite(point.value) and (best is None or sign * (point.value - best.value) > min_delta):
                best, stale = point, 0
            else:
                stale += 1
        if not sign or not stale >= _number(self.patience):
            return None
        span = f"{stale} measurement{'s' if stale > 1 else ''}"
        if best is None:
            return f"{self.metric} has had no finite value in {span}"
        margin = f" by more than {min_delta:g}" if min_delta else ""
        return f"{self.metric} has not improved{margin} on {best.value:g} (step {best.step}) in {span}"

    def argument_problems(self) -> list[str]:
        problems = super().argument_problems() + _count_problems("NoImprovement's patience", self.patience)
        if not _number(self.min_delta) >= 0:
            problems.append(f"NoImprovement's min_delta must be 0 or more, also for a loss, not {self.min_delta!r}.")
        return problems


@dataclass(frozen=True)
class _Budget(StopCondition):
    n: int | str

    unit: ClassVar[str]

    def _spent(self, history: History) -> int | None:
        raise NotImplementedError

    def reason(self, history: History) -> str | None:
        spent, limit = self._spent(history), _number(self.n)
        if spent is not None and spent >= limit:
            return f"the limit of {limit:,.0f} {self.unit} was reached ({spent:,} so far)"
        return None

    def argument_problems(self) -> list[str]:
        return _count_problems(type(self).__name__, self.n)


class MaxSteps(_Budget):
    """Stop after `n` training steps, counted across epochs, or `n` iterations of a prompt search.

    It does not apply to evaluations or verl jobs.
    """

    runs = ("training", "agent", "prompt_search")
    unit = "steps"

    def _spent(self, history: History) -> int | None:
        return history.step


class MaxTokens(_Budget):
    """Stop an AgentRFT job after `n` tokens.

    Until AWS reports billed tokens, it adds up ``training/total_tokens``, so the job may be billed for twice `n`.
    """

    runs = ("agent",)
    unit = "tokens"

    @property
    def metrics(self) -> frozenset[str]:
        return frozenset([STEP_TOKENS])

    def _spent(self, history: History) -> int | None:
        logged = sum(point.value for point in history.series(STEP_TOKENS) if math.isfinite(point.value))
        return max(history.tokens or 0, int(logged))


class MaxCandidates(_Budget):
    """Stop a prompt search once it has `n` candidates, including the one that it started from."""

    runs = ("prompt_search",)
    unit = "candidates"

    def _spent(self, history: History) -> int | None:
        return history.candidates


class MaxMetricCalls(_Budget):
    """Stop a prompt search once it has scored `n` examples."""

    runs = ("prompt_search",)
    unit = "metric calls"

    def _spent(self, history: History) -> int | None:
        return history.metric_calls


def in_words(condition: StopCondition) -> str:
    """When it stops a run, such as "after 120 min or after 1,000,000 tokens"."""
    if isinstance(condition, Joined):
        parts = (f"({in_words(part)})" if isinstance(part, Joined) else in_words(part) for part in condition.conditions)
        return (" or " if condition.symbol == "|" else " and ").join(parts)
    if isinstance(condition, Timeout):
        return f"after {_number(condition.seconds) / 60:,g} min"
    if isinstance(condition, _Budget):
        return f"after {_number(condition.n):,.0f} {condition.unit}"
    # The fields of a user's own condition may hold a secret.
    return f"by {condition!r}" if isinstance(condition, _OnMetric | StopFile) else f"by {type(condition).__name__}"


def cautions(condition: StopCondition | None) -> list[str]:
    """For the log: where a condition may hold later than its author expects."""
    if isinstance(condition, Joined):
        return list(dict.fromkeys(caution for part in condition.conditions for caution in cautions(part)))
    if not isinstance(condition, MaxTokens):
        return []
    return [
        "AWS may report billed tokens only when the job ends. Until it does, MaxTokens counts the training tokens, "
        "which were half of those billed in a recorded job. So the job may be billed for twice the limit."
    ]


def judgeable_part(condition: StopCondition, stale: frozenset[str]) -> StopCondition | None:
    """The condition without the parts that need a stale metric. None if it cannot hold without them."""
    if isinstance(condition, Joined):
        parts = tuple(part for each in condition.conditions if (part := judgeable_part(each, stale)) is not None)
        lacks_a_part = len(parts) < len(condition.conditions)
        return None if isinstance(condition, AllOf) and lacks_a_part else type(condition)(parts)
    # MaxTokens also has the billed tokens to go by.
    return condition if stale.isdisjoint(condition.metrics) or isinstance(condition, MaxTokens) else None
