"""What tasks stored for the panel is still read after an upgrade."""

import json
from pathlib import Path

from airflow_agentrft.jobs.job import Job
from airflow_agentrft.runtime.tries import TRIES_KEY, Tries
from airflow_agentrft.runtime.xcom_values import DroppedJob, Failure, Heartbeat, Warnings

SAMPLE = json.loads((Path(__file__).with_name("stored") / "panel-1.json").read_text())


def test_the_stored_xcoms_are_read():
    kinds = (Heartbeat, DroppedJob, Failure, Warnings)
    beat, dropped, failure, warned = (kind.from_json(SAMPLE["xcom"][kind.key]) for kind in kinds)

    assert (beat.lost_contact, (beat.next_at - beat.heard_at).seconds, dropped.job_name) == (True, 75, "second")
    assert (failure.problems, warned.warnings) == (["The data is empty."], ["Two rows are alike."])


def test_a_stored_try_is_found_as_the_one_that_a_job_continues():
    stored = SAMPLE["state"][TRIES_KEY]
    job = Job("second", "AgentRFT", "arn", "InProgress", source_model_package_arn=stored["jobs"][0]["checkpoint"])

    (first,) = Tries.from_json(stored).continued_by(job)

    assert (first.try_number, first.step, first.reason) == (1, 12, "InternalServerError")
