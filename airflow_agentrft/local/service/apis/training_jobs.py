"""The training job API: SFT, DPO, RLVR, RLAIF, single-turn evaluation, and ordinary jobs on the user's image."""

import json

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.apis import admission
from airflow_agentrft.local.service.apis.hub import Hubs
from airflow_agentrft.local.service.apis.job_table import JobTable, epoch_progress
from airflow_agentrft.local.service.apis.packages import Registry
from airflow_agentrft.local.service.catalog.benchmarks import BENCHMARKS
from airflow_agentrft.local.service.errors import invalid
from airflow_agentrft.local.service.http.wire import Json, present
from airflow_agentrft.local.service.jobs.job import LocalJob
from airflow_agentrft.local.service.jobs.spec import DAY, JobSpec

_NAMESPACE = "training-job"


class TrainingApi(Api):
    @operation("sagemaker", locked=False, rate=1)
    def create_training_job(self, params: Json) -> Json:
        kind, name = _kind(params), params["TrainingJobName"]
        job = self.account.api(JobTable).create(_NAMESPACE, name, kind, lambda: _admit(self.account, params, kind))
        return {"TrainingJobArn": job.arn}

    @operation("sagemaker", rate=5)
    def describe_training_job(self, params: Json) -> Json:
        job = _find(self.account, params)
        began = dict(job.transitions).get("Downloading")
        seconds = None if began is None else max(1, int((job.ended or self.account.now()) - began))
        run = job.mlflow_run
        state: Json = {
            "TrainingStartTime": began,
            "TrainingTimeInSeconds": seconds,
            "SecondaryStatusTransitions": job.timeline(),
            "FailureReason": job.failure_reason,
            "OutputModelPackageArn": job.package_arn,
            "ModelArtifacts": {"S3ModelArtifacts": job.artifacts.model_uri} if _has_artifacts(job) else None,
        }
        if job.spec.mlflow:
            state["MlflowDetails"] = {"MlflowExperimentId": run.experiment_id, "MlflowRunId": run.id} if run else {}
        if job.kind != "Training":
            state["ProgressInfo"] = (
                epoch_progress(job) | {"TotalStepCountPerEpoch": job.steps_per_epoch} if job.total_steps else {}
            )
        if not job.running:
            state["BillableTimeInSeconds"] = 0 if job.kind in ("SFT", "DPO") else seconds
            state["BillableTokenCount"] = job.tokens.get("Train")
        return job.outcome.trim(_echo(job) | _summary(job) | present(state))

    @operation("sagemaker", rate=1)
    def stop_training_job(self, params: Json) -> Json:
        job = _find(self.account, params)
        job.stop_calls += 1
        if not job.running:
            raise invalid(f"The request was rejected because the training job is in status {job.status}.")
        # Guess: stopping a job that is already stopping is accepted.
        job.stop()
        return {}

    @operation("sagemaker", rate=1)
    def delete_training_job(self, params: Json) -> Json:
        return self.account.api(JobTable).delete(_find(self.account, params))

    @operation("sagemaker", rate=2)
    def list_training_jobs(self, params: Json) -> Json:
        # The status filter applies after the page is cut, so a short or empty page can have a NextToken.
        jobs, token = self.account.api(JobTable).list_page(_NAMESPACE, params, status=None, size=10, order="Ascending")
        summaries = [
            job.outcome.trim(_summary(job)) for job in jobs if params.get("StatusEquals") in (None, job.status)
        ]
        return {"TrainingJobSummaries": summaries, **token}


def _find(account: Account, params: Json) -> LocalJob:
    job = account.api(JobTable).by_name.get((_NAMESPACE, params["TrainingJobName"]))
    if job is None:
        # AWS answers this although its model declares ResourceNotFound.
        raise invalid("Requested resource not found.")
    return job


def _has_artifacts(job: LocalJob) -> bool:
    return job.status == "Completed" or (job.kind == "Training" and job.artifacts.published)


def _summary(job: LocalJob) -> Json:
    summary = {
        "TrainingJobName": job.name,
        "TrainingJobArn": job.arn,
        "TrainingJobStatus": job.status,
        "SecondaryStatus": job.secondary_status,
        "CreationTime": job.created,
        "LastModifiedTime": job.modified,
    }
    return summary if job.ended is None else summary | {"TrainingEndTime": job.ended}


def _echo(job: LocalJob) -> Json:
    """The request as AWS gives it back: without tags or empty hyperparameters, and with defaults added."""
    request = job.request
    defaults = {
        "StoppingCondition": {"MaxRuntimeInSeconds": DAY},
        "EnableNetworkIsolation": False,
        "EnableInterContainerTrafficEncryption": False,
        "EnableManagedSpotTraining": False,
    }
    channel_defaults = {"CompressionType": "None", "RecordWrapperType": "None"}
    output_defaults = {"KmsKeyId": "", "CompressionType": "GZIP" if job.kind == "Training" else "NONE"}
    changed = {
        "Tags": None,
        "HyperParameters": {name: value for name, value in request.get("HyperParameters", {}).items() if value} or None,
        "InputDataConfig": [channel_defaults | channel for channel in request.get("InputDataConfig", [])] or None,
        "OutputDataConfig": output_defaults | request["OutputDataConfig"],
    }
    if "ServerlessJobConfig" in request:
        changed["ServerlessJobConfig"] = {"AcceptEula": False} | request["ServerlessJobConfig"]
    return present(defaults | request | changed)


