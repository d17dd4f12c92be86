import json
import re

import pytest

from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.local.service import DeploymentOutcome
from tests.serving.tasks import QWEN, changes

pytestmark = pytest.mark.usefixtures("libraries_unchecked")


@pytest.fixture
def doctor(service, capsys):
    def check(name, *options):
        service.calls.clear()
        capsys.readouterr()
        agentrft(["doctor", "--json", "-t", "SFT", *options])
        assert changes(service) == []
        (found,) = [each for each in json.loads(capsys.readouterr().out)["checks"] if each["check"] == name]
        return f"{found['status']}: {found['message']}"

    return check


def test_an_endpoint_is_followed_from_a_free_name_to_a_whole_one(service, tasks, doctor):
    def verdict():
        return doctor("endpoint support", "--endpoint", "support")

    assert verdict() == "ok: The name is free."
    service.script_deployment(DeploymentOutcome(hold=True))
    task = tasks.endpoint(package := service.add_package()).step()
    assert verdict().startswith("warn: The trial support-trial-")
    service.pending_changes[0].finish()
    while "support" not in service.endpoints:
        task.step()
    assert re.match(
        "warn: (AWS is changing support|support is half-made or untested, unless the run serve/run1)", verdict()
    )
    task.run()
    assert verdict() == f"ok: It serves {package}."
    service.endpoints["support"].status = "OutOfService"
    assert verdict().startswith("fail: support is out of service")
    service.account().tags[service.endpoints["support"].arn].clear()
    assert verdict().startswith("fail: The endpoint support exists and lacks the tag")


@pytest.mark.parametrize(
    ("instance", "quota", "start"),
    [
        ("ml.g6e.12xlarge", 0, "fail: It is 0"),
        ("ml.g6e.12xlarge", 1, "warn: It is 1. An endpoint needs 1, and 2 during a trial or an update"),
        ("ml.g6e.12xlarge", 2, "ok"),
        ("g6e.12xlarge", 2, "warn: Service Quotas lists no"),
    ],
)
def test_the_quota_must_leave_room_for_an_update(service, doctor, instance, quota, start):
    service.quotas["endpoint instances"] = quota

    assert doctor(f"{instance} quota", "--instance-type", instance).startswith(start)


def test_bedrock_needs_a_region_room_and_the_roles_trust(service, tasks, doctor):
    tasks.bedrock(service.add_package(model=QWEN)).run()

    assert doctor("Bedrock", "--bedrock").startswith("ok: 1 of 3 imported models")
    service.quotas["imported models"] = 1
    assert doctor("Bedrock", "--bedrock").startswith("warn: 1 of 1")
    assert doctor("Bedrock", "--bedrock", "--region", "eu-west-1").startswith("fail: Bedrock imports models only in")
    trust = doctor("role", "--bedrock", "--role", service.create_role("trainer"))
    assert (trust[:4], "bedrock.amazonaws.com" in trust) == ("fail", True)


def test_the_serving_role_must_be_able_to_read_alarms(service, doctor):
    options = ("--endpoint", "support", "--role", service.create_role("serving"))
    warning = doctor("alarms", *options)
    assert warning.startswith("warn: A deployment with alarms")

    fix = {"Version": "2012-10-17", "Statement": [json.loads(warning[warning.index("{") :])]}
    service.client("iam").put_role_policy(RoleName="serving", PolicyName="alarms", PolicyDocument=json.dumps(fix))
