import json
import re

import pytest

from airflow_agentrft.cli import internals
from airflow_agentrft.local.service.apis.job_schemas import SCHEMAS

pytestmark = pytest.mark.usefixtures("libraries_unchecked")

KEY = "1234abcd-12ab-34cd-56ef-1234567890ab"


@pytest.fixture
def doctor(agentrft, local_sagemaker):
    service = local_sagemaker

    def check(*options):
        groups = ("--model-package-group", service.group, "--checkpoint-package-group", service.checkpoint_group)
        result = agentrft("doctor", "--json", "--role", service.role_arn, *groups, *options)
        found = {each["check"]: f"{each['status']}: {each['message']}" for each in result.json["checks"]}
        failed = any(text.startswith("fail") for text in found.values())
        assert (result.code, result.json["ok"]) == (int(failed), not failed)
        return {name: text for name, text in found.items() if not text.startswith("ok")}

    return check


def test_a_ready_account_passes_and_is_only_read(doctor, local_sagemaker):
    assert doctor() == {}
    operations = {call.operation for call in local_sagemaker.calls}
    assert {"GetRole", "GetServiceQuota", "DescribeJobSchemaVersion"} <= operations
    assert all(name.startswith(("Get", "List", "Describe")) for name in operations)


def test_a_missing_private_name_fails_the_checkup(doctor, monkeypatch):
    monkeypatch.setattr(internals, "missing_in_this_installation", lambda: ["airflow.sdk.log:redact"])
    [(check, text)] = doctor().items()
    assert (check, text[:4], "airflow.sdk.log:redact" in text) == ("libraries", "fail", True)


def test_the_table_says_what_was_not_checked(agentrft):
    result = agentrft("doctor")
    assert (result.code, result.err) == (0, "")
    assert "skip role Pass --role to check its trust policy." in [
        " ".join(line.split()) for line in result.out.split("\n")
    ]


@pytest.mark.parametrize(("unset", "check"), [("AWS_DEFAULT_REGION", "region"), ("AWS_ACCESS_KEY_ID", "credentials")])
def test_without_the_basics_the_rest_is_skipped(doctor, monkeypatch, unset, check):
    monkeypatch.delenv(unset)
    found = doctor()
    assert found.pop(check).startswith("fail")
    assert {text[:4] for text in found.values()} == {"skip"}


def test_an_undocumented_region_warns(doctor):
    assert doctor("--region", "eu-west-1")["region"].startswith("warn: AWS does not document AgentRFT")
    assert "region" not in doctor("--region", "eu-west-1", "-t", "SFT")


def test_a_botocore_without_the_job_api(doctor, monkeypatch):
    from botocore.model import ServiceModel

    names = property(lambda model: [name for name in model._service_description["operations"] if name != "CreateJob"])
    monkeypatch.setattr(ServiceModel, "operation_names", names)
    assert "Install boto3>=" in doctor()["botocore"]
    assert doctor("-t", "DPO") == {}


def test_the_fix_for_a_roles_trust_works(doctor, local_sagemaker):
    role = local_sagemaker.create_role("classic", trusts=["sagemaker"])
    assert doctor("--role", role, "-t", "SFT") == {}
    message = doctor("--role", role)["role"]
    iam = local_sagemaker.client("iam")
    policy = iam.get_role(RoleName="classic")["Role"]["AssumeRolePolicyDocument"]
    policy["Statement"].append(json.loads(message[message.index("{") :]))
    iam.update_assume_role_policy(RoleName="classic", PolicyDocument=json.dumps(policy))
    assert doctor("--role", role) == {}


@pytest.mark.parametrize(
    ("statements", "trusted"),
    [
        ([("Allow", "sts:AssumeRole")], False),
        ([("Allow", "sts:*")], True),
        ([("Allow", "sts:*"), ("Deny", "sts:TagSession")], False),
    ],
)
def test_trust_policies(doctor, local_sagemaker, statements, trusted):
    principal = {"Service": "job.sagemaker.amazonaws.com"}
    policy = [{"Effect": effect, "Principal": principal, "Action": action} for effect, action in statements]
    role = local_sagemaker.client("iam").create_role(
        RoleName="agent", AssumeRolePolicyDocument=json.dumps({"Version": "2012-10-17", "Statement": policy})
    )
    assert ("role" not in doctor("--role", role["Role"]["Arn"], "-t", "AgentRFT")) is trusted


def policy(*statements):
    return json.dumps({"Version": "2012-10-17", "Statement": list(statements)})


def test_the_fixes_for_a_key_and_a_judge_work(doctor, local_sagemaker):
    role, iam = local_sagemaker.create_role("plain"), local_sagemaker.client("iam")
    options = ("--role", role, "--kms-key-id", KEY, "--judge")
    found = doctor(*options)
    assert {name: text[:4] for name, text in found.items()} == {"KMS key": "warn", "judge": "warn"}
    key, (*judge, trust) = (
        map(json.loads, re.findall(r'\{"Effect".*?[\]"]\}(?!, "Action)', text)) for text in found.values()
    )

    iam.put_role_policy(RoleName="plain", PolicyName="key", PolicyDocument=policy(*key))
    managed = iam.create_policy(PolicyName="judge", PolicyDocument=policy(*judge))["Policy"]["Arn"]
    iam.attach_role_policy(RoleName="plain", PolicyArn=managed)
    assert [(name, "permissions" in text) for name, text in doctor(*options).items()] == [("judge", False)]
    trusted = iam.get_role(RoleName="plain")["Role"]["AssumeRolePolicyDocument"]["Statement"]
    iam.update_assume_role_policy(RoleName="plain", PolicyDocument=policy(*trusted, trust))
    assert doctor(*options) == {}


