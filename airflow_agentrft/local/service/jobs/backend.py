"""The interface between the service and the back end that runs its jobs."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from airflow_agentrft.local.service.apis.functions import Functions
from airflow_agentrft.local.service.errors import ApiError, JobFailed
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.artifacts import Artifacts, Files, result_file
from airflow_agentrft.local.service.jobs.outcomes import Answers
from airflow_agentrft.local.service.jobs.reward_calls import Invoke, RewardFailed, read_payload
from airflow_agentrft.local.service.jobs.row_files import Scored
from airflow_agentrft.local.service.jobs.state import JobState


class Backend(Protocol):
    @property
    def label(self) -> str:
        """Completes "These results are ...". Shown in status messages, logs, MLflow, packages and artifacts."""

    def run(self, job: "JobContext") -> None:
        """Do the job, on a thread of its own. Return when done or soon after `job.stop_requested`.

        Raise `JobFailed` to fail it with a reason; any other exception is reported as an internal error.
        """


class JobWithArtifacts(JobState):
    """The part of a `LocalJob` that a back end reports into. `LocalJob` depends on this module."""

    artifacts: Artifacts


class JobContext:
    """A back end's view of its job. Once the job has ended, what is reported here is dropped.

    `hyperparameters` holds text, with the recipe's defaults filled in. `first_step` is above 1 on a resumed job.
    `evaluator` is the custom reward's `Reference` and `EvaluatorType`, if there is one.
    """

    def __init__(self, job: JobWithArtifacts) -> None:
        self._job, self._artifacts, self._cloud = job, job.artifacts, job.account.cloud
        self.name, self.arn, self.kind, self.outcome = job.name, job.arn, job.kind, job.outcome
        self.request, self.document, self.first_step = job.request, job.document, job.first_step
        self.hyperparameters, self.channels = job.spec.hyperparameters, job.spec.channels
        self.base_model, self.evaluator = job.spec.base_model, job.spec.evaluator
        self.endpoint_url = self._cloud.url
        self._totals: dict[str, float] = {}
        self._scored: Sequence[Scored] = ()

    @property
    def agent_arn(self) -> str:
        """The AgentCore runtime or the Lambda function; empty for a single-turn job."""
        for config in self.document.get("AgentConfig", {}).values():
            return str(config.get("AgentRuntimeArn") or config["LambdaArn"])
        return ""

    @property
    def reward_lambda(self) -> Invoke | None:
        """Calls the evaluator's function. None without one, or if it is a stub that was never deployed here."""
        functions, arn = self._job.account.api(Functions), (self.evaluator or {}).get("Reference", "")

        def invoke(event: list[Json]) -> object:
            try:
                invocation = functions.run(arn, event)
            except ApiError as error:
                raise RewardFailed(str(error)) from error
            return read_payload(invocation.payload, failed=invocation.failed)

        return invoke if functions.was_created(arn) else None

    @property
    def scripted_answers(self) -> Answers | None:
        """What a test makes this job's model say. Training changes a model, so only an evaluation inherits it."""
        source = self._job.spec.source if self.kind == "Evaluation" else None
        return self.outcome.answers or (source.answers if source else None)

    @property
    def current_step(self) -> int:
        return self._job.current_step

    @property
    def step_seconds(self) -> float:
        """How long the test wants a step to take."""
        return self._cloud.step_seconds if self.outcome.step_seconds is None else self.outcome.step_seconds

    @property
    def stop_requested(self) -> bool:
        """Whether the back end should return soon."""
        return self._job.status != "InProgress"

    def wait(self, seconds: float) -> bool:
        """Sleep, but wake at a stop. Returns `stop_requested`."""
        if self._job.interrupted:
            self._job.interrupted.wait(seconds)
        return self.stop_requested

    def read(self, uri: str) -> bytes:
        """The content of an S3 object. A missing object fails the job."""
        content = self._cloud.storage.get(uri)
        if content is None:
            raise JobFailed(f"ClientError: Data download failed: {uri} does not exist")
        return content

    def files(self, channel: str | None = None) -> dict[str, bytes]:
        """A channel's objects by URI, by default the main channel's. Empty if the job has no such channel."""
        prefix = self.channels.get(channel or ("evaluation" if self.kind == "AgentRFTEvaluation" else "train"))
        return {uri: self.read(uri) for uri in self._cloud.storage.under(prefix)} if prefix else {}

    def rows(self, channel: str | None = None) -> list[Json]:
        """A channel's rows, by default the main channel's."""
        any_format = self._job.spec.in_job_api
        files = self.files(channel)
        return [row for uri, content in files.items() for row in _read_rows(uri, content, any_format=any_format)]

    def source_files(self) -> dict[str, bytes]:
        """The files of the package that the job starts from or evaluates, by relative path. Empty for a base model."""
        prefix = self._job.spec.source.uri if self._job.spec.source else ""
        return {uri.removeprefix(prefix): self.read(uri) for uri in self._cloud.storage.under(prefix)}

    def simulated_quality(self, step: int = 0) -> float:
        """From 0 to 1: deterministic, and rising with each step and along a chain of jobs."""
        return self._artifacts.quality(step)

    def progress(self, step: int, total: int, steps_per_epoch: int = 0) -> None:
        """`step` counts from 1 across all epochs. Report it last, once the step's metrics and checkpoint exist."""
        job = self._job
        with self._cloud.changed:
            if job.running:
                job.current_step, job.total_steps, job.steps_per_epoch = step, total, steps_per_epoch or total
                self._cloud.changed.notify_all()
        if self.outcome.failure is not None and step >= self.outcome.at_step:
            raise JobFailed(self.outcome.failure)

    def log(self, line: str) -> None:
        """Add a line to the job's CloudWatch log."""
        if self._job.running and not self._job.bare:
            self._job.log(line)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record one step's metrics, in MLflow too if it is on."""
        job = self._job
        if job.running:
            for name, value in metrics.items():
                job.metrics.setdefault(name, []).append((step, value))
            if job.mlflow_run:
                self._cloud.mlflow.log(job.mlflow_run, metrics, step)

    def add_tokens(self, *, prefill: int = 0, sample: int = 0, train: int = 0) -> None:
        with self._cloud.changed:
            for name, count in {"Prefill": prefill, "Sample": sample, "Train": train}.items():
                if count and self._job.running:
                    self._job.tokens[name] = self._job.tokens.get(name, 0) + count

    def save_checkpoint(self, step: int, files: Files) -> None:
        """AgentRFT registers these as packages. They also become the model, unless `save_model` follows."""
        with self._cloud.changed:
            if self._job.running:
                self._artifacts.save_checkpoint(step, files)

    def save_model(self, files: Files) -> None:
        """The files, by relative path, that the output package will point at."""
        # Converted now, so that a wrong type fails the job here and not while it ends.
        self._artifacts.model = {path: memoryview(content).tobytes() for path, content in files.items()}

    def save_inference(self, rows: Sequence[Scored]) -> None:
        """The answers of an `inference_only` job, which the judge's job reads."""
        if self._job.running:
            self._artifacts.write_answers(rows)

    def keep_rows(self, totals: Mapping[str, float], rows: Sequence[Scored]) -> dict[str, float]:
        """`save_scores` also writes these rows if its scores include these totals. Returns the totals."""
        self._totals, self._scored = dict(totals), rows
        return dict(totals)

    def has_rows_for(self, scores: Mapping[str, float]) -> bool:
        return bool(self._scored) and self._totals.items() <= scores.items()

    def save_scores(self, scores: Mapping[str, float]) -> None:
        """An evaluation's result. It goes to MLflow, and for a single-turn job also to S3."""
        self.log_metrics(scores, 0)
        if local := self._job.local_only_metrics:
            self.log(f"Local only, since AWS is not known to report them: {', '.join(local)}")
        rows = self._scored if self.has_rows_for(scores) else ()
        if rows and self._job.running:
            self._artifacts.write_rows(rows)
        if self.kind == "Evaluation" and self._job.running:
            judged = self.hyperparameters.get("inference_data_s3_path")
            unscored = sum(None in row.scores.values() for row in rows)
            verdicts = len(self.read(judged).splitlines()) - unscored if judged else 0
            path, content = result_file(self._job, scores, verdicts)
            self._artifacts.write_result(f"eval_results/{path}", content)


def _read_rows(uri: str, content: bytes, *, any_format: bool) -> list[Json]:
    """As strictly as AWS is expected to. A single-turn job takes only JSONL, and an agent job goes by the suffix."""
    suffix = uri.rpartition(".")[2].lower() if any_format else "jsonl"
    try:
        rows = _parse(suffix, content)
    except (ValueError, csv.Error, OSError, RecursionError) as error:
        raise JobFailed(f"ClientError: Invalid input error: {uri} could not be read: {error}") from error
    if not isinstance(rows, list) or not all(isinstance(row, dict) and row for row in rows):
        raise JobFailed(f"ClientError: Invalid input error: each row of {uri} must be an object with fields")
    return rows


def _parse(suffix: str, content: bytes) -> Any:
    if suffix == "parquet":
        from pyarrow import parquet

        return parquet.read_table(io.BytesIO(content)).to_pylist()
    text = content.decode()
    if suffix == "csv":
        return list(csv.DictReader(io.StringIO(text, newline="")))
    if suffix == "json":
        return json.loads(text)
    # Guess: blank lines are skipped.
    return [json.loads(line) for line in text.split("\n") if line.strip()]
