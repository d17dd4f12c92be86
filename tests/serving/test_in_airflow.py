"""The operators with their trigger, under `dag.test()`."""

import pytest
from airflow.sdk import DAG, Asset
from airflow.sdk.log import mask_secret

from airflow_agentrft import (
    DeleteEndpointOperator,
    DeployEndpointOperator,
    LatestModelOperator,
    RollbackModelOperator,
    SFTOperator,
    errors,
)
from airflow_agentrft.local.service import DeploymentOutcome
from tests.serving.tasks import leftovers
from tests.support.tasks import both_ways

pytestmark = pytest.mark.usefixtures("unpaced")


@both_ways
def test_a_trained_model_is_served_and_torn_down(service, run_dag, deferrable):
    service.phase_seconds, answers = 0.02, []
    shared = {"role": service.role_arn, "endpoint_name": "support", "poll_interval": 0.02, "deferrable": deferrable}
    with DAG("trial", default_args=shared) as dag:
        sft = SFTOperator(
            task_id="sft",
            model=service.model,
            training_dataset=service.datasets["SFT"],
            s3_output_path=service.output_path,
            model_package_group=service.group,
            hyperparameters={"max_epochs": 1},
        )
        deploy = DeployEndpointOperator(
            task_id="deploy",
            model=sft.output,
            smoke_test=lambda chat: answers.append(chat("Hello?")) or True,
            outlets=[Asset("served")],
        )
        deploy >> DeleteEndpointOperator(task_id="delete").as_teardown(setups=deploy)

    run = run_dag(dag).check()

    package, deployed = run["sft"].output, run["deploy"]
    names = {"endpoint_name": "support", "inference_component_name": "support-model"}
    assert deployed.output == deployed.asset_events[0] == {"model_package_arn": package, **names}
    assert answers == [f"A simulated answer from {package}."]
    assert len(deployed.deferrals) == (6 if deferrable else 0)
    assert deployed.xcom["_link_DeploymentLink"].endswith("sagemaker/home?region=us-west-2#/endpoints/support")
    assert deployed.xcom["_link_ContainerLogLink"].endswith("InferenceComponents$252Fsupport-model")
    assert leftovers(service) == []


def test_airflow_retries_a_lack_of_capacity_and_not_a_failed_smoke_test(service, run_dag):
    service.script_deployment(DeploymentOutcome(failure=DeploymentOutcome.NO_CAPACITY))
    service.add_package(approval="Approved", answers=lambda row: row["prompt"].removeprefix("serve"))
    with DAG("serve", default_args={"poll_interval": 0.02, "retries": 3}) as dag:
        in_use = LatestModelOperator(task_id="in_use", model_package_group=service.group)
        DeployEndpointOperator(
            task_id="deploy",
            model=in_use.output,
            endpoint_name="support",
            role=service.role_arn,
            smoke_test=["{{ dag.dag_id }}"],
        )

    deploy = run_dag(dag)["deploy"]

    assert (deploy.state, deploy.tries) == ("failed", 2)
    assert isinstance(deploy.error, errors.SmokeTestError)
    assert leftovers(service) == []


def test_a_clear_in_an_old_run_does_not_bring_its_model_back(service, run_dag):
    service.add_package(approval="Approved")
    with DAG("serve", default_args={"poll_interval": 0.02}) as dag:
        in_use = LatestModelOperator(task_id="in_use", model_package_group=service.group)
        DeployEndpointOperator(task_id="deploy", model=in_use.output, endpoint_name="support", role=service.role_arn)
    old_run = run_dag(dag).check().clear("deploy").check()
    newer = service.add_package(approval="Approved")
    run_dag(dag).check()

    cleared = old_run.clear("deploy")

    assert f"{newer} is in use now. Clear in_use" in str(cleared["deploy"].error)
    assert service.endpoints["support"].serves == [newer]
    assert cleared.clear("in_use", "deploy").check()["deploy"].output["model_package_arn"] == newer


def test_a_first_try_that_starts_late_does_not_serve_a_model_that_was_rolled_back(service, run_dag):
    earlier, rolled_back = (service.add_package(approval="Approved") for _ in range(2))
    with DAG("serve", default_args={"poll_interval": 0.02, "model_package_group": service.group}) as dag:
        in_use = LatestModelOperator(task_id="in_use")
        deploy = DeployEndpointOperator(task_id="deploy", model=in_use.output, endpoint_name="a", role=service.role_arn)
        in_use >> RollbackModelOperator(task_id="meanwhile") >> deploy

    run = run_dag(dag)

    assert f"found {rolled_back}, but {earlier} is in use now" in str(run["deploy"].error)
    assert leftovers(service) == []


def test_neither_a_secret_nor_the_containers_log_is_stored_where_more_people_read(service, run_dag):
    def leaky(chat):
        mask_secret("hunter2-hunter2")
        raise ValueError("The grader refused the key hunter2-hunter2")

    shared = {"poll_interval": 0.02, "role": service.role_arn, "model": service.add_package()}
    service.script_deployment(DeploymentOutcome(failure="It ran out of memory."), name="crashes", kind="component")
    with DAG("serve", default_args=shared) as dag:
        DeployEndpointOperator(task_id="leaks", endpoint_name="leaks", smoke_test=leaky)
        DeployEndpointOperator(task_id="crashes", endpoint_name="crashes")

    run = run_dag(dag)

    assert "container's log" in str(run["crashes"].error)
    for name, reason in {"leaks": "refused the key", "crashes": "out of memory"}.items():
        assert all(text in run[name].xcom["agentrft_deployment"]["note"] for text in (reason, "nothing of it bills"))
        stored = str([run[name].xcom, run[name].deferrals])
        assert ("hunter2" in stored, "container's log" in stored) == (False, False)
