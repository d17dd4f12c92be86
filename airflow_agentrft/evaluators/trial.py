"""Calls a reward on sample rows, as a job would, before any job is paid for."""

import json
import math
import statistics
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_agentrft.evaluators.handler import Row, ground_truth, handle
from airflow_agentrft.evaluators.protocol import (
    WRONG_ANSWER,
    Invoke,
    MakeSample,
    RewardError,
    Score,
    evaluation_sample,
    right_answer,
    scores_of,
    training_sample,
)
from airflow_agentrft.evaluators.samples import PlacedRow
from airflow_agentrft.evaluators.source import OWN_MODULE

_SHOWN_CHARACTERS = 2000
_SAMPLE_NAMES: dict[MakeSample, str] = {training_sample: "RLVR's", evaluation_sample: "an open-weight evaluation's"}
#: How rewards commonly want an answer written: bare, and as GSM8K, MATH, DAPO and DeepSeek-R1 do.
_ANSWER_FORMS = (
    "%s",
    "#### %s",
    "\\boxed{%s}",
    "Answer: %s",
    "<answer>%s</answer>",
    "<think>\nLet me see.\n</think>\n<answer>\n%s\n</answer>",
    "<think>\nLet me see.\n</think>\n<answer>\n\\boxed{%s}\n</answer>",
)
_MADE_UP_ROWS = ({"query": "What is 2 + 2?", "response": "4"}, {"query": "Name Peru's capital.", "response": "Lima"})


class ScoresDifferError(RewardError):
    """The function in Lambda does not score as it does in the DAG file."""


@dataclass(frozen=True)
class RowTrial:
    place: str
    #: The reward for the ground truth. None if the row has none.
    right: float | None
    #: The highest reward for a wrong answer.
    wrong: float
    #: The form in which the ground truth was given, such as "#### %s".
    form: str = _ANSWER_FORMS[0]

    def __str__(self) -> str:
        right = "it has no ground truth" if self.right is None else f"the ground truth scores {self.right:g}"
        written = "" if self.form == _ANSWER_FORMS[0] else f", written as {self.form % '...'!r}"
        return f"{self.place}: {right}, and a wrong answer scores {self.wrong:g}{written}"


@dataclass
class Trial:
    rows: list[RowTrial] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The metrics that make up the reward.
    parts: tuple[str, ...] = ()
    #: Every metric that any call reported.
    metrics: set[str] = field(default_factory=set)


def check_loads(invoke: Invoke) -> None:
    """An empty batch makes our handler import the user's code, and no more."""
    try:
        invoke([])
    except RewardError as error:
        raise RewardError(
            f"The reward function does not load in Lambda.\n{error}\n"
            "Lambda has only the function's module, source_folder and requirements, and none of the worker's settings."
        ) from None


def in_worker(function: Callable[..., Any]) -> Invoke:
    """Calls the function in this process, through the same handler as in Lambda."""

    def invoke(event: list[Row]) -> Any:
        try:
            return handle(function, json.loads(json.dumps(event)))
        except Exception as error:
            raise RewardError("".join(traceback.format_exception(error)).rstrip()) from error

    return invoke


class Comparison:
    """Calls Lambda, then the function in this process, and raises `ScoresDifferError` unless they agree."""

    def __init__(self, invoke: Invoke, function: Callable[..., Any]) -> None:
        self._in_lambda, self._in_worker = invoke, in_worker(function)
        self.warnings: list[str] = []

    def __call__(self, samples: list[Row]) -> Any:
        reply = self._in_lambda(samples)
        there = scores_of(reply, samples)
        try:
            here = scores_of(self._in_worker(samples), samples)
        except RewardError as error:
            # The packages of `requirements` and the zip's relative paths exist only in Lambda.
            if not isinstance(error.__cause__, ImportError | FileNotFoundError):
                raise _differs(there[0].metrics, f"raises {error.__cause__!r}") from None
            self.warnings = [f"Lambda's scores were not checked, since the function cannot run here: {error.__cause__}"]
            return reply
        for ours, theirs in zip(here, there, strict=True):
            if ours.metrics.keys() != theirs.metrics.keys() or not all(
                math.isclose(value, theirs.metrics[name], abs_tol=1e-9) for name, value in ours.metrics.items()
            ):
                raise _differs(theirs.metrics, f"scores {ours.metrics}")
        return reply

    def on_made_up_rows(self) -> None:
        """Without a dataset. A reward may well raise on these, since they lack its own fields."""
        for row in _MADE_UP_ROWS:
            for answer in (*(form % row["response"] for form in _ANSWER_FORMS[:3]), WRONG_ANSWER):
                samples = [evaluation_sample(row, answer, "trial")]
                try:
                    self(samples)
                except ScoresDifferError:
                    raise
                except RewardError as error:
                    if "timed out" in str(error) or not self._scores_here(samples):
                        return
                    raise RewardError(f"The reward works in the worker, but fails in Lambda.\n{error}") from None

    def _scores_here(self, samples: list[Row]) -> bool:
        try:
            self._in_worker(samples)
        except RewardError:
            return False
        return True


