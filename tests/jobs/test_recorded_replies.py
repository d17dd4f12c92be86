"""Replies with the fields of SageMaker's real ones are read rightly."""

import pytest

from airflow_agentrft import Job, errors
from airflow_agentrft.jobs.apis import TRAINING_JOBS
from airflow_agentrft.jobs.outcome import failure_of
from tests.support.real_replies import reply_like


def recorded(name):
    reply = reply_like(name)
    return reply, TRAINING_JOBS.read(reply)


@pytest.mark.parametrize("name", ["sft-completed", "sft-chained", "dpo-completed", "rlaif-completed", "rlvr-completed"])
def test_a_completed_job_gives_its_package(name):
    reply, job = recorded(name)

    assert (job.finished, failure_of(job), job.technique) == (True, None, name.split("-")[0].upper())
    assert job.output_model_package_arn == reply["OutputModelPackageArn"]
    assert (job.source_model_package_arn is not None) == (name == "sft-chained")
    assert job.created_at < job.ended_at
    assert Job.from_json(job.to_json()) == job


@pytest.mark.parametrize(("name", "phase"), [("dpo-in-progress", "Training"), ("rlvr-early", "Pending")])
def test_a_running_job_is_not_finished(name, phase):
    _, job = recorded(name)

    assert (job.finished, job.secondary_status, job.transitions[-1].status) == (False, phase, phase)
    assert job.summary()["ended_at"] is None


def test_a_failed_job_fails_although_it_has_a_package():
    reply, job = recorded("nova-sft-failed")

    failure = failure_of(job)

    assert job.output_model_package_arn
    assert (type(failure), failure.retryable) == (errors.JobFailedError, False)
    assert reply["FailureReason"] in str(failure)
