"""A job that was started before an upgrade is still traced to its task and its Airflow."""

import json
from pathlib import Path

from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.owner import Owner
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime import installation
from airflow_agentrft.runtime.task_xcoms import TaskXComs

SAMPLE = json.loads((Path(__file__).with_name("stored") / "owner-1.json").read_text())


def test_stored_tags_name_the_task_and_this_airflow(monkeypatch):
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", SAMPLE["base_url"])
    [name] = installation.names_from([SAMPLE["variable"]])

    assert Owner.from_tags(SAMPLE["tags"]) == Owner(
        TaskInstanceId("retrain", "wöchentlich #3", "sft", 2), name, detached=True
    )


def test_a_stored_note_says_which_job_was_handed_back(monkeypatch):
    monkeypatch.setattr(TaskXComs, "_pull", lambda _, key: SAMPLE["xcom"].get(key))
    prefix = "arn:aws:sagemaker:us-west-2:123456789012:training-job/"
    jobs = [Job(name, "TrainingJob", prefix + name, "InProgress") for name in ("lost", "other")]

    assert [TaskXComs(TaskInstanceId("retrain", "run", "sft", 2)).was_handed_back(job) for job in jobs] == [True, False]
