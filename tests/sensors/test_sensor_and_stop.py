"""`JobSensor` in its three modes, and `StopJobOperator`."""

import pytest
from airflow.sdk import DAG, task

from airflow_agentrft import JobSensor, SFTOperator, StopJobOperator, errors
from airflow_agentrft.local.service import Outcome
from tests.support.tasks import arguments, both_apis, once_watched, started, trainer

pytestmark = pytest.mark.usefixtures("unpaced")

MODES = {"deferred": {}, "poke": {"deferrable": False}, "reschedule": {"mode": "reschedule"}}
all_modes = pytest.mark.parametrize("mode", MODES)


def sensing(job, mode, **options):
    with DAG("sense") as dag:
        JobSensor(task_id="sense", job=job, poke_interval=0.05, **MODES[mode], **options)
    return dag


@both_apis
@all_modes
def test_the_sensor_returns_the_package(run_dag, service, technique, mode):
    job = started(service, technique)
    once_watched(service, lambda job: job.complete())

    result = run_dag(sensing(job.arn, mode)).check()["sense"]

    assert result.output == result.xcom["output_model_package_arn"] == job.package_arn
    assert (result.xcom["job"]["status"], bool(result.deferrals)) == ("Completed", mode == "deferred")


@all_modes
@pytest.mark.parametrize(("soft_fail", "state"), [(False, "failed"), (True, "skipped")])
@pytest.mark.parametrize("end", ["capacity", "stopped", "timeout"])
def test_other_ends_are_the_same_in_every_mode(run_dag, service, mode, soft_fail, state, end):
    job = started(service)
    if end != "timeout":
        once_watched(service, lambda job: job.stop() if end == "stopped" else job.fail(Outcome.CAPACITY, package=True))
    timeout = 0.3 if end == "timeout" else 600

    result = run_dag(sensing(job.arn, mode, soft_fail=soft_fail, retries=2, timeout=timeout))["sense"]

    assert (result.state, result.tries, result.output, job.stop_calls) == (state, 1, None, 0)
    assert "output_model_package_arn" not in result.xcom


@pytest.mark.parametrize("mode", ["deferred", "poke"])
@pytest.mark.parametrize("fault", ["access_denied", "invalid_key", "expired_token"])
def test_lost_access_fails_the_sensor_in_spite_of_soft_fail(run_in_memory, service, monkeypatch, mode, fault):
    monkeypatch.setattr("airflow_agentrft.sensors.job.RETRY_SECONDS", 0.1)
    monkeypatch.setattr("airflow_agentrft.jobs.polling.watched_job._LOST_ACCESS_LIMIT", 0.2)
    job = started(service)
    service.after("Describe*", lambda _: service.inject(fault, "*"), times=1)

    result = run_in_memory(sensing(job.arn, mode, soft_fail=True, timeout=7 * 86400))["sense"]

    assert (result.state, bool(result.deferrals), job.stop_calls) == ("failed", mode == "deferred", 0)
    assert isinstance(result.error, errors.LostContactError)


@pytest.mark.parametrize(("leniency", "state"), [("soft_fail", "failed"), ("never_fail", "skipped")])
def test_a_timeout_does_not_hide_lost_access(run_in_memory, service, leniency, state):
    job = started(service)
    service.after("Describe*", lambda _: service.inject("access_denied", "*"), times=1)

    assert run_in_memory(sensing(job.arn, "deferred", timeout=0.001, **{leniency: True})).states == {"sense": state}


def test_a_poking_sensor_takes_up_a_rotated_key(run_in_memory, service, monkeypatch):
    def rotate(_):
        monkeypatch.setenv("AIRFLOW_CONN_TEAM", "aws://NEW:secret@")
        service.inject("invalid_key", "*", access_key="OLD")
        job.complete()

    job = started(service)
    monkeypatch.setenv("AIRFLOW_CONN_TEAM", "aws://OLD:secret@")
    service.after("Describe*", rotate, times=1)

    assert run_in_memory(sensing(job.arn, "poke", aws_conn_id="team")).check()["sense"].output == job.package_arn


def test_a_mapped_starter_feeds_a_mapped_sensor(run_dag, service):
    service.quotas["customization"] = 2
    with DAG("many") as dag:
        starter = SFTOperator.partial(**arguments(service, "SFT", wait_for_completion=False, deferrable=False))
        starts = starter.expand(base_job_name=["first", "second"])
        JobSensor.partial(task_id="sense", poke_interval=0.05).expand(job=starts.output)

    packages = [each.output for each in run_dag(dag).check().mapped("sense")]

    assert packages == [service.wait_for_job(name).package_arn for name in ("first", "second")]
    assert None not in packages


def test_a_missing_job_fails_the_sensor_at_once(run_in_memory, service):
    result = run_in_memory(sensing("nobody", "deferred", retries=2))["sense"]

    assert (result.state, result.tries) == ("failed", 1)
    assert isinstance(result.error, errors.JobNotFoundError)


@both_apis
def test_a_sensor_picks_up_a_job_that_was_not_waited_for(run_in_memory, service, technique):
    with DAG("later") as dag:
        train = trainer(service, technique, wait_for_completion=False)
        JobSensor(task_id="sense", job=train.output["job_arn"], poke_interval=0.05)

    assert [run_in_memory(dag).check()["sense"].output] == [job.package_arn for job in service.jobs]


@both_apis
def test_a_teardown_stops_the_job_after_a_failure(run_dag, service, technique):
    service.default_outcome = Outcome(hold=True)
    with DAG("tidy") as dag:
        train = trainer(service, technique, wait_for_completion=False)
        stop = StopJobOperator(task_id="stop", job="{{ ti.xcom_pull('train', key='job_arn') }}")
        train >> task(lambda: 1 / 0, task_id="breaks")() >> stop.as_teardown()

    assert run_dag(dag).states == {"train": "success", "breaks": "failed", "stop": "success"}
    assert [job.status for job in service.jobs] == ["Stopped"]


@pytest.mark.parametrize("job", ["{{ ti.xcom_pull('absent', key='job_arn') }}", "nobody", "ended"])
def test_with_nothing_to_stop_the_task_succeeds(run_in_memory, service, job):
    started(service, name="ended").complete()
    with DAG("tidy") as dag:
        StopJobOperator(task_id="stop", job=job)

    run_in_memory(dag).check()

    assert service.calls_to("Stop*") == []


def test_silent_fail_does_not_poke_on_after_the_job_has_failed(run_in_memory, service):
    job = started(service)
    job.fail("ClientError: bad rows")

    result = run_in_memory(sensing(job.arn, "poke", silent_fail=True, retries=2, timeout=2))["sense"]

    assert (type(result.error), result.tries) == (errors.JobFailedError, 1)
