"""The CloudFormation template that `agentrft init` prints."""

from dataclasses import dataclass
from typing import Any

from airflow_agentrft.aws.permissions import Names, policy, trust

Json = dict[str, Any]

#: What the README's two DAGs use.
DEFAULT_FEATURES = frozenset({"data", "jobs", "registry", "mlflow", "rewards", "endpoints"})
#: How the name of an agent's Lambda function or AgentCore runtime must start.
AGENT_PREFIX = "agentrft"
CHECKPOINTS_SUFFIX = "-checkpoints"

_SERVING = frozenset({"endpoints", "bedrock"})
_AGENT_TRAINING = frozenset({"agents", "verl"})
# With plain "Retain", a failed first deployment would keep resources whose names block the next attempt.
_KEPT = {"DeletionPolicy": "RetainExceptOnCreate", "UpdateReplacePolicy": "Retain"}


@dataclass(frozen=True, kw_only=True)
class Stack:
    """What the user asked for. `extras` are features of permissions.toml, beyond the default ones."""

    bucket: str
    group: str
    endpoint: str
    extras: frozenset[str] = frozenset()
    existing_bucket: bool = False
    existing_group: bool = False
    mlflow: str | None = None
    key: str | None = None
    airflow_role: str | None = None

    @property
    def features(self) -> frozenset[str]:
        implied = {"kms": self.key, "mlflow_server": ":mlflow-tracking-server/" in (self.mlflow or "")}
        return DEFAULT_FEATURES | self.extras | {feature for feature, used in implied.items() if used}

    @property
    def names(self) -> Names:
        # Not GetAtt: the jobs' role names itself, which CloudFormation would refuse as a circular dependency.
        role = "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-"
        return Names(
            partition="${AWS::Partition}",
            region="${AWS::Region}",
            account="${AWS::AccountId}",
            bucket=self.bucket,
            group=self.group,
            endpoint=self.endpoint,
            agent=AGENT_PREFIX,
            job_role=f"{role}job",
            reward_role=f"{role}reward",
            serving_role=f"{role}serving",
            mlflow=self.mlflow or "${Mlflow.Arn}",
            key=self.key or "*",
        )


def template(stack: Stack) -> Json:
    policies = _policies(stack)
    resources = _bucket(stack) | _groups(stack) | _mlflow(stack) | _roles(stack) | policies
    outputs = _outputs(stack) | {
        name: {"Description": resource["Properties"]["Description"], "Value": {"Ref": name}}
        for name, resource in policies.items()
    }
    return {
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": "What airflow-agentrft needs in one region. Deleting the stack keeps data, models and metrics.",
        "Resources": _substituted(resources),
        "Outputs": _substituted(outputs),
    }


