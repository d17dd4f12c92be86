"""Checks, before any job is paid for, that a gate's evaluations are comparable and have enough rows to pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg

from airflow_agentrft import rendered
from airflow_agentrft.datasets import storage
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.evaluation import sampling_settings
from airflow_agentrft.jobs.requests.judges import metric_names
from airflow_agentrft.jobs.requests.lookups import dataset_location, unless_denied
from airflow_agentrft.registry.evaluation import differing_settings
from airflow_agentrft.registry.known_metrics import TRIED_METRICS_KEY, KnownMetrics
from airflow_agentrft.registry.noise import fewest_rows
from airflow_agentrft.registry.packages import group_of
from airflow_agentrft.registry.pairs import NO_VALUE, values_of
from airflow_agentrft.registry.rules import Rules, missing_metric
from airflow_agentrft.runtime import loops, upstream
from airflow_agentrft.runtime.comparison import producers, same_sides, starter_of, swapped_sides
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.preflight import LaterTask, NotKnownYet

if TYPE_CHECKING:
    from airflow_agentrft.jobs.results.rows import ScoredRow

#: Arguments of an evaluation that must be equal on both sides, in any case and order.
_SAME_TEST = ("benchmark", "evaluator", "evaluator_model", "agent_env")
_SAME_CHOICE = ("subtasks", "builtin_metrics")


def foreseen_problems(gate: LaterTask, rules: Rules) -> list[str]:
    candidates, baselines = _evaluations(gate, "scores"), _evaluations(gate, "baseline")
    compares = len(baselines) == 1 and _will_run(baselines[0])
    if rules.min_gain and compares and (mistake := _crossed_wires(gate, candidates, baselines[0])):
        return [mistake]
    # Below this number of independent rows, no result passes.
    fewest = fewest_rows(rules.level, loops.rounds(gate.task)) if rules.tests_gains else 1
    fewest = fewest if rules.min_gain and compares else 0
    problems = list(_metric_problems(gate, rules, candidates, compares))
    for candidate in candidates:
        with suppress(NotKnownYet):
            if compares and len(candidates) == 1:
                problems += _differences(candidate, baselines[0])
        with suppress(NotKnownYet):
            problems += _test_set_problems(candidate, rules.slices, fewest)
        with suppress(NotKnownYet):
            if fewest and not problems and _is_scored_by_row(candidate, rules):
                problems += _trained_on_the_test(candidate, baselines[0], fewest)
    return problems


def _metric_problems(gate: LaterTask, rules: Rules, candidates: list[LaterTask], compares: bool) -> Iterator[str]:
    """The rules that name no metric of the evaluations, or that no score can meet."""
    with suppress(NotKnownYet):
        baseline = gate.value("baseline") if _is_whole_result(gate, "baseline") and compares else None
        if isinstance(baseline, Mapping) and (missing := [name for name in rules.min_gain if name not in baseline]):
            yield from (missing_metric(name, baseline, "baseline") for name in missing)
            return
    with suppress(NotKnownYet):
        if len(candidates) == 1 and _is_whole_result(gate, "scores"):
            [candidate] = candidates
            yield from _known_metrics(candidate).problems(rules, candidate.task.task_id, has_baseline=compares)


def _is_whole_result(gate: LaterTask, argument: str) -> bool:
    """A dict or a template may give the metrics other names."""
    written = upstream.argument(gate.task, argument)
    return not gate.task.is_mapped and isinstance(written, XComArg) and getattr(written, "key", None) == "return_value"


def _known_metrics(evaluation: LaterTask) -> KnownMetrics:
    if _is_agent(evaluation):
        return KnownMetrics.of_agent()
    if benchmark := rendered.text("benchmark", evaluation.value("benchmark")):
        return KnownMetrics.of_benchmark(benchmark.lower())
    if evaluation.value("evaluator_model"):
        builtin = [name.rpartition(".")[2] for name in rendered.names(evaluation.value("builtin_metrics"))]
        return KnownMetrics.of_judge(builtin, _custom_metric_names(evaluation))
    if evaluation.value("evaluator") in ("prime_math", "prime_code"):
        return KnownMetrics.of_scorer([])
    scorers = upstream.sources(evaluation.task, "evaluator")
    tried = [each.pull(TRIED_METRICS_KEY) for task in scorers for each in evaluation.instances_in_run(task)]
    return KnownMetrics.of_scorer(tried[0]) if len(tried) == 1 and tried[0] else KnownMetrics()


def _custom_metric_names(evaluation: LaterTask) -> list[str] | None:
    """None if they cannot be told yet. The evaluation's own check reports a faulty file."""
    with suppress(NotKnownYet, InvalidInputError), unless_denied("the check of the gate's metrics"):
        if not (uri := rendered.text("custom_metrics", evaluation.value("custom_metrics"))):
            return []
        evaluation.require_final_inputs()
        return metric_names(evaluation.aws, uri) if uri.startswith("s3://") else None
    return None


