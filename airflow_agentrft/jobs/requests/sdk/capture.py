"""Takes step arguments from the SageMaker SDK's trainers, without letting them start a job."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from enum import Enum
from importlib.util import find_spec
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import is_transient
from airflow_agentrft.errors import AgentRFTError, InvalidInputError, MissingExtraError
from airflow_agentrft.jobs.requests.sdk.names import GeneratedNames
from airflow_agentrft.jobs.requests.sdk.session import bound_session, confined

#: `agentrft doctor` checks that each exists.
PRIVATE_NAMES = {
    "sagemaker.core.workflow.pipeline_context:_StepArguments": ("caller_name",),
    "sagemaker.core.workflow.utilities:execute_job_functions": (),
}
_OPERATIONS = {"train": "CreateTrainingJob", "create_job": "CreateJob"}
_USAGE = "Build the trainer with sagemaker_session=session, and return trainer.train()."


def capture(fn: Callable[[Any], Any], aws: AwsClients) -> dict[str, Any]:
    """Call `fn` with a PipelineSession, and return the request that the trainer in it would have sent.

    Beside "operation" and "request", the result has "generated", which only `without_generated_names` reads.
    """
    if find_spec("sagemaker") is None or find_spec("sagemaker.train") is None:
        raise MissingExtraError.of("sdk", "A function as step_args")
    session = bound_session(aws)
    started = datetime.now()  # noqa: DTZ005 - The SDK stamps names with local time.
    try:
        with confined(session):
            operation, captured = _run(fn, session)
    except Exception as error:
        if not _is_mistake(error):
            raise
        raise InvalidInputError(f"The step_args function failed: {error}") from error
    problems: list[str] = []
    request = _plain(captured, "request", problems)
    if problems:
        raise InvalidInputError(problems)
    request.pop("TrainingJobName", None)
    request.pop("JobName", None)
    generated = GeneratedNames(session, started).stand_ins(request)
    if isinstance(request.get("JobConfigDocument"), dict):
        request["JobConfigDocument"] = json.dumps(request["JobConfigDocument"])
    return {"operation": operation, "request": request, "generated": generated}


def without_generated_names(step_args: Mapping[str, Any]) -> dict[str, Any]:
    """The request without the SDK's generated names, to compare two tries. It must never be sent."""
    stand_ins = step_args.get("generated", {})
    incidental = {"JobName", "TrainingJobName", "Tags"}
    request = {key: value for key, value in step_args["request"].items() if key not in incidental}
    if isinstance(request.get("JobConfigDocument"), str):
        request["JobConfigDocument"] = json.loads(request["JobConfigDocument"])

    def normal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: normal(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [normal(entry) for entry in value]
        return stand_ins.get(value, value) if isinstance(value, str) else value

    return {"operation": step_args["operation"], "request": normal(request)}


def _run(fn: Callable[[Any], Any], boto_session: Any) -> tuple[str, Any]:
    from sagemaker.core.workflow.pipeline_context import PipelineSession, _StepArguments
    from sagemaker.core.workflow.utilities import execute_job_functions

    lazy = fn(PipelineSession(boto_session))
    if not isinstance(lazy, _StepArguments) or not lazy.func_args:
        raise InvalidInputError(f"The step_args function returned a {type(lazy).__name__}. {_USAGE}")
    trainer = lazy.func_args[0]
    if lazy.caller_name not in _OPERATIONS:
        raise InvalidInputError(f"A {type(trainer).__name__} does not make a training job. Return a trainer's train().")
    _refuse_other_platforms(trainer)
    trainer.sagemaker_session.context = None
    execute_job_functions(lazy)
    if (context := trainer.sagemaker_session.context) is None:
        raise InvalidInputError(f"{type(trainer).__name__}.train() built no request. Leave out dry_run.")
    return _OPERATIONS[lazy.caller_name], context.args


def _refuse_other_platforms(trainer: Any) -> None:
    """These paths ignore the PipelineSession. Two of them would start work that no task could stop."""
    if getattr(getattr(trainer, "training_mode", None), "name", "") == "LOCAL_CONTAINER":
        raise InvalidInputError("A local container is not a SageMaker job. Leave out training_mode.")
    if not hasattr(trainer, "training_mode") and getattr(trainer, "compute", None) is not None:
        raise InvalidInputError(
            f"The SDK cannot hand over the request of a {type(trainer).__name__} that has compute=. Leave it out for a "
            "serverless job, or use ModelTrainer.from_recipe to train on instances of your choice."
        )


def _plain(value: Any, path: str, problems: list[str]) -> Any:
    from sagemaker.core.helper.pipeline_variable import PipelineVariable

    if isinstance(value, Mapping):
        return {key: _plain(entry, f"{path}.{key}", problems) for key, entry in value.items() if entry is not None}
    if isinstance(value, list | tuple):
        return [_plain(entry, f"{path}[{index}]", problems) for index, entry in enumerate(value)]
    if isinstance(value, PipelineVariable):
        problems.append(
            f"{path} is a pipeline variable ({type(value).__name__}), which only a SageMaker Pipeline can fill in. "
            "Pass a plain value. The function can read XComs and params through airflow.sdk.get_current_context()."
        )
    elif isinstance(value, Enum):
        return value.value
    elif not isinstance(value, str | int | float | None):
        problems.append(f"{path} is a {type(value).__name__}, which cannot be sent. Pass a plain value.")
    return value


def _is_mistake(error: Exception) -> bool:
    """Whether the SDK refused its input. It reports outages as ValueError too, and those deserve a retry."""
    refused = isinstance(error, ValueError | TypeError) or type(error).__name__ == "RoleValidationError"
    return refused and not isinstance(error, AgentRFTError) and not any(map(is_transient, _causes(error)))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
