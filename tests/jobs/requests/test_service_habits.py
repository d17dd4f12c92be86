"""What AWS's service model, SDK and samples say of the live service, where the local one is more lenient."""

import json

import pytest

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.requests import lookups
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.recipes import find_recipe
from airflow_agentrft.local.service.apis.mlflow_apps import MlflowApps
from tests.support.tasks import one_task


@pytest.fixture
def aws(service):
    import boto3

    return AwsClients(boto3.Session())


def test_agent_training_needs_an_mlflow_app(run_in_memory, service):
    service.inject("access_denied", "ListMlflowApps")

    assert "without an MLflow app" in str(run_in_memory(one_task(service, "AgentRFT"))["train"].error)
    assert not service.jobs


def test_an_agent_job_passes_over_a_default_app_that_is_too_old(aws, service, monkeypatch):
    apps = service.api(MlflowApps)
    describe = apps.describe_mlflow_app
    versions = {service.mlflow_app_arn: "3.4.0", service.other_mlflow_app_arn: "3.10.1"}
    monkeypatch.setattr(
        apps, "describe_mlflow_app", lambda app: describe(app) | {"MlflowVersion": versions[app["Arn"]]}
    )

    chosen = [lookups.resolve_mlflow(aws, Arguments({}, aws.region), apps_only=agent) for agent in (False, True)]

    assert [each["MlflowResourceArn"] for each in chosen] == list(versions)


@pytest.mark.parametrize(
    ("uri", "names"),
    [
        ("s3://recipes/123456789012.json", {"max_steps", "data_mixing"}),
        ("s3://recipes/{customer_id}.json", {"max_steps", "data_mixing"}),
        ("s3://recipes/absent.json", {"max_steps"}),
        ("s3://not a bucket/{customer_id}.json", {"max_steps"}),
    ],
)
def test_a_subscription_recipe_that_cannot_be_read_is_no_obstacle(aws, service, caplog, uri, names):
    service.put("s3://recipes/123456789012.json", json.dumps({"data_mixing": {"default": 1}}))
    entry = {"CustomizationTechnique": "SFT", "Peft": "LORA", "SmtjRecipeTemplateS3Uri": "s3://recipes/t.yaml"}
    public = entry | {"SmtjOverrideParamsS3Uri": service.put("s3://recipes/all.json", '{"max_steps": {}}')}
    document = {"RecipeCollection": [entry | {"SmtjOverrideParamsS3Uri": uri, "IsSubscriptionModel": True}, public]}

    recipe = find_recipe(aws, lookups.Model("nova", "hub", "arn", document), "SFT", lora=True, sequence_length=None)

    assert recipe.spec.keys() == names
    assert "unchecked" not in caplog.text
