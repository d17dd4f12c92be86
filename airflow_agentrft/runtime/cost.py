"""Connects `jobs/cost/` to Airflow: a task's caps, the run's Variables and task states, and the XCom `cost`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import Variable

from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.cost.accounting import COST_KEY, JobCost
from airflow_agentrft.jobs.cost.caps import Caps, read_cap
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.run_budget import Others, RunBudget
from airflow_agentrft.jobs.cost.task_account import ChargeStore, TaskAccount, job_costs
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.record import STATE_KEY, Record
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.compat import task_sdk
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.other_jobs import others_of
from airflow_agentrft.runtime.task_store import stored_in_run
from airflow_agentrft.stopping import Point

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)


def open_account(context: Context, task: upstream.Task, store: ChargeStore) -> TaskAccount:
    """`task` is the job operator that is running."""
    dag_tasks = dag.tasks if (dag := task.get_dag()) else []
    capped = [each for each in dag_tasks if _has_run_cap(each)]

    @cache
    def caps() -> Caps:
        max_cost, max_run_cost = read_cap("max_cost", task.max_cost), read_cap("max_run_cost", task.max_run_cost)
        return Caps(max_cost, max_run_cost, Others(_parallel_tasks(task, capped) if max_run_cost and dag_tasks else []))

    @cache
    def others() -> Others:
        known = caps().others
        return others_of(context, known.parallel_tasks) if dag_tasks else known

    job_tasks = [each.task_id for each in dag_tasks if is_kind(each, TaskKind.JOB)]
    budget = replace(run_budget(task.hook, task_sdk.identify(context["ti"])), job_tasks=job_tasks)
    run_is_capped = bool(capped) or task.max_run_cost is not None
    unwatched = "" if task.wait_for_completion else "With wait_for_completion=False nothing would stop it."
    return TaskAccount(store, task.hook.price_list, budget, caps, run_is_capped, unwatched, others)


def run_budget(hook: CustomizationHook, task: TaskInstanceId) -> RunBudget:
    @cache
    def hook_for(aws_conn_id: str | None, region: str) -> CustomizationHook:
        settings = hook.settings() | {"aws_conn_id": aws_conn_id, "region_name": region}
        return hook if settings == hook.settings() else CustomizationHook.from_settings(settings)

    def look_up(charge: Charge) -> tuple[Charge, Job | None]:
        """Through the connection and in the region that the job was created with."""
        its_hook = hook_for(charge.aws_conn_id, charge.region)
        job = JobClient(its_hook.client).find(charge.name, charge.kind)
        return (charge.updated(job, its_hook.price_list) if job else charge), job

    states = partial(task_sdk.latest_states, task.dag_id, task.run_id)
    return RunBudget(Variable, task, states, look_up)


def push_cost(
    context: Context,
    account: TaskAccount,
    job: Job | None = None,
    planned: Charge | None = None,
    logged: Sequence[Point] = (),
) -> None:
    """Write the XCom `cost`, after recording `job` if given. It never fails the task: the next call catches up."""
    try:
        if job:
            account.update(job, logged)
    except Exception as error:
        log.warning("Could not bring the task's cost up to date: %r", error)
    try:
        if cost := account.cost(planned):
            context["ti"].xcom_push(COST_KEY, cost.to_json())
    except Exception as error:
        log.warning("Could not push the task's cost: %r", error)


def recorded_costs(context: Context) -> dict[str, list[JobCost]]:
    """The jobs of each task instance of the run, by its label. Unlike the XCom `cost`, this survives a clear."""
    records = {label: Record.from_json(stored) for label, stored in stored_in_run(context, STATE_KEY).items()}
    return {label: costs for label, record in records.items() if (costs := job_costs(record))}


def _has_run_cap(task: upstream.Task) -> bool:
    if not is_kind(task, TaskKind.JOB):
        return False
    given: Any = vars(task)
    if task.is_mapped:  # Airflow applies a mapped task's default arguments only when it runs.
        expanded, defaults = task.expand_input.value, task.dag.default_args | task.task_group.default_args
        given = defaults | task.partial_kwargs
        if any(
            isinstance(each, dict) and "max_run_cost" in each
            for each in (expanded if isinstance(expanded, list) else [expanded])
        ):
            return True
    return given.get("max_run_cost") is not None


def _parallel_tasks(task: upstream.Task, capped: list[upstream.Task]) -> list[str]:
    """The ids of the capped tasks that can run at the same time as this one.

    In a mapped group that includes its upstream and downstream tasks, which may be running for another map index.
    """
    written = upstream.as_written(task)
    in_sequence = written.get_flat_relative_ids(upstream=True) | written.get_flat_relative_ids(upstream=False)
    group = written.get_closest_mapped_task_group()
    in_group = {each.task_id for each in group.iter_tasks()} if group else set()
    return sorted({task.task_id, *(each.task_id for each in capped)} - (in_sequence - in_group))
