"""A job starts only with all that it needs, and only if the run's later jobs can still start."""

import json
import re

import pytest
from airflow.sdk import DAG, task

import airflow_agentrft as rft
from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.errors import CostCapBusyError, CostCapError, InvalidInputError
from airflow_agentrft.local.service import Outcome
from tests.support.stepped_airflow import SteppedAirflow, SteppedTask, pausing_clients
from tests.support.tasks import one_task, trainer

pytestmark = pytest.mark.usefixtures("unpaced")


@pytest.fixture
def prices(monkeypatch):
    return lambda given: monkeypatch.setenv("AIRFLOW__AGENTRFT__PRICES", json.dumps(given))


def evaluation(service, task_id="score", **options):
    places = {"role": service.role_arn, "s3_output_path": service.output_path, "poll_interval": 0.05}
    scoring = {"model": service.model, "evaluator": "prime_math", "dataset": service.datasets["Evaluation"]}
    return rft.ModelEvaluationOperator(task_id=task_id, **places | scoring | options)


def needed(error):
    return float(re.search(r"needs \$([\d,.]+\d)", str(error))[1].replace(",", ""))


@pytest.mark.parametrize("checked", [True, False])
def test_sft_is_refused_below_its_high_estimate_and_finishes_at_it(run_in_memory, service, prices, checked):
    prices({"SFT/*": {"million_tokens": 1000}})
    refused = run_in_memory(one_task(service, max_cost=1, check_dataset=checked))["train"].error
    assert (type(refused), service.jobs) == (CostCapError, [])
    cap = needed(refused) + 0.01
    assert isinstance(
        run_in_memory(one_task(service, max_cost=cap - 1, check_dataset=checked))["train"].error, CostCapError
    )

    cost = run_in_memory(one_task(service, max_cost=cap, check_dataset=checked)).check()["train"].xcom["cost"]

    assert ([job.status for job in service.jobs], cost["usd"] <= cap) == (["Completed"], True)


def test_an_evaluation_that_may_pass_the_cap_is_told_the_answer_length_that_fits(run_in_memory, service, prices):
    prices({"Evaluation/*": {"million_tokens": 100}})

    def score(**options):
        with DAG("score", default_args={"max_run_cost": 5}) as dag:
            evaluation(service, **options)
        return run_in_memory(dag)["score"]

    advice = json.loads(re.search(r"hyperparameters=(\{.*?\})", str(score().error))[1])
    longer = score(hyperparameters={"max_new_tokens": advice["max_new_tokens"] + 1})
    assert (type(longer.error), service.jobs) == (CostCapError, [])
    assert score(hyperparameters=advice).state == "success"


def test_a_judges_second_job_is_bounded_by_the_answers_that_it_reads(run_in_memory, service):
    with DAG("judged", default_args={"max_run_cost": 200}) as dag:
        evaluation(service, evaluator=None, evaluator_model="amazon.nova-pro-v1:0", builtin_metrics=["Correctness"])

    cost = run_in_memory(dag).check()["score"].xcom["cost"]

    assert (len(service.jobs), cost["allowance"]) == (2, cost["estimate"]["high"])


@pytest.mark.parametrize(
    ("given", "later", "words"),
    [
        ({}, {}, "no price for Evaluation/"),
        ({"Evaluation/*": {"million_tokens": 10_000}}, {}, "max_run_cost is $200.00"),
        ({"Evaluation/*": {"million_tokens": 1}}, {"max_cost": 0.001}, "max_cost is $0.0010"),
        ({"Evaluation/*": {"million_tokens": 2}}, {"benchmark": "mmlu", "evaluator": None, "dataset": None}, "14,042"),
    ],
)
def test_no_training_is_paid_for_if_a_cap_must_refuse_a_later_job(run_in_memory, service, prices, given, later, words):
    prices(given | {"SFT/*": {"million_tokens": 2}, "DPO/*": {"million_tokens": 2}})
    service.inject("access_denied", "GetProducts")
    with DAG("chain", default_args={"max_run_cost": 200}) as dag:
        dpo = trainer(service, "DPO", task_id="dpo", model=trainer(service, task_id="sft").output)
        evaluation(service, model=dpo.output, **later)

    error = run_in_memory(dag)["sft"].error

    assert (type(error), service.jobs) == (CostCapError, [])
    assert [text for text in ("task score", words) if text not in str(error)] == []


