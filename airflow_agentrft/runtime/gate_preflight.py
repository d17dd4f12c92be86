"""What can be told about a gate before its evaluations have run: whether their test can give it an answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from airflow_agentrft import rendered
from airflow_agentrft.datasets import storage
from airflow_agentrft.jobs.requests.lookups import dataset_location
from airflow_agentrft.registry.evaluation import same_setting
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.comparison import producers
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.preflight import LaterTask, NotKnownYet

if TYPE_CHECKING:
    from airflow_agentrft.jobs.results.rows import ScoredRow

#: Arguments of an evaluation that must be equal on both sides, in any case and order.
_SAME_TEST = ("benchmark", "evaluator", "evaluator_model", "agent_env")


def foreseen_problems(gate: LaterTask, *, slices: Sequence[str], fewest_rows: int) -> list[str]:
    """`fewest_rows` is the number of independent rows below which no result passes, or 0."""
    candidates, baselines = _evaluations(gate, "scores"), _evaluations(gate, "baseline")
    compares = len(baselines) == 1 and _will_run(baselines[0])
    problems: list[str] = []
    for candidate in candidates:
        with suppress(NotKnownYet):
            if compares and len(candidates) == 1:
                problems += _differences(candidate, baselines[0])
        with suppress(NotKnownYet):
            problems += _test_set_problems(candidate, slices, fewest_rows if compares else 0)
    return problems


def _evaluations(gate: LaterTask, argument: str) -> list[LaterTask]:
    """Only those that the gate reads directly. A user's task in between may hand on any numbers."""
    direct = upstream.sources(gate.task, argument)
    return [gate.other(task) for task in producers(gate.task, argument, TaskKind.EVALUATION) if task in direct]


def _will_run(baseline: LaterTask) -> bool:
    """On a first run, a lookup with no fallback finds no model, and the baseline's evaluation is skipped."""
    lookups = producers(baseline.task, "model", TaskKind.LOOKUP)
    if all(upstream.argument(lookup, "fallback") for lookup in lookups):
        return True
    try:
        return not rendered.is_empty(baseline.value("model"))
    except NotKnownYet:
        return False


def _differences(candidate: LaterTask, baseline: LaterTask) -> Iterator[str]:
    def differs(name: str, ours: object, theirs: object) -> str:
        return (
            f"{name} is {ours} for {candidate.task.task_id}, but {theirs} for {baseline.task.task_id}. "
            "Give both evaluations the same test."
        )

    for name in _SAME_TEST:
        with suppress(NotKnownYet):
            ours, theirs = (rendered.text(name, each.value(name)) or "not set" for each in (candidate, baseline))
            # An agent may be named by its id or by its ARN.
            if ours.lower().rpartition("runtime/")[2] != theirs.lower().rpartition("runtime/")[2]:
                yield differs(name, ours, theirs)
    with suppress(NotKnownYet):
        mine, other_side = (
            rendered.mapping("hyperparameters", each.value("hyperparameters")) for each in (candidate, baseline)
        )
        # A setting that only one side names may equal the recipe's default.
        for name in sorted(mine.keys() & other_side.keys()):
            if not same_setting(str(mine[name]), str(other_side[name])):
                yield differs(name, mine[name], other_side[name])
    if (uri := candidate.dataset()) and (other := baseline.dataset()) and uri != other:
        questions = [sorted((row.id, str(row.ground_truth)) for row in _rows(each)) for each in (candidate, baseline)]
        if all(questions) and questions[0] != questions[1]:
            yield differs("dataset", uri, other)


def _test_set_problems(evaluation: LaterTask, slices: Sequence[str], fewest_rows: int) -> Iterator[str]:
    from airflow_agentrft.jobs.results.dataset_rows import field_of

    if benchmark := evaluation.value("benchmark"):
        for name in (name for name in slices if name != "subtask"):
            yield f"slices names {name!r}, but the only field of the rows of {benchmark} is 'subtask'."
        return
    if not (slices or fewest_rows) or not (rows := _rows(evaluation)):
        return
    uri, fields = evaluation.dataset(), ", ".join(sorted({name for row in rows for name in row.fields})) or "none"
    for name in slices:
        if all(field_of(row.fields, name) is None for row in rows):
            yield f"slices names {name!r}, which no row of {uri} has. Their own fields are: {fields}."
    if (clusters := len({row.cluster for row in rows})) < fewest_rows:
        together = f" ({len(rows)} in all, but those of one chat or prompt count once)" if len(rows) > clusters else ""
        yield (
            f"{uri} is too small for any result to pass: it has {clusters} of the {fewest_rows} independent rows that "
            f"a gain needs to stand out from noise{together}. Add test rows, or set confidence=False."
        )


def _rows(evaluation: LaterTask) -> list[ScoredRow]:
    """Empty if they cannot be read. The evaluation's own check then says why."""
    from airflow_agentrft.jobs.results.dataset_rows import read_dataset

    dataset, agent = evaluation.dataset(), "agent_env" in evaluation.task.template_fields

    def read() -> list[ScoredRow]:
        with suppress(storage.AccessError, storage.LocationError):
            uri = dataset and dataset_location(evaluation.aws, dataset)
            return read_dataset(uri, evaluation.aws.client("s3"), agent=agent) if uri else []
        return []

    return evaluation.once(("rows", dataset, agent), read)