@pytest.mark.parametrize(
    ("statements", "allowed"),
    [
        ([{"Action": "kms:*", "Resource": "*"}], True),
        ([{"NotAction": "iam:*", "Resource": "*"}], True),
        ([{"Action": "kms:*", "Resource": "arn:aws:kms:*:*:key/another"}], False),
        ([{"Action": ["kms:DescribeKey", "kms:ListAliases"], "Resource": "*"}], False),
        ([{"Action": "*", "Resource": "*"}, {"Effect": "Deny", "Action": "kms:Decrypt", "Resource": "*"}], False),
    ],
)
def test_permissions_on_a_key(doctor, local_sagemaker, statements, allowed):
    role, document = local_sagemaker.create_role("plain"), policy(*({"Effect": "Allow"} | each for each in statements))
    local_sagemaker.client("iam").put_role_policy(RoleName="plain", PolicyName="p", PolicyDocument=document)
    assert ("KMS key" not in doctor("--role", role, "--kms-key-id", KEY)) is allowed


def test_a_key_that_cannot_be_checked_never_passes(doctor, local_sagemaker):
    assert doctor("--kms-key-id", "alias/models")["KMS key"].startswith("warn: Not checked")
    assert "Pass --role" in doctor("--kms-key-id", KEY, "--role", "")["KMS key"]
    local_sagemaker.inject("access_denied", "ListRolePolicies", service="iam")
    assert doctor("--kms-key-id", KEY)["KMS key"].startswith("warn: Not checked")


def test_a_botocore_without_sequence_length_warns(doctor, monkeypatch):
    from botocore.model import StructureShape

    members = StructureShape.members._fget
    older = property(lambda shape: {name: each for name, each in members(shape).items() if name != "SequenceLength"})
    monkeypatch.setattr(StructureShape, "members", older)
    assert re.fullmatch(r"warn: .* 1\.43\.66 or later.*On MWAA.*", doctor()["botocore"])


def test_wrong_names(doctor, local_sagemaker):
    service = local_sagemaker
    assert "does not exist" in doctor("--role", f"{service.role_arn}x")["role"]
    assert "must be the ARN" in doctor("--role", "trainer")["role"]
    assert "not in account" in doctor("--role", service.role_arn.replace("1234", "9999"))["role"]
    assert service.role_arn in doctor("--role", service.role_arn.replace("role/", "role/path/"))["role"]
    assert "create-model-package-group" in doctor("--model-package-group", "absent")["package group"]
    assert "must differ" in doctor("--checkpoint-package-group", service.group_arn)["checkpoint group"]
    assert "create-mlflow-app" in doctor("--mlflow-resource-arn", f"{service.mlflow_app_arn}x")["MLflow"]


def test_a_zero_quota_names_its_code(doctor, local_sagemaker):
    local_sagemaker.quotas |= {"AgentRFT": 0, "evaluation": 0}
    found = doctor()
    assert found["AgentRFT quota"].startswith("fail")
    assert "--quota-code L-A9CEE0B1" in found["AgentRFT quota"]
    assert {name: text[:4] for name, text in doctor("-t", "SFT").items()} == {"evaluation quota": "warn"}


def test_a_denied_check_never_passes(doctor, local_sagemaker):
    for service in ("sagemaker", "iam", "service-quotas"):
        local_sagemaker.inject("access_denied", service=service)
    found = doctor()
    assert len(found) == 10
    assert all(text.startswith("warn: Not checked: User") for text in found.values())


def test_an_outage_fails(doctor, local_sagemaker):
    local_sagemaker.inject("unavailable", "ListMlflowApps")
    assert doctor()["MLflow"].startswith("fail: Not checked: AWS did not answer")


def test_a_schema_that_has_moved_on(doctor, monkeypatch):
    monkeypatch.delitem(SCHEMAS["AgentRFT"]["properties"], "VpcConfig")
    monkeypatch.setitem(SCHEMAS["AgentRFTEvaluation"], "required", ["Budget"])
    found = doctor()
    assert "'VpcConfig' was unexpected" in found["AgentRFT schema"]
    assert "'Budget' is a required property" in found["AgentRFTEvaluation schema"]


@pytest.mark.parametrize("schema", [{"type": 3}, {"$ref": "other.json"}, "text"])
def test_a_schema_that_cannot_be_applied(doctor, monkeypatch, schema):
    monkeypatch.setitem(SCHEMAS, "AgentRFT", schema)
    assert doctor()["AgentRFT schema"].startswith("warn: Not checked")