@pytest.mark.parametrize("way", ["params", "xcom_pull", "expand", "expand_kwargs"])
def test_a_later_job_is_checked_however_its_known_arguments_are_written(run_dag, service, prices, way):
    prices({"Evaluation/*": {"million_tokens": 1}})
    with DAG("ahead", default_args={"max_run_cost": 50}, params={"name": "gpqa"}) as dag:
        sft = task(lambda: "mmlu", task_id="choose")() >> trainer(service, task_id="sft")
        given = {"model": sft.output, "role": service.role_arn, "s3_output_path": service.output_path}
        if way == "expand":
            rft.ModelEvaluationOperator.partial(task_id="score", **given).expand(benchmark=["gpqa", "mmlu"])
        elif way == "expand_kwargs":
            each = [{"model": given.pop("model"), "benchmark": "gpqa"}, {"model": sft.output, "benchmark": "mmlu"}]
            rft.ModelEvaluationOperator.partial(task_id="score", **given).expand_kwargs(each)
        else:
            name = "{{ params.name }}" if way == "params" else "{{ ti.xcom_pull('choose') }}"
            rft.ModelEvaluationOperator(task_id="score", benchmark=name, params={"name": "mmlu"}, **given)

    error = run_dag(dag)["sft"].error

    assert (type(error), "14,042" in str(error), service.jobs) == (CostCapError, True, [])


@pytest.mark.parametrize(("cap", "fits"), [(100, False), (130, True)])
def test_later_jobs_are_added_up(run_in_memory, service, prices, cap, fits):
    prices({"SFT/*": {"million_tokens": 1}, "RLVR/*": {"hour": 3600}})  # Each RLVR job costs at least its minute.
    with DAG("sum", default_args={"max_run_cost": cap}) as dag:
        sft = trainer(service, task_id="sft")
        for name in ("one", "two"):
            trainer(service, "RLVR", task_id=name, model=sft.output, max_runtime=60)

    run = run_in_memory(dag)

    assert (len(service.jobs), isinstance(run["sft"].error, CostCapError)) == ((3, False) if fits else (0, True))


def test_the_answer_length_that_a_trainer_advises_still_fits_after_training(run_in_memory, service, prices):
    prices({"SFT/*": {"million_tokens": 10}, "Evaluation/*": {"million_tokens": 100}})

    def run(**options):
        with DAG("advice", default_args={"max_run_cost": 5}) as dag:
            evaluation(service, model=trainer(service, task_id="sft").output, **options)
        return run_in_memory(dag)

    advice = json.loads(re.search(r"hyperparameters=(\{.*?\})", str(run()["sft"].error))[1])
    assert run(hyperparameters=advice).states == {"sft": "success", "score": "success"}


@pytest.mark.parametrize("technique", ["RLVR", "AgentRFT"])
def test_a_trainer_leaves_an_evaluation_what_it_needs_and_no_more(run_in_memory, service, prices, technique):
    """Beside RLVR it starts later, with a model that is not known yet. After AgentRFT it scores what a stop leaves."""
    tokens = dict.fromkeys(("million_prefill_tokens", "million_sample_tokens", "million_train_tokens"), 5)
    prices({"Evaluation/*": {"million_tokens": 50}, "AgentRFT/*": tokens})
    with DAG("shared", default_args={"max_run_cost": 200}) as dag:
        train = trainer(service, technique, task_id="a_train")
        in_use = task(lambda: service.model, task_id="in_use")()
        evaluation(service, model=train.output if technique == "AgentRFT" else in_use)

    run = run_in_memory(dag).check()

    need = run["score"].xcom["cost"]["estimate"]["high"]
    assert (need > 1, run["a_train"].xcom["cost"]["allowance"]) == (True, pytest.approx(200 - need))


