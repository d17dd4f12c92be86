"""What a job leaves behind: files in S3, model packages and an MLflow run."""

import io
import json
import math
import tarfile
import time
import uuid
import zlib
from collections.abc import Mapping, Sequence

from airflow_agentrft.local.service.apis.mlflow_apps import MlflowApps
from airflow_agentrft.local.service.apis.packages import Group, Package, Registry, trained_package
from airflow_agentrft.local.service.catalog.benchmarks import BENCHMARKS
from airflow_agentrft.local.service.catalog.recipes import MODELS
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs import row_files
from airflow_agentrft.local.service.jobs.outcomes import EVALUATIONS
from airflow_agentrft.local.service.jobs.state import JobState
from airflow_agentrft.local.service.mlflow_server import Run
from airflow_agentrft.local.service.serving.catalog import serving_files

Files = Mapping[str, bytes]


class Artifacts:
    __slots__ = ("_job", "checkpoints", "model", "published")

    def __init__(self, job: JobState) -> None:
        self._job = job
        self.checkpoints: list[Package] = []
        self.model: Files | None = None
        self.published = False

    @property
    def model_uri(self) -> str:
        job = self._job
        if job.spec.in_job_api:
            # As recorded: the group's name, and then an id that says nothing about the job.
            group = job.spec.group.description["ModelPackageGroupName"] if job.spec.group else "none"
            return f"{job.spec.output_path}/{group}/{zlib.crc32(job.arn.encode()):08x}/model"
        archived = job.kind == "Training" and job.request["OutputDataConfig"].get("CompressionType") != "NONE"
        return f"{job.spec.output_path}/{job.name}/output/model{'.tar.gz' if archived else ''}"

    def quality(self, step: int) -> float:
        """The simulated model's skill, from 0 to 1. Each step closes part of the gap, ever more slowly."""
        job, source = self._job, self._job.spec.source
        start = 0.2 + zlib.crc32(job.spec.base_model.encode()) % 100 / 1000
        if source and source.quality is not None:
            start = source.quality
        rate, rank = self._times_default("learning_rate"), self._times_default("lora_rank")
        # A low rate learns slowly. A high one learns fast and levels off lower, as does a small adapter.
        reach = 0.4 * math.pow(rank, 0.1) / (1 + math.log10(max(1, rate)) ** 2)
        return start + (1 - start) * reach * (1 - math.exp(-(step - job.first_step + 1) / 4 * math.pow(rate, 1.5)))

    def _times_default(self, name: str) -> float:
        """A hyperparameter, as a multiple of its recipe's default. 1 if the job trains by no recipe that has it."""
        spec = self._job.spec
        recipes = MODELS[spec.base_model].recipes if spec.base_model in MODELS else ()
        rule = next((recipe.spec.get(name) for recipe in recipes if recipe.name == spec.recipe), None)
        return float(spec.hyperparameters[name]) / float(rule["default"]) if rule else 1

    def open_mlflow_run(self) -> Run | None:
        job, config = self._job, self._job.spec.mlflow
        tags = {"agentrft.results": job.label, "sagemaker.job_arn": job.arn}
        tags["mlflow.note.content"] = f"Logged by the local service. These results are {job.label}."
        if not config:
            # Code in the user's own image logs to the run that its environment names.
            variables = job.request.get("Environment", {})
            workspace = job.account.api(MlflowApps).workspace(variables.get("MLFLOW_TRACKING_URI", ""))
            run_id = variables.get("MLFLOW_RUN_ID")
            return job.account.cloud.mlflow.join_run(workspace, run_id, tags) if workspace and run_id else None
        workspace = job.account.api(MlflowApps).workspace(config["MlflowResourceArn"])
        assert workspace
        # Guess: the names that a run gets when the request gives none.
        experiment = config.get("MlflowExperimentName", job.spec.base_model or "training-jobs")
        return job.account.cloud.mlflow.open_run(workspace, experiment, config.get("MlflowRunName", job.name), tags)

    def save_checkpoint(self, step: int, files: Files) -> None:
        """AWS saves two kinds a step. Guess: the resumable one comes first, so the newest package is not it."""
        job = self._job
        self.model = files = {path: memoryview(content).tobytes() for path, content in files.items()}
        if job.spec.checkpoint_group and job.outcome.checkpoints:
            for folder in ("resumable", "model"):
                uri = f"{job.spec.output_path}/checkpoints/step-{step}/{folder}"
                self._write(uri, files)
                self.checkpoints.append(self._register(job.spec.checkpoint_group, uri, step, folder == "resumable"))

    def leaves_model(self, status: str) -> bool:
        """AgentRFT promotes its last checkpoint. An ordinary job that is stopped uploads whatever it has saved."""
        stopped_with_files = self._job.kind == "Training" and status == "Stopped" and self.model is not None
        return status == "Completed" or bool(self.checkpoints) or stopped_with_files

    def publish_model(self) -> str | None:
        job = self._job
        if job.kind in EVALUATIONS or job.spec.raw:
            return None
        self.published = True
        if not job.bare:
            self._write(self.model_uri, self.model or {})
        if job.spec.group is None:
            return None
        package = self._register(job.spec.group, self.model_uri, job.current_step, checkpoint=False)
        package.answers = job.outcome.answers
        if not job.bare:
            self._write_serving_files(package)
        if job.outcome.quality is not None:
            package.quality = job.outcome.quality
        return package.arn

    def write_result(self, path: str, content: bytes) -> None:
        job = self._job
        folder = job.spec.hyperparameters.get("name", job.name)
        job.account.cloud.storage.put(f"{job.spec.output_path}/{job.name}/output/output/{folder}/{path}", content)

    def write_answers(self, rows: Sequence[row_files.Scored]) -> None:
        self.write_result("eval_results/inference_output.jsonl", row_files.answers_file(rows))

    def write_rows(self, rows: Sequence[row_files.Scored]) -> None:
        job, cloud, settings = self._job, self._job.account.cloud, self._job.spec.hyperparameters
        if job.kind == "AgentRFTEvaluation":
            # Guess: the folder. On AWS it is in the bucket of the MLflow app.
            folders = {f"{job.spec.output_path}/mlflow/traces/tr-{uuid.uuid4().hex}/artifacts": row for row in rows}
            for folder, row in folders.items():
                cloud.storage.put(f"{folder}/traces.json", row_files.trace_file(row))
            if job.mlflow_run:
                cloud.mlflow.add_traces(job.mlflow_run, sorted(folders))
        elif "inference_data_s3_path" in settings:
            cloud.storage.put(
                *row_files.verdicts_file(rows, {"output_path": job.spec.output_path} | settings, job.label)
            )
        else:
            for path, content in row_files.details_files(rows, settings, tuned=job.spec.source is not None):
                self.write_result(f"eval_results/{path}", content)
            if "nova" in job.spec.base_model and settings.get("task") == "gen_qa":
                self.write_answers(rows)

    def _register(self, group: Group, uri: str, step: int, checkpoint: bool) -> Package:
        job = self._job
        text = f"From job {job.name}, step {step}, on the local service ({job.label})"
        fields = trained_package(f"{uri}/", job.spec.base_model, job.spec.recipe, text, checkpoint=checkpoint)
        package = job.account.api(Registry).add(group, fields)
        package.job, package.step, package.quality = job, step, self.quality(max(step, job.first_step))
        return package

    def _write_serving_files(self, package: Package) -> None:
        spec = self._job.spec
        lora = spec.in_job_api or "Peft" in spec.request.get("ServerlessJobConfig", {})
        merge = spec.hyperparameters.get("merge_weights", "true").lower() == "true"
        for uri, content in serving_files(
            package.uri, spec.base_model, self.model or {}, lora=lora, merge=merge
        ).items():
            self._job.account.cloud.storage.put(uri, content)

    def _write(self, uri: str, files: Files) -> None:
        job = self._job
        note = {"format": 1, "job": job.arn, "step": job.current_step, "results": job.label}
        files = {**files, "local-service.json": json.dumps(note).encode()}
        if uri.endswith(".tar.gz"):
            job.account.cloud.storage.put(uri, _archive(files))
        else:
            for path, content in files.items():
                job.account.cloud.storage.put(f"{uri}/{path}", content)


