"""When an AgentRFT job goes on from the checkpoint of the one before it."""

import pytest

from airflow_agentrft.jobs.submission.record import STATE_KEY, Record
from airflow_agentrft.local.service import Outcome
from tests.support.stepped_airflow import SteppedTask, pausing_clients
from tests.support.tasks import trainer

pytestmark = pytest.mark.usefixtures("unpaced")
USERS_FAULT = "ClientError: the agent answered 500"


@pytest.fixture
def options():
    return {"aws_conn_id": None, "poll_interval": 0.01}


@pytest.fixture
def task(service, monkeypatch, options):
    service.default_outcome = Outcome(hold=True)
    return SteppedTask(monkeypatch, pausing_clients(), lambda: trainer(service, "AgentRFT", **options))


def work(task):
    task.start()
    task.step()


def fail_after_two_steps(task, service, reason):
    work(task)
    job = service.jobs[-1]
    job.step(2)
    job.fail(reason) if reason else job.stop()
    task.poll()
    work(task)
    return task.xcom["job"]["resumable_checkpoint_arn"]


def replace_data(service):
    uri = service.datasets["AgentRFT"]
    service.put(uri, [{"prompt": f"new {n}"} for n in range(200)])


def resumed_from(service):
    return service.jobs[-1].document["ModelPackageConfig"].get("InputModelPackageArn")


@pytest.mark.parametrize("reason", [USERS_FAULT, None], ids=["failed", "stopped"])
def test_resume_can_be_set_after_the_failure(task, service, options, reason):
    checkpoint = fail_after_two_steps(task, service, reason)
    assert f"checkpoint is {checkpoint}. Clear the task to start a new job, or first set resume=True" in str(task.error)
    options["resume"] = "true"

    task.clear(signal_in_time=True)
    work(task)

    assert (len(service.jobs), resumed_from(service)) == (2, checkpoint)


def test_without_resume_a_clear_starts_over_and_says_so(task, service, caplog):
    checkpoint = fail_after_two_steps(task, service, USERS_FAULT)

    task.clear(signal_in_time=True)
    work(task)

    assert (len(service.jobs), resumed_from(service)) == (2, None)
    assert f"from step 1, not from checkpoint {checkpoint}: resume=True is not set" in caplog.text


def test_resume_does_not_apply_to_a_job_that_the_clear_stopped(task, service, options):
    options["resume"] = True
    work(task)
    service.jobs[0].step(2)

    task.kill_trigger(task.clear(signal_in_time=True))
    work(task)

    assert (len(service.jobs), resumed_from(service)) == (2, None)


@pytest.mark.parametrize(
    ("reason", "clear"), [(Outcome.INTERNAL, False), (Outcome.INTERNAL, True), (USERS_FAULT, True)]
)
def test_a_checkpoint_of_other_data_is_never_resumed(task, service, options, caplog, reason, clear):
    options["resume"] = True
    fail_after_two_steps(task, service, reason)
    replace_data(service)

    if clear:
        task.clear(signal_in_time=True)
    work(task)

    assert (len(service.jobs), resumed_from(service)) == (2, None)
    assert "the data or recipe has changed" in caplog.text


def test_a_checkpoint_kept_for_a_refused_job_is_dropped_when_the_data_changes(task, service):
    fail_after_two_steps(task, service, Outcome.INTERNAL)
    service.inject("access_denied", "CreateJob", times=1)
    work(task)
    replace_data(service)

    task.clear(signal_in_time=True)
    work(task)

    assert (len(service.jobs), resumed_from(service)) == (2, None)


@pytest.mark.parametrize("clear", [False, True])
def test_data_that_is_not_read_is_taken_as_unchanged_only_by_a_retry(task, service, options, clear):
    options["check_dataset"] = False
    checkpoint = fail_after_two_steps(task, service, Outcome.INTERNAL)

    if clear:
        task.clear(signal_in_time=True)
    work(task)

    assert (len(service.jobs), resumed_from(service)) == (2, None if clear else checkpoint)


@pytest.mark.parametrize(("mishap", "steps"), [("another failure", 2), ("a refusal to resume", 0)])
def test_a_cap_leaves_out_only_the_steps_that_the_checkpoint_holds(task, service, mishap, steps):
    checkpoint = fail_after_two_steps(task, service, Outcome.INTERNAL)
    if mishap == "another failure":
        work(task)
        service.jobs[-1].fail(Outcome.INTERNAL)
        task.poll()
        work(task)
    else:
        service.client().delete_model_package(ModelPackageName=checkpoint)

    work(task)

    assert resumed_from(service) == (checkpoint if steps else None)
    assert Record.from_json(task.store[STATE_KEY]).charge.steps_before == steps
