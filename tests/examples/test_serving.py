from pathlib import Path

import pytest

from airflow_agentrft.local.service import DeploymentOutcome
from airflow_agentrft.registry.packages import latest_approved
from tests.serving.tasks import silent

SOURCE = (Path(__file__).parents[2] / "dags/on_new_model.py").read_text()

pytestmark = pytest.mark.usefixtures("unpaced")


@pytest.fixture
def service(local_sagemaker):
    """With no MLflow to wait for."""
    return local_sagemaker


@pytest.fixture
def serve(run_dag, service, tmp_path):
    (file := tmp_path / "on_new_model.py").write_text(SOURCE.replace('"retries": 2', '"poll_interval": 0.02'))
    variables = {"agentrft_role_arn": service.role_arn, "agentrft_model_package_group": service.group}
    return lambda: run_dag(file, variables=variables)


def in_use_and_served(service):
    return latest_approved(service.client(), service.group), *service.endpoints["approved-model"].serves


def test_a_model_that_fails_its_smoke_test_is_rejected_and_the_endpoint_follows_the_registry(serve, service):
    first = service.add_package(approval="Approved")
    assert serve().check()["reject"].state == "skipped"
    passed_over, bad = (
        service.add_package(approval="Approved"),
        service.add_package(approval="Approved", answers=silent),
    )

    run = serve()

    assert (run.state, run["reject"].output) == ("failed", bad)
    assert run["reject"].asset_events[0]["model_in_use"] == passed_over
    assert in_use_and_served(service) == (passed_over, first)

    serve().check()
    assert in_use_and_served(service) == (passed_over, passed_over)


def test_no_model_is_rejected_for_a_lack_of_gpus_or_after_it_has_served(serve, service):
    package = service.add_package(approval="Approved")
    service.script_deployment(DeploymentOutcome(failure=DeploymentOutcome.NO_CAPACITY))
    without_gpus = serve()
    serve().check()
    service.packages()[0].answers = silent

    gone_silent = serve()

    assert [(run.state, run["reject"].state) for run in (without_gpus, gone_silent)] == [("failed", "skipped")] * 2
    assert in_use_and_served(service) == (package, package)
