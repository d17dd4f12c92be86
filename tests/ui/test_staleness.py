"""Old news never passes for live."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG

from airflow_agentrft import AgentRFTOperator, Job, JobSensor, SFTOperator
from airflow_agentrft.jobs.job import TrainingProgress, Transition
from airflow_agentrft.jobs.progress_log import ProgressLog
from airflow_agentrft.testing import Outcome
from tests.ui.reading import until


def stop_the_clock(monkeypatch):
    """The pages print ages and time left, which would otherwise depend on how fast the test runs."""
    now = datetime.now(UTC)
    for module in ("ui.store", "ui.pages", "runtime.task_xcoms"):
        monkeypatch.setattr(f"airflow_agentrft.{module}.datetime", SimpleNamespace(now=lambda _: now))


def at_step(task, step, *, heard_minutes_ago=10):
    """Of 100, and half an hour into training when last heard of."""
    status, heard = task.xcom(), datetime.now(UTC) - timedelta(minutes=heard_minutes_ago)
    status["updated_at"] = heard.isoformat()
    status["job"]["transitions"] = [{"status": "Training", "started_at": (heard - timedelta(minutes=30)).isoformat()}]
    status["job"]["progress"] = {"step": step, "total_steps": 100}
    task.set_xcom(status)


def test_a_view_is_live_only_while_both_the_triggerer_and_sagemaker_answer(client, waiting_task, monkeypatch):
    task, browser = waiting_task(), client()
    at_step(task, 25)
    stop_the_clock(monkeypatch)

    def assert_stale(words):
        text = task.text(browser)
        assert words in text
        assert "(10 min ago)" in text
        assert "Last known step 25" in text
        assert "Time left" not in text
        assert "Last seen in progress Heard 10 min ago" in task.text(browser, "run")

    assert_stale("The triggerer has stopped reporting")
    task.beat(silence=600, lost_contact=True)
    assert_stale("SageMaker does not answer")

    task.beat()
    assert re.search(r"Last heard .* \(0 s ago\).*Time left about 1 h 20 min", task.text(browser))
    assert "25% Heard 0 s ago" in task.text(browser, "run")

    task.beat(silence=600, next_in=-585)
    assert_stale("The triggerer has stopped reporting")


def claimed_by_a_triggerer(task, *, started_minutes_ago, silent_seconds=0):
    from airflow.jobs.job import Job
    from airflow.models import Trigger

    now = datetime.now(UTC)
    with task.row() as (ti, session):
        triggerer, trigger = Job(job_type="TriggererJob", state="running"), Trigger("any.Trigger", {})
        triggerer.start_date = now - timedelta(minutes=started_minutes_ago)
        triggerer.latest_heartbeat = now - timedelta(seconds=silent_seconds)
        session.add_all([triggerer, trigger])
        session.flush()
        trigger.triggerer_id, ti.trigger_id = triggerer.id, trigger.id


def test_a_rare_heartbeat_counts_only_while_the_triggerer_that_wrote_it_lives(client, waiting_task):
    task, browser = waiting_task(), client()
    at_step(task, 25)
    task.beat(silence=300, next_in=5000)
    assert "The triggerer has stopped reporting" in task.text(browser)
    claimed_by_a_triggerer(task, started_minutes_ago=60)
    assert "Time left" in task.text(browser)

    for triggerer, words in [
        ({"started_minutes_ago": 60, "silent_seconds": 60}, "The triggerer has stopped reporting"),
        ({"started_minutes_ago": 1}, "No news of this job yet The triggerer is running"),
    ]:
        claimed_by_a_triggerer(task, **triggerer)
        assert words in task.text(browser)
        assert "Last seen in progress" in task.text(browser, "run")

    task.beat(silence=None, next_in=5000)
    assert "No news of this job yet" in task.text(browser)
    task.beat(next_in=5000)
    assert "Time left" in task.text(browser)


def test_a_task_that_waits_for_a_worker_shows_no_running_job(client, waiting_task):
    task = waiting_task()
    at_step(task, 25, heard_minutes_ago=0)

    def assert_stale(words):
        assert words in task.text(client())
        assert "Time left" not in task.text(client())
        assert "Last seen in progress" in task.text(client(), "run")

    task.set_state("scheduled", next_method="execute_complete")
    assert_stale("The task needs a free worker")

    # The triggerer was away while the job ended, so the last heartbeat is long overdue when a worker takes over.
    at_step(task, 25)
    task.set_state("running")
    assert_stale("A worker is reading the job's status")

    # On Airflow 3.4 the clear starts a try with no XComs, so this is read from the try before.
    task.clear()
    task.set_state("scheduled", next_method=None)
    assert_stale("This is from an earlier try The task waits to run again")


def test_a_job_that_its_task_stopped_is_not_said_to_run_on(client, waiting_task):
    task = waiting_task()
    status = task.xcom()
    training = {"status": "Training", "started_at": status["updated_at"], "message": "Training in progress"}
    task.set_xcom(status | {"job": status["job"] | {"transitions": [training]}})
    assert all(words in task.text(client()) for words in ("Not yet billed", "Training in progress"))

    task.set_state("failed")
    assert "may still run" in task.text(client())
    with task.as_its_trigger() as xcoms:
        xcoms.note_dropped(task.job.name)
    assert "SageMaker accepted the stop" in task.text(client())
    assert "may still run" not in task.text(client())
    assert all(words in task.text(client(), "run") for words in ("Stopped by its task", "Jobs ended 1 of 1"))
    assert "Training, until it was stopped" in task.text(client())
    for route in ("task", "run"):
        text = task.text(client(), route)
        assert "Cost Unknown" in text
        assert not re.search("Not yet billed|in progress", text)


def test_a_starter_that_left_shows_what_the_sensor_saw(client, run_dag, local_sagemaker, arguments, task_at):
    local_sagemaker.script(Outcome(hold=True, steps=3))
    with DAG("panel") as dag:
        start = SFTOperator(task_id="start", **arguments("SFT", wait_for_completion=False))
        # The job ends only after the starter has left, however slow the machine is.
        finish = PythonOperator(task_id="finish", python_callable=lambda: local_sagemaker.jobs[0].complete())
        start >> finish >> JobSensor(task_id="wait", job=start.output["job_arn"], poke_interval=0.05)
    task = task_at("panel", run_dag(dag).check().run_id, "start")
    assert task.xcom()["job"]["status"] == "InProgress"
    assert "start SFT Success Completed" in task.text(client(), "run")
    assert "wait has later news: completed" in task.text(client())


def test_a_task_that_failed_for_want_of_a_model_says_so(client, run_dag, local_sagemaker, arguments, task_at):
    local_sagemaker.script(Outcome(package=False))
    with DAG("panel") as dag:
        SFTOperator(task_id="train", **arguments("SFT"))
    task = task_at("panel", run_dag(dag).run_id, "train")
    for route in ("task", "run"):
        assert "Completed with no model" in task.text(client(), route)
        assert "completed but made no model package" in task.text(client(), route)

    status = task.xcom()
    task.set_xcom(status | {"job": status["job"] | {"status": "Stopped"}, "stop_reason": "a limit"})
    assert "Stopped before it had a model a limit" in task.text(client())


def test_a_metric_that_turned_nan_is_shown_as_nan(client, run_dag, local_sagemaker_with_mlflow, arguments, task_at):
    local_sagemaker_with_mlflow.script(Outcome(metrics={"rollout/reward/mean": [0.25, 0.5, math.nan]}))
    with DAG("panel") as dag:
        AgentRFTOperator(task_id="train", **arguments("AgentRFT"))
    task = task_at("panel", run_dag(dag).check().run_id, "train")
    assert "Training may have diverged" in task.text(client())
    assert "rollout/reward/mean NaN" in task.text(client())
    assert "NaN rollout/reward/mean" in task.text(client(), "run")


def test_an_mlflow_outage_is_named_and_erases_nothing(client, run_dag, local_sagemaker_with_mlflow, arguments, task_at):
    service = local_sagemaker_with_mlflow
    service.script(Outcome(hold=True, steps=10, metrics={"rollout/reward/mean": [0.25, 0.5, 0.75]}))
    with DAG("panel") as dag:
        AgentRFTOperator(task_id="train", **arguments("AgentRFT"))

    def lose_mlflow_midway():
        job = service.wait_for_job(timeout=300)
        try:
            task = task_at("panel", job.tags["airflow:run-id"], "train")
            until(task.xcom)
            job.step(2)
            until(lambda: len(task.xcom()["curves"].get("rollout/reward/mean", ())) == 2)
            service.inject("access_denied", service="mlflow")
            job.step(1)
            until(lambda: task.xcom()["curves_stale"])
            return task
        finally:
            job.complete()

    with ThreadPoolExecutor() as pool:
        watching = pool.submit(lose_mlflow_midway)
        run_dag(dag).check()
    task = watching.result()
    assert "MLflow could not be read The curves end where it last answered" in task.text(client())
    assert "step 1: 0.25 step 2: 0.5" in task.text(client())
    assert "MLflow did not answer" in task.text(client(), "run")

    task.set_xcom(task.xcom() | {"curves": {}})
    assert "What the job has logged is unknown" in task.text(client())
    assert "No curves" not in task.text(client())


def test_a_resumed_job_keeps_its_chain_and_lists_the_one_before(
    client, run_dag, local_sagemaker, arguments, task_at, monkeypatch
):
    local_sagemaker.script(Outcome(failure=Outcome.INTERNAL, at_step=20, steps=24), Outcome(steps=24), kind="AgentRFT")
    with DAG("panel") as dag:
        sft = SFTOperator(task_id="sft", **arguments("SFT"))
        AgentRFTOperator(task_id="rft", retries=1, **arguments("AgentRFT", model=sft.output))
    task = task_at("panel", run_dag(dag).check().run_id, "rft")
    _, first, _ = local_sagemaker.jobs

    assert 'id="row/rft/-1" data-depth="1"' in client().get(task.url("run")).text
    assert "Jobs ended 3 of 3" in task.text(client(), "run")
    for route in ("task", "run"):
        assert f"Failed at step 20: {Outcome.INTERNAL}" in task.text(client(), route)
    assert f"Try 1 {first.name}" in task.text(client())

    status = task.xcom()
    task.set_xcom(status | {"job": status["job"] | {"status": "InProgress", "ended_at": None}})
    task.set_state("deferred")
    at_step(task, 40, heard_minutes_ago=0)
    stop_the_clock(monkeypatch)
    assert "Time left about 1 h 30 min" in task.text(client())


def test_the_log_times_a_resumed_job_by_the_steps_that_it_saw():
    now = datetime.now(UTC)
    job = Job("job", "AgentRFT", "arn", "InProgress", transitions=(Transition("Training", now),), resumed=True)
    log = ProgressLog(job)
    lines = [
        log.news(replace(job, progress=TrainingProgress(step, 100)), now + timedelta(minutes=minutes))
        for step, minutes in [(61, 1), (71, 11)]
    ]
    assert lines == [["job: step 61 of 100 (61%)"], ["job: step 71 of 100 (71%), about 29 min left"]]
