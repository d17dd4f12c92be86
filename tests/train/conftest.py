"""One rehearsal serves the whole session, so that the SFT job that most tests start from runs once."""

import pytest
from airflow.sdk import DAG

from airflow_agentrft import SFTOperator
from airflow_agentrft.local.demo.examples import seed_examples
from airflow_agentrft.local.rehearsal.demo import rehearsing
from airflow_agentrft.local.rehearsal.download import DEFAULT_MODEL
from airflow_agentrft.local.sandbox import SandboxServer
from airflow_agentrft.local.service import LocalService
from tests.train.weights import Weights


@pytest.fixture(scope="session", autouse=True)
def _offline():
    """`make test-train` has fetched the model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def service():
    with LocalService(mlflow=True) as service, SandboxServer() as sandbox, pytest.MonkeyPatch.context() as patch:
        # One thread adds numbers in the same order however many cores there are.
        for name, value in (service.env | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}).items():
            patch.setenv(name, value)
        seed_examples(service)
        with rehearsing(service, DEFAULT_MODEL, sandbox.url):
            yield service


@pytest.fixture(scope="session")
def weights(service, tmp_path_factory):
    return Weights(service, tmp_path_factory)


@pytest.fixture
def dag(service):
    """Makes a DAG whose operators find the service's resources in `default_args`."""
    shared = {
        "role": service.role_arn,
        "s3_output_path": service.output_path,
        "model_package_group": service.group,
        "checkpoint_package_group": service.checkpoint_group,
        "mlflow_resource_arn": service.mlflow_app_arn,
        "agent_env": service.agent_arn,
        "poll_interval": 1,
    }
    return lambda dag_id="rehearsal": DAG(dag_id, default_args=shared)


@pytest.fixture(scope="session")
def _finished():
    return {}


@pytest.fixture
def sft(service, dag, run_dag, _finished):
    """The result of the demo's SFT task."""
    if not _finished:
        with dag("sft") as first:
            SFTOperator(task_id="sft", model=service.model, training_dataset=f"s3://{service.bucket}/data/sft.jsonl")
        _finished["sft"] = run_dag(first).check()["sft"]
    return _finished["sft"]


@pytest.fixture
def report(request):
    """Keeps a line of figures for the end of the run."""
    return lambda line: request.node.user_properties.append(("measured", line))


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    lines = [line for one in reports for name, line in getattr(one, "user_properties", ()) if name == "measured"]
    if lines:
        terminalreporter.section("Measured, for docs/guides/rehearsal.md")
        terminalreporter.line("\n".join(lines))
