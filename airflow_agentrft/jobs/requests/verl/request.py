"""The training job that runs verl. Building it creates nothing."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_agentrft import rendered
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.job import DEFAULT_RUNTIME
from airflow_agentrft.jobs.requests import lookups
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.inputs import channel
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.requests.training import without_absent
from airflow_agentrft.jobs.requests.verl import config, launch
from airflow_agentrft.jobs.requests.verl.compose import compose
from airflow_agentrft.jobs.requests.verl.overrides import Setting, Settings, overrides_of, read_config, split_at_limits

if TYPE_CHECKING:
    from airflow_agentrft.datasets.storage import DataFile

log = logging.getLogger(__name__)

_CODE_CHANNEL = "agentrft"
_CHANNELS = "/opt/ml/input/data/"
_DATASETS = {"train": "training_dataset", "validation": "validation_dataset"}
_SCRIPT = Path(launch.__file__)
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+|/.+")

# verl prints `step:3 - actor/pg_loss:np.float64(0.02) - ...`.
_NUMBER = r":(?:np\.float\d+\()?(-?[0-9.]+(?:e[-+]?[0-9]+)?)"
_LOGGED = ("critic/rewards/mean", "critic/score/mean", "actor/pg_loss", "actor/entropy", "actor/grad_norm")
METRIC_DEFINITIONS = [
    *({"Name": name, "Regex": name + _NUMBER} for name in (*_LOGGED, "response_length/mean", "training/global_step")),
    {"Name": "val-core", "Regex": r"val-core/\S+/mean@[0-9]+" + _NUMBER},
]


@dataclass(frozen=True)
class VerlJob:
    step_args: StepArgs
    #: What must be in S3 before the job starts, by URI.
    uploads: dict[str, bytes]
    #: An MlflowConfig, if the job logs to SageMaker's MLflow.
    mlflow: dict[str, str] | None


@dataclass(frozen=True)
class _Input:
    uri: str
    #: None if that cannot be told: the job's role may be able to read what Airflow's cannot.
    files: list[DataFile] | None


def verl_job(aws: AwsClients, arguments: Arguments, workspace_for: Callable[[str], str], dag_folder: Path) -> VerlJob:
    """Raises one InvalidInputError that lists every mistake.

    :param workspace_for: Names the folder for code and checkpoints, given a digest of the inputs' contents.
    """
    output = (lookups.resolve_output(aws, arguments) or "").rstrip("/")
    inputs = _inputs(aws, arguments)
    folder = f"{output}/verl/{workspace_for(_contents(inputs))}"
    resources = _resources(arguments)
    settings, mlflow = _settings(aws, arguments, resources, inputs, dag_folder)
    in_request, overflow = split_at_limits(overrides_of(settings))
    if arguments.text("model_package_group"):
        lookups.resolve_group(aws, arguments, "model_package_group")
    request = {
        "RoleArn": arguments.arn("role", "role", required=True),
        "AlgorithmSpecification": {
            "TrainingImage": arguments.text("training_image", required=True),
            "TrainingInputMode": "File",
            "ContainerEntrypoint": ["python3", f"{_CHANNELS}{_CODE_CHANNEL}/{_SCRIPT.name}"],
            "ContainerArguments": in_request,
            "MetricDefinitions": METRIC_DEFINITIONS,
        },
        "ResourceConfig": resources,
        "InputDataConfig": [
            channel(name, uri, S3DataDistributionType="FullyReplicated")
            for name, uri in [*((name, each.uri) for name, each in inputs.items()), (_CODE_CHANNEL, f"{folder}/code/")]
        ],
        "CheckpointConfig": {"S3Uri": f"{folder}/checkpoints/"},
        "OutputDataConfig": {
            "S3OutputPath": output,
            "KmsKeyId": arguments.text("kms_key_id"),
            "CompressionType": "NONE",
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": arguments.max_runtime() or DEFAULT_RUNTIME},
        "Environment": _environment(arguments, mlflow),
        "VpcConfig": arguments.networking(),
        "Tags": arguments.tags(),
    }
    overrides = arguments.mapping("request_overrides")
    arguments.problems.raise_any()
    step_args = StepArgs("CreateTrainingJob", without_absent(request)).overridden(overrides)
    if step_args.request.get("OutputDataConfig", {}).get("CompressionType") != "NONE":
        raise InvalidInputError("request_overrides cannot compress the model, which the task must read. Remove that.")
    code = {_SCRIPT.name: _SCRIPT.read_bytes(), launch.OVERFLOW: json.dumps(overflow).encode()}
    return VerlJob(step_args, {f"{folder}/code/{name}": content for name, content in code.items()}, mlflow)


def _resources(arguments: Arguments) -> dict[str, Any]:
    count = rendered.literal(arguments.given["instance_count"])
    if type(count) is not int or count < 1:
        arguments.problems.append(f"instance_count must be a whole number above 0, not {count!r}.")
        count = 1
    # The API requires a volume size. Current GPU types have local disks and ignore it, so a small one will do.
    return {
        "InstanceType": arguments.text("instance_type", required=True),
        "InstanceCount": count,
        "VolumeSizeInGB": 30,
    }


def _inputs(aws: AwsClients, arguments: Arguments) -> dict[str, _Input]:
    """What each channel holds."""
    inputs = {}
    for name, argument in _DATASETS.items():
        if uri := arguments.s3_uri(argument, required=name == "train"):
            inputs[name] = data = _listed(aws, arguments, uri)
            if data.files is not None and not any(launch.is_data(file.uri) for file in data.files):
                suffixes = ", ".join(launch.DATA_SUFFIXES)
                arguments.problems.append(f"{argument}: {uri} holds no file that verl reads ({suffixes}).")
    model = arguments.text("model", required=True)
    if model and is_s3_uri(model):
        inputs["model"] = weights = _listed(aws, arguments, uri := f"{model.rstrip('/')}/")
        if weights.files is not None and not any(file.uri == f"{uri}config.json" for file in weights.files):
            arguments.problems.append(f"model: {uri} has no config.json. Give the folder of a Hugging Face model.")
    elif model and not _HUB_ID.fullmatch(model):
        arguments.problems.append(
            f"model must be a Hugging Face id such as Qwen/Qwen3-8B, an S3 folder or an absolute path, not {model!r}."
        )
    for name, given in arguments.mapping("channels").items():
        if name in {*_DATASETS, "model", _CODE_CHANNEL} or not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
            arguments.problems.append(
                f"channels: the name {name!r} is taken or invalid. Choose another, made of letters and digits."
            )
            continue
        inputs[name] = _listed(aws, arguments, given) if is_s3_uri(str(given)) else _Input(str(given), [])
        if inputs[name].files == []:
            arguments.problems.append(f"channels: {name} must be the S3 URI of a file or folder, not {given!r}.")
    return inputs


def _listed(aws: AwsClients, arguments: Arguments, uri: str) -> _Input:
    from airflow_agentrft.datasets import storage

    try:
        return _Input(uri, storage.list_files(uri, aws.client("s3")))
    except storage.LocationError as error:
        arguments.problems.append(str(error))
    except storage.AccessError as denied:
        log.warning("%s, so its files are not checked.", denied)
    return _Input(uri, None)


def _contents(inputs: Mapping[str, _Input]) -> str:
    """Empty if some input cannot be listed."""
    if any(each.files is None for each in inputs.values()):
        return ""
    return rendered.digest(sorted((file.uri, file.etag) for each in inputs.values() for file in each.files or ()))


def _settings(
    aws: AwsClients, arguments: Arguments, resources: Mapping[str, Any], inputs: Mapping[str, _Input], dag_folder: Path
) -> tuple[Settings, dict[str, str] | None]:
    with arguments.problems.collect():
        given = read_config(arguments.given["config"])
        wants_mlflow = config.LOGGER not in given or "mlflow" in str(given[config.LOGGER].value)
        own_server = "MLFLOW_TRACKING_URI" in arguments.mapping("environment")
        mlflow = lookups.resolve_mlflow(aws, arguments) if wants_mlflow and not own_server else None
        settings = config.with_defaults(
            given, resources["InstanceType"] or "", resources["InstanceCount"], validates="validation" in inputs
        )
        settings.setdefault(config.LOGGER, Setting(["console", "mlflow"] if mlflow or own_server else ["console"]))
        if "model" not in inputs:
            settings[config.MODEL_PATH] = Setting(arguments.text("model"))
        folder = arguments.text("verl_config_dir")
        composed = compose(dag_folder / folder, settings) if folder else None
        arguments.problems += config.broken_rules(settings, composed, resources["InstanceType"] or "")
        values = {key: setting.value for key, setting in settings.items()}
        arguments.problems += _missing_files(values, inputs, arguments)
        if arguments.flag("check_dataset", default=True):
            arguments.problems += _row_problems(aws, values | (composed or {}), inputs)
        return settings, mlflow
    return {}, None


def _missing_files(values: Mapping[str, Any], inputs: Mapping[str, _Input], arguments: Arguments) -> Iterator[str]:
    """Settings that point into a channel, such as a reward function's path, must find something there."""
    if "InputDataConfig" in arguments.mapping("request_overrides"):
        return
    for key, path in values.items():
        if isinstance(path, str) and path.startswith(_CHANNELS) and "${" not in path:
            name, _, inside = path.removeprefix(_CHANNELS).partition("/")
            if name not in inputs:
                yield f"config's {key} is in the channel {name!r}, which the job lacks. Add it to channels."
            elif (
                inside
                and (files := inputs[name].files)
                and not any(f"/{inside.rstrip('/')}/" in f"{file.uri}/" for file in files)
            ):
                yield f"config's {key} is {path}, but {inputs[name].uri} has no {inside}."


def _row_problems(aws: AwsClients, values: Mapping[str, Any], inputs: Mapping[str, _Input]) -> Iterator[str]:
    from airflow_agentrft.jobs.requests.verl.rows import row_problems

    for name, argument in _DATASETS.items():
        if name in inputs and (files := [file for file in inputs[name].files or () if launch.is_data(file.uri)]):
            yield from row_problems(argument, files, aws.client("s3"), values)


def _environment(arguments: Arguments, mlflow: Mapping[str, str] | None) -> dict[str, str]:
    environment = {name: str(value) for name, value in arguments.mapping("environment").items()}
    for name, value in environment.items():
        # SageMaker checks this too, but its refusal quotes the value, which may be a secret.
        if not re.fullmatch(r"[a-zA-Z_]\w*", name, re.ASCII) or len(value) > 512:
            arguments.problems.append(
                f"environment: {name!r} needs a name of letters, digits and _, and a value of up to 512 characters."
            )
    return environment | ({"MLFLOW_TRACKING_URI": mlflow["MlflowResourceArn"]} if mlflow else {})
