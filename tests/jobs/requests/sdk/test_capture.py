import json
import os
import subprocess
import sys

import boto3
import pytest
from botocore.config import Config

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError, MissingExtraError
from airflow_agentrft.jobs.requests.sdk.capture import capture, without_generated_names


@pytest.mark.parametrize(("technique", "operation"), [("DPO", "CreateTrainingJob"), ("AgentRFT", "CreateJob")])
def test_a_capture_is_plain_json_and_starts_nothing(local_sagemaker, captured, make_trainer, technique, operation):
    step_args = captured(lambda session: make_trainer(technique, session).train())
    assert json.loads(json.dumps(step_args)) == step_args
    assert (step_args["operation"], local_sagemaker.calls_to("Create*Job")) == (operation, [])
    assert not {"JobName", "TrainingJobName"} & step_args["request"].keys()
    assert isinstance(step_args["request"].get("JobConfigDocument", ""), str)


@pytest.mark.parametrize("technique", ["SFT", "AgentRFT"])
@pytest.mark.parametrize("own_session", [False, True])
def test_a_trainer_without_the_session_cannot_start_a_job(
    local_sagemaker, captured, make_trainer, technique, own_session
):
    def step_args(session):
        from sagemaker.core.helper.session_helper import Session

        return make_trainer(technique, Session(boto3.Session()) if own_session else None).train(wait=False)

    with pytest.raises(InvalidInputError, match="sagemaker_session=session"):
        captured(step_args)
    assert local_sagemaker.calls_to("Create*Job") == []


@pytest.mark.parametrize("platform", ["HyperPodCompute", "TrainingJobCompute"])
def test_compute_that_the_sdk_cannot_capture_is_refused(captured, make_trainer, platform):
    def step_args(session):
        from sagemaker.core.training import configs

        cluster = {"cluster_name": "c"} if platform == "HyperPodCompute" else {}
        # Set afterwards, because the constructor would want HyperPod recipes, which the local hub lacks.
        trainer = make_trainer("SFT", session)
        trainer.compute = getattr(configs, platform)(instance_type="ml.p5.48xlarge", **cluster)
        return trainer.train()

    with pytest.raises(InvalidInputError, match="has compute="):
        captured(step_args)


def test_forgetting_train_is_explained(captured, make_trainer):
    with pytest.raises(InvalidInputError, match=r"returned a SFTTrainer.*return trainer\.train"):
        captured(lambda session: make_trainer("SFT", session))


@pytest.mark.parametrize(
    ("technique", "argument", "path"),
    [
        ("SFT", "mlflow_run_name", "request.MlflowConfig.MlflowRunName"),
        ("AgentRFT", "mlflow_run_name", "request.JobConfigDocument.TrainingConfig.MlflowConfig.MlflowRunName"),
    ],
)
def test_a_pipeline_variable_is_named(captured, make_trainer, technique, argument, path):
    def step_args(session):
        from sagemaker.core.workflow.parameters import ParameterString

        return make_trainer(technique, session, **{argument: ParameterString("run")}).train()

    with pytest.raises(InvalidInputError) as refused:
        captured(step_args)
    assert f"{path} is a pipeline variable" in str(refused.value)


def test_an_outage_that_the_sdk_calls_a_value_error_stays_retryable(local_sagemaker, make_trainer):
    local_sagemaker.inject("server_error", "HeadBucket", service="s3")
    with pytest.raises(ValueError, match="Failed to validate") as failure:
        capture(
            lambda session: make_trainer("SFT", session).train(),
            AwsClients(boto3.Session(), config=Config(retries={"total_max_attempts": 1})),
        )
    assert not isinstance(failure.value, InvalidInputError)


def test_the_connections_endpoints_reach_every_client(local_sagemaker, make_trainer):
    endpoints = {}

    def step_args(session):
        endpoints["sts"] = session.boto_session.client(
            "sts", endpoint_url=local_sagemaker.url + "/sdk"
        ).meta.endpoint_url
        endpoints["sqs"] = boto3.resource("sqs").meta.client.meta.endpoint_url
        return make_trainer("SFT", session).train()

    def endpoint_for(service):
        return local_sagemaker.url + ("/queues" if service == "sqs" else "")

    capture(step_args, AwsClients(boto3.Session(), endpoint_for=endpoint_for))
    assert endpoints == {"sts": local_sagemaker.url, "sqs": local_sagemaker.url + "/queues"}


def test_the_extra_is_named_when_the_sdk_is_missing(captured, monkeypatch):
    monkeypatch.setattr("airflow_agentrft.jobs.requests.sdk.capture.find_spec", lambda name: None)
    with pytest.raises(MissingExtraError, match=r"airflow-agentrft\[sdk\]"):
        captured(lambda session: None)


FIRST_IMPORT = """
import logging, os, sys
import boto3
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.requests.sdk.capture import capture, without_generated_names

without_generated_names({"operation": "CreateJob", "request": {}})
assert "sagemaker" not in sys.modules
root = logging.getLogger()
root.addHandler(logging.StreamHandler(sys.stdout))
state = lambda: (list(root.handlers), root.level, sys.excepthook, boto3.DEFAULT_SESSION, dict(os.environ))
before = state()

def step_args(session):
    import sagemaker.train.sft_trainer
    from sagemaker.core.utils.utils import configure_logging

    logging.getLogger("task").warning("during")
    configure_logging("DEBUG")
    raise KeyError

try:
    capture(step_args, AwsClients(boto3.Session(region_name="us-west-2")))
except KeyError:
    assert state() == before
    logging.getLogger("task").warning("after")
"""


