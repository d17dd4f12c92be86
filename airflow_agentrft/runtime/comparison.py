"""Traces a gate's arguments back to their evaluations, and its baseline to the model that was in use."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from airflow.sdk import Context, XComArg

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.registry.evaluation import SETUP_KEY, EvaluationSetup
from airflow_agentrft.registry.packages import group_of, model_in_use
from airflow_agentrft.registry.verdict import LOOKUP_KEY, ExpectedInUse, Lookup
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.upstream import Instance, RunReader, Task


def producers(task: Task, argument: str, kinds: TaskKind) -> list[Task]:
    """The tasks of these kinds that an argument comes from, also through templates and the user's own tasks.

    The search stops at any job: a model that was trained from the one in use is another model.
    """
    return [each for each in upstream.trace(task, argument, TaskKind.LOOKUP | TaskKind.JOB) if is_kind(each, kinds)]


def evaluations_behind(context: Context, gate: Task, argument: str, scores: Any = None) -> list[Instance]:
    """The instance of each evaluation that the gate's argument comes from. `scores` is that argument, rendered."""
    found, evaluators = [], producers(gate, argument, TaskKind.EVALUATION)
    for sensor in sensors_behind(gate, argument):
        starter = starter_of(sensor)
        for each in _instances_behind(context, sensor, scores):
            if each.pull(SETUP_KEY):
                # The sensor has the scores and the rows. The task that started its job says where the model came from.
                task = starter or sensor
                found.append(replace(each, id=replace(each.id, task_id=task.task_id), task=task))
                evaluators = [other for other in evaluators if other is not starter]
    return found + [each for task in evaluators for each in _instances_behind(context, task, scores)]


def sensors_behind(gate: Task, argument: str) -> list[Task]:
    ends = TaskKind.LOOKUP | TaskKind.JOB | TaskKind.WAIT
    return [each for each in upstream.trace(gate, argument, ends) if is_kind(each, TaskKind.WAIT)]


def starter_of(task: Task) -> Task | None:
    """The evaluation whose job a `JobSensor` waits for. None for any other task, and for a job from elsewhere."""
    starters = producers(task, "job", TaskKind.EVALUATION) if is_kind(task, TaskKind.WAIT) else []
    return starters[0] if len(starters) == 1 else None


def _instances_behind(context: Context, task: Task, scores: Any) -> list[Instance]:
    reader = RunReader(context)
    if sole := reader.sole(task):
        return [sole]
    if not scores:
        return []
    # Instances of two mapped tasks need not line up, so equal scores must say which one it is.
    equal = [each for each in reader.instances(task) if each.state == "success" and each.pull() == scores]
    lined_up = [each for each in equal if each.id.map_index == context["ti"].map_index]
    return lined_up or (equal if len(equal) == 1 else [])


def swapped_sides(candidates: list[Task], baselines: list[Task]) -> str | None:
    """The mistake, if these evaluations show that a gate's `scores` and `baseline` have changed places."""

    def all_score(evaluations: list[Task], kind: TaskKind) -> bool:
        makers = [upstream.trace(each, "model", TaskKind.LOOKUP | TaskKind.JOB) for each in evaluations]
        return bool(makers) and all(tasks and all(is_kind(task, kind) for task in tasks) for tasks in makers)

    if all_score(candidates, TaskKind.LOOKUP) and all_score(baselines, TaskKind.JOB):
        return "scores come from the model in use, and baseline from the model that this run trained. Swap them."
    return None


def same_sides(evaluation: Task) -> str:
    return f"scores and baseline both come from {evaluation.task_id}. Give baseline the evaluation of the model in use."


def setup_of(evaluation: Instance) -> EvaluationSetup:
    stored = evaluation.pull(SETUP_KEY)
    setup = EvaluationSetup.from_json(stored) if stored else EvaluationSetup()
    return setup if setup.model else setup.with_model_of(evaluation.pull("job"))


