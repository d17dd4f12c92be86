"""For the same inputs, our operators and the SDK's trainers put the same request on the wire.

Both sides really create their job in the local service, and the two recorded requests are compared. Only the
differences listed in docs/guides/sagemaker-sdk.md are taken out first.
"""

import json

import boto3
import pytest
from airflow.sdk import DAG

import airflow_agentrft

NOVA = "nova-textgeneration-lite-v2"
GATED = "meta-textgeneration-llama-3-2-1b-instruct"
SINGLE_TURN = ["SFT", "DPO", "RLAIF", "RLVR"]
ALL = [*SINGLE_TURN, "AgentRFT"]


def everything(s, technique):
    return {
        "validation_dataset": s.put(f"s3://{s.bucket}/held-out.jsonl", s.read(s.datasets[technique])),
        "networking": {"security_group_ids": ["sg-0123456789abcdef0"], "subnets": ["subnet-0a", "subnet-0b"]},
        "kms_key_id": f"arn:aws:kms:{s.region}:{s.account_id}:key/11111111-2222-3333-4444-555555555555",
        "mlflow_experiment_name": "support",
        "mlflow_run_name": "first",
        "tags": {"team": "search"},
        "accept_eula": True,
        "hyperparameters": {"learning_rate": 0.00002, "lora_rank": 16, "lora_alpha": 64},
        **({"bedrock_agentcore_qualifier": "live"} if technique == "AgentRFT" else {"max_runtime": 3600}),
    }


def nova(s, technique):
    if technique != "AgentRFT":
        model = "nova-textgeneration-lite" if technique == "DPO" else NOVA
        return {"model": model, "training_dataset": s.datasets[f"Nova{technique}"]} | (
            lambda_reward(s, technique) if technique == "RLVR" else {}
        )
    groups = {name: name.replace("_", "-") for name in ("model_package_group", "checkpoint_package_group")}
    return {"model": NOVA} | {name: s.create_group(group, restricted=True) for name, group in groups.items()}


def registered(s, technique):
    uri = s.datasets[technique]
    return {"training_dataset": s.add_dataset("train", uri), "validation_dataset": s.add_dataset("held-out", uri)}


def lambda_reward(s, technique):
    return {"preset_reward_function": None, "custom_reward_function": s.add_evaluator("reward", s.lambda_arn)}


def own_prompt(s, technique):
    return {"reward_prompt": s.add_evaluator("judge", s.put(f"s3://{s.bucket}/judge.jinja", "Rate the answer."))}


CASES = {
    "least": (ALL, {}),
    "vpc-kms-and-the-rest": (ALL, everything),
    "chained": (ALL, lambda s, technique: {"model": s.add_package()}),
    "dataset-arns": (ALL, registered),
    "default-mlflow": (["SFT", "AgentRFT"], {"mlflow_resource_arn": None}),
    "full": (SINGLE_TURN, {"training_type": "FULL"}),
    "sequence-length": (
        ["SFT", "RLVR"],
        lambda s, technique: {"sequence_length": "4K" if technique == "SFT" else "16K"},
    ),
    "gated": (["SFT"], {"model": GATED, "accept_eula": True}),
    "group-arn": (["DPO"], lambda s, technique: {"model_package_group": s.group_arn}),
    "booleans": (["SFT"], {"hyperparameters": {"merge_weights": False}}),
    "nova": (["SFT", "DPO", "RLVR", "AgentRFT"], nova),
    "other-preset": (["RLVR"], {"preset_reward_function": "prime_math"}),
    "evaluator": (["RLVR"], lambda_reward),
    "judge": (["RLAIF"], {"reward_model_id": "openai.gpt-oss-20b-1:0", "reward_prompt": "Builtin.Faithfulness"}),
    "own-prompt": (["RLAIF"], own_prompt),
    "lambda-agent": (["AgentRFT"], lambda s, technique: {"agent_env": s.lambda_arn}),
}


@pytest.fixture
def plain_session(local_sagemaker):
    """The SDK as a notebook uses it, with none of our code in between."""
    from sagemaker.core.helper import session_helper
    from sagemaker.core.utils.utils import SageMakerClient

    SageMakerClient.reset()
    boto3.setup_default_session()
    yield session_helper.Session(boto3.DEFAULT_SESSION)
    SageMakerClient.reset()


def comparable(call):
    request = dict(call.params)
    name = request.pop("TrainingJobName", None) or request.pop("JobName")
    request["Tags"] = [tag for tag in request["Tags"] if not tag["Key"].startswith("airflow:")]
    if "JobConfigDocument" in request:
        document = request["JobConfigDocument"] = json.loads(request["JobConfigDocument"])
        output = document["OutputDataConfig"]
        output["S3OutputPath"] = output["S3OutputPath"].removesuffix(f"/{name}/")
    return call.operation, request


@pytest.mark.parametrize(
    ("technique", "changes"),
    [
        pytest.param(technique, changes, id=f"{technique}-{name}")
        for name, (techniques, changes) in CASES.items()
        for technique in techniques
    ],
)
def test_the_same_inputs_give_the_same_request(
    local_sagemaker, run_in_memory, arguments_for, make_trainer, plain_session, technique, changes
):
    changes = changes(local_sagemaker, technique) if callable(changes) else changes
    with DAG("differential") as dag:
        operator = getattr(airflow_agentrft, f"{technique}Operator")
        operator(task_id="ours", wait_for_completion=False, **arguments_for(technique) | changes)
    run_in_memory(dag).check()
    skip = {"skip_reward_validation": True} if technique == "RLVR" else {}
    make_trainer(technique, plain_session, **changes | skip).train(wait=False)
    ours, theirs = map(comparable, local_sagemaker.calls_to("Create*Job"))
    assert ours == theirs
