"""Fixtures that tests in several folders use."""

import pytest

from airflow_agentrft.jobs.apis.base import CALLS_PER_SECOND


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Run every example of the state machines, as CI does.")


@pytest.fixture
def examples(request):
    """How many examples a state machine runs: the given number under `--thorough`, and else a fifth of it."""
    return lambda full: full if request.config.getoption("thorough") else max(2, full // 5)


@pytest.fixture
def service(local_sagemaker):
    return local_sagemaker


@pytest.fixture
def unpaced(monkeypatch):
    """For tests that are not about rates, and would only wait for them."""
    for operation in CALLS_PER_SECOND:
        monkeypatch.setitem(CALLS_PER_SECOND, operation, 500)


@pytest.fixture
def run_in_memory(unpaced):
    """Like `run_dag` at a fraction of its cost, for a DAG that needs no scheduling. See in_memory.py."""
    from tests.support.in_memory import Run  # Not at the top: Airflow must be configured before its first import.

    variables = {}
    return lambda dag, conf=None: Run(dag, conf, variables).run()


@pytest.fixture
def run_task(run_dag, service):
    """Runs one operator, with the local service's resources as `default_args`. Returns the run; the task is "task"."""
    return lambda operator, **arguments: run_dag(dag_of(service, operator, arguments))


@pytest.fixture
def task_in_memory(run_in_memory, service):
    """The same through `run_in_memory`."""
    return lambda operator, **arguments: run_in_memory(dag_of(service, operator, arguments))


def dag_of(service, operator, arguments):
    from airflow.sdk import DAG

    shared = {
        "model": service.model,
        "role": service.role_arn,
        "s3_output_path": service.output_path,
        "model_package_group": service.group,
        "agent_env": service.lambda_arn,
        "poll_interval": 0.05,
    }
    with DAG("one_task", default_args=shared) as dag:
        operator(task_id="task", **arguments)
    return dag


@pytest.fixture
def libraries_unchecked(monkeypatch):
    """Spares `agentrft doctor` the process that imports Airflow. tests/cli/test_internals.py runs that check."""
    monkeypatch.setattr("airflow_agentrft.cli.internals.missing_in_this_installation", list)
