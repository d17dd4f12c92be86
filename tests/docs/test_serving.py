"""The examples of the guides to serving and to Bedrock."""

import pytest

from airflow_agentrft import CustomizationHook, errors
from tests.serving.tasks import QWEN, leftovers

pytestmark = [pytest.mark.examples, pytest.mark.usefixtures("unpaced")]


@pytest.fixture
def account(acme, monkeypatch):
    monkeypatch.setattr("airflow_agentrft.operators.deployment.DeploymentOperator._interval", lambda _: 0.02)
    acme.create_role("agentrft-serving", trusts=["sagemaker", "bedrock"])
    return acme


def test_callers_keep_the_earlier_model_when_the_next_fails_its_smoke_test(account, run_snippet):
    good = account.add_package("support", approval="Approved", answers=lambda row: "You have 30 days.")
    run_snippet("serving.py", "serve").check()
    account.add_package("support", approval="Approved", answers=lambda row: "Never.")

    deploy = run_snippet("serving.py", "serve")["deploy"]

    assert (type(deploy.error), deploy.tries) == (errors.SmokeTestError, 1)
    assert deploy.xcom["agentrft_deployment"]["serving_package_arn"] == good
    assert CustomizationHook().chat("support", "How long?") == "You have 30 days."
    assert CustomizationHook().lineage(good)["in_use"]


def test_a_package_is_tried_out_and_nothing_is_left(account, run_snippet):
    package = account.add_package("support")

    run = run_snippet("serving.py", "try_out", conf={"package": package}).check()

    assert package in run["ask"].output
    assert run["delete_succeeded"].state == "success"
    assert leftovers(account) == []


def test_a_model_is_imported_into_bedrock_and_retired(account, run_snippet):
    package = account.add_package("support", model=QWEN, approval="Approved")

    deployed = run_snippet("serving.py", "serve_from_bedrock").check()["deploy"].output
    assert package in CustomizationHook().chat(deployed["model_id"], "Hello?")

    run_snippet("serving.py", "retire").check()
    assert account.client("bedrock").list_imported_models()["modelSummaries"] == []
