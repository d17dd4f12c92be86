"""The account that the service starts with: names, small generated datasets, and a valid request of each kind."""

import json
from collections.abc import Callable, Iterable
from functools import cache

from airflow_agentrft.local.service.apis.job_schemas import SCHEMA_VERSION
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.outcomes import JOB_API_KINDS, KINDS, check_kind
from airflow_agentrft.local.service.mlflow_server import APP, OTHER_APP, TRACKING_SERVER
from airflow_agentrft.local.service.storage import ACCOUNT


def _user(content: object) -> Json:
    return {"role": "user", "content": content}


def _converse(question: str, reply: Json) -> Json:
    turns = [_user([{"text": question}]), {"role": "assistant", **reply}]
    return {"schemaVersion": "bedrock-conversation-2024", "messages": turns}


def _candidate(text: str, label: str) -> Json:
    return {"content": [{"text": text}], "preferenceLabel": label}


# Each has enough rows for a batch of the recipe's default size: SFT's and DPO's in both splits.
_DATASETS: dict[str, tuple[int, Callable[[str, str], Json]]] = {
    "SFT": (80, lambda q, a: {"prompt": q, "completion": f"#### {a}"}),
    "DPO": (160, lambda q, a: {"prompt": q, "chosen": f"#### {a}", "rejected": "I cannot say."}),
    # verl reads these too. Its default batch is 1,024 rows, and it picks the reward by `data_source`.
    "RLVR": (
        1024,
        lambda q, a: {
            "prompt": [_user(q)],
            "reward_model": {"style": "rule", "ground_truth": a},
            "data_source": "openai/gsm8k",
        },
    ),
    "RLAIF": (160, lambda q, a: {"prompt": [_user(q)], "reward_model": {"style": "llmj", "ground_truth": a}}),
    "AgentRFT": (160, lambda q, a: {"prompt": q}),
    "Evaluation": (128, lambda q, a: {"query": q, "response": a}),
    "NovaSFT": (48, lambda q, a: _converse(q, {"content": [{"text": a}]})),
    "NovaDPO": (
        64,
        lambda q, a: _converse(q, {"candidates": [_candidate(a, "preferred"), _candidate("No.", "non-preferred")]}),
    ),
    "NovaRLVR": (64, lambda q, a: {"messages": [_user(q)], "reference_answer": {"answer": a}}),
}


