"""Retries, clears, timeouts, outages and quotas, through Airflow. Kills and crashes are in the state machine."""

import json
import signal
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_agentrft import errors
from airflow_agentrft.local.service import Outcome
from tests.support.tasks import both_apis, both_ways, once_watched, one_task

pytestmark = pytest.mark.usefixtures("unpaced")

NO_BOTOCORE_RETRIES = {"retries": {"total_max_attempts": 1}}
QUOTA = {"SFT": ("customization", "L-92BDBBEF"), "AgentRFT": ("AgentRFT", "L-A9CEE0B1")}


@both_apis
@pytest.mark.parametrize("quota", [1, 5])
def test_a_lost_create_reply_makes_one_job(run_in_memory, service, technique, quota):
    service.default_outcome = Outcome(hold=True)
    service.quotas[QUOTA[technique][0]] = quota
    service.inject("lost_reply", "Create*Job", times=1)
    once_watched(service, lambda job: job.complete())

    result = run_in_memory(one_task(service, technique)).check()["train"]

    assert [job.package_arn for job in service.jobs] == [result.output]


@both_apis
@both_ways
def test_a_capacity_failure_is_retried_with_a_new_job(run_dag, service, technique, deferrable):
    service.script(Outcome(failure=Outcome.CAPACITY))

    result = run_dag(one_task(service, technique, retries=1, deferrable=deferrable)).check()["train"]

    assert [job.status for job in service.jobs] == ["Failed", "Completed"]
    assert result.output == service.jobs[1].package_arn
    assert isinstance(result.errors[0], errors.JobInfrastructureError)


def test_an_agent_retry_continues_from_its_checkpoint(run_dag, service):
    service.script(Outcome(failure=Outcome.INTERNAL, at_step=2, steps=4), Outcome(failure=Outcome.CAPACITY))

    run_dag(one_task(service, "AgentRFT", retries=2)).check()

    assert [job.resumes for job in service.jobs] == [False, True, True]


def test_an_agent_retry_without_a_checkpoint_says_that_it_starts_over(run_dag, service):
    service.script(Outcome(failure=Outcome.INTERNAL, at_step=2, steps=4, report_checkpoints=False))

    result = run_dag(one_task(service, "AgentRFT", retries=1)).check()["train"]

    assert "starts over" in result.log
    assert not service.jobs[1].resumes


@both_apis
@both_ways
@pytest.mark.parametrize(
    ("end", "error", "words"),
    [
        (lambda job: job.stop(), errors.JobStoppedError, "from outside"),
        (lambda job: job.exceed_runtime(), errors.JobStoppedError, "runtime cap"),
        (lambda job: job.complete(package=False), errors.JobFailedError, "no model package"),
        (lambda job: job.fail("Something new"), errors.JobFailedError, "Something new"),
    ],
    ids=["stopped", "capped", "empty", "unknown"],
)
def test_other_ends_fail_without_retries(run_in_memory, service, technique, deferrable, end, error, words):
    service.default_outcome = Outcome(hold=True)
    once_watched(service, lambda job: (job.step(2), end(job)))

    result = run_in_memory(one_task(service, technique, retries=2, deferrable=deferrable))["train"]

    assert (result.state, result.tries, len(service.jobs), result.output) == ("failed", 1, 1, None)
    assert isinstance(result.error, error)
    assert words in str(result.error)


@both_apis
def test_a_refused_request_fails_without_retries(run_in_memory, service, technique):
    service.inject("access_denied", "Create*Job")

    result = run_in_memory(one_task(service, technique, retries=2))["train"]

    assert (result.state, result.tries, service.jobs) == ("failed", 1, [])
    assert isinstance(result.error, errors.RequestRefusedError)


@both_apis
def test_clearing_a_success_makes_exactly_one_new_job(run_dag, service, technique):
    again = run_dag(one_task(service, technique, retries=1)).check().clear("train").check()

    assert len(service.jobs) == 2
    assert again["train"].output == service.jobs[1].package_arn


@both_apis
def test_a_clear_stops_the_old_job_and_waits_until_it_has_ended(run_dag, service, technique):
    service.default_outcome = Outcome(hold=True, stop_seconds=0.3)
    first = run_dag(one_task(service, technique, wait_for_completion=False)).check()
    at_create = []
    service.before("Create*Job", lambda _: at_create.append(service.jobs[0].status))

    first.clear("train").check()

    assert at_create == ["Stopped"]
    assert [job.status for job in service.jobs] == ["Stopped", "InProgress"]


@both_apis
@both_ways
def test_after_lost_contact_a_clear_adopts_the_job(run_dag, service, monkeypatch, technique, deferrable):
    monkeypatch.setenv("AIRFLOW__AGENTRFT__OUTAGE_LIMIT", "0.3")
    service.default_outcome = Outcome(hold=True)
    outages = []
    once_watched(service, lambda _: outages.append(service.inject("unavailable")))
    first = run_dag(one_task(service, technique, deferrable=deferrable))
    assert isinstance(first["train"].error, errors.LostContactError)
    assert "may still be running" in str(first["train"].error)

    outages[0].clear()
    once_watched(service, lambda job: job.complete())

    assert [first.clear("train").check()["train"].output] == [job.package_arn for job in service.jobs]


@both_apis
@pytest.mark.parametrize("fault", ["throttle", "server_error", "unavailable", "drop", "expired_token", "malformed"])
def test_polling_goes_on_through_faults(run_in_memory, service, technique, fault):
    service.default_outcome = Outcome(hold=True)
    faults = []
    once_watched(service, lambda job: (faults.append(service.inject(fault, "Describe*Job", times=4)), job.complete()))

    result = run_in_memory(one_task(service, technique, poll_interval=0.01)).check()["train"]

    assert (result.tries, faults[0].hits, result.output) == (1, 4, service.jobs[0].package_arn)


