"""Evaluates the calls that the local service recorded against the policies in `agentrft init`'s template.

Which resources an action takes comes from AWS's own list, which cfn-lint carries.
"""

import json
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from airflow_agentrft.aws.stack import Stack, template
from airflow_agentrft.local.service.catalog import recipes

ACCOUNT = "123456789012"
#: Where IAM's name for a service or an action is not that of the API.
SERVICES = {"sagemaker-runtime": "sagemaker", "bedrock-runtime": "bedrock", "service-quotas": "servicequotas"}
ACTIONS = {
    "s3:ListObjectsV2": "s3:ListBucket",
    "s3:ListObjectVersions": "s3:ListBucketVersions",
    "s3:HeadBucket": "s3:ListBucket",
    "s3:HeadObject": "s3:GetObject",
    "s3:PostObject": "s3:PutObject",
    "lambda:Invoke": "lambda:InvokeFunction",
    "bedrock:Converse": "bedrock:InvokeModel",
    "mlflow:runs/get": "sagemaker-mlflow:GetRun",
    "mlflow:traces/search": "sagemaker-mlflow:SearchTraces",
    "mlflow:runs/create": "sagemaker-mlflow:CreateRun",
    "mlflow:runs/update": "sagemaker-mlflow:UpdateRun",
    "mlflow:runs/log-batch": "sagemaker-mlflow:LogBatch",
    "mlflow:metrics/get-history": "sagemaker-mlflow:GetMetricHistory",
    "mlflow:experiments/create": "sagemaker-mlflow:CreateExperiment",
    "mlflow:experiments/get-by-name": "sagemaker-mlflow:GetExperimentByName",
}
#: The resource that a parameter names, unless it holds an ARN.
NAMED = {
    "TrainingJobName": "sagemaker:{here}:training-job/{}",
    "JobName": "sagemaker:{here}:job/{JobCategory}/{}",
    "EndpointName": "sagemaker:{here}:endpoint/{}",
    "EndpointConfigName": "sagemaker:{here}:endpoint-config/{}",
    "InferenceComponentName": "sagemaker:{here}:inference-component/{}",
    "ModelName": "sagemaker:{here}:model/{}",
    "TrackingServerName": "sagemaker:{here}:mlflow-tracking-server/{}",
    "FunctionName": "lambda:{here}:function:{}",
    "logGroupName": "logs:{here}:log-group:{}:log-stream:any",
    "RoleName": f"iam::{ACCOUNT}:role/{{}}",
    "jobIdentifier": "bedrock:{here}:model-import-job/any",
    "modelIdentifier": "bedrock:{here}:custom-model/any",
    "customModelDeploymentIdentifier": "bedrock:{here}:custom-model-deployment/any",
    "agentRuntimeId": "bedrock-agentcore:{here}:runtime/{}",
}
ARNS = ("ModelPackageName", "ModelPackageArn", "ResourceArn", "resourceARN", "modelId", "modelArn", "Arn", "arn")


class Need(NamedTuple):
    action: str
    resource: str
    passed_to: str | None = None


@cache
def published():
    return json.loads((files("cfnlint") / "data/AdditionalSpecs/Policies.json").read_text())


def arn_forms(action):
    """Patterns for the ARNs that the action takes. With none, it can be granted only on `*`."""
    prefix, name = action.split(":")
    service = published()[prefix]
    matches = [entry for known, entry in service["Actions"].items() if fnmatchcase(known, name.lower())]
    assert matches, f"IAM has no action {action}."
    kinds = {kind.lower() for entry in matches for kind in entry.get("Resources", ())}
    return [re.sub(r"\$\{\w+\}", "[^:]*", form) for kind in kinds for form in service["Resources"][kind]["ARNFormats"]]


def resources_of(call):
    params, here = call.params, f"{call.region}:{ACCOUNT}"
    if call.service == "s3":
        bucket = f"jumpstart-cache-prod-{call.region}" if params["Bucket"] == recipes.BUCKET else params["Bucket"]
        return [f"arn:aws:s3:::{bucket}/{params['Key']}".removesuffix("/")]
    if call.operation == "GetFoundationModel":
        return [f"arn:aws:bedrock:{call.region}::foundation-model/{params['modelIdentifier']}"]
    if hub := params.get("HubName"):
        owner = f"arn:aws:sagemaker:{call.region}:{'aws' if hub == 'SageMakerPublicHub' else ACCOUNT}"
        content = "{}:hub-content/{HubName}/{HubContentType}/{HubContentName}"
        return [f"{owner}:hub/{hub}", *([content.format(owner, **params)] if "HubContentName" in params else [])]
    if group := params.get("ModelPackageGroupName"):
        forms = {"ListModelPackages": "model-package/{}/*", "CreateModelPackage": "model-package/{}"}
        form = forms.get(call.operation, "model-package-group/{}")
        return [f"arn:aws:sagemaker:{here}:{form.format(group.rpartition('/')[2])}"]
    return [
        value if value.startswith("arn:") else f"arn:aws:{NAMED[name].format(value, here=here, **params)}"
        for name, value in params.items()
        if name in NAMED or name in ARNS
    ]


