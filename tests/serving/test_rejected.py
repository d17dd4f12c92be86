"""A rejected package never serves in a run that succeeds, and a fallback keeps a name for its group."""

import pytest
from airflow.sdk import DAG

from airflow_agentrft import DeployEndpointOperator, LatestModelOperator, errors
from tests.serving.tasks import NOVA, QWEN, changes, trials

pytestmark = pytest.mark.usefixtures("in_us_east_1")


def reject(service, package):
    service.client().update_model_package(ModelPackageArn=package, ModelApprovalStatus="Rejected")


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("endpoint", {}), ("endpoint", {"merged": False}), ("endpoint", {"model": NOVA}), ("bedrock", {"model": NOVA})],
)
def test_a_rejection_during_the_switch_undoes_it(service, tasks, hook, kind, shape):
    earlier, package = (service.add_package(approval="Approved", **shape) for _ in range(2))
    address = getattr(tasks, kind)(earlier).run()
    task = getattr(tasks, kind)(package).until("Updating")
    reject(service, package)

    with pytest.raises(errors.DeploymentFailedError, match=f"(?s)was rejected while.*earlier package, {earlier}"):
        task.run()

    assert earlier in hook.chat(address, "Hello?")
    assert trials(service) == []


def test_a_withdrawn_approval_undoes_the_switch(service, tasks, hook):
    earlier, package = (service.add_package(approval="Approved") for _ in range(2))
    address = tasks.endpoint(earlier).run()
    task = tasks.endpoint(package).until("Updating")
    service.client().update_model_package(ModelPackageArn=package, ModelApprovalStatus="PendingManualApproval")

    with pytest.raises(errors.DeploymentFailedError, match="was withdrawn while"):
        task.run()

    assert earlier in hook.chat(address, "Hello?")


@pytest.mark.parametrize("kind", ["endpoint", "bedrock"])
def test_a_rejected_package_goes_only_to_a_new_name(service, tasks, hook, kind):
    deploy = getattr(tasks, kind)
    first, second = (service.add_package(approval="Rejected", model=QWEN) for _ in range(2))
    assert first in hook.chat(deploy(first).run(), "Hello?")
    service.calls.clear()

    for package in (first, second):
        with pytest.raises(errors.InvalidInputError, match=f"{package} is rejected"):
            deploy(package).run()

    assert changes(service) == []
    assert second in hook.chat(deploy(second, take_over=True).run(), "Hello?")


def test_a_base_model_keeps_the_name_for_the_group_of_the_package_that_it_replaced(service, tasks):
    reject(service, tasks.serving())
    tasks.endpoint(service.model).run()

    with pytest.raises(errors.DeploymentFailedError, match=f"serves the group {service.group}"):
        tasks.endpoint(service.add_package(service.create_group("sales"))).run()

    assert [tasks.serving()] == service.endpoints["support"].serves


def test_a_copied_dag_with_a_fallback_cannot_take_the_name(service, tasks, run_dag, unpaced):
    def serve(group):
        with DAG(group, default_args={"role": service.role_arn, "poll_interval": 0.02}) as dag:
            in_use = LatestModelOperator(task_id="in_use", model_package_group=group, fallback=service.model)
            DeployEndpointOperator(task_id="deploy", model=in_use.output, endpoint_name="support", deferrable=False)
        return run_dag(dag)

    service.create_group("sales")
    serve(service.group).check()
    with pytest.raises(errors.DeploymentFailedError, match=f"serves the group {service.group}"):
        tasks.endpoint(service.add_package("sales")).run()

    reject(service, package := tasks.serving())

    assert f"serves the group {service.group}" in str(serve("sales")["deploy"].error)
    assert service.endpoints["support"].serves == [package]