def expected_in_use(context: Context, gate: Task, *, has_baseline: bool) -> list[ExpectedInUse]:
    """What must still be in use for the verdict of a gate with `min_gain` to hold."""
    found = [looked_up(context, lookup) for lookup in producers(gate, "baseline", TaskKind.LOOKUP)]
    setups = {each.id.task_id: setup_of(each) for each in evaluations_behind(context, gate, "baseline")}
    for evaluator in producers(gate, "baseline", TaskKind.EVALUATION):
        setup = setups.get(evaluator.task_id)
        if setup and setup.expected_in_use is not None:
            found += setup.expected_in_use
        else:
            found += _unrecorded_in_use(context, evaluator, setup)
    for sensor in sensors_behind(gate, "baseline"):
        if setup := setups.get(sensor.task_id):
            found += setup.expected_in_use or []
    if has_baseline:
        return found
    _refuse_lost_baseline(context, gate, found)
    source = next((task.task_id for task in upstream.sources(gate, "baseline")), None)
    return [ExpectedInUse(None, task_id=found[0].task_id if found else source)]


def looked_up(context: Context, task: Task) -> ExpectedInUse:
    instance = _same_index(context, task)
    stored = instance and instance.pull(LOOKUP_KEY)
    lookup = Lookup.from_json(stored) if stored else Lookup.from_result(instance.pull() if instance else None)
    return ExpectedInUse(lookup.package, lookup.group, task.task_id)


def in_use_when_scored(context: Context, aws: AwsClients, evaluator: Task, model: str | None) -> list[ExpectedInUse]:
    if producers(evaluator, "model", TaskKind.LOOKUP):
        return _from_lookups(context, evaluator, model)
    # The DAG names the model in its own way, so only the registry can tell whether it is the one in use.
    group = group_of(model)
    if group and model_in_use(aws.client("sagemaker"), group) == model:
        return [ExpectedInUse(model, group, _source_of_model(evaluator))]
    return []


def _unrecorded_in_use(context: Context, evaluator: Task, setup: EvaluationSetup | None) -> list[ExpectedInUse]:
    """For an evaluation that was skipped, was marked as a success, or ran under release 0.1 or 0.2."""
    if producers(evaluator, "model", TaskKind.LOOKUP):
        return _from_lookups(context, evaluator, setup.model if setup else None)
    # Under release 0.2, an evaluator that scored the model in use stored a lookup of its own.
    noted = looked_up(context, evaluator) if setup else None
    return [replace(noted, task_id=_source_of_model(evaluator))] if noted and noted.package else []


def _from_lookups(context: Context, evaluator: Task, model: str | None) -> list[ExpectedInUse]:
    """The scored model counts, not the lookup's. They differ if the lookup was cleared after the job started."""
    found = []
    for lookup in producers(evaluator, "model", TaskKind.LOOKUP):
        expected, instance = looked_up(context, lookup), _same_index(context, lookup)
        if model is None or (instance and model == instance.pull()):
            found.append(expected)
        elif group_of(model) and expected.applies_to(model):
            found.append(replace(expected, package=model))
        # A model from outside the group is the lookup's fallback, unless the user's own task chose it.
        elif expected.package is None or _reads_directly(evaluator, lookup):
            found.append(replace(expected, package=None))
    return found


def _reads_directly(evaluator: Task, lookup: Task) -> bool:
    is_output = isinstance(upstream.argument(evaluator, "model"), XComArg)
    return is_output and (lookup.task_id, "return_value") in upstream.references(evaluator, "model")


def _source_of_model(evaluator: Task) -> str:
    return str(next(iter(upstream.sources(evaluator, "model")), evaluator).task_id)


def _same_index(context: Context, task: Task) -> Instance | None:
    """The task's only instance, or the one with the running task's map index."""
    reader = RunReader(context)
    if sole := reader.sole(task):
        return sole
    return next((each for each in reader.instances(task) if each.id.map_index == context["ti"].map_index), None)


def _refuse_lost_baseline(context: Context, gate: Task, found: list[ExpectedInUse]) -> None:
    """The promotion checks this too. Failing here also protects a DAG that promotes in its own way."""
    sources = [task.task_id for task in upstream.sources(gate, "baseline")]
    fix = f"Clear {', '.join(sources)} and what is downstream, and let it wait for its scores."
    if not sources and isinstance(upstream.argument(gate, "baseline"), str):
        found = [looked_up(context, lookup) for lookup in upstream.ancestors(gate, TaskKind.LOOKUP)]
        fix = "Its template names no task of this DAG. Check the id, or pass the evaluation's .output."
    if found and all(each.package for each in found):
        raise InvalidInputError(f"baseline is empty, but this is not a first run: {found[0].package} is in use. {fix}")
