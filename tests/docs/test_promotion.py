"""The example of the guides to evaluations, the gate, promotion, review and notifications."""

import json

import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.testing import Outcome

pytestmark = pytest.mark.examples


def test_a_better_model_is_promoted_and_a_worse_one_is_reported(acme, run_snippet):
    acme.add_package("support", approval="Approved", quality=0.5)
    acme.script(Outcome(steps=1, quality=0.9), Outcome(steps=1, quality=0.2), kind="SFT")

    better = run_snippet("promotion.py", "retrain", conf={"review": False}).check()
    worse = run_snippet("promotion.py", "retrain").check()

    package = better["sft"].output
    assert better["gate"].output == {"passed": True, "failures": []}
    assert better["promote"].asset_events[-1] == {
        "model_package_arn": package,
        "approval_status": "Approved",
        "scores": better["after"].output,
        "model_in_use": package,
    }
    row = json.loads(acme.read(better["after"].xcom["rows_uri"]).splitlines()[0])
    assert row.keys() >= {"messages", "answer", "ground_truth", "scores", "agentrft", "subtask"}
    assert "retrain: promoted" in better["summary"].output["markdown"]

    assert (worse["review"].state, worse["promote"].state) == ("skipped", "skipped")
    assert worse["before"].output == better["after"].output
    assert sum(job.status == "Completed" for job in acme.jobs) == 5  # The second baseline was reused.
    assert "retrain: rejected" in worse["summary"].output["markdown"]
    assert "The candidate is worse" in CustomizationHook().lineage(worse["sft"].output)["gate_rejection"]
    assert run_snippet("promotion.py", "on_any_change").check()["in_use"].output == package
