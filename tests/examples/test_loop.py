import json

import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.errors import CostCapError
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.runtime.compat import HAS_LOOPS
from tests.support.registry import statuses

needs_loops = pytest.mark.skipif(not HAS_LOOPS, reason="Loops came with Airflow 3.4.")


@needs_loops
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


@needs_loops
def test_the_loop_ends_when_the_cap_is_spent(run_example, service, monkeypatch):
    service.add_package(approval="Approved", quality=0.625)
    service.script(*[Outcome(steps=10, quality=0.5)] * 3, kind="SFT")
    # A round's training then costs $60, and needs about $77 of the $100 to start.
    prices = {"SFT/*": {"million_tokens": 7500}, "Evaluation/*": {"million_tokens": 0.001}}
    monkeypatch.setenv("AIRFLOW__AGENTRFT__PRICES", json.dumps(prices))

    run = run_example("train_until_better.py")

    first, second = run.iterations("improve.sft")
    assert isinstance(second.error, CostCapError)
    assert first.xcom["cost"]["usd"] == pytest.approx(60)
    assert (run["promote"].state, statuses(service)) == ("upstream_failed", ["Approved", None])


@pytest.mark.skipif(HAS_LOOPS, reason="Airflow 3.4 has loops.")
@pytest.mark.parametrize(("quality", "state", "status"), [(0.75, "success", "Approved"), (0.5, "skipped", None)])
def test_without_loops_it_runs_one_round(run_example, service, quality, state, status):
    service.add_package(approval="Approved", quality=0.625)
    service.script(Outcome(steps=1, quality=quality), kind="SFT")

    run = run_example("train_until_better.py").check()

    assert (run["promote"].state, statuses(service)) == (state, ["Approved", status])
