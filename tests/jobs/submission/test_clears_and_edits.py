"""A job is stopped when its task lets go of it, and only then."""

import pytest
from airflow.sdk import DAG

from airflow_agentrft import errors
from airflow_agentrft.jobs.submission import quota
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.runtime.compat.dag_test import register
from tests.support.stepped_airflow import SteppedTask, pausing_clients
from tests.support.tasks import one_task, trainer

pytestmark = pytest.mark.usefixtures("unpaced")


@pytest.fixture
def options():
    return {"aws_conn_id": None, "poll_interval": 0.01}


@pytest.fixture
def task(service, monkeypatch, options):
    service.default_outcome = Outcome(hold=True)
    return SteppedTask(monkeypatch, pausing_clients(), lambda: trainer(service, **options))


def work(task):
    task.start()
    task.step()


def statuses(service):
    return [job.status for job in service.jobs]


def lose_contact(task, service):
    outage = service.inject("unavailable")
    task.poll(outage_limit=0)
    outage.clear()


@pytest.mark.parametrize(
    "typo",
    [
        {"hyperparameters": {"learning_rate": "0,0001"}},
        {"training_dataset": "s3://local-sagemaker/nothing.jsonl"},
        {"model_package_group": "no-such-group"},
    ],
    ids=lambda typo: next(iter(typo)),
)
def test_a_retry_with_a_typo_leaves_the_job_to_be_adopted(task, service, options, typo):
    work(task)
    task.trigger = None
    options |= typo
    work(task)
    assert isinstance(task.error, errors.InvalidInputError)
    assert f"{service.jobs[0].name} from an earlier try still runs" in str(task.error)

    del options[next(iter(typo))]
    task.clear(signal_in_time=True)
    work(task)

    assert (task.state, statuses(service)) == ("deferred", ["InProgress"])


@pytest.mark.parametrize("state", ["scheduled", "queued"])
def test_a_cleared_task_that_waits_for_a_slot_stops_its_job_at_once(task, service, state):
    work(task)
    cancelled = task.clear(signal_in_time=True)
    task.state = state

    task.kill_trigger(cancelled)

    assert statuses(service) == ["Stopped"]


def test_a_second_copy_of_a_trigger_that_lost_contact_stops_nothing(task, service):
    work(task)
    copy = task.trigger
    lose_contact(task, service)
    assert task.state == "scheduled"

    task.kill_trigger(copy)

    assert statuses(service) == ["InProgress"]


@pytest.mark.parametrize("effects", [0, 10_000], ids=["before its job", "with its job"])
def test_a_run_made_again_does_not_keep_the_deleted_runs_job_alive(task, service, effects):
    work(task)
    cancelled = task.delete_and_make_again()
    task.start()
    task.step(effects)

    task.kill_trigger(cancelled)
    task.step()

    assert statuses(service) == ["Stopped", "InProgress"]


def test_a_clear_is_noticed_although_retries_was_lowered(run_dag, service):
    with DAG("one") as dag:
        sft = trainer(service, retries=2)
    first = run_dag(dag).check()
    sft.retries = 1
    register([dag])

    again = first.clear("train").check()

    assert [first["train"].output, again["train"].output] == [job.package_arn for job in service.jobs]


def test_a_clear_of_another_task_does_not_make_a_retry_a_clear(task, service):
    work(task)
    task.trigger = None
    task.airflow.run_clears += 1

    work(task)

    assert (task.try_number, statuses(service)) == (2, ["InProgress"])


@pytest.mark.parametrize(
    ("refusal", "hopeless"),
    [
        ("The account-level service limit 'ml.p4d.24xlarge for training job usage' is 0 Instances.", True),
        ("service limit 'x' is 1 Instances, with current utilization of 0 and a request delta of 2 Instances.", True),
        ("service limit 'x' is 2 Instances, with current utilization of 1 and a request delta of 2 Instances.", False),
        ("service limit 'x' is 10 Jobs, with current utilization of 10 Jobs and a request delta of 1 Jobs.", False),
        ("Too many jobs.", False),
    ],
)
def test_a_refusal_can_show_that_waiting_is_pointless(refusal, hopeless):
    assert quota.can_never_fit(refusal) is hopeless


def test_a_quota_of_zero_is_not_waited_for_while_another_job_runs(task, service):
    service.add_jobs(1)
    service.quotas["customization"] = 0

    work(task)

    assert isinstance(task.error, errors.NoQuotaError)
    assert "is 0 Jobs" in str(task.error)


def test_a_quota_timeout_keeps_the_words_of_the_refusal(task, service, options):
    service.add_jobs(1)
    service.quotas["customization"] = 1
    options["quota_timeout"] = 60
    work(task)
    task.airflow.clock_ahead = 61
    task.poll()

    work(task)

    assert isinstance(task.error, errors.QuotaTimeoutError)
    assert "is 1 Jobs, with current utilization of 1" in str(task.error)


@pytest.mark.parametrize("retries", [0, 1])
def test_a_task_without_retries_says_what_it_risks(run_dag, service, retries):
    log = run_dag(one_task(service, retries=retries)).check()["train"].log

    assert ("This task has no retries" in log) is (retries == 0)
