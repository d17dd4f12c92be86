"""Airflow 3.4's loops, and clears that take a task's record with them."""

import math
from dataclasses import replace
from datetime import timedelta
from unittest.mock import AsyncMock
from uuid import uuid4

import pytest
from airflow.sdk import DAG, task_group

from airflow_agentrft import errors
from airflow_agentrft.jobs.clears import TryCounters
from airflow_agentrft.jobs.polling.shared_poller import SharedPoller
from airflow_agentrft.jobs.submission.record import STATE_KEY, Record
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.runtime import task_store
from airflow_agentrft.runtime.compat import HAS_LOOPS
from tests.support.stepped_airflow import SteppedTask, pausing_clients
from tests.support.tasks import trainer

pytestmark = pytest.mark.usefixtures("unpaced")


def deferred(service, monkeypatch, airflow=None, map_index=-1, **options):
    service.default_outcome = Outcome(hold=True, stop_seconds=math.inf)
    task = SteppedTask(
        monkeypatch,
        pausing_clients(),
        lambda: trainer(service, aws_conn_id=None, **options),
        airflow,
        "train",
        map_index,
    )
    work(task)
    return task


def lose_copies(task):
    """Release 0.2 kept none."""
    for key in [key for key in task.airflow.variables if key.startswith(task_store.KEY_PREFIX)]:
        del task.airflow.variables[key]


def work(task):
    task.start()
    task.step()
    if task.trigger and task.trigger["slot"] and not task.trigger["slot"]["refused"]:
        task.poll()
        work(task)


@pytest.mark.skipif(not HAS_LOOPS, reason="Loops came with Airflow 3.4.")
def test_each_iteration_trains_the_model_of_the_one_before(run_dag, service):
    @task_group
    def rounds():
        trainer(service, model="{{ loop.previous or params.base }}")

    with DAG("loop", params={"base": service.model}) as dag:
        rounds.loop(max_iterations=2)

    first, second = run_dag(dag).check().iterations("rounds.train")

    assert second.xcom["job"]["source_model"] == first.output != second.output
    assert [each.store[STATE_KEY]["name"] for each in (first, second)] == [job.name for job in service.jobs]
    assert [job.name.rpartition("-")[0].rpartition("-")[0] for job in service.jobs] == [
        "loop-rounds-train-1",
        "loop-rounds-train-2",
    ]


@pytest.mark.skipif(not HAS_LOOPS, reason="Loops came with Airflow 3.4.")
def test_an_iteration_that_replaces_another_gets_one_new_job(run_dag, service):
    @task_group
    def rounds():
        trainer(service)

    with DAG("loop") as dag:
        rounds.loop(max_iterations=2)

    again = run_dag(dag).check().iteration(1).clear("rounds.__loop_gate").check()

    first, _, replacement = service.jobs
    assert [each.xcom["job"]["name"] for each in again.iterations("rounds.train")] == [first.name, replacement.name]


@pytest.mark.parametrize(
    ("has_copy", "stopping"),
    [(True, False), (False, False), (False, True)],
    ids=["from its copy", "by its tags", "by its tags, already stopping"],
)
@pytest.mark.parametrize("map_index", [-1, 0], ids=["state deleted", "mapped task replaced"])
def test_a_job_whose_record_went_with_a_clear_is_stopped_before_the_next_starts(
    service, monkeypatch, map_index, has_copy, stopping
):
    task = deferred(service, monkeypatch, map_index=map_index, check_dataset=stopping)  # Or else it has no label.
    deferred(service, monkeypatch, task.airflow, map_index=1)
    old, siblings = service.jobs

    task.clear(signal_in_time=False)  # No triggerer cancels the trigger.
    if stopping:
        service.client().stop_training_job(TrainingJobName=old.name)
    if not has_copy:
        lose_copies(task)
    if map_index >= 0:
        task.try_number, task.max_tries, task.region_id = 0, task.retries, uuid4()
    work(task)

    assert task.error is None
    assert (len(service.jobs), task.trigger["job"]["name"]) == (2, old.name)
    old.finish_stopping()
    task.poll()
    work(task)
    assert [job.status for job in service.jobs] == ["Stopped", "InProgress", "InProgress"]
    assert [job["name"] for job in task.store[STATE_KEY]["jobs"]] == [
        old.name,
        service.jobs[2].name,
    ]
    assert siblings.status == "InProgress"


