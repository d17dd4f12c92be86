import json

import pytest

from tests.iam.calls import Policies


@pytest.fixture(autouse=True)
def every_call_is_allowed(service):
    """By the policy that `agentrft init --judges` gives Airflow."""
    yield
    Policies(service, "Airflow", extras=["judges"], one_role=service.role_arn).check()


def test_the_gate_decides_on_built_in_and_custom_metrics_and_the_rows_keep_the_reasons(run_example, service):
    run = run_example("judged_evaluation.py").check()

    before, after = run["before"].output, run["after"].output
    assert run["gate"].output == {"passed": True, "failures": []}
    assert (after["Correctness"] > before["Correctness"], after["Harmfulness"]) == (True, 0)
    row = json.loads(service.read(run["after"].xcom["rows_uri"]).splitlines()[0])
    assert row["scores"].keys() == row["reasons"].keys() == {"Correctness", "Harmfulness", "Politeness"}
