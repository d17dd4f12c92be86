"""Airflow's side of a task's money: its caps, the tasks that it shares them with, and the XCom `cost`."""

from __future__ import annotations

import logging
from functools import cache
from typing import TYPE_CHECKING, Any

from airflow_agentrft.jobs.cost.accounting import CAVEAT
from airflow_agentrft.jobs.cost.caps import Caps, read_cap
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.cost.task_account import COST_KEY, Spending
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.submit import Submission
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.budget import run_budget
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.task_xcoms import TaskXComs

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.operators.base import JobOperator

log = logging.getLogger(__name__)


def open_spending(context: Context, task: JobOperator, submission: Submission) -> Spending:
    others = dag.tasks if (dag := task.get_dag()) else []
    capped = [each for each in others if _has_run_cap(each)]

    @cache
    def caps() -> Caps:
        max_cost, max_run_cost = read_cap("max_cost", task.max_cost), read_cap("max_run_cost", task.max_run_cost)
        return Caps(max_cost, max_run_cost, _rivals(task, capped) if max_run_cost and others else [])

    budget = run_budget(task.hook, **TaskXComs.of(context["ti"]).to_json())
    counts_for_run = bool(capped) or task.max_run_cost is not None
    return Spending(submission, task.hook.price_list, budget, caps, counts_for_run, task.wait_for_completion)


def push_cost(context: Context, spending: Spending, job: Job | None = None, planned: Charge | None = None) -> None:
    """`job` is the current one, as just seen. Never fails the task: whatever was missed is read at the next look."""
    try:
        if job:
            spending.see(job)
    except Exception as error:
        log.warning("Could not bring the task's cost up to date: %r", error)
    try:
        if planned or spending.submission.record:
            context["ti"].xcom_push(COST_KEY, spending.report(planned))
    except Exception as error:
        log.warning("Could not push the task's cost: %r", error)


def log_cost(spending: Spending) -> None:
    costs = [charge.cost for charge in spending.submission.current.charges if charge.cost]
    for cost in costs:
        note = "It was reused." if cost.reused else cost.unknown or f"The price is {cost.price}."
        log.info("Cost of job %s: %s. %s", cost.name, dollars(cost.usd), note)
    if costs:
        log.info("%s", CAVEAT)


def _has_run_cap(task: upstream.Task) -> bool:
    if not is_kind(task, TaskKind.JOB):
        return False
    given: Any = vars(task)
    if task.is_mapped:  # It takes its default arguments only when it runs.
        expanded, defaults = task.expand_input.value, task.dag.default_args | task.task_group.default_args
        given = defaults | task.partial_kwargs | (expanded if isinstance(expanded, dict) else {})
    return given.get("max_run_cost") is not None


def _rivals(task: JobOperator, capped: list[upstream.Task]) -> list[str]:
    """The tasks that can run beside this one. In a mapped group these include those before and after it."""
    written = upstream.as_written(task)
    in_line = written.get_flat_relative_ids(upstream=True) | written.get_flat_relative_ids(upstream=False)
    group = written.get_closest_mapped_task_group()
    in_group = {each.task_id for each in group.iter_tasks()} if group else set()
    return sorted({task.task_id, *(each.task_id for each in capped)} - (in_line - in_group))
