from pathlib import Path

import pytest

from airflow_agentrft.local.demo.examples import seed_examples
from tests.iam.calls import Policies

DAGS = Path(__file__).parents[2] / "dags"


@pytest.fixture
def service(local_sagemaker_with_mlflow):
    return local_sagemaker_with_mlflow


@pytest.fixture(autouse=True)
def every_call_is_allowed(service):
    """By the policy that `agentrft init` gives Airflow with no options."""
    yield
    Policies(service, "Airflow", endpoint="approved-model", one_role=service.role_arn).check()


@pytest.fixture
def variables(service):
    return seed_examples(service) | {"agentrft_agent_env": service.lambda_arn}


@pytest.fixture
def run_example(run_dag, variables, tmp_path):
    """Runs a file of `dags/` on the demo's Variables and data, polling faster."""

    def run(name, **options):
        source = (DAGS / name).read_text()
        (tmp_path / name).write_text(source.replace('"retries": 2', '"poll_interval": 0.1, "retries": 2'))
        return run_dag(tmp_path / name, variables=variables, **options)

    return run
