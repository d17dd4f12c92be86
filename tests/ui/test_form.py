"""The trigger form's DAG, on the account that the demo seeds."""

import json
import re
import runpy

import pytest

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.local.demo.examples import examples_folder, seed_examples
from airflow_agentrft.testing import Outcome


@pytest.fixture
def submit(run_dag, local_sagemaker):
    variables = seed_examples(local_sagemaker)
    return lambda **fields: run_dag(examples_folder() / "fine_tune_form.py", conf=fields, variables=variables)


@pytest.mark.parametrize("technique", [None, "SFT", "DPO", "RLVR", "RLAIF"])
def test_the_defaults_train_with_each_technique(submit, local_sagemaker, technique):
    run = submit(**({"technique": technique} if technique else {})).check()
    (job,) = local_sagemaker.jobs
    assert job.kind == (technique or "AgentRFT")
    assert run["use_model"].output == job.package_arn


def test_the_fields_reach_the_request_and_plan_only_starts_nothing(submit, local_sagemaker):
    evaluator = local_sagemaker.add_evaluator("reward", local_sagemaker.lambda_arn)
    run = submit(
        technique="RLVR",
        plan_only=True,
        model="meta-textgeneration-llama-3-2-1b-instruct",
        accept_eula=True,
        training_dataset=local_sagemaker.datasets["RLVR"],
        validation_dataset=local_sagemaker.datasets["RLAIF"],
        learning_rate=2e-5,
        max_epochs=3,
        global_batch_size=128,
        lora_rank=16,
        more_hyperparameters={"temperature": 0.5, "use_kl_loss": False},
        reward_function=evaluator,
        max_minutes=90,
    ).check()
    assert not local_sagemaker.jobs
    assert run["use_model"].state == "skipped"
    request = run["rlvr"].xcom["step_args"]["request"]
    expected = {"learning_rate": "2e-05", "max_epochs": "3", "global_batch_size": "128", "lora_rank": "16"}
    assert request["HyperParameters"].items() >= (expected | {"temperature": "0.5", "use_kl_loss": "False"}).items()
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 5400}
    assert request["ServerlessJobConfig"].items() >= {"AcceptEula": True, "EvaluatorArn": evaluator}.items()
    assert "llama" in request["ServerlessJobConfig"]["BaseModelArn"]
    uris = [channel["DataSource"]["S3DataSource"]["S3Uri"] for channel in request["InputDataConfig"]]
    assert uris == [local_sagemaker.datasets["RLVR"], local_sagemaker.datasets["RLAIF"]]


def test_a_batch_size_reaches_the_agent_job_over_the_forms_own(submit, local_sagemaker):
    rows = local_sagemaker.put(f"s3://{local_sagemaker.bucket}/many.jsonl", [{"prompt": f"{n}"} for n in range(65)])
    run = submit(plan_only=True, global_batch_size=64, max_steps=7, training_dataset=rows).check()
    request = run["agentrft"].xcom["step_args"]["request"]
    sent = json.loads(request["JobConfigDocument"])["TrainingConfig"]["HyperParameters"]
    assert (sent["global_batch_size"], sent["max_steps"], sent["max_epochs"]) == ("64", "7", "30")


def test_the_token_budget_stops_the_job_and_the_dag_goes_on(submit, local_sagemaker):
    local_sagemaker.script(Outcome(hold=True, step_seconds=0.1))
    run = submit(max_tokens=1, max_steps=1000, global_batch_size=32).check()
    assert local_sagemaker.jobs[0].status == "Stopped"
    assert "limit of 1 tokens" in run["agentrft"].xcom["job"]["stop_reason"]
    assert run["use_model"].output == local_sagemaker.jobs[0].package_arn


def test_what_is_typed_is_never_rendered(submit, local_sagemaker):
    run = submit(technique="SFT", model="{{ var.value.agentrft_model }}")
    assert "{{ var.value.agentrft_model }}" in str(run["sft"].error)
    assert not local_sagemaker.jobs


def test_the_form_refuses_an_unknown_technique(submit):
    with pytest.raises(ValueError, match="technique"):
        submit(technique="PPO")


@pytest.fixture(scope="module")
def read():
    form = runpy.run_path(str(examples_folder() / "fine_tune_form.py"))
    empty = {name: param.value for name, param in form["PARAMS"].items()}
    return lambda **fields: form["read_form"](empty | fields)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("2e-5", 2e-5),
        (" 2E-05\n", 2e-5),
        ("2e\N{MINUS SIGN}5", 2e-5),
        (".00005", 5e-5),
        ("0.00000025", 2.5e-7),
        (2e-5, 2e-5),
    ],
)
def test_a_learning_rate_is_taken_as_typed(read, typed, value):
    assert read(learning_rate=typed)["hyperparameters"]["learning_rate"] == value


