"""Connects a run's budget to Airflow's Variables, task states and connections."""

from __future__ import annotations

from functools import cache, partial

from airflow.sdk import Variable

from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.run_budget import Refresh, RunBudget
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.runtime import task_states


def _refresher(hook: CustomizationHook) -> Refresh:
    """Each job is read through the connection and in the region that it was created with."""

    @cache
    def hook_for(aws_conn_id: str | None, region: str) -> CustomizationHook:
        place = {"aws_conn_id": aws_conn_id, "region_name": region}
        settings = hook.settings()
        return hook if settings | place == settings else CustomizationHook.from_settings(settings | place)

    def refresh(charge: Charge) -> tuple[Charge, Job | None]:
        its_hook = hook_for(charge.aws_conn_id, charge.region)
        job = JobClient(its_hook.client).find(charge.name, charge.kind)
        return (charge.seen(job, its_hook.price_list) if job else charge), job

    return refresh


def run_budget(hook: CustomizationHook, dag_id: str, run_id: str, task_id: str, map_index: int) -> RunBudget:
    states = partial(task_states.read_states, dag_id, run_id)
    return RunBudget(Variable, dag_id, run_id, (task_id, map_index), states, _refresher(hook))
