import pytest

from airflow_agentrft.testing import Outcome

pytestmark = pytest.mark.examples


def test_one_function_trains_and_scores(acme, run_snippet):
    acme.script(Outcome(steps=2, quality=0.75), kind="RLVR")

    run = run_snippet("rewards.py", "sums").check()

    assert run["score"].output["reward"] == 0.75


def test_a_judges_prompt_is_stored_unrendered_and_trained_on(acme, run_snippet):
    run_snippet("rewards.py", "polite").check()

    (stored,) = acme.client("s3").list_objects_v2(Bucket="acme", Prefix="out/evaluators/polite/")["Contents"]
    assert b"Response: {{ response }}" in acme.read(f"s3://acme/{stored['Key']}")
    assert [job.status for job in acme.jobs] == ["Completed"]
