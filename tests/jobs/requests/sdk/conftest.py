"""The SDK makes clients as it is imported, so it is imported only once the local service is in the environment."""

import os
import time
from importlib import import_module
from pathlib import Path

import boto3
import pytest
import yaml

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.requests.sdk.capture import capture

TRAINERS = {
    "SFT": "sft_trainer.SFTTrainer",
    "DPO": "dpo_trainer.DPOTrainer",
    "RLAIF": "rlaif_trainer.RLAIFTrainer",
    "RLVR": "rlvr_trainer.RLVRTrainer",
    "AgentRFT": "multi_turn_rl_trainer.MultiTurnRLTrainer",
}
AGENT_NAMES = {
    "model_package_group": "output_model_package_group",
    "checkpoint_package_group": "intermediate_checkpoint_model_package_group",
    "mlflow_resource_arn": "mlflow_app_arn",
    "kms_key_id": "kms_key_arn",
}


@pytest.fixture(autouse=True)
def sdk_on_loopback(local_sagemaker, monkeypatch):
    # The SDK spells out the public STS host, whatever AWS_ENDPOINT_URL says.
    sts = "sagemaker.core.helper.session_helper.sts_regional_endpoint"
    monkeypatch.setattr(sts, lambda region: local_sagemaker.url)
    # DataSet.create sends telemetry although the SDK's configuration opts out.
    sender = "sagemaker.core.telemetry.telemetry_logging._send_telemetry_request"
    monkeypatch.setattr(sender, lambda *args, **kwargs: None)


@pytest.fixture(autouse=True)
def quick_config_checks(monkeypatch):
    """The SDK checks its own config schema against the metaschema at each look-up, which is most of a test's time."""
    monkeypatch.setattr("jsonschema.Draft202012Validator.check_schema", lambda schema: None)


@pytest.fixture
def default_role(local_sagemaker, monkeypatch, tmp_path):
    """The SDK registers a reward Lambda under its configured role, and not under the trainer's."""
    config = yaml.safe_load(Path(os.environ["SAGEMAKER_USER_CONFIG_OVERRIDE"]).read_text())
    config["SageMaker"]["TrainingJob"] = {"RoleArn": local_sagemaker.role_arn}
    (tmp_path / "sagemaker.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(tmp_path / "sagemaker.yaml"))


@pytest.fixture
def arguments_for(local_sagemaker):
    """The least that each of our operators needs."""
    service = local_sagemaker

    def make(technique):
        own = {
            "RLVR": {"preset_reward_function": "gsm8k"},
            "AgentRFT": {"agent_env": service.agent_arn, "checkpoint_package_group": service.checkpoint_group},
        }
        return own.get(technique, {}) | {
            "model": service.model,
            "training_dataset": service.datasets[technique],
            "model_package_group": service.group,
            "role": service.role_arn,
            "s3_output_path": service.output_path,
            "mlflow_resource_arn": service.mlflow_app_arn,
        }

    return make


@pytest.fixture
def make_trainer(arguments_for):
    """The SDK's trainer, from arguments as our operators spell them."""

    def make(technique, session, **changes):
        from sagemaker.core.shapes import StoppingCondition, VpcConfig
        from sagemaker.train.common import TrainingType

        given = {name: value for name, value in (arguments_for(technique) | changes).items() if value is not None}
        if preset := given.pop("preset_reward_function", None):
            given["hyperparameters"] = given.get("hyperparameters", {}) | {"preset_reward_function": preset}
        if runtime := given.pop("max_runtime", None):
            given["stopping_condition"] = StoppingCondition(max_runtime_in_seconds=runtime)
        if "networking" in given:
            given["networking"] = VpcConfig(**given["networking"])
        if "training_type" in given:
            given["training_type"] = TrainingType[given["training_type"]]
        if "tags" in given:
            given["tags"] = [{"key": key, "value": value} for key, value in given["tags"].items()]
        if technique == "AgentRFT":
            given = {AGENT_NAMES.get(name, name): value for name, value in given.items()}
        module, name = TRAINERS[technique].split(".")
        return getattr(import_module(f"sagemaker.train.{module}"), name)(sagemaker_session=session, **given)

    return make


@pytest.fixture
def captured(local_sagemaker):
    aws = AwsClients(boto3.Session(), endpoint_for=lambda service: local_sagemaker.url)
    return lambda fn: capture(fn, aws)


@pytest.fixture
def script_trainer(local_sagemaker, tmp_path):
    """A step_args function for a ModelTrainer that uploads `tmp_path / "code"`."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text("print('one')\n")

    def make(base_job_name="script", command="python train.py", **options):
        def step_args(session):
            from sagemaker.core.training.configs import CheckpointConfig, Compute, InputData, SourceCode
            from sagemaker.train.model_trainer import ModelTrainer

            trainer = ModelTrainer(
                sagemaker_session=session,
                role=local_sagemaker.role_arn,
                base_job_name=base_job_name,
                training_image="123456789012.dkr.ecr.us-west-2.amazonaws.com/trainer:1",
                source_code=SourceCode(source_dir=str(tmp_path / "code"), command=command),
                compute=Compute(instance_type="ml.m5.xlarge", instance_count=1),
                checkpoint_config=CheckpointConfig(),
                **options,
            )
            return trainer.train([InputData(channel_name="train", data_source=local_sagemaker.datasets["SFT"])])

        return step_args

    return make


@pytest.fixture
def next_second():
    """Wait until the SDK's timestamps differ from those it has made so far."""

    def wait():
        second = int(time.time())
        while int(time.time()) == second:
            time.sleep(0.02)

    return wait
