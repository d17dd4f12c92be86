"""The Job API: AgentRFT, its evaluation, and any other category as a raw document."""

import json

import jsonschema

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.apis import admission
from airflow_agentrft.local.service.apis.job_schemas import SCHEMA_VERSION, SCHEMAS
from airflow_agentrft.local.service.apis.job_table import JobTable, epoch_progress
from airflow_agentrft.local.service.apis.packages import Registry
from airflow_agentrft.local.service.errors import invalid, not_found
from airflow_agentrft.local.service.http.validation import validate_as
from airflow_agentrft.local.service.http.wire import Json, present
from airflow_agentrft.local.service.jobs.job import LocalJob
from airflow_agentrft.local.service.jobs.spec import DAY, JobSpec

_VALIDATORS = {category: jsonschema.Draft202012Validator(schema) for category, schema in SCHEMAS.items()}


class JobApi(Api):
    """Guess: its request rates, which are fixed but unpublished, are those of the training job API."""

    @operation("sagemaker", locked=False, rate=1)
    def create_job(self, params: Json) -> Json:
        kind = params["JobCategory"]
        job = self.account.api(JobTable).create(
            f"job/{kind}", params["JobName"], kind, lambda: _admit(self.account, params)
        )
        return {"JobArn": job.arn}

    @operation("sagemaker", rate=5)
    def describe_job(self, params: Json) -> Json:
        job = _find(self.account, params)
        output = _service_output(job)
        state = {
            "SecondaryStatus": job.secondary_status,
            "JobSecondaryStatus": None,
            "SecondaryStatusTransitions": job.timeline(),
            "JobConfigDocument": json.dumps(job.document | ({"ServiceOutput": output} if output else {})),
            "FailureReason": job.failure_reason,
            "Tags": self.account.tag_list(job.arn) or None,
        }
        return job.outcome.trim(present(job.request | _summary(job) | state))

    @operation("sagemaker", rate=1)
    def stop_job(self, params: Json) -> Json:
        job = _find(self.account, params)
        job.stop_calls += 1
        if not job.running:
            # Guess: as in the training job API.
            raise invalid(f"The request was rejected because the job is in status {job.status}.")
        job.stop()
        return {}

    @operation("sagemaker", rate=1)
    def delete_job(self, params: Json) -> Json:
        """Described as idempotent. Guess: so an unknown job is no error, and a deleted job's name is free again."""
        job = self.account.api(JobTable).by_name.get((f"job/{params['JobCategory']}", params["JobName"]))
        return self.account.api(JobTable).delete(job) if job else {}

    @operation("sagemaker", rate=2)
    def list_jobs(self, params: Json) -> Json:
        # Guess: newest first, and the status filter applies before the page is cut.
        namespace, status = f"job/{params['JobCategory']}", params.get("StatusEquals")
        jobs, token = self.account.api(JobTable).list_page(
            namespace, params, status=status, size=50, order="Descending"
        )
        return {"JobSummaries": [job.outcome.trim(_summary(job)) for job in jobs], **token}

    @operation("sagemaker")
    def list_job_schema_versions(self, params: Json) -> Json:
        return {"JobConfigSchemas": [{"JobConfigSchemaVersion": SCHEMA_VERSION}]}

    @operation("sagemaker")
    def describe_job_schema_version(self, params: Json) -> Json:
        category = params["JobCategory"]
        if params.get("JobConfigSchemaVersion", SCHEMA_VERSION) != SCHEMA_VERSION:
            raise not_found(f"There is no schema version {params['JobConfigSchemaVersion']} for {category}.")
        schema = json.dumps(SCHEMAS.get(category, {"type": "object"}))
        return {"JobCategory": category, "JobConfigSchemaVersion": SCHEMA_VERSION, "JobConfigSchema": schema}


def _find(account: Account, params: Json) -> LocalJob:
    job = account.api(JobTable).by_name.get((f"job/{params['JobCategory']}", params["JobName"]))
    if job is None:
        raise not_found(f"Job {params['JobName']} of category {params['JobCategory']} was not found.")
    return job


def _summary(job: LocalJob) -> Json:
    summary = {
        "JobName": job.name,
        "JobArn": job.arn,
        "JobCategory": job.kind,
        "JobStatus": job.status,
        "JobSecondaryStatus": job.secondary_status,
        "CreationTime": job.created,
        "LastModifiedTime": job.modified,
    }
    return summary if job.ended is None else summary | {"EndTime": job.ended}