def _kind(params: Json) -> str:
    config = params.get("ServerlessJobConfig")
    if config is None:
        if not {"AlgorithmSpecification", "ResourceConfig"} <= params.keys():
            raise invalid("A job needs a ServerlessJobConfig, or an AlgorithmSpecification and a ResourceConfig.")
        return "Training"
    needed = "EvaluationType" if config["JobType"] == "Evaluation" else "CustomizationTechnique"
    if needed not in config:
        raise invalid(f"A job of type {config['JobType']} needs ServerlessJobConfig.{needed}.")
    return "Evaluation" if config["JobType"] == "Evaluation" else str(config[needed])


def _admit(account: Account, params: Json, kind: str) -> JobSpec:
    admission.check_role(account, params["RoleArn"], "sagemaker.amazonaws.com")
    spec = JobSpec(
        name=params["TrainingJobName"],
        kind=kind,
        request=params,
        output_path=admission.check_output(account, params["OutputDataConfig"]["S3OutputPath"]),
        channels=admission.resolve_channels(account, params.get("InputDataConfig", [])),
        hyperparameters=params.get("HyperParameters", {}),
        mlflow=admission.check_mlflow(account, params.get("MlflowConfig", {})),
        max_runtime=params.get("StoppingCondition", {}).get("MaxRuntimeInSeconds", DAY),
    )
    if spec.max_runtime > 28 * DAY:
        raise invalid(f"MaxRuntimeInSeconds is at most {28 * DAY}.")
    if kind != "Training":
        _admit_serverless(account, spec, params["ServerlessJobConfig"], params.get("ModelPackageConfig", {}))
    return spec


def _admit_serverless(account: Account, spec: JobSpec, config: Json, packages: Json) -> None:
    spec.base_model, spec.source = admission.resolve_model(account, config, packages.get("SourceModelPackageArn"))
    spec.group = account.api(Registry).group(packages["ModelPackageGroupArn"]) if packages else None
    if "EvaluatorArn" in config:
        # A live run found that a bare Lambda ARN is refused.
        document = json.loads(account.api(Hubs).by_arn(config["EvaluatorArn"], "JsonDoc")["HubContentDocument"])
        spec.evaluator = json.loads(document.get("JsonContent", "{}"))
        # Guess: a job cannot use the other type, but AWS may find that out only once it runs.
        needed = "RewardPrompt" if spec.kind == "RLAIF" else "RewardFunction"
        if spec.evaluator.get("EvaluatorType") != needed:
            raise invalid(f"The evaluator {config['EvaluatorArn']} is not a {needed}.")
    if spec.kind == "Evaluation":
        _admit_evaluation(spec, config["EvaluationType"])
        return
    if "train" not in spec.channels:
        raise invalid("A fine-tuning job needs the channel 'train'.")
    if spec.group is None:
        raise invalid("A fine-tuning job needs a ModelPackageConfig.")
    recipe = admission.find_recipe(
        spec.base_model, spec.kind, lora="Peft" in config, sequence_length=config.get("SequenceLength")
    )
    spec.recipe, spec.hyperparameters = recipe.name, admission.fill_hyperparameters(recipe, spec.hyperparameters)
    if spec.kind == "RLVR" and spec.evaluator is None and "preset_reward_function" not in spec.hyperparameters:
        raise invalid("An RLVR job needs an EvaluatorArn or the hyperparameter preset_reward_function.")


def _admit_evaluation(spec: JobSpec, evaluation_type: str) -> None:
    """Guess: as for training, the recipe and the values that it lists are checked in the create call."""
    if evaluation_type == "CustomScorerEvaluation" and "train" not in spec.channels:
        raise invalid("A custom scorer evaluation needs its data on the channel 'train'.")
    settings, recipe_type = spec.hyperparameters, "DeterministicEvaluation"
    benchmark = BENCHMARKS.get(settings.get("task", ""))
    if evaluation_type == "LLMAJEvaluation":
        recipe_type = evaluation_type
    elif benchmark and benchmark.multimodal:
        recipe_type = "DeterministicMultiModalBenchmark"
    recipe = admission.find_recipe(spec.base_model, recipe_type)
    admission.fill_hyperparameters(recipe, {"task": settings.get("task", "")})
    subtasks = set(filter(None, settings.get("subtask", "").split(",")))
    if benchmark and (unknown := sorted(subtasks.difference(benchmark.subtasks))):
        raise invalid(f"Hyperparameter subtask has the invalid value {unknown[0]!r}.")