@both_apis
def test_submission_goes_on_through_faults(run_in_memory, service, technique):
    faults = [service.inject("unavailable", name, times=1) for name in ("DescribeHubContent", "Create*Job")]

    run_in_memory(one_task(service, technique, botocore_config=NO_BOTOCORE_RETRIES)).check()

    assert ([fault.hits for fault in faults], len(service.jobs)) == ([1, 1], 1)


@both_apis
@both_ways
def test_execution_timeout_stops_the_job_and_a_retry_starts_anew(run_dag, service, monkeypatch, technique, deferrable):
    service.script(Outcome(hold=True))
    if deferrable:  # For the first try's trigger, the hour has passed.
        late = SimpleNamespace(
            time=lambda: time.time() + (0 if service.jobs[0].stop_calls else 3600), monotonic=time.monotonic
        )
        monkeypatch.setattr("airflow_agentrft.triggers.job.time", late)
    else:  # Airflow's own alarm goes off early.
        once_watched(service, lambda _: signal.setitimer(signal.ITIMER_REAL, 0.001))
    dag = one_task(service, technique, deferrable=deferrable, retries=1, execution_timeout=timedelta(hours=1))

    result = run_dag(dag).check()["train"]

    assert isinstance(result.errors[0], AirflowTaskTimeout)
    assert [job.status for job in service.jobs] == ["Stopped", "Completed"]


@both_apis
@both_ways
def test_a_full_quota_is_waited_out_without_a_retry(run_dag, service, technique, deferrable):
    service.quotas[QUOTA[technique][0]] = 1
    [other] = service.add_jobs(1, technique)

    def free_the_slot_once_the_task_waits(_):
        if service.calls_to("Create*Job") and other.running:
            other.complete()

    service.after("List*Jobs", free_the_slot_once_the_task_waits)

    result = run_dag(one_task(service, technique, deferrable=deferrable)).check()["train"]

    assert (result.tries, result.output) == (1, service.jobs[1].package_arn)
    assert any(deferral["kwargs"]["slot"] for deferral in result.deferrals) == deferrable
    assert len(service.calls_to("DescribeHubContent")) == 1


@pytest.mark.parametrize(("copies", "message"), [(0, "s3://acme/sft.jsonl"), (200, "max_cost"), (2, None)])
def test_data_that_changes_in_the_queue_is_checked_again(run_in_memory, service, monkeypatch, copies, message):
    monkeypatch.setenv("AIRFLOW__AGENTRFT__PRICES", '{"SFT/*": {"million_tokens": 100}}')
    rows = service.read(service.datasets["SFT"])
    data = service.put("s3://acme/sft.jsonl", rows)
    service.quotas["customization"] = 1
    [other] = service.add_jobs(1, "SFT")

    def overwrite_once_the_task_waits(_):
        if service.calls_to("Create*Job") and other.running:
            service.put(data, rows * copies or b"not rows")
            other.complete()

    service.after("List*Jobs", overwrite_once_the_task_waits)

    result = run_in_memory(one_task(service, "SFT", training_dataset=data, max_cost=50))["train"]

    assert (result.state, len(service.jobs)) == (("failed", 1) if message else ("success", 2))
    assert (message or "None") in str(result.error)


@both_apis
def test_quota_timeout_ends_the_wait(run_in_memory, service, technique):
    service.quotas[QUOTA[technique][0]] = 1
    service.add_jobs(1, technique)

    result = run_in_memory(one_task(service, technique, quota_timeout=0.5))["train"]

    assert isinstance(result.error, errors.QuotaTimeoutError)
    assert len(service.jobs) == 1


@both_apis
def test_a_quota_of_zero_fails_soon_and_names_its_code(run_in_memory, service, technique):
    name, code = QUOTA[technique]
    service.quotas[name] = 0
    service.add_jobs(1, "Training")  # Runs on another quota.

    result = run_in_memory(one_task(service, technique, retries=3))["train"]

    assert (result.state, result.tries) == ("failed", 1)
    assert isinstance(result.error, errors.NoQuotaError)
    assert code in str(result.error)


def test_the_connection_and_its_settings_survive_deferral(run_dag, service):
    service.default_outcome = Outcome(hold=True)
    once_watched(service, lambda job: job.complete())
    connections = {"team": {"conn_type": "aws", "login": "AKIATEAM", "password": "team-secret"}}
    settings = {
        "aws_conn_id": "team",
        "region_name": "us-west-2",
        "verify": False,
        "botocore_config": {"read_timeout": 7},
    }

    result = run_dag(one_task(service, **settings), connections=connections).check()["train"]

    [deferral] = result.deferrals
    assert deferral["kwargs"]["aws"] == settings
    assert {call.access_key for call in service.calls_to("*")} == {"AKIATEAM"}
    assert "team-secret" not in json.dumps([deferral, result.xcom, result.store, result.log])


def test_a_misspelt_connection_does_not_fall_back_to_another_identity(run_in_memory, service):
    result = run_in_memory(one_task(service, aws_conn_id="taem"))["train"]

    assert isinstance(result.error, errors.ConnectionMissingError)
    assert ("'taem'" in str(result.error), service.calls_to("*")) == (True, [])


def test_a_proxy_password_is_refused_before_it_can_be_stored(run_in_memory, service):
    result = run_in_memory(one_task(service, botocore_config={"proxies": {"https": "http://me:hunter2@127.0.0.1:1"}}))[
        "train"
    ]

    assert "config_kwargs" in str(result.error)
    assert ("hunter2" in str(result.error), service.jobs) == (False, [])
