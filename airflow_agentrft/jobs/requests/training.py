"""Step arguments for each technique: the requests that the SageMaker SDK's trainers would send."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.job import DAY
from airflow_agentrft.jobs.requests import hyperparameters, lookups
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.inputs import Datasets, channels, usable_datasets
from airflow_agentrft.jobs.requests.lookups import Model
from airflow_agentrft.jobs.requests.recipes import Recipe, find_recipe, unread_recipe
from airflow_agentrft.jobs.requests.rewards import Reward, resolve_reward
from airflow_agentrft.jobs.requests.step_args import BOTOCORE_NEEDED, StepArgs
from airflow_agentrft.rendered import literal
from airflow_agentrft.techniques import Technique, technique_named

log = logging.getLogger(__name__)

JOB_SCHEMA_VERSION = "1.0.0"
_RUNTIME_QUOTA = 5 * DAY


@dataclass(frozen=True)
class _Training:
    """What both request forms are made of."""

    technique: Technique
    model: Model
    lora: bool
    sequence_length: str | None
    defaults: dict[str, str]
    chosen: dict[str, str]
    reward: Reward
    accept_eula: bool
    recipe: Recipe


def training_step_args(aws: AwsClients, arguments: Arguments, technique: str) -> StepArgs:
    """Raises one InvalidInputError that lists every mistake."""
    training = _resolve(aws, arguments, technique_named(technique))
    build = _agent_request if training.technique.multi_turn else _single_turn_request
    operation, request = build(aws, arguments, training)
    request["RoleArn"] = arguments.arn("role", "role", required=True)
    request["Tags"] = _tags(training.model, arguments.tags())
    overrides = arguments.mapping("request_overrides")
    arguments.problems.raise_any()
    return StepArgs.from_json({"operation": operation, "request": without_absent(request)}).overridden(overrides)


def without_absent(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: without_absent(entry) for key, entry in value.items() if entry is not None and entry != {}}


def _resolve(aws: AwsClients, arguments: Arguments, technique: Technique) -> _Training:
    model, accept_eula = lookups.resolve_licensed_model(aws, arguments)
    training_type = (arguments.text("training_type") or "LORA").upper()
    if training_type not in {"LORA", "FULL"}:
        arguments.problems.append(f"training_type must be LORA or FULL, not {training_type!r}.")
    lora, sequence_length = training_type != "FULL", _sequence_length(aws, arguments)
    recipe = unread_recipe(technique.name)
    with arguments.problems.collect():
        recipe = find_recipe(aws, model, technique.name, lora=lora, sequence_length=sequence_length)

    if (earlier := model.source_technique) and technique.name not in earlier.followed_by:
        log.warning("AWS does not document %s after %s, and may refuse it.", technique.name, earlier.name)
    if model.source_package_arn and not lora:
        log.warning("AWS documents chaining for LoRA only, and may refuse a FULL job.")

    reward = resolve_reward(aws, technique, arguments, recipe, model)
    given = arguments.mapping("hyperparameters") | reward.hyperparameters
    chosen = hyperparameters.check(given, recipe, arguments.problems)
    defaults = hyperparameters.defaults(recipe)
    defaults.pop(reward.displaces or "", None)
    arguments.workload.defaults = defaults
    return _Training(technique, model, lora, sequence_length, defaults, chosen, reward, accept_eula, recipe)


def _single_turn_request(aws: AwsClients, arguments: Arguments, training: _Training) -> tuple[str, dict[str, Any]]:
    model, runtime = training.model, arguments.max_runtime()
    if runtime and runtime > _RUNTIME_QUOTA:
        log.warning("max_runtime is over five days. Lower it, unless the account's quota was raised.")
    request = {
        "HyperParameters": training.defaults | training.chosen,
        "OutputDataConfig": {
            "S3OutputPath": lookups.resolve_output(aws, arguments),
            "KmsKeyId": arguments.text("kms_key_id"),
        },
        "ServerlessJobConfig": {
            "BaseModelArn": model.arn,
            "JobType": "FineTuning",
            "CustomizationTechnique": training.technique.name,
            "Peft": "LORA" if training.lora else None,
            "AcceptEula": training.accept_eula or None,
            "EvaluatorArn": training.reward.evaluator_arn,
            "SequenceLength": training.sequence_length,
        },
        "ModelPackageConfig": {
            "ModelPackageGroupArn": lookups.resolve_group(aws, arguments, "model_package_group"),
            "SourceModelPackageArn": model.source_package_arn,
        },
        "MlflowConfig": lookups.resolve_mlflow(aws, arguments),
        "VpcConfig": arguments.networking(),
        "StoppingCondition": {"MaxRuntimeInSeconds": runtime} if runtime else None,
        "InputDataConfig": channels(
            _datasets(aws, arguments, training),
            S3DataType=training.technique.nova_data_type if model.nova else "S3Prefix",
            S3DataDistributionType="FullyReplicated",
        ),
    }
    return "CreateTrainingJob", request


def _agent_request(aws: AwsClients, arguments: Arguments, training: _Training) -> tuple[str, dict[str, Any]]:
    model = training.model
    final, checkpoints = (
        lookups.resolve_group(aws, arguments, name, restricted=model.nova)
        for name in ("model_package_group", "checkpoint_package_group")
    )
    if final and checkpoints and final.lower() == checkpoints.lower():
        arguments.problems.append("checkpoint_package_group must differ from model_package_group. Use a second group.")
    mlflow = lookups.resolve_mlflow(aws, arguments, apps_only=True)
    if mlflow is None and not arguments.text("mlflow_resource_arn"):
        arguments.problems.append(
            f"SageMaker runs no {training.technique.name} job without an MLflow app. Set mlflow_resource_arn."
        )
    document = {
        "AgentConfig": lookups.resolve_agent(aws, arguments),
        "OutputDataConfig": {
            "S3OutputPath": lookups.resolve_output(aws, arguments),
            "KmsKeyArn": lookups.resolve_kms_arn(aws, arguments),
        },
        "ModelPackageConfig": {
            "OutputModelPackageGroupArn": final,
            "IntermediateCheckpointModelPackageGroupArn": checkpoints,
            "InputModelPackageArn": model.source_package_arn,
        },
        "TrainingConfig": {
            "BaseModelArn": model.arn,
            "MlflowConfig": mlflow,
            "AcceptEula": training.accept_eula,
            "HyperParameters": {k: v for k, v in training.chosen.items() if v != training.defaults.get(k)},
        },
        "VpcConfig": arguments.networking(),
        "InputDataConfig": channels(_datasets(aws, arguments, training)),
    }
    request = {
        "JobCategory": training.technique.job_kind,
        "JobConfigSchemaVersion": JOB_SCHEMA_VERSION,
        "JobConfigDocument": document,
    }
    return "CreateJob", request


def _datasets(aws: AwsClients, arguments: Arguments, training: _Training) -> Datasets:
    given = Datasets(arguments.dataset("training_dataset", required=True), arguments.dataset("validation_dataset"))
    # If the user's batch size was refused, checking the data against the default one would add a misleading mistake.
    refused = "global_batch_size" in arguments.mapping("hyperparameters").keys() - training.chosen.keys()
    settings = training.defaults | training.chosen
    batch = "" if refused else settings.get("global_batch_size", "")
    split_ratio = literal(settings.get("train_val_split_ratio"))
    datasets = usable_datasets(
        aws,
        arguments,
        given,
        training.technique.name,
        batch_size=int(batch) if batch.isdigit() else None,
        batch_sizes=hyperparameters.batch_sizes(training.recipe),
        nova=training.model.nova if training.model.hub_id else None,
        split_ratio=split_ratio if isinstance(split_ratio, float) else None,
        sequence_tokens=training.recipe.sequence_tokens,
    )
    if "max_steps" in training.chosen and datasets.rows:
        _warn_if_epochs_end_first(settings, datasets.rows)
    return datasets


def _warn_if_epochs_end_first(settings: dict[str, str], rows: int) -> None:
    """Guess: of `max_steps` and `max_epochs`, the one reached first ends the job, and a part of a batch is dropped."""
    counts = [settings.get(name, "") for name in ("max_steps", "max_epochs", "global_batch_size")]
    if all(count.isdigit() and int(count) for count in counts):
        steps, epochs, batch = map(int, counts)
        if 0 < (possible := epochs * (rows // batch)) < steps:
            log.warning(
                f"Training will end after about {possible:,} steps, not {steps:,}: it is capped at {epochs} epochs of "
                f"{rows:,} rows in batches of {batch}. For more steps, add rows, or raise the hyperparameter "
                "max_epochs."
            )


def sequence_length_problem(aws: AwsClients) -> str | None:
    import botocore

    if "SequenceLength" in aws.client("sagemaker").meta.service_model.shape_for("ServerlessJobConfig").members:
        return None
    return (
        f"sequence_length needs boto3 and botocore {BOTOCORE_NEEDED['SequenceLength']} or later, and this is "
        f"{botocore.__version__}. Upgrade both, or leave it out. On MWAA, raise their pins in a copy of its "
        "constraints file."
    )


def _sequence_length(aws: AwsClients, arguments: Arguments) -> str | None:
    length = arguments.text("sequence_length")
    if length and (problem := sequence_length_problem(aws)):
        arguments.problems.append(problem)
    if length and length.isdigit() and int(length) % 1024 == 0:
        return f"{int(length) // 1024}K"
    return length and length.upper()


def _tags(model: Model, given: list[dict[str, str]]) -> list[dict[str, str]]:
    """The SDK tags each job with its model and hub, and SageMaker Studio groups jobs by those tags."""
    studio = {"sagemaker-sdk:jumpstart-model-id": model.hub_id, "sagemaker-sdk:jumpstart-hub-name": model.hub_name}
    tags = studio | {tag["Key"]: tag["Value"] for tag in given}
    return [{"Key": key, "Value": value} for key, value in tags.items()]
