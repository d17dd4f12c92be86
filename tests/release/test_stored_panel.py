"""What tasks stored for the panel is still read after an upgrade."""

import json
from pathlib import Path

from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.record import STATE_KEY, Record, load_jobs
from airflow_agentrft.jobs.submission.task_jobs import JOBS_KEY
from airflow_agentrft.runtime.xcom_values import (
    BaseClass,
    Choice,
    DroppedJob,
    Failure,
    Heartbeat,
    SkipNote,
    StopRequest,
    Warnings,
)

SAMPLE = json.loads((Path(__file__).with_name("stored") / "panel-1.json").read_text())


def test_the_stored_xcoms_are_read():
    kinds = (Heartbeat, DroppedJob, Failure, Warnings)
    beat, dropped, failure, warned = (kind.from_json(SAMPLE["xcom"][kind.key]) for kind in kinds)

    assert (beat.lost_contact, (beat.next_at - beat.heard_at).seconds, dropped.job_name) == (True, 75, "second")
    assert (failure.problems, warned.warnings) == (["The data is empty."], ["Two rows are alike."])
    assert SkipNote.from_json(SAMPLE["xcom"][SkipNote.key]).reason == "No new data."
    assert BaseClass.from_json(SAMPLE["xcom"][BaseClass.key]).name == "LatestModelOperator"


def test_a_stored_choice_and_a_stop_from_before_acceptance_was_noted():
    choice, stop = (kind.from_json(SAMPLE["xcom"][kind.key]) for kind in (Choice, StopRequest))

    assert [(trial.task, trial.curve) for trial in choice.trials] == [
        ("trial[1]", [(1, None), (2, 0.5)]),
        ("trial[0]", []),
    ]
    assert (stop.reason, stop.accepted) == ("a limit", False)


def test_a_stored_try_is_found_as_the_one_that_a_job_continues():
    stored = SAMPLE["state"][JOBS_KEY]
    job = Job("second", "AgentRFT", "arn", "InProgress", source_model_package_arn=stored["jobs"][0]["checkpoint"])

    (first,) = load_jobs(SAMPLE["state"].get).continued_by(job)

    assert (first.tries, first.step, first.reason) == ((1,), 12, "InternalServerError")


def test_the_three_lists_of_release_0_2_become_one():
    record = json.loads((Path(__file__).with_name("stored") / "cost-1.json").read_text())["record"]
    (tried,), (charge,) = SAMPLE["state"][JOBS_KEY]["jobs"], record["charges"]
    stage = Job("first", "TrainingJob", tried["arn"], "Completed")
    state = {
        STATE_KEY: record | {"earlier": [stage.to_json()], "charges": [charge | {"name": "first"}, charge]},
        JOBS_KEY: {"version": 1, "jobs": [tried, tried | {"try_number": 2}]},
    }

    migrated = Record.from_json(load_jobs(state.get).to_json())

    assert [(job.name, job.tries, job.step, job.stage, job.charge.settled) for job in migrated.jobs] == [
        ("first", (1, 2), 12, stage, 20),
        (record["name"], (), 0, None, 20),
    ]