def needs_of(call, bucket_key=None):
    """The call's own action on each of its resources, and the permissions that AWS checks beside it."""
    if call.operation.startswith("runtimes/"):  # The local service has no AgentCore, and records only the path.
        call = replace(call, operation="GetAgentRuntime", params={"agentRuntimeId": call.operation.split("/")[1]})
    service, params = SERVICES.get(call.service, call.service), call.params
    name = f"{service}:{call.operation}"
    if name == "sts:GetCallerIdentity":  # Needs no permission.
        return
    action = ACTIONS.get(name, name)
    resources = (resources_of(call) if arn_forms(action) else []) or ["*"]
    for resource in resources:
        yield Need(action, resource)
        if service == "mlflow" and ":mlflow-app/" in resource:
            yield Need("sagemaker:CallMlflowAppApi", resource)
        if name == "s3:PostObject":  # An upload in parts, which boto3 aborts if a part fails.
            yield Need("s3:AbortMultipartUpload", resource)
        if params.get("Tags"):
            yield Need("sagemaker:AddTags" if service == "sagemaker" else f"{service}:TagResource", resource)
    for parameter in ("RoleArn", "ExecutionRoleArn", "roleArn", "Role"):
        if role := params.get(parameter):
            taker = "job.sagemaker" if call.operation == "CreateJob" else service
            yield Need("iam:PassRole", role, f"{taker}.amazonaws.com")
    if bucket_key and action in {"s3:GetObject", "s3:PutObject"}:
        yield Need("kms:Decrypt" if action == "s3:GetObject" else "kms:GenerateDataKey", bucket_key)
    if key := params.get("KmsKeyId") or params.get("OutputDataConfig", {}).get("KmsKeyId"):
        yield from (Need("kms:CreateGrant", key), Need("kms:DescribeKey", key))


def allows(statement, action, need):
    takers = statement.get("Condition", {}).get("StringEquals", {}).get("iam:PassedToService")
    return (
        fnmatchcase(need.action, action)
        and any(fnmatchcase(need.resource, pattern) for pattern in statement["Resource"])
        and (takers is None or need.passed_to in takers)
    )


def filled_in(document, **values):
    """A part of the template as CloudFormation would deploy it, in a stack named agentrft."""
    values = {"AWS::Partition": "aws", "AWS::AccountId": ACCOUNT, "AWS::StackName": "agentrft"} | values

    def fill(node):
        return re.sub(r"\$\{(.*?)\}", lambda found: values[found[1]], node["Fn::Sub"]) if "Fn::Sub" in node else node

    return json.loads(json.dumps(document), object_hook=fill)


class Policies:
    """The statements that a stack for the local service's bucket and groups gives to `holders`, such as Airflow."""

    def __init__(self, service, *holders, extras=(), group="local", endpoint="support", one_role=None, **options):
        self.service, self.key = service, options.get("key")
        stack = Stack(bucket=service.bucket, group=group, endpoint=endpoint, extras=frozenset(extras), **options)
        documents = [
            resource["Properties"]["PolicyDocument"]
            for name, resource in template(stack)["Resources"].items()
            if name.startswith(holders) and name.endswith("Policy")
        ]
        text = json.dumps(filled_in(documents, **{"AWS::Region": service.region, "Mlflow.Arn": service.mlflow_app_arn}))
        # The local service's samples have other names than a stack would give them.
        text = re.sub(r"(function:|runtime/)agentrft", r"\1local", text)
        if one_role:
            text = re.sub(r"arn:aws:iam::\d+:role/agentrft-\w+", one_role, text)
        self.statements = [statement for document in json.loads(text) for statement in document["Statement"]]

    def check(self, all_used=()):
        """Fails on a recorded call that is not allowed, and on an unused action in the statements `all_used`."""
        needed = {need for call in self.service.calls for need in needs_of(call, self.key)}
        uses = {
            (statement["Sid"], action): {need for need in needed if allows(statement, action, need)}
            for statement in self.statements
            for action in statement["Action"]
        }
        denied = sorted(needed.difference(*uses.values()), key=str)
        unused = [grant for grant, used in uses.items() if grant[0] in all_used and not used]
        assert needed, "No call was recorded."
        assert set(all_used) <= {sid for sid, _ in uses}
        problems = [*(f"Not allowed: {need}" for need in denied), *(f"Never used: {grant}" for grant in unused)]
        assert not problems, "\n".join(["See airflow_agentrft/aws/permissions.toml.", *problems])
