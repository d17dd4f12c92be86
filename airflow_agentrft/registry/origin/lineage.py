"""Which data, code and jobs made a model. It reads AWS alone, since Airflow's history gets cleaned."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message, is_denied
from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.datasets.check.checker import COPY_FOLDER
from airflow_agentrft.datasets.manifest import read_manifest
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.cost.accounting import CAVEAT, cost_of, price_or_reason
from airflow_agentrft.jobs.cost.prices import PriceList
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.owner import owner_of
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.origin import provenance
from airflow_agentrft.registry.origin.job import JOB_PROPERTY, job_of
from airflow_agentrft.registry.rejection import rejection_reason
from airflow_agentrft.registry.review import REVIEW_PROPERTIES
from airflow_agentrft.registry.rollback import ROLLBACK_PROPERTY
from airflow_agentrft.registry.writer import ITERATION_PROPERTY
from airflow_agentrft.serving.inventory import deployments_of

_RUN_FIELDS = ("dag_id", "run_id", "task_id", "dag_version")


def lineage(aws: AwsClients, package_arn: str, prices: PriceList) -> Json:
    """The package's `origin`, and whether and where it is in use."""
    found = origin(aws, package_arn, prices)
    reader, in_use, deployments = _Reader(aws, prices, found["unknown"]), None, None
    with reader.noting("The model in use"):
        in_use = packages.model_in_use(aws.client("sagemaker"), str(packages.group_of(package_arn))) == found["package"]
    with reader.noting("Where it is deployed"):
        deployments = deployments_of(aws, found["package"])
    return found | {"in_use": in_use, "deployments": deployments}


def origin(aws: AwsClients, package_arn: str, prices: PriceList) -> Json:
    """The package, with its `parents`, nearest first. What could not be found is None, and `unknown` says why."""
    reader = _Reader(aws, prices)
    sagemaker = aws.client("sagemaker")
    chain = [reader.model(packages.describe_package(sagemaker, packages.check_package(package_arn, "package")))]
    while (job := chain[-1]["job"]) and (parent := job["source_package"]):
        # A package is older than the jobs that read it, so the chain has no loop.
        model = {"package": parent, "job": None}
        with reader.noting(f"The parent {parent}"):
            model = reader.model(packages.describe_package(sagemaker, parent))
        chain.append(model)
    costs = [model["job"] and model["job"]["cost"]["usd"] for model in chain]
    cost = {"usd": None if None in costs else sum(costs), "note": CAVEAT}
    return chain[0] | {"parents": chain[1:], "cost": cost, "unknown": reader.unknown}


def recorded(package: Json) -> Json:
    """What the package itself says."""
    properties = packages.properties_of(package)
    run = {name: properties.get(f"airflow:{name.replace('_', '-')}") for name in _RUN_FIELDS}
    review = {name: properties.get(key) for name, key in REVIEW_PROPERTIES.items()}
    return {
        "package": package["ModelPackageArn"],
        "created_at": package["CreationTime"].isoformat(),
        "approval_status": package.get("ModelApprovalStatus"),
        "description": package.get("ApprovalDescription"),
        "base_model": packages.container_of(package).get("BaseModel", {}).get("HubContentName"),
        "scores": packages.scores_of(package),
        "metadata": {key: value for key, value in properties.items() if not key.startswith(packages.OWN_PREFIXES)},
        "promotion": run | _round(properties.get(ITERATION_PROPERTY)) if any(run.values()) else None,
        "review": review if any(review.values()) else None,
        "gate_rejection": rejection_reason(package),
        "rolled_back_by": properties.get(ROLLBACK_PROPERTY),
        "passed_on": packages.places(package, packages.PASSED_ON),
        "failed_on": packages.places(package, packages.FAILED_ON),
    }


def _run_of(task: object) -> Json:
    run = {name: getattr(task, name, None) for name in _RUN_FIELDS}
    return run | _round(getattr(task, "iteration", None))


def _round(iteration: int | str | None) -> Json:
    return {"iteration": int(iteration)} if iteration else {}


@dataclass
class _Reader:
    aws: AwsClients
    prices: PriceList
    unknown: list[str] = field(default_factory=list)

    @contextmanager
    def noting(self, what: str) -> Iterator[None]:
        """Note what is gone, or is in another account, under `unknown`, and go on."""
        try:
            yield
        except Exception as error:
            if not is_denied(error) and not isinstance(error, InvalidInputError):
                raise
            self.unknown.append(f"{what} could not be read: {error_message(error)}")

    def model(self, package: Json) -> Json:
        job = job_of(self.aws, package)
        if job is None:
            named = packages.properties_of(package).get(JOB_PROPERTY)
            why = f"it was {named}, which is gone or out of reach" if named else "none that can be seen names it"
            self.unknown.append(f"The job that made {package['ModelPackageArn']}: {why}.")
        return recorded(package) | {"job": job and self._job(job)}

    def _job(self, job: Job) -> Json:
        record = None
        with self.noting(f"The provenance of job {job.name}"):
            record = provenance.read(self.aws, job)
        unversioned = [provenance.DataVersion(name, uri, None) for name, uri in job.inputs.items()]
        data = [self._with_sources(asdict(each)) for each in (record.data if record else unversioned)]
        self.unknown += [f"The version of {one['uri']} that {job.name} read." for one in data if not one["version"]]
        code = {"evaluator": job.training_config.get("EvaluatorArn"), "agent": job.agent_config, "image": job.image}
        cost = cost_of(job, price_or_reason(self.prices, job))
        self.unknown += [f"The cost of job {job.name}. {cost.unknown}"] if cost.unknown else []
        return {
            "arn": job.arn,
            "name": job.name,
            "technique": job.technique,
            "status": job.status,
            "source_package": job.source_model_package_arn,
            "base_model": job.base_model_arn,
            "hyperparameters": job.hyperparameters,
            "code": {name: value for name, value in code.items() if value},
            "data": data,
            "cost": {"usd": cost.usd, "price": cost.to_json()["price"]},
            "run": _run_of(record.run) if record else self._run_in_tags(job),
        }

    def _with_sources(self, data: Json) -> Json:
        """The files behind a clean copy or a prepared split. There are none behind data that was read as it is."""
        manifest = read_manifest(data["uri"], self.aws.client("s3")) if is_s3_uri(data["uri"]) else None
        if manifest is None and f"/{COPY_FOLDER}/" in data["uri"]:
            self.unknown.append(f"The originals of the clean copy {data['uri']}: it has no manifest that can be read.")
        sources = [{"uri": each.uri, "version": each.version} for each in manifest.sources] if manifest else []
        return data | {"sources": sources}

    def _run_in_tags(self, job: Job) -> Json | None:
        with self.noting(f"The tags of job {job.name}"):
            if owner := owner_of(self.aws, job):
                return _run_of(owner.task)
        return None
