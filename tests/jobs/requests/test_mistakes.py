"""Mistakes fail in the first try, before a job exists, and say what to change."""

import json

import pytest
from airflow.sdk import DAG

from airflow_agentrft import MaxCandidates, NoImprovement, SubmitJobOperator, Timeout, errors
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.local.service.catalog.recipes import MODELS
from tests.support.stepped_airflow import SteppedTask, pausing_clients
from tests.support.tasks import one_task, trainer

ACCOUNT = "arn:aws:sagemaker:us-west-2:123456789012"
GATED = "meta-textgeneration-llama-3-2-1b-instruct"


@pytest.fixture
def refusal(run_in_memory, service):
    def run(technique="SFT", **changes):
        result = run_in_memory(one_task(service, technique, retries=2, **changes))["train"]
        assert (result.state, result.tries, service.calls_to("Create*")) == ("failed", 1, [])
        assert isinstance(result.error, errors.InvalidInputError)
        return result.error

    return run


@pytest.mark.parametrize(
    ("technique", "changes", "words"),
    [
        ("SFT", {"hyperparameters": {"learning_rat": 1e-5}}, "Did you mean 'learning_rate'"),
        ("SFT", {"hyperparameters": {"lr_warmup_ratio": 0.1}}, "Did you mean 'lr_warmup_steps_ratio'"),
        ("SFT", {"hyperparameters": {"max_epochs": 2.5}}, "whole number"),
        ("SFT", {"hyperparameters": {"max_epochs": True}}, "whole number"),
        ("SFT", {"hyperparameters": {"learning_rate": "NaN"}}, "must be a number"),
        ("SFT", {"hyperparameters": {"learning_rate": 1}}, "at most 0.0001"),
        ("SFT", {"hyperparameters": {"lora_rank": 7}}, "one of [8, 16"),
        ("SFT", {"hyperparameters": {"merge_weights": "maybe"}}, "true or false"),
        ("SFT", {"hyperparameters": {"data_path": "/x"}}, "Remove it"),
        ("SFT", {"hyperparameters": "max_epochs=3"}, "dict or a JSON object"),
        ("SFT", {"hyperparameters": {"global_batch_size": 1024}}, "batch"),
        ("SFT", {"model": GATED}, "accept_eula=True"),
        ("SFT", {"model": "no-such-model"}, "list-hub-contents"),
        ("SFT", {"model": "Qwen/Qwen3-8B"}, "must be a hub id"),
        ("SFT", {"model": f"{ACCOUNT}:model-package/nothing/1"}, "does not exist"),
        ("SFT", {"model": f"{ACCOUNT}:training-job/x"}, "a hub model or a model package"),
        ("SFT", {"model": "arn:aws:sagemaker:eu-west-1:123456789012:model-package/g/1"}, "is in eu-west-1"),
        ("SFT", {"model": ""}, "model is empty"),
        (
            "SFT",
            {"model_package_group": "absent"},
            "create-model-package-group --region us-west-2 --model-package-group-name absent",
        ),
        ("SFT", {"role": "SageMakerRole"}, "ARN of an IAM role"),
        ("SFT", {"s3_output_path": "/tmp/out"}, "S3 URI"),
        ("SFT", {"sequence_length": "64K"}, "one of: 4K"),
        ("SFT", {"hyperparameters": {"dataset_max_len": 8192}}, "over the recipe's 4096"),
        ("SFT", {"training_type": "QLORA"}, "LORA or FULL"),
        ("SFT", {"max_runtime": 30 * 86400}, "28 days"),
        ("SFT", {"networking": {"subnets": ["subnet-1"]}}, "security_group_ids"),
        ("SFT", {"tags": {"cost centre!": "x"}}, "holds '!'"),
        ("SFT", {"tags": {"aws:x": "x"}}, "reserved"),
        ("SFT", {"tags": {f"k{n}": "v" for n in range(45)}}, "Remove 1"),
        ("SFT", {"request_overrides": {"Enviroment": {}}}, "Enviroment"),
        ("SFT", {"request_overrides": {"TrainingJobName": "mine"}}, "base_job_name"),
        ("SFT", {"poll_interval": 0}, "positive number"),
        ("SFT", {"stop_when": MaxCandidates(3)}, "MaxCandidates"),
        ("SFT", {"stop_when": Timeout(60), "wait_for_completion": False}, "wait_for_completion=True"),
        ("DPO", {"model": "nova-textgeneration-lite-v2"}, "no DPO recipe in us-west-2 (it has: AgentRFT, RLVR, SFT)"),
        ("RLVR", {"preset_reward_function": None}, "has none"),
        ("RLVR", {"custom_reward_function": f"{ACCOUNT}:hub-content/h/JsonDoc/r/1.0.0"}, "has two"),
        ("RLVR", {"hyperparameters": {"max_prompt_length": 16000}}, "longer sequence_length"),
        ("RLAIF", {"reward_prompt": "kindness"}, "summarize"),
        ("AgentRFT", {"agent_env": "my agent"}, "AgentCore runtime or a Lambda"),
        ("AgentRFT", {"mlflow_resource_arn": f"{ACCOUNT}:mlflow-tracking-server/s"}, "an MLflow app"),
    ],
    ids=str,
)
def test_a_mistake_is_named(service, monkeypatch, technique, changes, words):
    task = SteppedTask(monkeypatch, pausing_clients(), lambda: trainer(service, technique, aws_conn_id=None, **changes))

    task.start()
    task.step()

    assert (task.state, service.calls_to("Create*")) == ("failed", [])
    assert isinstance(task.error, errors.InvalidInputError)
    assert words in str(task.error)