def _evaluations(gate: LaterTask, argument: str) -> list[LaterTask]:
    """Only those that the gate reads directly. A user's task in between may hand on any numbers."""
    direct = [starter_of(task) or task for task in upstream.sources(gate.task, argument)]
    return [gate.other(task) for task in producers(gate.task, argument, TaskKind.EVALUATION) if task in direct]


def _crossed_wires(gate: LaterTask, candidates: list[LaterTask], baseline: LaterTask) -> str | None:
    task, sides = gate.task, ("scores", "baseline")
    # A template or a mapped argument may pick another part of the same task's result for each side.
    is_plain = not task.is_mapped and all(isinstance(upstream.argument(task, side), XComArg) for side in sides)
    if is_plain and upstream.references(task, "scores") == upstream.references(task, "baseline"):
        return same_sides(baseline.task)
    return swapped_sides([each.task for each in candidates], [baseline.task])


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
    for name in _SAME_CHOICE:
        with suppress(NotKnownYet):
            ours, theirs = (_choice(each, name) for each in (candidate, baseline))
            if ours != theirs:
                yield differs(name, ours, theirs)
    with suppress(NotKnownYet):
        given = [rendered.mapping("hyperparameters", each.value("hyperparameters")) for each in (candidate, baseline)]
        mine, other_side = given if given[0].keys() == given[1].keys() else map(_settings, (candidate, baseline))
        # Where a default is not known, a setting that only one side names may equal it.
        for name in differing_settings(mine, other_side):
            if name in mine and name in other_side:
                yield differs(name, mine[name], other_side[name])
    if (uri := candidate.dataset()) and (other := baseline.dataset()) and uri != other:
        questions = [sorted((row.id, str(row.ground_truth)) for row in _rows(each)) for each in (candidate, baseline)]
        if all(questions) and questions[0] != questions[1]:
            yield differs("dataset", uri, other)


def _choice(evaluation: LaterTask, argument: str) -> str:
    names = {name.lower().removeprefix("builtin.") for name in rendered.names(evaluation.value(argument))}
    return ", ".join(sorted(names)) if names and "all" not in names else "not set"


def _settings(evaluation: LaterTask) -> dict[str, Any]:
    """Those that it names, and the defaults of the others."""
    names = {"hyperparameters", "benchmark", "evaluator_model", "hub_name"}.intersection(
        evaluation.task.template_fields
    )
    given = {name: evaluation.value(name) for name in names}
    if _is_agent(evaluation):
        given["agent_env"] = "arn:"
    with suppress(NotKnownYet):
        given["model"] = evaluation.model_to_come()
    return sampling_settings(evaluation.aws, Arguments(given, evaluation.aws.region))


