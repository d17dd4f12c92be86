"""The policy of docs/serving.md, held against the calls that the provider makes and against IAM's action names."""

import json
import re
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path

import pytest

from airflow_agentrft import CustomizationHook, errors
from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.local.service import DeploymentOutcome
from airflow_agentrft.serving.inventory import deployments_of
from tests.serving.tasks import NOVA, QWEN, Tasks, silent

pytestmark = pytest.mark.usefixtures("libraries_unchecked")

PAGE = "".join((Path(__file__).parents[2] / f"docs/{name}.md").read_text() for name in ("serving", "bedrock"))
ENDPOINTS, INSPECT, IN_BEDROCK = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL))
DEPLOY = {"Statement": ENDPOINTS["Statement"] + IN_BEDROCK["Statement"]}

SAGEMAKER, BEDROCK = (f"arn:aws:{service}:us-east-1:123456789012:" for service in ("sagemaker", "bedrock"))
ACTIONS = {
    "s3:ListObjectsV2": "s3:ListBucket",
    "sagemaker-runtime:InvokeEndpoint": "sagemaker:InvokeEndpoint",
    "bedrock-runtime:InvokeModel": "bedrock:InvokeModel",
    "bedrock-runtime:Converse": "bedrock:InvokeModel",
    "service-quotas:ListServiceQuotas": "servicequotas:ListServiceQuotas",
}
#: What a parameter names, unless it holds an ARN.
NAMED = {
    "EndpointName": SAGEMAKER + "endpoint/{}",
    "EndpointConfigName": SAGEMAKER + "endpoint-config/{}",
    "InferenceComponentName": SAGEMAKER + "inference-component/{}",
    "ModelName": SAGEMAKER + "model/{}",
    "HubContentName": "arn:aws:sagemaker:us-east-1:aws:hub-content/SageMakerPublicHub/Model/{}",
    "logGroupName": "arn:aws:logs:us-east-1:123456789012:log-group:{}:log-stream:any",
    "Bucket": "arn:aws:s3:::acme",
    "jobIdentifier": BEDROCK + "model-import-job/any",
    "modelIdentifier": BEDROCK + "custom-model/any",
    "customModelDeploymentIdentifier": BEDROCK + "custom-model-deployment/any",
    **dict.fromkeys(("ModelPackageName", "ModelPackageArn", "ResourceArn", "resourceARN", "modelId", "modelArn"), "{}"),
}


def needs(call):
    name, params = f"{call.service}:{call.operation}", call.params
    named = {key: value for key, value in params.items() if key in NAMED}
    resources = [value if value.startswith("arn:") else NAMED[key].format(value) for key, value in named.items()]
    for resource in resources or ["*"]:
        yield ACTIONS.get(name, name), resource + ("/any" if call.operation == "GetObject" else "")
    if role := params.get("ExecutionRoleArn") or params.get("roleArn"):
        yield "iam:PassRole", role


def assert_fits(policy, calls):
    needed = {need for call in calls if call.service != "sts" for need in needs(call)}
    uses = {
        (each["Sid"], action): {
            need for need in needed if need[0] == action and any(fnmatchcase(need[1], arn) for arn in each["Resource"])
        }
        for each in policy["Statement"]
        for action in each["Action"]
    }
    assert needed.difference(*uses.values()) == set(), "These calls are not allowed."
    assert [grant for grant, used in uses.items() if not used] == [], "These actions are not used."


@pytest.fixture
def tasks(service, monkeypatch):
    monkeypatch.setattr(service, "region", "us-east-1")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    service.create_group(service.group)
    return Tasks(service, CustomizationHook(None))


def test_deploying_is_allowed_what_it_calls_and_no_more(service, tasks):
    role = {"role": service.create_role("agentrft-serving", ["sagemaker", "bedrock"])}
    with pytest.raises(errors.SmokeTestError):
        tasks.bedrock(service.add_package(model=NOVA, answers=silent), **role).run()
    service.script_deployment(DeploymentOutcome(failure="The weights are damaged."), kind="import")
    with pytest.raises(errors.DeploymentFailedError, match="damaged"):
        tasks.bedrock(service.add_package(model=QWEN), **role).run()
    for model in (QWEN, QWEN, NOVA, NOVA):
        tasks.bedrock(service.add_package(model=model), keep=1, **role).run()
    for instance in (None, None, "ml.p5.48xlarge"):
        tasks.endpoint(service.add_package(), instance_type=instance, **role).run()
    service.script_deployment(*[DeploymentOutcome(alarm=True)] * 5)
    with pytest.raises(errors.DeploymentFailedError, match="container's log"):
        tasks.endpoint(service.add_package(), alarms=["5xx"], **role).run()
    service.client("application-autoscaling").register_scalable_target(
        ServiceNamespace="sagemaker",
        ResourceId="inference-component/support-model",
        ScalableDimension="sagemaker:inference-component:DesiredCopyCount",
    )
    service.calls.pop()
    tasks.delete().run()

    assert_fits(DEPLOY, service.calls)


def test_lineage_and_the_doctor_are_allowed_what_they_call_and_no_more(service, tasks):
    package = service.add_package(model=NOVA)
    tasks.bedrock(package).run()
    tasks.serving()
    agentrft(["doctor", "-t", "SFT"])
    usual = {call.operation for call in service.calls} - {"GetProducts"}

    deployments_of(tasks.hook.aws, package)
    agentrft(["endpoints", "list"])
    agentrft(["doctor", "-t", "SFT", "--endpoint", "support", "--instance-type", "ml.p5.48xlarge", "--bedrock"])

    assert_fits(INSPECT, [call for call in service.calls if call.operation not in usual])


def test_every_action_exists_and_takes_one_of_its_resources():
    """cfn-lint carries AWS's list of actions: a source apart from ours."""
    services = json.loads((files("cfnlint") / "data/AdditionalSpecs/Policies.json").read_text())

    def forms(action):
        prefix, name = action.split(":")
        kinds = services[prefix]["Actions"][name.lower()].get("Resources", ())
        arns = [arn for kind in kinds for arn in services[prefix]["Resources"][kind.lower()]["ARNFormats"]]
        return [re.sub(r"\$\{\w+\}", "[^:]*", arn) for arn in arns]

    named = re.findall(r"`([a-z3]+:[A-Z]\w+)`", PAGE)
    assert named
    for action in named:
        forms(action)
    for statement in (*DEPLOY["Statement"], *INSPECT["Statement"]):
        granted = [f"{arn}:log-stream:any" if ":logs:" in arn else arn for arn in statement["Resource"]]
        for action in statement["Action"]:
            fits = any(re.fullmatch(form, arn) for form in forms(action) for arn in granted)
            assert fits or granted == ["*"], action
