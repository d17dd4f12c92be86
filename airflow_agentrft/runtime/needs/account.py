"""Checks of what jobs need besides a role: quotas, groups, MLflow, buckets, data and models."""

from dataclasses import astuple
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, is_absent
from airflow_agentrft.jobs.job import JobKind
from airflow_agentrft.jobs.requests import lookups
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.recipes import find_recipe
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.submission import quota
from airflow_agentrft.runtime.needs.findings import Verdict

AGENT_KINDS: tuple[JobKind, ...] = ("AgentRFT", "AgentRFTEvaluation")
#: A minimal request for each quota, from which its name and code are looked up.
WORK: dict[str, StepArgs] = {
    "customization": StepArgs.training_job({"ServerlessJobConfig": {"JobType": "FineTuning"}}),
    "evaluation": StepArgs.training_job({"ServerlessJobConfig": {"JobType": "Evaluation"}}),
    **{str(kind): StepArgs("CreateJob", {"JobCategory": kind}) for kind in AGENT_KINDS},
}


def job_quota(aws: AwsClients, work_name: str) -> Verdict:
    work = WORK[work_name]
    name, code = astuple(work.api.quotas[work.purpose])
    quotas = aws.client("service-quotas")
    try:
        reply = quotas.get_service_quota(ServiceCode="sagemaker", QuotaCode=code)
    except quotas.exceptions.NoSuchResourceException:
        return "warn", f"Service Quotas has no value for {code} in {aws.region}. {quota.how_to_raise(work)}"
    if (value := reply["Quota"]["Value"]) >= 1:
        allowlist = " AWS may also have to allowlist the account, which only a first job shows."
        return "ok", f"Up to {value:,.0f} {name}.{allowlist if work.kind == 'AgentRFT' else ''}"
    return "fail", f"It is 0. {quota.how_to_raise(work)}"


def package_group(aws: AwsClients, argument: str, group: str | None) -> Verdict:
    arguments = Arguments({argument: group}, aws.region)
    arn = lookups.resolve_group(aws, arguments, argument)
    arguments.problems.raise_any()
    # `resolve_group` ignores a denial, so ask again to report one.
    aws.client("sagemaker").describe_model_package_group(ModelPackageGroupName=arn)
    return "ok", str(arn)


def mlflow(aws: AwsClients, given_arn: str | None, *, agents: bool) -> Verdict:
    sagemaker, arguments = aws.client("sagemaker"), Arguments({"mlflow_resource_arn": given_arn}, aws.region)
    create = "aws sagemaker create-mlflow-app --name NAME --artifact-store-uri s3://BUCKET/mlflow --role-arn ROLE"
    if not arguments.text("mlflow_resource_arn"):
        sagemaker.list_mlflow_apps()  # Raises on a denial, which `resolve_mlflow` would read as no app.
    config = lookups.resolve_mlflow(aws, arguments, apps_only=agents)
    arguments.problems.raise_any()
    if config is None:
        return "warn", f"There is no app, so jobs log no metrics and agents cannot be scored. Create one: {create}"
    arn = config["MlflowResourceArn"]
    try:
        if ":mlflow-app/" in arn:
            reply = sagemaker.describe_mlflow_app(Arn=arn)
        else:
            reply = sagemaker.describe_mlflow_tracking_server(TrackingServerName=arn.rpartition("/")[2])
    except Exception as error:
        if not is_absent(error):
            raise
        return "fail", f"{arn} does not exist. Check the ARN, or create an app: {create}"
    status, version = reply.get("Status") or reply.get("TrackingServerStatus"), reply.get("MlflowVersion", "")
    if status not in {"Created", "Updated", "Started", "MaintenanceComplete"}:
        return "fail", f"{arn} is {status}. Wait for it, start it, or use another."
    numbers = [int(part) for part in version.split(".")[:2] if part.isdigit()]
    if agents and numbers and numbers < [3, 10]:
        return "warn", f"{arn} runs MLflow {version}, and AgentRFT may need 3.10. Create a new app: {create}"
    return "ok", f"{arn} (MLflow {version or 'of unknown version'})"


def bucket(aws: AwsClients, name: str, prefix: str) -> Verdict:
    try:
        aws.client("s3").list_objects_v2(Bucket=name, Prefix=prefix, MaxKeys=1)
    except Exception as error:
        if error_code(error) != "NoSuchBucket":
            raise
        return "fail", f"There is no such bucket. Check the name, or run: aws s3 mb s3://{name} --region {aws.region}"
    return "ok", "It exists."


def data(aws: AwsClients, source: str, *, needs_rows: bool) -> Verdict:
    """`source` is a file, a folder or a glob in S3, or a registered dataset's ARN."""
    from airflow_agentrft.datasets.prepare.sources import find_files
    from airflow_agentrft.datasets.storage import AccessError, LocationError

    if (location := lookups.dataset_location(aws, source)) is None:
        return "unchecked", "Its files could not be looked up. Allow sagemaker:DescribeHubContent, and run again."
    try:
        files = find_files([location], aws.client("s3"), [])
    except AccessError as error:
        return "unchecked", str(error)
    except LocationError as error:
        folder = f"{location.partition('*')[0].rpartition('/')[0]}/" if "*" in location else location
        return "fail", f"{error} To upload a file: aws s3 cp FILE {folder}"
    if files == [] and needs_rows:
        return "fail", "Its files are empty. Upload ones with rows."
    if not files:
        return "warn", "It holds no rows yet."
    return "ok", f"{len(files):,} file{'s' * (len(files) > 1)}, {sum(file.size for file in files):,} bytes."


def model(aws: AwsClients, given: dict[str, Any], technique: str | None) -> Verdict:
    """That the model exists, that its licence is accepted, and that it has a recipe for the technique, if any."""
    arguments = Arguments(given, aws.region)
    found, _ = lookups.resolve_licensed_model(aws, arguments)
    arguments.problems.raise_any()
    if found.document is None:
        return "unchecked", "The hub could not be read. Allow sagemaker:DescribeHubContent, and run again."
    if technique:
        lora = (arguments.text("training_type") or "LORA").upper() == "LORA"
        find_recipe(aws, found, technique, lora=lora, sequence_length=None)
    licence = "Its licence is accepted." if found.gated else "It has no licence to accept."
    return "ok", f"It is in {found.hub_name}{f', with a recipe for {technique}' if technique else ''}. {licence}"
