"""An evaluation task records what it scored, for a gate: the model, the data, the scorer and the rows."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message, is_transient
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.scorer_code import scorer_code
from airflow_agentrft.jobs.results import scores
from airflow_agentrft.jobs.results.metrics import MetricsUnavailableError
from airflow_agentrft.registry.evaluation import SETUP_KEY, EvaluationSetup, settings_of
from airflow_agentrft.registry.origin.provenance import data_of
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.comparison import in_use_when_scored, producers, sensors_behind, starter_of
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.scores import push_scores
from airflow_agentrft.runtime.upstream import RunReader, Task

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)


def record_start(context: Context, aws: AwsClients, job: Job, earlier: list[Job]) -> None:
    """`earlier` holds the task's finished jobs. A failure is only logged, and `record_result` tries again."""
    try:
        if _gates(context):
            context["ti"].xcom_push(SETUP_KEY, _setup(context, aws, job, earlier).to_json())
    except Exception as error:
        log.warning("Could not record what job %s scores: %s", job.name, error_message(error))


def record_awaited(context: Context, aws: AwsClients, job: Job, result: dict[str, float]) -> None:
    """A sensor does what the job's own task would have, had it waited. It writes rows only for a gate."""
    push_scores(context, result)
    if not _gates(context):
        return
    starter = starter_of(upstream.as_written(context["task"]))
    for instance in RunReader(context).instances(starter) if starter else []:
        # That task saw which model was in use when the job began.
        if instance.pull("job_arn") == job.arn and (stored := instance.pull(SETUP_KEY)):
            context["ti"].xcom_push(SETUP_KEY, stored)
    record_result(context, aws, job, [], output_path=None, kms_key_id=job.kms_key_id, reused=False)


def record_result(
    context: Context,
    aws: AwsClients,
    job: Job,
    earlier: list[Job],
    *,
    output_path: str | None,
    kms_key_id: str | None,
    reused: bool,
) -> None:
    """Write the scored rows under `output_path`, and complete the record. Scores without rows are still a result."""
    from airflow_agentrft.jobs.results.evaluation_rows import collect_rows, rows_uri_of
    from airflow_agentrft.jobs.results.rows import ROWS_KEY, write_rows
    from airflow_agentrft.registry.origin.trained_rows import mark_trained_rows

    ti, gated, problem = context["ti"], bool(_gates(context)), None
    uri = rows_uri_of(job, output_path)

    counts: dict[str, Any] = {}

    def write() -> None:
        rows = collect_rows(aws, job)
        # Reading a model's training data takes time, and only a gate uses the marks. A benchmark has no inputs.
        if gated and (earlier or job.inputs):
            mark_trained_rows(aws, job.source_model_package_arn, rows)
        write_rows(rows, uri, aws.client("s3"), kms_key_id)
        scored: Counter[str] = Counter()
        for row in rows:
            scored.update({name: int(score is not None) for name, score in row.scores.items()})
        counts.update(rows=len(rows), rows_scored=dict(scored))
        log.info("Wrote %d scored rows to %s", len(rows), uri)

    try:
        retry_transient(write, scores.RETRY_SECONDS, when=_is_outage)
    except Exception as error:
        if _is_outage(error):
            raise
        problem = error_message(error)
        log.warning("The task has its scores, but no rows_uri: %s", problem)
    else:
        ti.xcom_push(ROWS_KEY, uri)
    if gated:
        stored = ti.xcom_pull(task_ids=ti.task_id, key=SETUP_KEY, map_indexes=ti.map_index)
        setup = EvaluationSetup.from_json(stored) if stored else _setup(context, aws, job, earlier)
        code = retry_transient(lambda: _code(aws, job, reused=reused), scores.RETRY_SECONDS)
        setup = replace(setup, settings=settings_of(job), scorer_code=code, rows_problem=problem)
        ti.xcom_push(SETUP_KEY, replace(setup, rows_uri=None if problem else uri, **counts).to_json())


def _gates(context: Context) -> list[Task]:
    later = upstream.as_written(context["task"]).get_flat_relatives(upstream=False)
    return [each for each in later if is_kind(each, TaskKind.GATE)]


def _setup(context: Context, aws: AwsClients, job: Job, earlier: list[Job]) -> EvaluationSetup:
    task, model = upstream.as_written(context["task"]), job.source_model_package_arn or job.base_model_arn
    is_baseline = any(
        task in producers(gate, "baseline", TaskKind.EVALUATION) + sensors_behind(gate, "baseline")
        for gate in _gates(context)
    )
    expected = in_use_when_scored(context, aws, starter_of(task) or task, model) if is_baseline else []
    # A judge's second job reads the first one's answers, so the data is that of the first.
    return EvaluationSetup(model, data_of(aws, earlier[0] if earlier else job), settings_of(job), expected)


def _code(aws: AwsClients, job: Job, *, reused: bool) -> str | None:
    evaluator, metrics = job.training_config.get("EvaluatorArn"), job.hyperparameters.get("custom_metrics")
    if (code := scorer_code(aws, evaluator, job.agent_config, metrics)) is None:
        return None
    # A job is reused only if today's code is the code that it ran.
    if not reused and code.changed_at and job.created_at and code.changed_at > job.created_at:
        return f"changed after job {job.name} began"
    return code.digest


def _is_outage(error: BaseException) -> bool:
    """An outage must not cost a gate its rows, so the task fails, and its retry reads them again."""
    if isinstance(error, MetricsUnavailableError):
        return not isinstance(error.__cause__, PermissionError) and "HTTP 40" not in str(error)
    return isinstance(error, Exception) and is_transient(error)