def _test_set_problems(evaluation: LaterTask, slices: Sequence[str], fewest: int) -> Iterator[str]:
    if benchmark := evaluation.value("benchmark"):
        for name in (name for name in slices if name != "subtask"):
            yield f"slices names {name!r}, but the only field of the rows of {benchmark} is 'subtask'."
        return
    if not (slices or fewest) or not (rows := _rows(evaluation)):
        return
    uri, fields = evaluation.dataset(), ", ".join(sorted({name for row in rows for name in row.fields})) or "none"
    for name in slices:
        if all(values_of(row.fields, name) == [NO_VALUE] for row in rows):
            yield f"slices names {name!r}, which no row of {uri} has a value for. Their own fields are: {fields}."
    if (clusters := len({row.cluster for row in rows})) < fewest:
        together = f" ({len(rows)} in all, but those of one chat or prompt count once)" if len(rows) > clusters else ""
        yield (
            f"{uri} is too small for any result to pass: it has {clusters} of the {fewest} independent rows that "
            f"a gain needs to stand out from noise{together}. Add test rows, or set confidence=False."
        )


def _trained_on_the_test(candidate: LaterTask, baseline: LaterTask, fewest: int) -> Iterator[str]:
    """The gate leaves out the rows that either model was trained on. Enough must remain."""
    from airflow_agentrft.datasets.asked import asked_in
    from airflow_agentrft.registry.origin.trained_rows import mark_taught

    if candidate.value("benchmark") or not (rows := [copy(row) for row in _rows(candidate)]):
        return
    for stage in (candidate, baseline):
        while trainer := stage.trainer_to_come():
            with suppress(NotKnownYet, storage.AccessError, storage.LocationError):
                trainer.require_final_inputs()
                data = rendered.text("training_dataset", trainer.value("training_dataset"))
                if uri := data and dataset_location(trainer.aws, data):
                    mark_taught(rows, asked_in(uri, trainer.task.operator_class.technique, trainer.aws.client("s3")))
            stage = trainer
        with suppress(NotKnownYet):
            if group_of(model := stage.model_to_come()):
                for index in _seen_in_training(stage, model, candidate):
                    rows[index].trained_on = True
    if (left := len({row.cluster for row in rows if not row.trained_on})) < fewest:
        yield (
            f"{sum(row.trained_on for row in rows):,} of the {len(rows):,} rows of {candidate.dataset()} repeat a "
            f"training question, and the gate leaves those out. That leaves {left} of the {fewest} independent rows "
            "that a pass needs. Test on other questions. Without split_by, a preparation keeps a question in one split."
        )


def _seen_in_training(stage: LaterTask, package: str, evaluation: LaterTask) -> list[int]:
    """The indexes of the evaluation's rows that the package was trained on. Finding its jobs can take many calls."""
    from airflow_agentrft.registry.origin.trained_rows import mark_trained_rows

    def find() -> list[int]:
        rows = [copy(row) for row in _rows(evaluation)]
        mark_trained_rows(stage.aws, package, rows)
        return [index for index, row in enumerate(rows) if row.trained_on]

    return stage.once(("seen in training", id(stage.aws), package, evaluation.dataset(), _is_agent(evaluation)), find)


def _is_scored_by_row(evaluation: LaterTask, rules: Rules) -> bool:
    """An agent's other metrics, such as `pass_at_4`, are compared as totals."""
    by_rollout = ("/mean", "/mean_within_groups", "/pass_at_1")
    return not _is_agent(evaluation) or any(metric.endswith(by_rollout) for metric in rules.min_gain)


def _is_agent(evaluation: LaterTask) -> bool:
    return "agent_env" in evaluation.task.template_fields


def _rows(evaluation: LaterTask) -> list[ScoredRow]:
    """Empty if they cannot be read. The evaluation's own check then says why."""
    from airflow_agentrft.jobs.results.dataset_rows import read_dataset

    dataset, agent = evaluation.dataset(), _is_agent(evaluation)

    def read() -> list[ScoredRow]:
        with suppress(storage.AccessError, storage.LocationError):
            uri = dataset and dataset_location(evaluation.aws, dataset)
            return read_dataset(uri, evaluation.aws.client("s3"), agent=agent) if uri else []
        return []

    return evaluation.once(("rows", dataset, agent), read)
