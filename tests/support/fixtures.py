"""Fixtures that tests in several folders use."""

import pytest

from airflow_agentrft.jobs.apis.base import CALLS_PER_SECOND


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
def run_task(run_dag, local_sagemaker):
    """Runs one operator, with the local service's resources as `default_args`. Returns the run; the task is "task"."""
    from airflow.sdk import DAG  # Not at the top: the fixtures must configure Airflow before its first import.

    service = local_sagemaker
    shared = {
        "model": service.model,
        "role": service.role_arn,
        "s3_output_path": service.output_path,
        "model_package_group": service.group,
        "agent_env": service.lambda_arn,
        "poll_interval": 0.05,
    }

    def run(operator, **arguments):
        with DAG("one_task", default_args=shared) as dag:
            operator(task_id="task", **arguments)
        return run_dag(dag)

    return run