def as_jsonl(rows: Iterable[Json]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@cache
def sample_data(name: str, rows: int | None = None) -> bytes:
    count, row = _DATASETS[name]
    # The training samples share their questions. No model is evaluated on one of those.
    first = 100 if name == "Evaluation" else 2
    pairs = [(first + number // 13, 3 + number % 13) for number in range(rows or count)]
    return as_jsonl(row(f"What is {a} + {b}?", str(a + b)) for a, b in pairs)


class Samples:
    """What exists in a fresh service."""

    account_id = ACCOUNT
    bucket = "local-sagemaker"
    output_path = f"s3://{bucket}/output"
    model = "openai-reasoning-gpt-oss-20b"
    group = "local-models"
    checkpoint_group = "local-checkpoints"
    role_arn = f"arn:aws:iam::{ACCOUNT}:role/local-sagemaker"

    def __init__(self, region: str) -> None:
        self.region = region
        prefix = f"arn:aws:sagemaker:{region}:{ACCOUNT}:"
        self.model_arn = f"arn:aws:sagemaker:{region}:aws:hub-content/SageMakerPublicHub/Model/{self.model}"
        self.group_arn = f"{prefix}model-package-group/{self.group}"
        self.checkpoint_group_arn = f"{prefix}model-package-group/{self.checkpoint_group}"
        self.mlflow_app_arn, self.other_mlflow_app_arn = prefix + APP, prefix + OTHER_APP
        self.mlflow_tracking_server_arn = prefix + TRACKING_SERVER
        self.agent_arn = f"arn:aws:bedrock-agentcore:{region}:{ACCOUNT}:runtime/local_agent-0123456789"
        self.lambda_arn = f"arn:aws:lambda:{region}:{ACCOUNT}:function:local-agent"
        self.datasets = {name: f"s3://{self.bucket}/samples/{name.lower()}.jsonl" for name in _DATASETS}

    def sample_request(self, kind: str, name: str, *, source: str | None = None, **hyperparameters: object) -> Json:
        """Valid arguments for `create_job` (the Job API's categories) or `create_training_job` (the others)."""
        check_kind(kind)
        settings = {key: str(value) for key, value in hyperparameters.items()}
        if kind in JOB_API_KINDS or kind not in KINDS:
            document = json.dumps(self._document(kind, name, source, settings) if kind in KINDS else settings)
            category = {"JobCategory": kind, "JobConfigSchemaVersion": SCHEMA_VERSION}
            return {"JobName": name, "RoleArn": self.role_arn, **category, "JobConfigDocument": document}
        request = {
            "TrainingJobName": name,
            "RoleArn": self.role_arn,
            "HyperParameters": ({"preset_reward_function": "gsm8k"} if kind == "RLVR" else {}) | settings,
            "InputDataConfig": self._channel("train", "RLVR" if kind == "Training" else kind),
            "OutputDataConfig": {"S3OutputPath": self.output_path},
        }
        if kind == "Training":
            image = f"{ACCOUNT}.dkr.ecr.{self.region}.amazonaws.com/trainer:1"
            return request | {
                "AlgorithmSpecification": {"TrainingImage": image, "TrainingInputMode": "File"},
                "ResourceConfig": {"InstanceType": "ml.g5.xlarge", "InstanceCount": 1, "VolumeSizeInGB": 30},
            }
        work = {"JobType": "FineTuning", "CustomizationTechnique": kind, "Peft": "LORA"}
        if kind == "Evaluation":
            work = {"JobType": "Evaluation", "EvaluationType": "CustomScorerEvaluation"}
            request["HyperParameters"] = {"task": "gen_qa", "strategy": "gen_qa"} | settings
        return request | {
            "ServerlessJobConfig": {"BaseModelArn": self.model_arn, **work},
            "ModelPackageConfig": {"ModelPackageGroupArn": self.group_arn}
            | ({"SourceModelPackageArn": source} if source else {}),
            "MlflowConfig": {"MlflowResourceArn": self.mlflow_app_arn},
        }

    def _document(self, kind: str, name: str, source: str | None, settings: dict[str, str]) -> Json:
        mlflow = {"MlflowConfig": {"MlflowResourceArn": self.mlflow_app_arn}}
        model = {"BaseModelArn": self.model_arn, "HyperParameters": settings}
        output = {"S3OutputPath": f"{self.output_path}/{name}/"}
        packages = {"InputModelPackageArn": source} if source else {}
        agent = {"AgentConfig": {"BedrockAgentCoreConfig": {"AgentRuntimeArn": self.agent_arn}}}
        if kind == "AgentRFTEvaluation":
            inputs = {"InputDataConfig": self._channel("evaluation", "AgentRFT")}
            chained = {"ModelPackageConfig": packages} if source else {}
            return agent | inputs | chained | {"OutputDataConfig": output | mlflow, "EvaluationConfig": model}
        packages["OutputModelPackageGroupArn"] = self.group_arn
        packages["IntermediateCheckpointModelPackageGroupArn"] = self.checkpoint_group_arn
        return agent | {
            "InputDataConfig": self._channel("train", kind),
            "OutputDataConfig": output,
            "ModelPackageConfig": packages,
            "TrainingConfig": model | mlflow,
        }

    def _channel(self, name: str, dataset: str) -> list[Json]:
        source = {"S3DataType": "S3Prefix", "S3Uri": self.datasets[dataset]}
        return [{"ChannelName": name, "DataSource": {"S3DataSource": source}}]