def _archive(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def result_file(job: JobState, scores: Mapping[str, float], answers: int) -> tuple[str, bytes]:
    """An evaluation's scores: their path under `eval_results/`, and the file. A judge scored `answers` answers."""
    if job.request["ServerlessJobConfig"]["EvaluationType"] == "LLMAJEvaluation":
        path, results = "bedrock_llm_judge_results.json", _judge_results(scores, answers)
    else:
        path = f"results_{time.strftime('%Y-%m-%dT%H-%M-%S', time.gmtime())}.json"
        results = _task_results(job.spec.hyperparameters, scores)
    note = {"format": 1, "results": job.label, "local_only": job.local_only_metrics}
    return path, json.dumps({"config_general": note, "results": results}).encode()


def _judge_results(scores: Mapping[str, float], answers: int) -> Json:
    """The fields are those that the SageMaker SDK reads. The spread is that of verdicts that are 0 or 1."""
    return {
        name: {"score": score, "total_evaluations": answers}
        | ({"std_deviation": math.sqrt(score * (1 - score))} if 0 <= score <= 1 else {})
        for name, score in scores.items()
    }


def _task_results(settings: Mapping[str, str], scores: Mapping[str, float]) -> Json:
    """As recorded: a scorer has one entry, and a benchmark one for each subtask, their average, and `all`."""
    task = f"custom|{settings.get('task')}_{settings.get('strategy')}"
    if (benchmark := BENCHMARKS.get(settings.get("task", ""))) is None:
        return {f"{task}|0": dict(scores)}
    subtasks = settings["subtask"].split(",") if settings.get("subtask") else benchmark.subtasks
    # A subtask has its share of the questions, so its error is larger. AWS's total has the mean of those errors.
    spread = math.sqrt(len(benchmark.subtasks) or 1)
    entry = {name: value * spread if name.endswith("_stderr") else value for name, value in scores.items()}
    parts = [*subtasks, "_average"] if len(subtasks) > 1 else subtasks
    return dict.fromkeys([*([f"{task}:{part}|0" for part in parts] or [f"{task}|0"]), "all"], entry)
