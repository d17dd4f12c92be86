"""Keeps the SageMaker SDK on the task's AWS connection, and leaves the process as the SDK found it.

The SDK makes many of its clients from boto3's default session, whatever session it was given. Left alone, those
calls would run as the worker's own identity, in the worker's own region.
"""

from __future__ import annotations

import copy
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError

#: `agentrft doctor` checks that each exists.
PRIVATE_NAMES = {
    "botocore.client:BaseClient._make_api_call": (),
    "sagemaker.ai_registry.air_hub:AIRHub._sagemaker_client": (),
    "sagemaker.ai_registry.air_hub:AIRHub._s3_client": (),
    "sagemaker.core.utils.utils:SageMakerClient.reset": (),
}
_LAUNCHES = {
    "CreateHyperParameterTuningJob",
    "CreateJob",
    "CreateProcessingJob",
    "CreateTrainingJob",
    "CreateTransformJob",
    "StartPipelineExecution",
}
_ONE_AT_A_TIME = threading.RLock()


def bound_session(aws: AwsClients) -> Any:
    """A copy of the session whose clients and resources all have the connection's settings."""
    session = copy.copy(aws.session)

    def client(service_name: str, *args: Any, **options: Any) -> Any:
        # The SDK spells out the public STS host, which would override the connection and AWS_ENDPOINT_URL alike.
        if service_name == "sts" or not options.get("endpoint_url"):
            options["endpoint_url"] = aws.endpoint_for(service_name)
        if options.get("verify") is None:
            options["verify"] = aws.verify
        if aws.config:
            options["config"] = options["config"].merge(aws.config) if options.get("config") else aws.config
        return aws.session.client(service_name, *args, **options)

    session.client = client
    return session


@contextmanager
def confined(session: Any) -> Iterator[None]:
    """Import and use the SDK inside this block only."""
    region = dict.fromkeys(("AWS_DEFAULT_REGION", "AWS_REGION"), session.region_name)
    with _ONE_AT_A_TIME, ExitStack() as stack:
        stack.enter_context(_logging_kept())
        stack.enter_context(patch("boto3.DEFAULT_SESSION", session))
        stack.enter_context(patch.dict(os.environ, region))
        stack.enter_context(_nothing_launched())
        stack.enter_context(_own_cached_clients(session))
        yield


@contextmanager
def _logging_kept() -> Iterator[None]:
    root = logging.getLogger()
    handlers, level, excepthook = list(root.handlers), root.level, sys.excepthook
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Running within a PipelineSession")
            yield
    finally:
        root.handlers[:], sys.excepthook = handlers, excepthook
        root.setLevel(level)


@contextmanager
def _nothing_launched() -> Iterator[None]:
    """A trainer that was not given the PipelineSession starts its job at once, where no task would watch it."""
    from botocore.client import BaseClient

    send, thread = BaseClient._make_api_call, threading.current_thread()

    def guarded(client: Any, operation: str, params: dict[str, Any]) -> Any:
        is_launch = operation in _LAUNCHES and client.meta.service_model.service_name == "sagemaker"
        if is_launch and threading.current_thread() is thread:
            raise InvalidInputError(
                f"The step_args function tried to call {operation} itself, and was stopped. "
                "Build the trainer with sagemaker_session=session."
            )
        return send(client, operation, params)

    with patch.object(BaseClient, "_make_api_call", guarded):
        yield


@contextmanager
def _own_cached_clients(session: Any) -> Iterator[None]:
    """The SDK keeps the first clients that it makes for the life of the process."""
    from sagemaker.ai_registry.air_hub import AIRHub
    from sagemaker.core.utils.utils import SageMakerClient

    def forget() -> None:
        SageMakerClient.reset()
        if hasattr(AIRHub, "hubName"):
            del AIRHub.hubName

    forget()
    SageMakerClient(session=session, region_name=session.region_name)
    try:
        with patch.multiple(AIRHub, _sagemaker_client=session.client("sagemaker"), _s3_client=session.client("s3")):
            yield
    finally:
        forget()
