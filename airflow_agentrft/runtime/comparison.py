"""Works out, from the DAG and its XComs, which two models a gate compares.

A gate is given only numbers. The promotion after it must know whose they were.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.registry import fairness
from airflow_agentrft.registry.packages import group_of
from airflow_agentrft.registry.verdict import LOOKUP_FORMAT, LOOKUP_KEY, Premise, Verdict
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.upstream import Task

if TYPE_CHECKING:
    from airflow.sdk import Context


@dataclass(frozen=True)
class Evaluation:
    """One instance of an evaluator."""

    task: Task
    index: int
    model: str | None


def push_lookup(context: Context, group: str, package: str | None) -> None:
    context["ti"].xcom_push(LOOKUP_KEY, LOOKUP_FORMAT.stamp({"group": group, "package": package}))


def behind(task: Task, name: str) -> list[Task]:
    """The lookups and jobs that an argument comes from. A model trained from the one in use is another model."""
    return upstream.trace(task, name, TaskKind.LOOKUP | TaskKind.JOB)


def evaluators_behind(gate: Task, name: str) -> list[Task]:
    return [task for task in behind(gate, name) if is_kind(task, TaskKind.EVALUATION)]


def lookups_behind(task: Task, name: str) -> list[Task]:
    return [each for each in behind(task, name) if is_kind(each, TaskKind.LOOKUP)]


def evaluations(context: Context, gate: Task, name: str, scores: Any = None) -> list[Evaluation]:
    found = []
    for task in evaluators_behind(gate, name):
        index = upstream.sole_index(context, task)
        # Instances of two mapped tasks need not line up, so the scores must bear it out.
        if index is None and scores and upstream.pull(context, task, context["ti"].map_index or 0) == scores:
            index = context["ti"].map_index
        if index is not None:
            job = upstream.pull(context, task, index, "job")
            found.append(Evaluation(task, index, job.get("source_model") if job else None))
    return found


def with_models(context: Context, gate: Task, verdict: Verdict, *, scores: Any, baseline: Any) -> Verdict:
    """The verdict, with the models that it is about, and a warning for each way in which their tests differed."""
    candidates = evaluations(context, gate, "scores", scores)
    baselines = evaluations(context, gate, "baseline", baseline)
    warnings = fairness.score_differences(scores, baseline or {})
    if baseline is not None and len(candidates) == len(baselines) == 1:
        setups = [upstream.pull(context, each.task, each.index, fairness.SETUP_KEY) for each in candidates + baselines]
        warnings += fairness.setup_differences(*map(fairness.SETUP_FORMAT.read, setups)) if all(setups) else []
    return replace(
        verdict,
        warnings=[f"The comparison may be unfair. {warning}" for warning in warnings],
        candidates={each.task.task_id: each.model for each in candidates if each.model},
        baseline_model=baselines[0].model if baseline is not None and len(baselines) == 1 else None,
    )


def premises(context: Context, gate: Task, *, has_baseline: bool) -> list[Premise]:
    """What a gate with `min_gain` takes to be in use."""
    found = [_looked_up(context, lookup) for lookup in lookups_behind(gate, "baseline")]
    scored = {each.task.task_id: each for each in evaluations(context, gate, "baseline")}
    for task in evaluators_behind(gate, "baseline"):
        found += _premises_of(context, task, scored.get(task.task_id))
    if has_baseline:
        return found
    _refuse_lost_baseline(context, gate, found)
    source = next((task.task_id for task in upstream.sources(gate, "baseline")), None)
    return [Premise(None, task_id=found[0].task_id if found else source)]


def _looked_up(context: Context, task: Task) -> Premise:
    index = _index(context, task)
    if stored := upstream.pull(context, task, index, LOOKUP_KEY):
        lookup = LOOKUP_FORMAT.read(stored)
        return Premise(lookup["package"], lookup["group"], task.task_id)
    # It was marked, or ran under release 0.1.
    group = group_of(returned := upstream.pull(context, task, index))
    return Premise(returned if group else None, group, task.task_id)


def _premises_of(context: Context, task: Task, evaluation: Evaluation | None) -> list[Premise]:
    lookups = lookups_behind(task, "model")
    if not lookups:
        # The DAG names the model in its own way. The evaluator has noted it if that was the model in use.
        noted = _looked_up(context, task) if evaluation else None
        origin = next((source.task_id for source in upstream.sources(task, "model")), task.task_id)
        return [replace(noted, task_id=origin)] if noted and noted.package else []
    model = evaluation.model if evaluation else None
    return [premise for lookup in lookups if (premise := _as_scored(context, lookup, task, model))]


def _as_scored(context: Context, lookup: Task, evaluator: Task, model: str | None) -> Premise | None:
    """What counts is the model that was scored. It is not the lookup's if only the lookup has been cleared since."""
    premise = _looked_up(context, lookup)
    if model is None or model == upstream.pull(context, lookup, _index(context, lookup)):
        return premise
    if group_of(model) and premise.is_about(model):
        return replace(premise, package=model)
    # The model is from outside the group. That is the lookup's fallback, unless the DAG's own code chose it.
    wired = isinstance(upstream.argument(evaluator, "model"), XComArg)
    direct = wired and (lookup.task_id, "return_value") in upstream.references(evaluator, "model")
    return replace(premise, package=None) if direct or premise.package is None else None


def _index(context: Context, task: Task) -> int:
    index = upstream.sole_index(context, task)
    return (context["ti"].map_index or 0) if index is None else index


def _refuse_lost_baseline(context: Context, gate: Task, found: list[Premise]) -> None:
    """The promotion asks the registry too. Failing here also protects a DAG that goes on in its own way."""
    sources = [task.task_id for task in upstream.sources(gate, "baseline")]
    fix = f"Clear {', '.join(sources)} and what is downstream, and let it wait for its scores."
    if not sources and isinstance(upstream.argument(gate, "baseline"), str):
        found = [_looked_up(context, lookup) for lookup in upstream.ancestors(gate, TaskKind.LOOKUP)]
        fix = "Its template names no task of this DAG. Check the id, or pass the evaluation's .output."
    if found and all(premise.package for premise in found):
        raise InvalidInputError(f"baseline is empty, but this is no first run: {found[0].package} is in use. {fix}")
