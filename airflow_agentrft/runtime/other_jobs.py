"""Estimates the jobs that the run's later tasks will start, to reserve budget and to fail early if none is left."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow_agentrft import rendered
from airflow_agentrft.errors import CostCapBusyError, CostCapError
from airflow_agentrft.jobs.cost.caps import Caps, read_cap
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.forecast import PRICE_ARGUMENTS, SIZE_ARGUMENTS, FutureJob
from airflow_agentrft.jobs.cost.prices import NoPriceError
from airflow_agentrft.jobs.cost.run_budget import Others
from airflow_agentrft.jobs.cost.task_account import TaskAccount
from airflow_agentrft.jobs.job import EVALUATION
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.preflight import LaterTask, NotKnownYet

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _LaterJob:
    task: upstream.Task
    caps: Caps
    charge: Charge
    #: The least that it will cost.
    least: float


def check_caps(later: LaterTask, running: TaskAccount) -> None:
    """Raise if the later task's caps are bound to refuse a job. `running` is the account of the task that asks."""
    for instance in later.instances():
        if job := _later_job(instance):
            _check_with_others(later, job, running)


def _later_job(later: LaterTask) -> _LaterJob | None:
    caps = caps_of(later)
    if not caps or later.has_succeeded(later.task):
        return None
    running: Any = later.context["task"]
    if _flag(later, "plan_only") and not rendered.flag("plan_only", running.plan_only):
        return None  # It starts no job. A plan of the whole run, though, shows what the real run would meet.
    reuse = _flag(later, "reuse")
    if reuse and not upstream.sources(later.task, "model"):
        return None  # An earlier job may serve, at no cost.
    try:
        charge = forecast(later, later.model_to_come())
    except NoPriceError as error:
        raise (CostCapBusyError if error.transient else CostCapError)(f"{_refusal(later.task)} {error}") from None
    if not (charge and charge.estimate):
        return None
    if not value_of(later, "benchmark"):
        later.require_final_inputs()
    # The jobs of a mapped task that has partly run are already counted as spent.
    may_cost_less = reuse or upstream.argument(later.task, "stop_when") is not None or later.has_begun()
    return _LaterJob(later.task, caps, charge, 0.0 if may_cost_less else charge.estimate.low)


def _check_with_others(later: LaterTask, job: _LaterJob, running: TaskAccount) -> None:
    """Check the job alone, and then with the later jobs seen so far: one of them starts last, after all the others."""
    spent = later.once("spent in the run", running.spent_in_run) if job.caps.max_run_cost else 0.0

    def refusal(last: _LaterJob, before: float) -> str | None:
        ahead, room = running.least_planned + before, running.needed_by_planned + before
        problem = last.caps.shortfall(last.charge, spent, ahead=ahead, room=room)
        return problem and f"{_refusal(last.task)} {problem}"

    if problem := refusal(job, 0.0):
        raise CostCapError(problem)
    if job.caps.max_run_cost:
        jobs = later.once("later jobs", list[_LaterJob])
        jobs.append(job)
        tasks, total = {each.task.task_id: each.task for each in jobs}, sum(each.least for each in jobs)
        followed = {name for name, task in tasks.items() if task.get_flat_relative_ids(upstream=False) & tasks.keys()}
        may_be_last = [each for each in jobs if each.task.task_id not in followed]
        if all(refusal(each, total - each.least) for each in may_be_last):
            raise CostCapError(refusal(may_be_last[-1], total - may_be_last[-1].least))


def _refusal(task: upstream.Task) -> str:
    return f"No job was created, since the cost cap would refuse the job of task {task.task_id} later."


def others_of(context: Context, parallel_tasks: list[str]) -> Others:
    """A wrong figure only shifts a share, so a model that is not known yet is taken to be the running task's."""
    running, cache = upstream.as_written(context["task"]), dict[Hashable, Any]()

    def wanted(other: LaterTask, amount: Callable[[Charge], float]) -> float:
        usd = math.inf
        try:
            usd = caps_of(other).left_to_task
            model = getattr(context["task"], "model", None)
            with suppress(NotKnownYet):
                model = other.model_to_come()
            charge = forecast(other, model)
            return min(usd, amount(charge)) if charge else usd
        except Exception as error:
            log.debug("What task %s needs is not known: %r", other.task.task_id, error)
            return usd

    def to_start(task: upstream.Task) -> float:
        """For all its instances. A task that is mapped over results has one for each of the running task's."""
        instances = LaterTask(context, task, cache).instances()
        each = [wanted(instance, Charge.need) for instance in instances]
        follows_each = len(instances) == 1 and task.get_needs_expansion() and running.get_needs_expansion()
        times = len(upstream.RunReader(context).instances(running)) if follows_each else 1
        return times * sum(usd for usd in each if usd < math.inf)

    beside = (running.dag.get_task(each) for each in parallel_tasks if each != running.task_id)
    needs = {task.task_id: wanted(LaterTask(context, task, cache), lambda charge: charge.most) for task in beside}
    # A job in the same mapped group is downstream too, but has its share as a parallel task.
    later = [task for task in running.get_flat_relatives(upstream=False) if task.task_id not in parallel_tasks]
    return Others(
        parallel_tasks,
        {task_id: usd for task_id, usd in needs.items() if usd < math.inf},
        sum(to_start(task) for task in later if is_kind(task, TaskKind.JOB)),
    )


def forecast(other: LaterTask, model: Any, *, price_only: bool = False) -> Charge | None:
    operator, fields = other.task.operator_class, other.task.template_fields
    technique = EVALUATION if is_kind(other.task, TaskKind.EVALUATION) else getattr(operator, "technique", None)
    if not technique and "instance_type" not in fields:
        return None  # Its request is a document of the user's.
    given, sized = {"model": model} | {name: value_of(other, name) for name in PRICE_ARGUMENTS}, False
    if not price_only:
        with suppress(NotKnownYet):
            given, sized = given | {name: value_of(other, name) for name in SIZE_ARGUMENTS}, True
    running: Any = other.context["task"]
    job = FutureJob(technique, "agent_env" in fields, given, sized)
    return other.once(repr(job), lambda: job.forecast(other.aws, running.hook.price_list.through(other.aws)))


def caps_of(other: LaterTask) -> Caps:
    max_cost, max_run_cost = (read_cap(name, value_of(other, name)) for name in ("max_cost", "max_run_cost"))
    return Caps(max_cost, max_run_cost)


def _flag(other: LaterTask, name: str) -> bool:
    return rendered.flag(name, value_of(other, name))


def value_of(other: LaterTask, name: str) -> Any:
    """Airflow applies a mapped task's default arguments only when it runs."""
    task = other.task
    if name not in task.template_fields:
        return None
    default = (task.dag.default_args | task.task_group.default_args).get(name) if task.is_mapped else None
    return other.value(name, other.context["task"].render_template(default, other.context))
