"""Two habits of Airflow that show only on a busy machine, and which the job trigger has to outlast."""

import asyncio
import threading
import time

import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime import task_states
from airflow_agentrft.triggers.job import JobTrigger


def trigger_for(job, **options):
    hook = CustomizationHook(None)
    return JobTrigger(aws=hook.settings(), job=hook.get_job(job.arn).outline(), outage_limit=60, **options)


def test_the_job_is_stopped_although_on_kill_runs_out_of_time(local_sagemaker, monkeypatch):
    (job,) = local_sagemaker.add_jobs(1)
    task = TaskInstanceId("dag", "run", "task").to_json()
    trigger = trigger_for(job, poll_interval=1, task=task, owns_job=True)
    answered = threading.Event()
    monkeypatch.setattr(task_states, "read_state", lambda task: answered.wait(60) and "failed")

    async def kill_as_airflow_does():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(trigger.on_kill(), timeout=0.01)
        answered.set()
        await asyncio.to_thread(job.wait, timeout=30)

    asyncio.run(kill_as_airflow_does())
    assert job.status == "Stopped"


@pytest.mark.parametrize(("slot", "outcome"), [(None, "ended"), ({"since": 0, "refused": False}, "turn")])
def test_no_event_overtakes_the_worker_that_deferred(local_sagemaker, slot, outcome):
    (job,) = local_sagemaker.add_jobs(1, finished=True)
    trigger = trigger_for(job, poll_interval=1, slot=slot)
    trigger.trigger_id = 1  # As a triggerer does, and dag.test() does not.

    async def first_event():
        return await anext(trigger.run())

    began = time.monotonic()
    assert asyncio.run(first_event()).payload["outcome"] == outcome
    assert time.monotonic() - began >= 1
