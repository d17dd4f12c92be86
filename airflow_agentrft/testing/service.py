"""Fixtures for the local service. One server runs per session, and each test gets it reset."""

import os
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from airflow_agentrft.local.service import LocalService
from airflow_agentrft.testing.collector import kept_for_good

# Any of these could lead a client past the local endpoint, or to real credentials.
_CLEARED = ("AWS_", "SAGEMAKER_MLFLOW_")
_KEPT = ("AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE")


@pytest.fixture(scope="session")
def local_sagemaker_server() -> Iterator[LocalService]:
    """The running service, neither reset nor in the environment: for fixtures that outlive a test."""
    with ExitStack() as stack:
        with kept_for_good():
            service = stack.enter_context(LocalService())
        yield service


@pytest.fixture
def local_sagemaker(local_sagemaker_server: LocalService, monkeypatch: pytest.MonkeyPatch) -> LocalService:
    """A fresh local service, which every boto3 client made during the test talks to."""
    service = local_sagemaker_server
    service.reset()
    service.mlflow.enabled = False
    for name in [name for name in os.environ if name.startswith(_CLEARED) and name not in _KEPT]:
        monkeypatch.delenv(name)
    for name, value in (
        service.env | {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    ).items():
        monkeypatch.setenv(name, value)
    # The service's address stays the same, so a cached price would pass from one test to the next.
    monkeypatch.setenv("AIRFLOW__AGENTRFT__PRICE_CACHE", "")
    # boto3.client() would otherwise keep the credentials and region of whichever test used it first.
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    return service


@pytest.fixture
def local_sagemaker_with_mlflow(local_sagemaker: LocalService) -> LocalService:
    """The same, with jobs logging to a real MLflow server. The first test to ask waits for it to start."""
    local_sagemaker.mlflow.start()
    return local_sagemaker
