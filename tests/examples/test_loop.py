import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.runtime.compat import HAS_LOOPS
from tests.support.registry import statuses


@pytest.mark.skipif(not HAS_LOOPS, reason="Loops came with Airflow 3.4.")
def test_each_round_trains_on_from_the_last_until_one_beats_the_model_in_use(run_example, service):
    in_use = service.add_package(approval="Approved", quality=0.625)
    service.script(Outcome(steps=1, quality=0.5), Outcome(steps=1, quality=0.75), kind="SFT")

    run = run_example("train_until_better.py").check()

    first, second = (each.output for each in run.iterations("improve.sft"))
    assert (run["promote"].output, statuses(service)) == (second, ["Approved", None, "Approved"])
    model = CustomizationHook(None).lineage(second)
    assert [parent["package"] for parent in model["parents"]] == [first, in_use]
    assert [each["job"]["run"]["iteration"] for each in (model, model["parents"][0])] == [2, 1]
    assert model["scores"]["reward"] == 0.75
    [expected] = run["improve.gate"].xcom["agentrft_gate"]["expected_in_use"]
    assert (expected["package"], expected["task_id"]) == (in_use, "in_use")