@pytest.mark.parametrize("map_index", [-1, 0], ids=["state deleted", "mapped task replaced"])
def test_a_running_job_without_a_record_is_adopted(service, monkeypatch, map_index):
    task = deferred(service, monkeypatch, map_index=map_index, max_cost=1000)
    (job,) = service.jobs

    task.clear(signal_in_time=False)
    lose_copies(task)
    if map_index >= 0:
        task.try_number, task.max_tries, task.region_id = 0, task.retries, uuid4()
    work(task)
    job.step(2)
    job.complete()
    task.poll()
    work(task)

    assert (task.state, task.output, service.jobs, job.stop_calls) == ("success", job.package_arn, [job], 0)
    assert task.xcom["cost"]["usd"] > 0


@pytest.mark.parametrize("why", ["its data changed", "its trigger is about to stop it"])
def test_a_running_job_without_a_record_is_replaced_if(service, monkeypatch, why):
    rows = service.read(service.datasets["SFT"])
    data = service.put(f"s3://{service.bucket}/rows.jsonl", rows)
    task = deferred(service, monkeypatch, training_dataset=data)
    (old,) = service.jobs

    cancelled = task.clear(signal_in_time=False)
    lose_copies(task)
    if why == "its data changed":
        service.put(data, b"".join(rows.splitlines(keepends=True)[1:]))
    else:
        monkeypatch.setattr(SharedPoller, "stop", AsyncMock())  # The call still waits for its turn.
        task.kill_trigger(cancelled)
    work(task)

    assert (task.error, old.status) == (None, "Stopping")


def test_max_cost_counts_finished_jobs_without_a_record(service, monkeypatch):
    task = deferred(service, monkeypatch, technique="RLVR", max_cost=100)
    for _ in range(2):
        service.jobs[-1].complete()
        task.poll()
        work(task)
        spent = task.xcom["cost"]["usd"]
        task.clear(signal_in_time=False)
        lose_copies(task)
        work(task)

    cost = task.xcom["cost"]
    assert [job["name"] for job in cost["jobs"]] == [job.name for job in service.jobs]
    assert spent > 0
    assert cost["allowance"] == pytest.approx(100 - spent)


def test_an_agents_checkpoint_is_resumed_without_a_record(service, monkeypatch):
    task = deferred(service, monkeypatch, technique="AgentRFT", resume=True)
    service.jobs[0].step(2)
    service.jobs[0].fail("ClientError: the agent is down")
    task.poll()
    work(task)
    checkpoint = task.xcom["job"]["resumable_checkpoint_arn"]

    task.clear(signal_in_time=False)
    lose_copies(task)
    work(task)

    assert checkpoint
    assert task.xcom["job"]["source_model"] == checkpoint


@pytest.mark.parametrize(
    ("then", "now", "cleared"),
    [("", "new", True), ("old", "new", True), ("old", "old", False), (None, "old", False)],
    ids=["began on 3.3", "iteration replaced", "another task was cleared", "recorded by 0.2"],
)
def test_a_second_try_follows_a_clear_if_its_region_is_new(then, now, cleared):
    earlier = TryCounters(try_number=1, max_tries=2, retries=2, run_clears=0, region=then)

    assert replace(earlier, try_number=2, run_clears=1, region=now).follows_a_clear(earlier) is cleared


def test_airflows_own_timeout_in_the_queue_blames_the_limit_that_passed(service, monkeypatch):
    service.quotas["customization"] = 1
    service.default_outcome = Outcome(hold=True)
    service.add_jobs(1)
    task = deferred(service, monkeypatch, quota_timeout=60, execution_timeout=timedelta(hours=1))

    with pytest.raises(errors.QuotaTimeoutError):
        task.operator.resume_execution("__fail__", {"error": "Trigger timeout"}, task.context())


@pytest.mark.parametrize(
    ("phase", "transition"),
    [
        ("named", Record.done),
        ("done", Record.unwatched),
        ("deferred", lambda record: record.creating(None)),
        ("running", lambda record: record.queued(None, "", None)),
        ("done", lambda record: record.watched(by_trigger=True, deadline=None)),
    ],
)
def test_a_transition_from_the_wrong_phase_is_refused(phase, transition):
    record = Record(name="job", kind="TrainingJob", fingerprint="", generation=0, region="us-west-2", phase=phase)

    with pytest.raises(errors.AgentRFTError, match=f"is in phase '{phase}'"):
        transition(record)
