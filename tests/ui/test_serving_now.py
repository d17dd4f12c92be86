"""An old run's cards say what serves now, whatever has happened since."""

from dataclasses import replace

import pytest
from airflow.sdk import DAG, Asset

from airflow_agentrft import (
    CustomizationHook,
    DeleteEndpointOperator,
    DeployEndpointOperator,
    LatestModelOperator,
    PromoteModelOperator,
)
from airflow_agentrft.registry.verdict import Decision
from airflow_agentrft.runtime import summary
from airflow_agentrft.runtime.compat.panel_links import Run, runs_started_by
from airflow_agentrft.ui import readings
from tests.serving.tasks import Tasks, silent
from tests.support.registry import defaults
from tests.ui.reading import main_of
from tests.ui.test_models import allow


@pytest.fixture
def promote(run_dag, local_sagemaker, task_at):
    """Promotes a new package in a run of its own."""

    def run(**traits):
        package = local_sagemaker.add_package(**traits)
        with DAG("retrain", default_args=defaults(local_sagemaker)) as dag:
            PromoteModelOperator(task_id="promote", model=package, outlets=[Asset("model")])
        return task_at("retrain", run_dag(dag).check().run_id, "promote")

    return run


@pytest.fixture
def serve(run_dag, local_sagemaker, task_at):
    def run():
        with DAG("serve", default_args=defaults(local_sagemaker)) as dag:
            in_use = LatestModelOperator(task_id="in_use")
            DeployEndpointOperator(task_id="deploy", model=in_use.output, endpoint_name="live", smoke_test=["Hello"])
        return task_at("serve", run_dag(dag).run_id, "deploy")

    return run


def test_a_promotion_whose_deployment_failed(client, promote, serve, local_sagemaker, monkeypatch):
    first, group, browser = promote(), local_sagemaker.group, client()
    assert f"Approved {group}/1 Not deployed" in first.text(browser, "run")
    good = serve()
    assert f"Approved {group}/1 Serving" in first.text(browser, "run")

    second = promote(answers=silent)
    assert f"Approved {group}/2 Not serving" in second.text(browser, "run")
    bad = serve()
    story = second.text(browser, "run")
    assert f"Approved {group}/2 Its deployment failed In use now: {group}/1 Endpoint live serves {group}/1" in story
    assert f"deployed by serve / {good.run_id}" in story
    assert f"Serving run serve / {bad.run_id} : failed" in story
    assert "badge success" not in main_of(browser.get(second.url("run")))
    assert f"Smoke test failed Endpoint live Serves now {group}/1 Asked for {group}/2" in bad.text(browser)

    # The card stays between two tries.
    bad.set_state("up_for_retry")
    assert f"Will retry Endpoint live Serves now {group}/1" in bad.text(browser, "run")

    allow(monkeypatch, read={"retrain"})
    assert "serve /" not in second.text(browser, "run")


def test_a_deployment_that_was_replaced_rolled_back_or_deleted(client, promote, serve, local_sagemaker):
    service, group, browser = local_sagemaker, local_sagemaker.group, client()
    promoted, first = promote(), serve()
    promote()
    second = serve()
    assert f"Replaced Endpoint live Serves now {group}/2 This task deployed {group}/1" in first.text(browser, "run")
    assert f"deployed by serve / {second.run_id}" in first.text(browser)
    assert f"Approved {group}/1 Replaced In use now: {group}/2" in promoted.text(browser)
    assert f"Serving Endpoint live Serves now {group}/2" in second.text(browser)

    # No task of this Airflow knows of these changes, as with the command line's rollback.
    outside = Tasks(service, CustomizationHook(None))
    outside.endpoint(service.packages()[0].arn, endpoint_name="live", role=service.role_arn).run()
    readings.forget()
    assert f"Rolled back since Endpoint live Serves now {group}/1" in second.text(browser)

    outage = service.inject("access_denied")
    readings.forget()
    assert f"Deployed Endpoint live Served when the task ended {group}/2" in second.text(browser)
    assert "What serves now is not known" in second.text(browser)
    assert "Not known to serve" in promoted.text(browser)

    status = second.xcom("agentrft_deployment")
    second.set_xcom(status | {"state": "deploying", "serving_package_arn": None}, "agentrft_deployment")
    second.set_state("deferred")
    assert f"Served when the task began {group}/1 Asked for {group}/2" in second.text(browser)
    outage.clear()

    outside.delete("live").run()
    readings.forget()
    assert "Deleted since Endpoint live Serves now Nothing" in first.text(browser)


def test_a_deletion_says_when_its_endpoint_is_back(client, promote, serve, run_dag, local_sagemaker, task_at):
    with DAG("clean_up", default_args=defaults(local_sagemaker)) as dag:
        DeleteEndpointOperator(task_id="delete", endpoint_name="live")
    deleted = task_at("clean_up", run_dag(dag).check().run_id, "delete")
    promote()
    serve()
    assert f"Deleted Endpoint live Serves now {local_sagemaker.group}/1" in deleted.text(client())


def test_the_runs_that_a_promotion_started_are_found(promote, serve):
    from airflow.models.asset import AssetEvent

    promoted, deployed = promote(), serve()
    assert runs_started_by(promoted.id) == []
    with deployed.row() as (ti, session):  # As the scheduler would.
        ti.dag_run.consumed_asset_events.extend(session.query(AssetEvent).all())
    assert runs_started_by(promoted.id) == [Run("serve", deployed.run_id)]


ARN = "arn:aws:sagemaker:us-west-2:123456789012:model-package/support/"
PROMOTED = Decision(f"{ARN}6", "Approved", f"{ARN}6")


@pytest.mark.parametrize(
    ("decision", "state", "facts"),
    [
        (PROMOTED, "serving", ["In use: support/6"]),
        (PROMOTED, None, ["In use: support/6. This run has not deployed it"]),
        (PROMOTED, "smoke_test_failed", ["Approved support/6, which then failed its smoke test"]),
        (replace(PROMOTED, model_in_use=f"{ARN}7"), None, ["Approved support/6, but support/7 stays in use"]),
        (
            replace(PROMOTED, rolled_back=[f"{ARN}7"]),
            "serving",
            ["Rolled back from support/7 to support/6", "In use: support/6"],
        ),
    ],
)
def test_the_runs_message_tells_approval_from_serving(decision, state, facts):
    deployments = [{"state": state, "model_package_arn": f"{ARN}6"}] if state else []
    assert list(summary._decision_facts(decision, deployments)) == facts
    assert (summary._outcome([], False, [decision], []) == "unchanged") == decision.is_without_effect
