from pathlib import Path

import pytest

from airflow_agentrft import cli
from airflow_agentrft.local.service import DeploymentOutcome
from airflow_agentrft.registry.packages import latest_approved
from tests.serving.tasks import silent
from tests.support.registry import statuses

DAGS = Path(__file__).parents[2] / "dags"

pytestmark = pytest.mark.usefixtures("unpaced")


@pytest.fixture
def service(local_sagemaker):
    """With no MLflow to wait for."""
    return local_sagemaker


@pytest.fixture
def example(run_dag, service, tmp_path):
    variables = {"agentrft_role_arn": service.role_arn, "agentrft_model_package_group": service.group}

    def run(name, **options):
        source = (DAGS / f"{name}.py").read_text()
        (file := tmp_path / f"{name}.py").write_text(source.replace('"retries": 2', '"poll_interval": 0.02'))
        return run_dag(file, variables=variables, **options)

    return run


def in_use_and_served(service):
    return latest_approved(service.client(), service.group), *service.endpoints["approved-model"].serves


def test_the_registry_and_the_endpoint_agree_after_a_failed_smoke_test_and_a_rollback(example, service):
    first = service.add_package(approval="Approved")
    example("on_new_model").check()
    service.add_package(approval="Approved", answers=silent)

    assert example("on_new_model").state == "failed"
    assert in_use_and_served(service) == (first, first)

    third = service.add_package(approval="Approved")
    example("on_new_model").check()
    assert in_use_and_served(service) == (third, third)

    assert example("roll_back").check()["back"].asset_events[0]["model_in_use"] == first
    example("on_new_model").check()
    assert in_use_and_served(service) == (first, first)


def test_in_an_incident_the_dag_goes_back_to_the_chosen_version_and_the_endpoint_follows(example, service, capsys):
    good, _, bad = (service.add_package(approval="Approved") for _ in range(3))
    example("on_new_model").check()
    assert in_use_and_served(service) == (bad, bad)

    assert example("roll_back", conf={"to": 1}).check()["back"].output == good
    example("on_new_model").check()

    assert statuses(service) == ["Approved", "Rejected", "Rejected"]
    capsys.readouterr()
    assert cli.run(["endpoints", "show", "approved-model"]) == 0
    assert f"State serving Serves {good} " in " ".join(capsys.readouterr().out.split())


def test_no_model_goes_out_of_use_for_a_lack_of_gpus_or_while_it_serves(example, service):
    package = service.add_package(approval="Approved")
    service.script_deployment(DeploymentOutcome(failure=DeploymentOutcome.NO_CAPACITY))
    assert example("on_new_model").state == "failed"
    example("on_new_model").check()
    service.packages()[0].answers = silent

    assert example("on_new_model").state == "failed"
    assert in_use_and_served(service) == (package, package)


def test_a_run_fails_only_while_a_rejected_package_serves(example, service):
    service.add_package(approval="Rejected")
    assert example("on_new_model").check()["deploy"].state == "skipped"
    package = service.add_package(approval="Approved")
    example("on_new_model").check()
    service.client().update_model_package(ModelPackageArn=package, ModelApprovalStatus="Rejected")

    run = example("on_new_model")

    assert run.state == "failed"
    assert f"{package} is rejected and still serves on approved-model" in str(run["in_use"].error)
