"""The sample holds the calls that a release made to AWS, tags included, and its task as it waited for an update."""

import json
from pathlib import Path

import pytest
from botocore import xform_name

from airflow_agentrft import CustomizationHook, errors
from airflow_agentrft.serving.status import STATUS_KEY, DeploymentStatus
from airflow_agentrft.triggers.deployment import DeploymentTrigger
from tests.serving.tasks import QWEN, Tasks, changes, public_changes


@pytest.fixture
def sample():
    return json.loads((Path(__file__).with_name("stored") / "deployment-1.json").read_text())


@pytest.fixture
def packages(service):
    return service.add_package(), service.add_package(), service.add_package(model=QWEN)


@pytest.fixture
def tasks(service):
    return Tasks(service, CustomizationHook(None))


def replay(service, calls):
    for client, operation, request in calls:
        if "resourceARN" in request:  # Bedrock makes up its ARNs.
            request["resourceARN"] = service.imports.models[0].arn
        # The service now refuses 0.2's rolling policy for one copy. The sample stands for an account that took it.
        request.pop("DeploymentConfig", None)
        getattr(service.client(client), xform_name(operation))(**request)
    service.calls.clear()


@pytest.mark.parametrize("deferred", [True, False], ids=["resumed", "retried"])
def test_a_stored_task_finishes_its_update(service, sample, packages, tasks, deferred):
    replay(service, sample["endpoint_calls"])
    task = tasks.endpoint(packages[1])
    task.store.update(sample["state"])
    task.trigger = DeploymentTrigger(**sample["trigger"]).serialize()[1] if deferred else None

    assert [task.run()["model_package_arn"]] == service.endpoints["support"].serves == [packages[1]]
    assert changes(service) == ["AddTags"]
    assert task.status.keys() >= sample["xcom"][STATUS_KEY].keys()
    assert DeploymentStatus.from_json(sample["xcom"][STATUS_KEY]).in_flight


def test_stored_tags_lead_the_way_back(service, sample, packages, tasks):
    replay(service, sample["endpoint_calls"])

    with pytest.raises(errors.SmokeTestError):
        tasks.endpoint(packages[1], smoke_test=lambda chat: False).run()

    assert service.endpoints["support"].serves == [packages[0]]


@pytest.mark.parametrize("calls", [1, 3, 4, 5], ids=["model", "endpoint", "untested", "passed"])
def test_an_endpoint_that_the_release_made_is_taken_over_with_no_outage(service, sample, packages, tasks, calls):
    """Wherever its first deployment stopped."""
    replay(service, sample["endpoint_calls"][:calls])
    serves = [packages[0]] if calls > 3 else []

    with pytest.raises(errors.SmokeTestError):
        tasks.endpoint(packages[1], smoke_test=lambda chat: False).run()
    assert [arn for each in service.endpoints.by_name.values() for arn in each.serves] == serves
    tasks.endpoint(packages[0]).run()
    assert public_changes(service) == [] or not serves
    tasks.endpoint(packages[1]).run()

    assert service.endpoints["support"].serves == [packages[1]]
    assert public_changes(service) == ["UpdateInferenceComponent"] or not serves


def test_a_stored_import_is_found_again(service, sample, packages, tasks):
    replay(service, sample["import_calls"])

    assert tasks.bedrock(packages[2]).run()["model_id"] == service.imports.models[0].arn
    assert changes(service) == []


@pytest.mark.parametrize("place", ["tags", "state"])
def test_a_later_format_is_refused_and_changes_nothing(service, sample, packages, tasks, place):
    replay(service, sample["endpoint_calls"])
    task = tasks.endpoint(packages[0])
    if place == "tags":
        service.account().tags[service.endpoints["support"].arn]["agentrft:format"] = "999"
    else:
        task.store.update({key: value | {"version": 999} for key, value in sample["state"].items()})

    with pytest.raises(errors.InvalidInputError, match="format 999"):
        task.run()

    assert changes(service) == []