def _differs(in_lambda: dict[str, float], here: str) -> ScoresDifferError:
    return ScoresDifferError(
        f"The reward scores {in_lambda} in Lambda, but the same call {here} outside it. If it is random or calls a"
        " model, set repeatable=False. Otherwise it depends on something that Lambda lacks, such as an environment"
        f" variable or a library's setting or version. {OWN_MODULE}"
    )


def try_reward(invoke: Invoke, rows: Sequence[PlacedRow]) -> Trial:
    """Raises `RewardError` with the row and the traceback."""
    trial = _try(invoke, rows, _sample_makers(rows)[0])
    if len(trial.parts) > 1:
        trial.warnings.append(
            f'The reward is the mean of {", ".join(trial.parts)}. To weigh them yourself, also return "reward".'
        )
    return trial


def try_foreign_reward(invoke: Invoke, rows: Sequence[PlacedRow]) -> Trial:
    """A Lambda that the user wrote may know only one kind of job's event, and which job will call it is unknown."""
    likely, other = _sample_makers(rows)
    try:
        return _try(invoke, rows, likely)
    except RewardError as failure:
        try:
            trial = _try(invoke, rows, other)
        except RewardError:
            raise failure from None
        trial.warnings.append(f"The Lambda handles only {_SAMPLE_NAMES[other]} event. {failure}")
        return trial


def _sample_makers(rows: Sequence[PlacedRow]) -> tuple[MakeSample, MakeSample]:
    for_training = rows[0][1].keys() & {"reward_model", "reference_answer"}
    return (training_sample, evaluation_sample) if for_training else (evaluation_sample, training_sample)


def _try(invoke: Invoke, rows: Sequence[PlacedRow], make_sample: MakeSample) -> Trial:
    def score(place: str, row: Row, answer: str) -> Score:
        samples = [make_sample(row, answer, "trial")]
        try:
            scored = scores_of(invoke(samples), samples)[0]
        except RewardError as error:
            shown = json.dumps(row, ensure_ascii=False)[:_SHOWN_CHARACTERS]
            raise type(error)(
                f"The reward failed on {place}.\nRow: {shown}\nAnswer: {answer!r:.{_SHOWN_CHARACTERS}}\n{error}"
            ) from None
        trial.metrics.update(scored.metrics)
        return scored

    trial, truths, forms = Trial(), [_truth_as_answer(row) for _, row in rows], list(_ANSWER_FORMS)
    for (place, row), truth in zip(rows, truths, strict=True):
        # Another row's answer is wrong but has the right form, which exposes a reward that checks the form alone.
        # It must not contain the truth, as "18" does "1", or a reward that looks for the truth would seem broken.
        other = next((one for one in reversed(truths) if one and truth and truth not in one), WRONG_ANSWER)
        tried: list[RowTrial] = []
        for form in forms if truth is not None else ():
            right = score(place, row, form % truth).reward
            wrong = [score(place, row, answer) for answer in dict.fromkeys([form % other, WRONG_ANSWER])]
            tried.append(RowTrial(place, right, max(one.reward for one in wrong), form))
            trial.parts = wrong[0].parts
            if right > tried[-1].wrong:
                tried, forms = tried[-1:], [form, *(one for one in forms if one != form)]
                break
        if tried and tried[0].right == tried[0].wrong:  # For a reward of form alone, show the form that it wants.
            tried.sort(key=lambda one: -(one.right or 0))
        trial.rows.append(tried[0] if tried else RowTrial(place, None, score(place, row, WRONG_ANSWER).reward))
    trial.warnings += [*_doubts(trial.rows), *_two_truths(rows)]
    try:
        score(*rows[0], "")
    except ScoresDifferError:
        raise
    except RewardError as error:
        trial.warnings.append(f"A model sometimes answers with nothing, and that would fail the job. {error}")
    return trial


def _truth_as_answer(row: Row) -> str | None:
    """verl's search data lists the accepted answers, as in {"target": ["Lima", "Lima, Peru"]}."""
    match ground_truth(row):
        case {"target": [str(first), *_] | str(first)}:
            return first
    return right_answer(row)


def _doubts(rows: Sequence[RowTrial]) -> list[str]:
    pairs = [(row.right, row.wrong) for row in rows if row.right is not None]
    if not pairs:
        return ["No sample row has a ground truth, so right and wrong answers could not be compared."]
    if not (flat := sum(right <= wrong for right, wrong in pairs)):
        return []
    right, wrong = map(statistics.fmean, zip(*pairs, strict=True))
    return [
        f"THE REWARD SCORES THE GROUND TRUTH NO HIGHER THAN A WRONG ANSWER on {flat} of {len(pairs)} rows (on average"
        f" {right:g} against {wrong:g}), whether it is written bare, after '####' or 'Answer:', in \\boxed{{}} or in"
        " <answer> tags. Unless the reward judges something else, such as form or length, a job would learn nothing"
        " from it, or the wrong thing."
    ]


def _two_truths(rows: Sequence[PlacedRow]) -> list[str]:
    for place, row in rows:
        extra = row["extra_info"].get("answer") if isinstance(row.get("extra_info"), dict) else None
        if "reward_model" in row and extra is not None and str(extra) != right_answer(row):
            return [
                f"{place} has an extra_info.answer that differs from its reward_model.ground_truth. AWS's evaluations"
                " take the first as reference_answer, while row['ground_truth'] is the second. Keep only one."
            ]
    return []