def _bucket(stack: Stack) -> Json:
    if stack.existing_bucket:
        return {}
    encryption: Json = {"ServerSideEncryptionByDefault": {"SSEAlgorithm": "AES256"}}
    if stack.key:
        by_default = {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": stack.key}
        encryption = {"ServerSideEncryptionByDefault": by_default, "BucketKeyEnabled": True}
    blocks = ("BlockPublicAcls", "BlockPublicPolicy", "IgnorePublicAcls", "RestrictPublicBuckets")
    drop_unfinished_uploads = {"Status": "Enabled", "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 7}}
    only_tls = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:*",
        "Resource": ["${Bucket.Arn}", "${Bucket.Arn}/*"],
        "Condition": {"Bool": {"aws:SecureTransport": "false"}},
    }
    bucket = _resource(
        "S3::Bucket",
        BucketName=stack.bucket,
        BucketEncryption={"ServerSideEncryptionConfiguration": [encryption]},
        PublicAccessBlockConfiguration=dict.fromkeys(blocks, True),
        VersioningConfiguration={"Status": "Enabled"},
        LifecycleConfiguration={"Rules": [drop_unfinished_uploads]},
    )
    rules = _resource("S3::BucketPolicy", Bucket={"Ref": "Bucket"}, PolicyDocument=_document([only_tls]))
    return {"Bucket": bucket | _KEPT, "BucketPolicy": rules | _KEPT}


def _groups(stack: Stack) -> Json:
    names = {"Group": stack.group}
    if "agents" in stack.features:
        names["CheckpointGroup"] = stack.group + CHECKPOINTS_SUFFIX
    return {
        logical_id: _resource("SageMaker::ModelPackageGroup", ModelPackageGroupName=name) | _KEPT
        for logical_id, name in names.items()
        if not (stack.existing_group and name == stack.group)
    }


def _mlflow(stack: Stack) -> Json:
    if stack.mlflow:
        return {}
    app = _resource(
        "SageMaker::MlflowApp",
        Name="${AWS::StackName}",
        ArtifactStoreUri=f"s3://{stack.bucket if stack.existing_bucket else '${Bucket}'}/mlflow",
        RoleArn="${MlflowRole.Arn}",
    )
    # The role stays with the app. It has no fixed name, so it cannot collide with that of a later stack.
    return {"Mlflow": app | _KEPT, "MlflowRole": _role(stack, "mlflow") | _KEPT}


def _roles(stack: Stack) -> Json:
    roles = ["job", "reward", "serving", *(["agent"] if "agents" in stack.features else [])]
    return {f"{role.title()}Role": _role(stack, role, RoleName=f"${{AWS::StackName}}-{role}") for role in roles}


def _role(stack: Stack, role: str, **properties: str) -> Json:
    trusted = [
        {"Effect": "Allow", "Principal": {"Service": service}, "Action": actions}
        for service, actions in trust(role, stack.features).items()
    ]
    return _resource(
        "IAM::Role",
        **properties,
        AssumeRolePolicyDocument=_document(trusted),
        Policies=[{"PolicyName": role, "PolicyDocument": policy(role, stack.features, stack.names)}],
    )


def _policies(stack: Stack) -> Json:
    """Airflow's permissions come in parts, since IAM limits a managed policy to 6,144 characters."""
    features = stack.features
    parts = {
        "AirflowPolicy": ("airflow", features - _SERVING - _AGENT_TRAINING, "workers and triggerer"),
        "AirflowServingPolicy": ("airflow", features & _SERVING, "workers and triggerer, to deploy"),
        "AirflowAgentPolicy": ("airflow", features & _AGENT_TRAINING, "workers and triggerer, for agents and verl"),
        "ApiServerPolicy": ("api_server", features, "API server"),
    }
    attached = {"Roles": [stack.airflow_role]} if stack.airflow_role else {}

    def managed(role: str, used: frozenset[str], description: str, **properties: Any) -> Json:
        document = policy(role, used, stack.names)
        return _resource("IAM::ManagedPolicy", Description=description, PolicyDocument=document, **properties)

    return {
        name: managed(role, used, f"For Airflow's {holder}", **attached)
        for name, (role, used, holder) in parts.items()
        if used
    } | {"PersonPolicy": managed("person", features, "For people who run agentrft, beside Airflow's policies")}


def _outputs(stack: Stack) -> Json:
    agents, checkpoints = "agents" in stack.features, stack.group + CHECKPOINTS_SUFFIX
    outputs = {
        "Role": ("role in default_args", "${JobRole.Arn}"),
        "LambdaRole": ("lambda_role in default_args", "${RewardRole.Arn}"),
        "S3OutputPath": ("s3_output_path in default_args", f"s3://{stack.bucket}/out"),
        "ModelPackageGroup": ("model_package_group in default_args", stack.group),
        "MlflowResourceArn": ("mlflow_resource_arn in default_args", stack.names.mlflow),
        "CheckpointPackageGroup": ("checkpoint_package_group in default_args", agents and checkpoints),
        "KmsKeyId": ("kms_key_id in default_args", stack.key),
        "ServingRole": ("role of a task that deploys", "${ServingRole.Arn}"),
        "AgentRole": ("The role of the agent's function or runtime", agents and "${AgentRole.Arn}"),
        "Bucket": ("The bucket for your data", stack.bucket),
    }
    return {name: {"Description": text, "Value": value} for name, (text, value) in outputs.items() if value}


def _resource(kind: str, **properties: Any) -> Json:
    return {"Type": f"AWS::{kind}", "Properties": properties}


def _document(statements: list[Json]) -> Json:
    return {"Version": "2012-10-17", "Statement": statements}


def _substituted(value: Any) -> Any:
    """A copy in which CloudFormation fills in each `${...}`."""
    if isinstance(value, dict):
        return {key: _substituted(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_substituted(each) for each in value]
    return {"Fn::Sub": value} if isinstance(value, str) and "${" in value else value
