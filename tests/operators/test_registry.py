from unittest.mock import ANY

import pytest
from airflow.sdk import DAG, Asset

from airflow_agentrft import LatestModelOperator, PromoteModelOperator
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.registry.packages import latest_approved


def refusal(run):
    [task] = run.tasks.values()
    assert (type(task.error), task.tries) == (InvalidInputError, 1)
    return str(task.error)


def described(service, arn):
    return service.client().describe_model_package(ModelPackageName=arn)


def test_latest_is_the_highest_approved_version_however_many_pages(service):
    approved = [service.add_package(approval="Approved") for _ in range(105)]
    for approval in ("Rejected", "PendingManualApproval", None):
        service.add_package(approval=approval)
    assert latest_approved(service.client(), service.group_arn) == approved[-1]


def test_a_first_run_falls_back_or_skips(task_in_memory, service):
    service.add_package()
    assert task_in_memory(LatestModelOperator, fallback="base-model").check()["task"].output == "base-model"
    assert task_in_memory(LatestModelOperator)["task"].state == "skipped"


@pytest.mark.parametrize(("group", "message"), [("suport", "suport was not found in us-west-2"), ("", "name or ARN")])
def test_a_wrong_group_does_not_pass_for_a_first_run(run_in_memory, service, group, message):
    with DAG("wrong", default_args={"retries": 1}) as dag:
        LatestModelOperator(task_id="in_use", model_package_group=group, fallback="base-model")
    assert message in refusal(run_in_memory(dag))


def test_promotion_records_the_scores_and_the_run_and_can_be_repeated(run_task, service):
    package, scores = service.add_package(), {"eval/reward/mean": 0.61, "custom|em": 1}
    run = run_task(PromoteModelOperator, model=package, scores=scores, description="Won", outlets=[Asset("model")])
    assert run.check()["task"].output == package
    event = {"model_package_arn": package, "approval_status": "Approved", "scores": scores, "model_in_use": package}
    assert run["task"].asset_events == [event]
    after = described(service, package)
    assert (after["ModelApprovalStatus"], after["ApprovalDescription"]) == ("Approved", "Won")
    assert after["CustomerMetadataProperties"] == {
        "agentrft:writes": ANY,
        "airflow:dag-version": ANY,
        "agentrft:format": "1",
        "airflow:dag-id": "one_task",
        "airflow:run-id": run.run_id,
        "airflow:task-id": "task",
        "score:eval/reward/mean": "0.61",
        "score:custom_em": "1.0",
    }
    assert run.clear("task").check()["task"].output == package
    assert len(service.calls_to("UpdateModelPackage")) == 1


def test_rejecting_the_latest_rolls_back_to_the_one_before(run_in_memory, service):
    older, _ = (service.add_package(approval="Approved") for _ in range(2))
    with DAG("roll_back", default_args={"model_package_group": service.group}) as dag:
        in_use = LatestModelOperator(task_id="in_use")
        reject = PromoteModelOperator(task_id="reject", model=in_use.output, approval_status="Rejected")
        reject >> LatestModelOperator(task_id="now_in_use")
    assert run_in_memory(dag).check()["now_in_use"].output == older


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "trainer's .output"),
        ({"model": "arn:aws:sagemaker:us-west-2:123456789012:model-package/none/1"}, "was not found"),
        ({"approval_status": "approved"}, "one of Approved"),
        ({"scores": {"acc": float("nan")}}, "not a finite number"),
        ({"scores": [0.5]}, "dict of numbers"),
        ({"description": "x" * 1025}, "1024"),
    ],
)
def test_bad_input_changes_nothing(run_in_memory, service, changes, message):
    with DAG("bad", default_args={"retries": 1}) as dag:
        PromoteModelOperator(task_id="promote", **{"model": service.add_package()} | changes)
    assert message in refusal(run_in_memory(dag))
    assert not service.calls_to("UpdateModelPackage")
