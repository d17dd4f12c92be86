"""The doctor's checks. They only read."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import astuple
from functools import partial
from typing import Any

import botocore
from botocore.exceptions import NoCredentialsError, NoRegionError

from airflow_agentrft.aws import roles
from airflow_agentrft.aws.arns import check_arn, parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, is_absent
from airflow_agentrft.cli import internals
from airflow_agentrft.cli.findings import Finding, Verdict, run_check
from airflow_agentrft.cli.schemas import objections
from airflow_agentrft.cli.serving_checks import ServingCheckup
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.apis import TRAINING_JOBS
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.cost.prices import NoPriceError, PriceList
from airflow_agentrft.jobs.cost.products import usual_products
from airflow_agentrft.jobs.job import JobKind
from airflow_agentrft.jobs.requests import lookups
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.requests.training import JOB_SCHEMA_VERSION, sequence_length_problem
from airflow_agentrft.jobs.submission import quota

_AGENT_KINDS: tuple[JobKind, ...] = ("AgentRFT", "AgentRFTEvaluation")
_KEY_ACTIONS = ("kms:Decrypt", "kms:Encrypt", "kms:GenerateDataKey")
#: AWS offers every technique for it.
_PRICED_MODEL = "openai-reasoning-gpt-oss-20b"
_BEDROCK = "bedrock.amazonaws.com"
#: The least request that each quota applies to.
_WORK: dict[str, StepArgs] = {
    "customization": StepArgs.training_job({"ServerlessJobConfig": {"JobType": "FineTuning"}}),
    "evaluation": StepArgs.training_job({"ServerlessJobConfig": {"JobType": "Evaluation"}}),
    **{str(kind): StepArgs("CreateJob", {"JobCategory": kind}) for kind in _AGENT_KINDS},
}


class Checkup:
    def __init__(
        self,
        aws: AwsClients,
        given: Mapping[str, str | None],
        kinds: Set[JobKind],
        serving: ServingCheckup,
        *,
        judge: bool = False,
    ) -> None:
        self._serving = serving
        self._judges = judge
        self._aws = aws
        self._given = given
        self._agents = bool(kinds & set(_AGENT_KINDS))
        self._kinds = {*kinds, *(_AGENT_KINDS if self._agents else ())}

    def findings(self) -> Iterator[Finding]:
        yield run_check("libraries", _libraries)
        basics = {"region": self._region, "credentials": self._credentials, "botocore": self._botocore}
        blocked = False
        for name, check in basics.items():
            yield (finding := run_check(name, check))
            blocked |= finding.status == "fail"
        for name, check in self._account_checks():
            yield Finding(name, "skip", "Fix the failures above first.") if blocked else run_check(name, check)

    def _account_checks(self) -> Iterator[tuple[str, Callable[[], Verdict]]]:
        yield "role", self._role
        if self._given.get("kms_key_id"):
            yield "KMS key", self._key
        if self._judges:
            yield "judge", self._judge
        if self._serving.endpoints and self._given["--role"]:
            yield "alarms", self._alarms
        for name, work in _WORK.items():
            if work.kind in self._kinds:
                yield f"{name} quota", partial(self._quota, work)
        yield "package group", partial(self._group, "--model-package-group")
        if self._agents:
            yield "checkpoint group", self._checkpoint_group
        yield "MLflow", self._mlflow
        yield "prices", self._prices
        for kind in _AGENT_KINDS if self._agents else ():
            yield f"{kind} schema", partial(self._schema, kind)
        yield from self._serving.checks()

    def _region(self) -> Verdict:
        if not (region := self._aws.region):
            raise NoRegionError
        known = lookups.NOVA_AND_AGENT_REGIONS if self._agents else lookups.REGIONS
        if region in known:
            return "ok", region
        work = "AgentRFT" if self._agents else "serverless customization"
        return "warn", f"AWS does not document {work} in {region}. Use one of {', '.join(known)}."

    def _credentials(self) -> Verdict:
        if not self._aws.region:
            if self._aws.session.get_credentials() is None:
                raise NoCredentialsError
            return "skip", "Set a region first."
        return "ok", self._aws.client("sts").get_caller_identity()["Arn"]

    def _botocore(self) -> Verdict:
        if self._agents and self._aws.region:
            JobClient(self._aws.client).require("AgentRFT")
        if self._aws.region and TRAINING_JOBS.kind in self._kinds and (problem := sequence_length_problem(self._aws)):
            return "warn", problem
        return "ok", botocore.__version__

    def _read_role(self) -> dict[str, Any]:
        if not (arn := self._given["--role"]):
            raise InvalidInputError("This is a check of the jobs' role. Pass --role.")
        check_arn("--role", arn, self._aws.region, "role")
        if arn.split(":")[4] != self._aws.account:
            raise InvalidInputError(f"{arn} is not in account {self._aws.account}. Use a role of this account.")
        try:
            role = self._aws.client("iam").get_role(RoleName=arn.rpartition("/")[2])["Role"]
        except Exception as error:
            if error_code(error) != "NoSuchEntity":
                raise
            raise InvalidInputError(f"{arn} does not exist. Check the ARN, or create the role.") from error
        if role["Arn"] != arn:
            raise InvalidInputError(f"The role's ARN is {role['Arn']}. Use that.")
        return dict(role)

    def _role(self) -> Verdict:
        if not self._given["--role"]:
            return "skip", "Pass --role to check whom it trusts."
        needed = {"sagemaker.amazonaws.com": ["sts:AssumeRole"]} if TRAINING_JOBS.kind in self._kinds else {}
        needed |= {"job.sagemaker.amazonaws.com": ["sts:AssumeRole", "sts:TagSession"]} if self._agents else {}
        needed |= {service: ["sts:AssumeRole"] for service in self._serving.principals}
        if missing := _missing_trust(self._read_role(), needed):
            return "fail", missing
        return "ok", f"It trusts {' and '.join(needed)}. --kms-key-id and --judge check what those need of it."

    def _key(self) -> Verdict:
        arguments = Arguments(self._given, self._aws.region)
        key = parse_arn(lookups.resolve_kms_arn(self._aws, arguments))
        arguments.problems.raise_any()
        if key is None or key.path[0] != "key":
            return "warn", "Not checked: policies name a key by its ARN. Pass that, or its id, and not an alias."
        if missing := self._missing_permissions(self._read_role(), [(action, str(key)) for action in _KEY_ACTIONS]):
            return "warn", f"Unless the key's policy names the role, a job cannot use the key. {missing}"
        return "ok", f"The role's policies allow {', '.join(_KEY_ACTIONS)}. The key's own policy was not read."

    def _judge(self) -> Verdict:
        """Only a warning: an AWS workshop and the SDK disagree on whether the trust is needed."""
        role = self._read_role()
        profiles = f"arn:{role['Arn'].split(':')[1]}:bedrock:{self._aws.region}:{self._aws.account}:inference-profile/*"
        needs = [("bedrock:CreateEvaluationJob", profiles), ("iam:PassRole", role["Arn"])]
        missing = [self._missing_permissions(role, needs), _missing_trust(role, {_BEDROCK: ["sts:AssumeRole"]})]
        if any(missing):
            return "warn", " ".join(["A judge may fail after the answers are paid for.", *filter(None, missing)])
        return "ok", f"The role trusts {_BEDROCK}, may pass itself on, and may start Bedrock evaluations."

    def _alarms(self) -> Verdict:
        if missing := self._missing_permissions(self._read_role(), [("cloudwatch:DescribeAlarms", "*")]):
            return "warn", f"A deployment with alarms needs the serving role to read them. {missing}"
        return "ok", "The role may read the alarms that guard an update."

    def _missing_permissions(self, role: Mapping[str, Any], needs: list[tuple[str, str]]) -> str | None:
        missing = roles.not_allowed(self._aws.client("iam"), role, needs)
        statements = [
            {"Effect": "Allow", "Action": [action for action, on in missing if on == resource], "Resource": resource}
            for resource in dict.fromkeys(resource for _, resource in missing)
        ]
        return f"Add to the role's permissions: {json.dumps(statements)[1:-1]}" if missing else None

    def _quota(self, work: StepArgs) -> Verdict:
        name, code = astuple(work.api.quotas[work.purpose])
        quotas = self._aws.client("service-quotas")
        try:
            reply = quotas.get_service_quota(ServiceCode="sagemaker", QuotaCode=code)
        except quotas.exceptions.NoSuchResourceException:
            return "warn", f"Service Quotas has no value for {code} in {self._aws.region}. {quota.how_to_raise(work)}"
        if (value := reply["Quota"]["Value"]) >= 1:
            allowlist = " AWS may also have to allowlist the account, which only a first job shows."
            return "ok", f"Up to {value:,.0f} {name}.{allowlist if work.kind == 'AgentRFT' else ''}"
        return "warn" if work.purpose == "evaluation" else "fail", f"It is 0. {quota.how_to_raise(work)}"

    def _prices(self) -> Verdict:
        """Only a warning: a task without a cap needs no price."""
        prices, found, missing = PriceList(self._aws, os.environ.get("AIRFLOW__AGENTRFT__PRICES")), [], []
        for product in usual_products(_PRICED_MODEL):
            if "AgentRFT" in self._kinds if product.name.startswith("AgentRFT") else TRAINING_JOBS.kind in self._kinds:
                try:
                    found.append(f"{product.name.partition('/')[0]} {prices.of(product)}")
                except NoPriceError as error:
                    missing.append(str(error))
        if missing:
            return "warn", f"A task with a cost cap would create no job. {' '.join(missing)}"
        return "ok", f"For {_PRICED_MODEL}: {'; '.join(found)}."

    def _group(self, option: str) -> Verdict:
        if not self._given[option]:
            return "skip", f"Pass {option} to check that it exists."
        arguments = Arguments(self._given, self._aws.region)
        arn = lookups.resolve_group(self._aws, arguments, option)
        arguments.problems.raise_any()
        # The lookup goes on when it is denied, and that must not pass for an answer.
        self._aws.client("sagemaker").describe_model_package_group(ModelPackageGroupName=arn)
        return "ok", str(arn)

    def _checkpoint_group(self) -> Verdict:
        final, checkpoints = (
            (self._given[option] or "").rpartition("/")[2].lower()
            for option in ("--model-package-group", "--checkpoint-package-group")
        )
        if checkpoints and checkpoints == final:
            return "fail", "It must differ from --model-package-group. Use a second group."
        return self._group("--checkpoint-package-group")

    def _mlflow(self) -> Verdict:
        sagemaker, arguments = self._aws.client("sagemaker"), Arguments(self._given, self._aws.region)
        create = "aws sagemaker create-mlflow-app --name NAME --artifact-store-uri s3://BUCKET/mlflow --role-arn ROLE"
        if not arguments.text("mlflow_resource_arn"):
            sagemaker.list_mlflow_apps()  # A denial must not pass for an empty list.
        config = lookups.resolve_mlflow(self._aws, arguments, apps_only=self._agents)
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
        if self._agents and numbers and numbers < [3, 10]:
            return "warn", f"{arn} runs MLflow {version}, and AgentRFT may need 3.10. Create a new app: {create}"
        return "ok", f"{arn} (MLflow {version or 'of unknown version'})"

    def _schema(self, kind: JobKind) -> Verdict:
        fix = "Upgrade airflow-agentrft, or adjust the document with request_overrides."
        try:
            reply = self._aws.client("sagemaker").describe_job_schema_version(
                JobCategory=kind, JobConfigSchemaVersion=JOB_SCHEMA_VERSION
            )
        except Exception as error:
            if not is_absent(error):
                raise
            return "fail", f"{self._aws.region} has no schema {JOB_SCHEMA_VERSION}, which we send. {fix}"
        found = objections(kind, reply.get("JobConfigSchema", ""))
        if found is None:
            return "warn", "Not checked: SageMaker's answer is not a self-contained JSON Schema."
        if found:
            return "fail", f"SageMaker's schema refuses our documents: {'; '.join(found)}. {fix}"
        return "ok", f"Our documents fit version {JOB_SCHEMA_VERSION}."


def _libraries() -> Verdict:
    if missing := internals.missing_in_this_installation():
        return "fail", (
            f"The provider needs what the installed versions lack: {'; '.join(missing)}. "
            "Upgrade airflow-agentrft, or go back to the versions that it was released with."
        )
    return "ok", "Airflow and the AWS libraries have every private name that the provider uses."


def _missing_trust(role: Mapping[str, Any], needed: Mapping[str, list[str]]) -> str | None:
    missing = [
        {"Effect": "Allow", "Principal": {"Service": service}, "Action": actions}
        for service, actions in needed.items()
        if not all(roles.trusts(role, service, action) for action in actions)
    ]
    return f"Add to the role's trust policy, and let nothing deny it: {json.dumps(missing)[1:-1]}" if missing else None
