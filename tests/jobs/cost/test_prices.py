import json
import os
import time

import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.jobs.cost import prices
from airflow_agentrft.jobs.cost.accounting import cost_of
from airflow_agentrft.jobs.cost.prices import NoPriceError, PriceList
from airflow_agentrft.jobs.job import Job, Transition

MODEL = "openai-reasoning-gpt-oss-20b"


def job(technique="SFT", kind="TrainingJob", *, lora=True, model=MODEL, status="Completed", **fields):
    arn = f"arn:aws:sagemaker:us-west-2:aws:hub-content/SageMakerPublicHub/Model/{model}/1.0.0"
    config = {"Peft": "LORA"} if lora else {}
    return Job("j", kind, "arn", status, technique=technique, base_model_arn=arn, training_config=config, **fields)


@pytest.fixture
def aws(service):
    return CustomizationHook(None).aws


@pytest.mark.parametrize(
    ("finished", "usd"),
    [
        (job("RLVR", billed_seconds=86400, billed_tokens=0), 1920),
        (job("RLAIF", lora=False, billed_seconds=1800), 50),
        (job("DPO", billed_seconds=0, billed_tokens=2_000_000), 6),
        (job("Evaluation", billed_tokens=2_000_000), 1),  # At the higher of its two rates, and not an agent's.
        (job(None, billed_seconds=7200, instances={"ml.g5.xlarge": 2, "ml.p4d.24xlarge": 1}), 56),
        # These two are recorded jobs, with the cost that their owner worked out from AWS's prices.
        (
            job("AgentRFT", "AgentRFT", billed_token_counts={"prefill": 4833702, "sample": 778911, "train": 5599613}),
            2.8296,
        ),
        (job("Evaluation", "AgentRFTEvaluation", billed_token_counts={"prefill": 197217, "sample": 34617}), 0.0341),
        (job(status="Failed", transitions=(Transition("Starting"), Transition("Pending"), Transition("Failed"))), 0),
    ],
)
def test_a_job_costs_its_billed_amounts_at_its_price(aws, finished, usd):
    assert cost_of(finished, PriceList(aws).of_job(finished)).usd == pytest.approx(usd, abs=0.0001)


@pytest.mark.parametrize(
    "unknown",
    [
        job(billed_seconds=0, transitions=(Transition("Training"),)),  # As recorded SFT jobs are.
        job("RLVR", status="InProgress", billed_seconds=60),
        job("AgentRFT", "AgentRFT", billed_token_counts={"train": 5, "cached": 5}),
    ],
)
def test_what_aws_has_not_reported_is_unknown_and_not_zero(aws, unknown):
    cost = cost_of(unknown, PriceList(aws).of_job(unknown))
    assert (cost.usd, bool(cost.unknown)) == (None, True)


def test_a_model_is_not_priced_as_another_whose_name_starts_alike(aws):
    with pytest.raises(NoPriceError, match=r'prices, as \{"RLVR/LORA/nova-textgeneration-lite": \{"hour": <USD>\}\}'):
        PriceList(aws).of_job(job("RLVR", model="nova-textgeneration-lite"))


def test_made_up_prices_say_so_and_hosting_is_not_training(aws):
    assert "made up" in str(PriceList(aws).of_job(job()))
    assert str(PriceList(aws).of_hosting("ml.g6e.12xlarge")) == "$13.12 per hour (AWS's list price)"


def test_the_most_exact_of_the_users_prices_wins_without_asking_aws(aws, service):
    own = {"sft/*": {"hour": 1}, f"SFT/LORA/{MODEL}": {"million_tokens": 0}, "*": {"hour": 2}}
    listed = PriceList(aws, json.dumps(own))

    found = [listed.of_job(each).usd_per for each in (job(), job(lora=False), job("RLVR"))]

    assert found == [{"million_tokens": 0}, {"hour": 1}, {"hour": 2}]
    assert not service.calls_to("GetProducts")


@pytest.mark.parametrize("own", ["80", "{", '{"*": 80}', '{"*": {"hours": 80}}', '{"*": {"hour": -1}}', '{"*": {}}'])
def test_a_mistake_in_the_users_prices_is_not_passed_over(aws, own):
    with pytest.raises(NoPriceError, match="configured price"):
        PriceList(aws, own).of_job(job("RLVR"))


@pytest.mark.parametrize(("fault", "passing"), [("access_denied", False), ("drop", True), ("malformed", True)])
def test_a_price_list_that_cannot_be_read_gives_no_price(aws, service, fault, passing):
    service.inject(fault, "GetProducts")
    with pytest.raises(NoPriceError, match="cannot be read") as raised:
        PriceList(aws).of_job(job())
    assert raised.value.transient == passing


def test_processes_share_a_price_for_a_day(aws, service, tmp_path):
    def calls_for_a_lookup():
        service.calls.clear()
        assert PriceList(aws, cache=tmp_path / "new").of_job(job("RLVR")).hourly == 80
        return len(service.calls_to("GetProducts"))

    assert [calls_for_a_lookup(), calls_for_a_lookup()] == [1, 0]
    (file,) = (tmp_path / "new").iterdir()
    os.utime(file, (0, time.time() - prices.CACHE_SECONDS - 1))
    assert calls_for_a_lookup() == 1
    file.write_text('{"product": "RL')
    assert calls_for_a_lookup() == 1


def test_the_hook_takes_its_prices_and_its_cache_from_airflows_configuration(service, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__AGENTRFT__PRICES", '{"RLVR/*": {"hour": 64}}')
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    monkeypatch.delenv("AIRFLOW__AGENTRFT__PRICE_CACHE")
    listed = CustomizationHook(None).price_list

    assert [listed.of_job(job(name)).hourly for name in ("RLVR", "RLAIF")] == [64, 80]
    assert len(list((tmp_path / "agentrft-prices").iterdir())) == 1
