"""The doctor's checks of the installation, and of the resources that its options name. They only read."""

import os
from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial

import botocore
from botocore.exceptions import NoCredentialsError, NoRegionError

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import is_absent
from airflow_agentrft.cli import internals
from airflow_agentrft.cli.mistakes import explain
from airflow_agentrft.jobs.apis import TRAINING_JOBS
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.cost.prices import NoPriceError, PriceList
from airflow_agentrft.jobs.cost.products import usual_products
from airflow_agentrft.jobs.job import JobKind
from airflow_agentrft.jobs.requests import lookups
from airflow_agentrft.jobs.requests.training import JOB_SCHEMA_VERSION, sequence_length_problem
from airflow_agentrft.runtime.needs import account
from airflow_agentrft.runtime.needs.account import AGENT_KINDS
from airflow_agentrft.runtime.needs.findings import Check, Finding, Verdict, at_most_a_warning, verdict_of
from airflow_agentrft.runtime.needs.roles import Role
from airflow_agentrft.runtime.needs.serving import ServingCheckup

#: AWS offers every technique for it.
_PRICED_MODEL = "openai-reasoning-gpt-oss-20b"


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
        self._role = Role(aws, "--role", given["--role"])
        self._agents = bool(kinds & set(AGENT_KINDS))
        self._kinds = {*kinds, *(AGENT_KINDS if self._agents else ())}

    def findings(self) -> Iterator[Finding]:
        for each in self._findings():
            # Without a DAG file, scripts expect only ok, warn, fail and skip.
            yield Finding(each.check, "warn", f"Not checked: {each.message}") if each.status == "unchecked" else each

    def _findings(self) -> Iterator[Finding]:
        yield run_check("libraries", partial(libraries, internals.missing_in_this_installation))
        basics = {"region": self._region, "credentials": self._credentials, "botocore": self._botocore}
        blocked = False
        for name, check in basics.items():
            yield (finding := run_check(name, check))
            blocked |= finding.status == "fail"
        for name, check in self._account_checks():
            yield Finding(name, "skip", "Fix the failures above first.") if blocked else run_check(name, check)

    def _account_checks(self) -> Iterator[tuple[str, Check]]:
        yield "role", self._trust
        if self._given.get("kms_key_id"):
            yield "KMS key", partial(self._role.may_use_key, self._given["kms_key_id"])
        if self._judges:
            yield "judge", self._role.may_run_a_judge
        if self._serving.endpoints and self._given["--role"]:
            yield "alarms", self._role.may_read_alarms
        for name, work in account.WORK.items():
            if work.kind in self._kinds:
                check = partial(account.job_quota, self._aws, name)
                # Without a DAG, nothing says that the user will evaluate.
                yield f"{name} quota", partial(at_most_a_warning, check) if work.purpose == "evaluation" else check
        yield "package group", partial(self._group, "--model-package-group")
        if self._agents:
            yield "checkpoint group", self._checkpoint_group
        yield "MLflow", partial(account.mlflow, self._aws, self._given["mlflow_resource_arn"], agents=self._agents)
        yield "prices", self._prices
        for kind in AGENT_KINDS if self._agents else ():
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

    def _trust(self) -> Verdict:
        if not self._given["--role"]:
            return "skip", "Pass --role to check its trust policy."
        needed = {"sagemaker.amazonaws.com": ["sts:AssumeRole"]} if TRAINING_JOBS.kind in self._kinds else {}
        needed |= {"job.sagemaker.amazonaws.com": ["sts:AssumeRole", "sts:TagSession"]} if self._agents else {}
        needed |= {service: ["sts:AssumeRole"] for service in self._serving.principals}
        return self._role.trusts(needed)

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
        return account.package_group(self._aws, option, self._given[option])

    def _checkpoint_group(self) -> Verdict:
        final, checkpoints = (
            (self._given[option] or "").rpartition("/")[2].lower()
            for option in ("--model-package-group", "--checkpoint-package-group")
        )
        if checkpoints and checkpoints == final:
            return "fail", "It must differ from --model-package-group. Use a second group."
        return self._group("--checkpoint-package-group")

    def _schema(self, kind: JobKind) -> Verdict:
        from airflow_agentrft.cli.schemas import objections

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
            return "unchecked", "SageMaker's answer is not a self-contained JSON Schema."
        if found:
            return "fail", f"SageMaker's schema refuses our documents: {'; '.join(found)}. {fix}"
        return "ok", f"Our documents fit version {JOB_SCHEMA_VERSION}."


def libraries(find_missing: Callable[[], list[str]]) -> Verdict:
    if missing := find_missing():
        return "fail", (
            f"The installed libraries lack internals that the provider uses: {'; '.join(missing)}. "
            "Upgrade airflow-agentrft, or go back to the versions that it was released with."
        )
    return "ok", "Airflow and the AWS libraries have every private name that the provider uses."


def run_check(name: str, check: Check) -> Finding:
    """An outage counts as a failure, because `doctor` must not pass an account that it could not check."""
    try:
        return Finding(name, *verdict_of(check))
    except Exception as error:
        if (explained := explain(error)) is None:
            raise
        was_checked = isinstance(error, NoRegionError) or name.startswith(("credentials", "connection"))
        return Finding(name, "fail", ("" if was_checked else "Not checked: ") + explained[1])
