"""The state that a verl task keeps between tries."""

import json
from pathlib import Path

import pytest

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.verl.state import STATE_KEY, VerlState

STORED = json.loads((Path(__file__).parents[3] / "release/stored/verl-1.json").read_text())[STATE_KEY]


def test_the_releases_state_resumes_for_the_same_work_only():
    resumed = VerlState.resume(STORED, "new digest", STORED["work"])

    assert (resumed.workspace, resumed.run) == (STORED["workspace"], STORED["run"])
    assert VerlState.resume(STORED, "other work", "other work").workspace != STORED["workspace"]


def test_a_new_state_is_not_matched_by_the_old_digest():
    stored = VerlState("work").to_json()

    assert VerlState.resume(stored, "work", "old digest").workspace == stored["workspace"]
    assert VerlState.resume(stored, "other work", "work").workspace != stored["workspace"]


def test_a_later_format_is_refused_and_not_trained_over():
    with pytest.raises(InvalidInputError, match="verl state has format 2"):
        VerlState.resume(STORED | {"version": 2}, STORED["work"], STORED["work"])