@pytest.mark.parametrize("typed", ["1,000,000", "1 000 000", "1_000_000", "1e6", 1_000_000, 1e6])
def test_a_million_is_a_million(read, typed):
    assert read(max_tokens=typed)["tokens"] == 1_000_000


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"learning_rate": "0,002"}, '"Learning rate" is 0,002, which is ambiguous'),
        ({"learning_rate": "nan"}, "not a number. Write it like 2e-5"),
        ({"learning_rate": "2"}, "far below 1"),
        ({"max_tokens": "1.000"}, '"Token limit (AgentRFT)" is 1.000, which is ambiguous'),
        ({"max_tokens": "1,00,000"}, "ambiguous"),
        ({"max_epochs": "0"}, '"Epochs" is 0, and must be above 0'),
        ({"max_epochs": 0}, '"Epochs" is 0, and must be above 0'),
        ({"max_epochs": "2.5"}, "whole number"),
        ({"max_minutes": "-1"}, "above 0"),
        ({"max_cost": "$12,50"}, '"Cap in dollars" is $12,50, which is ambiguous'),
        ({"max_steps": "2", "more_hyperparameters": '{"max_steps": 6}'}, 'is 2, but "Others" sets max_steps to 6'),
        ({"more_hyperparameters": "temperature=1"}, "not a JSON object"),
        ({"more_hyperparameters": '{"temperature": NaN}'}, "not a JSON object"),
        ({"more_hyperparameters": "[1]"}, "not a JSON object"),
    ],
)
def test_a_wrong_value_is_refused_in_the_forms_words(read, fields, words):
    with pytest.raises(InvalidInputError, match=re.escape(words)):
        read(**fields)


@pytest.mark.parametrize("others", ['{"learning_rate": "2e-5", "max_epochs": "2"}', '{"max_epochs": 2.0}'])
def test_equal_values_in_a_field_and_under_others_are_no_clash(read, others):
    arguments = read(technique="SFT", learning_rate="0.00002", max_epochs="2", more_hyperparameters=others)
    assert arguments["hyperparameters"] == {"learning_rate": 2e-5, "max_epochs": 2}


def test_a_field_of_another_technique_is_not_read(submit):
    run = submit(technique="SFT", plan_only=True, max_steps="x", max_tokens="0", reward_function="?", agent_env="?")
    assert run.check()["sft"].xcom["step_args"]


def test_the_runs_tab_lists_every_wrong_field(submit, local_sagemaker, client, task_at):
    run = submit(learning_rate="0,002", max_epochs="0")
    story = task_at("fine_tune_form", run.run_id, "choose").text(client(), "run")
    assert story.startswith(f'Run {run.run_id} of fine_tune_form choose failed "Learning rate" is 0,002')
    assert '"Epochs" is 0' in story
    assert not local_sagemaker.jobs


def test_a_trainers_refusal_names_the_forms_fields(submit, client, task_at):
    run = submit(technique="SFT", model="meta-textgeneration-llama-3-2-1b-instruct", training_dataset="data.jsonl")
    story = task_at("fine_tune_form", run.run_id, "sft").text(client(), "run")
    assert 'on "Accept the licence"' in story
    assert '"Training data"' in story
    assert not re.search("accept_eula|training_dataset", story)


def test_the_plan_and_the_run_tell_of_the_cap_on_epochs(submit, client, task_at):
    planned = task_at(
        "fine_tune_form", submit(max_steps="100", max_epochs="1", plan_only=True).check().run_id, "agentrft"
    )
    for route in ("task", "run"):
        assert re.search(
            r"Plan of agentrft .* steps, not 100: it is capped at 1 .* global_batch_size 32",
            planned.text(client(), route),
        )
    ran = task_at("fine_tune_form", submit(max_steps="100", max_epochs="1").check().run_id, "agentrft")
    for route in ("task", "run"):
        assert "Training will end after about 2 steps, not 100" in ran.text(client(), route)


def test_the_cap_in_dollars_is_planned_with_and_refuses_by_its_title(submit, local_sagemaker, client, task_at):
    run = submit(technique="SFT", max_cost="$1,000.50", plan_only=True).check()
    story = task_at("fine_tune_form", run.run_id, "sft").text(client(), "run")
    assert f"Estimate {dollars(run['sft'].xcom['cost']['estimate']['low'])}" in story
    assert "Cap $1,000.50" in story

    story = task_at("fine_tune_form", submit(technique="SFT", max_cost="1e-5").run_id, "sft").text(client(), "run")
    assert '"Cap in dollars"' in story
    assert not local_sagemaker.jobs


def test_the_default_judge_gives_way_to_one_under_others(submit):
    chosen = {"judge_model_id": "bedrock/qwen.qwen3-32b-v1:0"}
    run = submit(technique="RLAIF", plan_only=True, more_hyperparameters=chosen).check()
    assert run["rlaif"].xcom["step_args"]["request"]["HyperParameters"].items() >= chosen.items()
