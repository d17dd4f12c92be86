import pytest

from airflow_agentrft.testing import Outcome

pytestmark = pytest.mark.examples


def test_the_cap_becomes_a_runtime_limit_and_the_hook_adds_up_the_run(acme, run_snippet):
    acme.script(Outcome(steps=2, step_seconds=0.6))

    run = run_snippet("cost.py").check()

    (job,) = acme.jobs
    assert job.request["StoppingCondition"]["MaxRuntimeInSeconds"] == 90 * 60
    assert run["bill"].output == run["rlvr"].xcom["cost"]["usd"] > 0