def _service_output(job: LocalJob) -> Json:
    output: Json = {
        "OutputModelPackageArn": job.package_arn,
        "BillableTokenUsage": {f"{name}TokenCount": count for name, count in job.tokens.items()} or None,
    }
    if run := job.mlflow_run:
        names = {"ExperimentName": run.experiment_name, "RunName": run.name}
        output["MlflowDetails"] = names | {"ExperimentId": run.experiment_id, "RunId": run.id}
    if job.total_steps:
        # Guess: the epoch form appears when only the epochs were set.
        given = job.document.get("TrainingConfig", {}).get("HyperParameters", {})
        by_epoch = "max_epochs" in given and "max_steps" not in given and not job.total_steps % job.steps_per_epoch
        steps = epoch_progress(job) if by_epoch else {"CurrentStep": job.current_step, "MaxSteps": job.total_steps}
        batch = job.spec.hyperparameters.get("global_batch_size")
        output["ProgressInfo"] = present(
            steps | {"StepsPerEpoch": job.steps_per_epoch, "BatchSize": batch and int(batch)}
        )
    if job.artifacts.checkpoints and job.outcome.report_checkpoints:
        # Guess: the guide names these two fields, but neither their place nor their shape.
        resumable, model = job.artifacts.checkpoints[-2:]
        output |= {"ResumableCheckpoint": resumable.arn, "ModelCheckpoint": model.arn}
    return job.outcome.trim(present(output))


def _admit(account: Account, params: Json) -> JobSpec:
    kind, document = params["JobCategory"], _document(params)
    admission.check_role(account, params["RoleArn"], "job.sagemaker.amazonaws.com")
    if kind not in SCHEMAS:
        return JobSpec(name=params["JobName"], kind=kind, request=params, document=document, output_path="")
    trains = kind == "AgentRFT"
    config, packages = (
        document["TrainingConfig" if trains else "EvaluationConfig"],
        document.get("ModelPackageConfig", {}),
    )
    model, source = admission.resolve_model(account, config, packages.get("InputModelPackageArn"))
    recipe = admission.find_recipe(model, "MTRL" if trains else "MTRLEvaluation")
    # These are the places that real jobs used. For training, AWS's guide shows another.
    place = "TrainingConfig" if trains else "OutputDataConfig"
    if not (mlflow := document[place].get("MlflowConfig")):
        raise invalid(f"JobConfigDocument needs an MlflowConfig in its {place}.")
    spec = JobSpec(
        name=params["JobName"],
        kind=kind,
        request=params,
        document=document,
        output_path=admission.check_output(account, document["OutputDataConfig"]["S3OutputPath"]),
        channels=admission.resolve_channels(account, document["InputDataConfig"]),
        hyperparameters=admission.fill_hyperparameters(recipe, config.get("HyperParameters", {})),
        base_model=model,
        recipe=recipe.name,
        source=source,
        mlflow=admission.check_mlflow(account, mlflow),
        max_runtime=document.get("StoppingCondition", {}).get("MaxRuntimeInSeconds", 5 * DAY),
    )
    if (channel := "train" if trains else "evaluation") not in spec.channels:
        raise invalid(f"A job of category {kind} needs the channel '{channel}'.")
    runtime = document["AgentConfig"].get("BedrockAgentCoreConfig", {}).get("AgentRuntimeArn")
    if runtime and runtime.split(":")[3:4] != [account.region]:
        raise invalid(f"The agent runtime {runtime} is not in {account.region}.")
    if trains:
        _admit_groups(account, spec, packages, nova=recipe.nova)
        _check_resume(spec)
    return spec


def _document(params: Json) -> Json:
    known = params["JobCategory"] in SCHEMAS
    if known and params["JobConfigSchemaVersion"] != SCHEMA_VERSION:
        raise invalid(f"There is no schema version {params['JobConfigSchemaVersion']}. Use {SCHEMA_VERSION}.")
    try:
        document: Json = json.loads(params["JobConfigDocument"])
    except (ValueError, RecursionError) as error:
        raise invalid(f"JobConfigDocument is not JSON: {error}") from None
    if not known:
        if not isinstance(document, dict):
            raise invalid("JobConfigDocument is not a JSON object.")
        return document
    if errors := list(_VALIDATORS[params["JobCategory"]].iter_errors(document)):
        problems = "; ".join(f"{error.json_path}: {error.message}" for error in errors)
        raise invalid(f"JobConfigDocument does not fit its schema: {problems}")
    validate_as("InputDataConfig", document["InputDataConfig"], "InputDataConfig")
    return document


def _admit_groups(account: Account, spec: JobSpec, packages: Json, *, nova: bool) -> None:
    spec.group = account.api(Registry).group(packages["OutputModelPackageGroupArn"])
    spec.checkpoint_group = account.api(Registry).group(packages["IntermediateCheckpointModelPackageGroupArn"])
    if spec.group is spec.checkpoint_group:
        raise invalid("The output and the intermediate checkpoint model package groups must differ.")
    if nova and not (spec.group.restricted and spec.checkpoint_group.restricted):
        raise invalid("For a Nova model both model package groups need the ManagedStorageType Restricted.")


def _check_resume(spec: JobSpec) -> None:
    if spec.source is None or spec.source.job is None:
        return
    earlier = spec.source.job.spec
    if not spec.source.is_checkpoint:
        # Guess: the other kind of intermediate checkpoint is refused.
        if spec.source in spec.source.job.artifacts.checkpoints:
            raise invalid(f"{spec.source.arn} is an intermediate model, not a resumable checkpoint.")
    elif (earlier.hyperparameters, earlier.channels) != (spec.hyperparameters, spec.channels):
        raise invalid(f"To resume from {spec.source.arn}, the hyperparameters and the dataset must be unchanged.")