def test_the_two_groups_must_differ_however_they_are_spelled(refusal, service):
    assert "must differ" in str(refusal("AgentRFT", checkpoint_package_group=service.group_arn))


def test_a_metric_condition_needs_mlflow(refusal, service):
    service.inject("access_denied", "ListMlflowApps")
    assert "mlflow_resource_arn" in str(refusal(stop_when=NoImprovement("loss")))


def test_all_mistakes_come_in_one_report(refusal, service):
    few = service.put(f"s3://{service.bucket}/few.jsonl", [{"prompt": "a", "completion": "b"}])

    error = refusal(
        model=GATED, role="x", model_package_group="absent", hyperparameters={"epochs": 1}, training_dataset=few
    )

    assert len(error.problems) == 5


def test_a_required_hyperparameter_and_the_cap(refusal, service):
    uri = MODELS[service.model].recipes[0].entry()["SmtjOverrideParamsS3Uri"]
    spec = {f"p{n}": {"type": "integer", "default": 1} for n in range(101)} | {
        "task": {"type": "string", "required": True}
    }
    service.put(uri, json.dumps(spec))

    message = str(refusal())

    assert "requires 'task'" in message
    assert "this has 101" in message


def test_a_botocore_without_create_job_is_named():
    with pytest.raises(errors.InvalidInputError, match=r"boto3>=1\.43\.56"):
        JobClient(lambda service: object()).require("AgentRFT")


@pytest.mark.parametrize("step_args", [{}, "text", {"operation": "CreateJob", "request": {"JobCategory": "Other"}}])
def test_malformed_step_arguments(run_in_memory, service, step_args):
    with DAG("submit") as dag:
        SubmitJobOperator(task_id="submit", step_args=step_args, retries=1)

    result = run_in_memory(dag)["submit"]

    assert (result.tries, isinstance(result.error, errors.InvalidInputError)) == (1, True)


def test_an_undocumented_chain_only_warns(run_in_memory, service):
    with DAG("chain") as dag:
        trainer(service, "RLAIF", model=trainer(service, "RLVR", task_id="first").output)

    assert "does not document RLAIF after RLVR" in run_in_memory(dag).check()["train"].log


@pytest.mark.parametrize("technique", ["SFT", "AgentRFT"])
@pytest.mark.parametrize("denied", ["DescribeHubContent", "DescribeModelPackageGroup", "GetObject", "ListObjectsV2"])
def test_a_denied_check_warns_and_the_job_goes_ahead(run_in_memory, service, technique, denied):
    fault = service.inject("access_denied", denied)

    result = run_in_memory(one_task(service, technique)).check()["train"]

    assert fault.hits
    assert "denied" in result.log.lower()
    assert result.output == service.jobs[0].package_arn


def test_a_file_that_sagemaker_could_not_read_is_trained_on_as_a_clean_copy(run_in_memory, service):
    clean = service.read(service.datasets["SFT"])
    saved = service.put(f"s3://{service.bucket}/notepad.jsonl", clean.decode().replace("\n", "\r\n").encode("utf-16"))

    result = run_in_memory(one_task(service, training_dataset=saved)).check()["train"]

    used = service.jobs[0].request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"]
    assert used.startswith(service.output_path)
    assert used in result.log
    assert service.read(saved).startswith(b"\xff\xfe")


@pytest.mark.parametrize("native", [False, True], ids=["text", "native"])
def test_a_value_means_the_same_whichever_way_it_came(run_in_memory, service, native):
    typed = {
        "hyperparameters": {"learning_rate": 1e-5, "max_epochs": 3, "merge_weights": False},
        "accept_eula": True,
        "max_runtime": 3600,
        "mlflow_run_name": "2026",
        "tags": {"week": "52"},
        "networking": {"security_group_ids": ["sg-1"], "subnets": ["subnet-1", "subnet-2"]},
    }
    form = typed | {
        "hyperparameters": {"learning_rate": "1e-5", "max_epochs": 3.0, "merge_weights": "false", "seed": ""}
    }
    form |= {"validation_dataset": None, "kms_key_id": " ", "request_overrides": None}
    with DAG("form", render_template_as_native_obj=native) as dag:
        trainer(service, task_id="typed", plan_only=True, **typed)
        trainer(
            service, task_id="form", plan_only="{{ true }}", **{name: f"{{{{ dag_run.conf.{name} }}}}" for name in form}
        )

    result = run_in_memory(dag, conf=form)

    assert result["form"].xcom["step_args"] == result["typed"].xcom["step_args"]
    assert result["form"].xcom["step_args"]["request"]["HyperParameters"]["merge_weights"] == "False"