def test_an_hourly_job_leaves_what_all_the_evaluations_after_it_need(run_in_memory, service, prices):
    prices({"Evaluation/*": {"million_tokens": 50}})
    with DAG("kept", default_args={"max_run_cost": 200}) as dag:
        rlvr = trainer(service, "RLVR")
        for name in ("one", "two"):
            evaluation(service, name, model=rlvr.output)

    need = run_in_memory(dag).check()["one"].xcom["cost"]["estimate"]["high"]

    assert (need > 1, service.jobs[0].spec.max_runtime) == (True, pytest.approx((200 - 2 * need) / 80 * 3600, abs=1))


def test_sft_on_digits_needs_a_token_for_each(run_in_memory, service, prices):
    prices({"SFT/*": {"million_tokens": 1000}})
    rows = [{"prompt": f"{n}", "completion": "1234567890" * 200} for n in range(64)]
    data, settings = service.put(f"s3://{service.bucket}/digits.jsonl", rows), {"max_epochs": 1}

    error = run_in_memory(one_task(service, training_dataset=data, hyperparameters=settings, max_cost=127))[
        "train"
    ].error

    assert (128 < needed(error) < 140, "lower max_epochs" in str(error), service.jobs) == (True, True, [])


def test_agent_rft_that_the_cap_cannot_follow_needs_its_high_estimate(run_in_memory, service):
    service.inject("access_denied", "runs/get")

    error = run_in_memory(one_task(service, "AgentRFT", max_cost=5))["train"].error

    assert (type(error), "MLflow cannot be read" in str(error), service.jobs) == (CostCapError, True, [])
    assert run_in_memory(one_task(service, "AgentRFT", max_cost=needed(error) + 0.01))["train"].state == "success"


@pytest.mark.parametrize("cap", ["nan", "inf"])
def test_a_cap_that_json_cannot_hold_is_refused_by_its_name(service, cap):
    with pytest.raises(InvalidInputError, match="max_run_cost must be a positive number"):
        trainer(service, max_run_cost=float(cap))


@pytest.mark.parametrize("in_time", [True, False])
def test_a_job_waits_for_the_money_that_another_holds(service, prices, monkeypatch, in_time):
    prices({"Evaluation/*": {"million_tokens": 1.5}})
    service.default_outcome, aws = Outcome(hold=True), pausing_clients()
    options = {"benchmark": "mmlu", "evaluator": None, "dataset": None, "max_run_cost": 200, "aws_conn_id": None}
    airflow = SteppedAirflow(monkeypatch, aws)
    first, second = (
        SteppedTask(monkeypatch, aws, lambda name=name: evaluation(service, name, **options), airflow, name)
        for name in ("first", "second")
    )

    def work(*tasks):
        for each in tasks:
            if each.trigger:
                each.poll()
            each.start()
            each.step()

    work(first, second)
    assert (len(service.jobs), second.state, second.error) == (1, "deferred", None)
    if in_time:
        service.jobs[0].complete()
        work(first, second)
        assert [job.status for job in service.jobs] == ["Completed", "InProgress"]
    else:
        airflow.clock_ahead = 2 * 86400
        work(second)
        assert (type(second.error), "quota_timeout" in str(second.error)) == (CostCapBusyError, True)


def test_the_local_service_bills_the_steps_that_it_does_not_act_out(run_in_memory, service):
    data = service.put(f"s3://{service.bucket}/big.jsonl", [{"prompt": f"{n}", "completion": "a"} for n in range(144)])
    settings = {"global_batch_size": 16, "max_epochs": 45}  # 405 steps.

    run = run_in_memory(one_task(service, training_dataset=data, hyperparameters=settings)).check()

    assert run["train"].xcom["cost"]["billed_tokens"] == 144 * 45 * 100


@pytest.mark.parametrize("denied", [False, True])
def test_the_doctor_looks_up_the_prices(service, capsys, denied):
    if denied:
        service.inject("access_denied", "GetProducts")
    agentrft(["doctor", "-t", "SFT", "--json"])

    (finding,) = (each for each in json.loads(capsys.readouterr().out)["checks"] if each["check"] == "prices")

    expected = ("warn", "no price for Evaluation/") if denied else ("ok", "Evaluation $0.50 per million tokens")
    assert (finding["status"], expected[1] in finding["message"]) == (expected[0], True)