def test_the_first_import_needs_no_region_and_leaves_logging_alone(local_sagemaker):
    env = {name: value for name, value in os.environ.items() if name != "AWS_DEFAULT_REGION"}
    result = subprocess.run([sys.executable, "-c", FIRST_IMPORT], env=env, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout.split()[-2:]) == (0, ["during", "after"]), result.stderr


@pytest.fixture
def compare(captured, next_second):
    """Capture twice, a tick apart. The requests must differ as sent; says whether they are the same job."""

    def run(first, second):
        one = captured(first)
        next_second()
        two = captured(second)
        assert one["request"] != two["request"]
        return without_generated_names(one) == without_generated_names(two)

    return run


@pytest.mark.parametrize("base", ["script", "s" * 49])
def test_uploaded_code_is_the_same_job_under_a_new_prefix(captured, next_second, script_trainer, base):
    first = captured(script_trainer(base))
    # Thirteen digits of a cut timestamp may not have moved, so this looks at what was recognised too.
    assert [text for text in first["generated"] if text.endswith("/input/code")]
    next_second()
    assert without_generated_names(captured(script_trainer(base))) == without_generated_names(first)


def test_another_command_is_another_job(compare, script_trainer):
    assert not compare(script_trainer(), script_trainer(command="python train.py --fast"))


def test_a_role_that_the_sdk_cannot_find_is_not_retried(captured, make_trainer):
    with pytest.raises(InvalidInputError, match="No IAM role could be resolved"):
        captured(lambda session: make_trainer("SFT", session, role=None).train())


@pytest.mark.usefixtures("default_role")
@pytest.mark.parametrize(("suffix", "same"), [("", True), ("-2", False)])
def test_a_reward_lambda_is_known_by_its_arn(local_sagemaker, compare, make_trainer, suffix, same):
    def rewarded_by(arn):
        options = {"custom_reward_function": arn, "skip_reward_validation": True, "preset_reward_function": None}
        return lambda session: make_trainer("RLVR", session, **options).train()

    assert compare(rewarded_by(local_sagemaker.lambda_arn), rewarded_by(local_sagemaker.lambda_arn + suffix)) == same


@pytest.mark.parametrize(("second", "same"), [("Be kind.", True), ("Be harsh.", False)])
def test_a_fresh_prompt_version_is_known_by_its_text(local_sagemaker, compare, make_trainer, tmp_path, second, same):
    def judged_by(prompt):
        def step_args(session):
            from sagemaker.ai_registry.evaluator import Evaluator

            session.default_bucket()
            (tmp_path / "prompt.jinja").write_text(prompt)
            source, role = str(tmp_path / "prompt.jinja"), local_sagemaker.role_arn
            judge = Evaluator.create("judge", "RewardPrompt", source, role=role, sagemaker_session=session, wait=False)
            return make_trainer("RLAIF", session, reward_prompt=judge.arn).train()

        return step_args

    assert compare(judged_by("Be kind."), judged_by(second)) == same


@pytest.mark.parametrize(("second", "same"), [("4", True), ("5", False)])
def test_a_fresh_dataset_version_is_known_by_its_rows(local_sagemaker, compare, make_trainer, tmp_path, second, same):
    def trained_on(answer):
        def step_args(session):
            from sagemaker.ai_registry.dataset import DataSet

            session.default_bucket()
            (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "2+2", "completion": answer}))
            source, role = str(tmp_path / "rows.jsonl"), local_sagemaker.role_arn
            rows = DataSet.create("rows", source, role=role, sagemaker_session=session, wait=False)
            return make_trainer("SFT", session, training_dataset=rows.arn).train()

        return step_args

    assert compare(trained_on("4"), trained_on(second)) == same


def test_a_timestamp_of_the_users_own_is_a_real_change(compare, make_trainer):
    def on(stamp):
        return lambda session: make_trainer("SFT", session, mlflow_run_name=f"export-{stamp}").train()

    assert not compare(on("20240101120000"), on("20240102120000"))


def test_a_generated_name_in_a_recipe_is_not_a_change(captured, next_second, make_trainer):
    def step_args(session):
        overrides = {"training_config": {"max_epochs": 3}}
        return make_trainer("SFT", session, base_job_name="mine", overrides=overrides).train()

    first = captured(step_args)
    next_second()
    assert without_generated_names(captured(step_args)) == without_generated_names(first)


def test_a_recipe_file_is_known_by_its_contents(local_sagemaker, compare, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("run: {model_type: llm_finetuning_aws}\ntraining_config: {max_epochs: 1}\n")

    def for_epochs(epochs):
        def step_args(session):
            from sagemaker.core.training.configs import Compute
            from sagemaker.train.model_trainer import ModelTrainer

            return ModelTrainer.from_recipe(
                training_recipe=str(recipe),
                recipe_overrides={"training_config": {"max_epochs": epochs}},
                compute=Compute(instance_type="ml.p5.48xlarge", instance_count=1),
                training_image="123456789012.dkr.ecr.us-west-2.amazonaws.com/trainer:1",
                role=local_sagemaker.role_arn,
                sagemaker_session=session,
            ).train()

        return step_args

    assert compare(for_epochs(2), for_epochs(2))
    assert not compare(for_epochs(2), for_epochs(3))
