"""What operators and the sensor tell Airflow about a job: XComs, the panel, asset events and the log."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from sys import maxsize
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, AssetAlias, conf

from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.results.history import HistoryReader
from airflow_agentrft.jobs.results.metrics import format_table
from airflow_agentrft.runtime.openlineage import ReportsLineage
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.stopping import StopCondition
from airflow_agentrft.stopping.conditions import STEP_TOKENS, in_words

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

log = logging.getLogger(__name__)

PLAN_KEY = "step_args"
NOT_TRAINED_KEY = "not_trained"


def outage_limit() -> float:
    return conf.getfloat("agentrft", "outage_limit", fallback=3600.0)


def push_job(context: Context, hook: CustomizationHook, job: Job, *, reused: bool = False) -> None:
    context["ti"].xcom_push("job_arn", job.arn)
    context["ti"].xcom_push("job", job.summary(reused=reused))
    TaskXComs.of(context["ti"]).show(job, hook.settings())


@contextmanager
def showing_warnings(xcoms: TaskXComs, reword: Callable[[str], str]) -> Iterator[None]:
    """What the provider logs as a warning meanwhile goes to the panel too."""
    handler, provider_log = BufferingHandler(maxsize), logging.getLogger("airflow_agentrft")
    handler.setLevel(logging.WARNING)
    provider_log.addHandler(handler)
    try:
        yield
    finally:
        provider_log.removeHandler(handler)
    if handler.buffer:
        xcoms.note_warnings([reword(record.getMessage()) for record in handler.buffer])


def push_plan(
    context: Context, hook: CustomizationHook, step_args: dict[str, Any], stop_when: StopCondition | None
) -> None:
    context["ti"].xcom_push(PLAN_KEY, step_args)
    TaskXComs.of(context["ti"]).show(None, hook.settings(), stops=in_words(stop_when) if stop_when else None)
    log.info("The request would be:\n%s", pretty(step_args))


def read_history(hook: CustomizationHook, job: Job, stop_when: StopCondition | None = None) -> HistoryReader:
    priced_by_log = api_of(job.kind).logs_step_tokens and not job.billed_tokens
    history = HistoryReader(stop_when, also=frozenset([STEP_TOKENS] if priced_by_log else []))
    history.read(hook.aws, job)
    return history


def push_final_status(
    context: Context,
    hook: CustomizationHook,
    job: Job,
    history: HistoryReader,
    stop_reason: str | None = None,
    *,
    reused: bool = False,
) -> None:
    """Record how the job ended, well or badly."""
    context["ti"].xcom_push("job", job.summary(stop_reason, reused=reused))
    TaskXComs.of(context["ti"]).show(job, hook.settings(), history=history, stop_reason=stop_reason)
    log.info("Job %s ended as %s%s.", job.name, job.status, f" ({stop_reason})" if stop_reason else "")
    if table := format_table(history.headlines):
        log.info("Metrics:\n%s", table)


def push_model(context: Context, task: ReportsLineage, job: Job) -> None:
    """Publish the package of a job that has succeeded."""
    task._lineage_job = job
    if not job.makes_model:
        return
    log.info("Output model package: %s", job.output_model_package_arn)
    context["ti"].xcom_push("output_model_package_arn", job.output_model_package_arn)
    tell_outlets(context, task, {"model_package_arn": job.output_model_package_arn, "job_arn": job.arn})


def push_not_trained(context: Context, task: BaseOperator, package: str, why: str) -> None:
    """Publish the package that an optional trainer was given as its own result."""
    log.warning("%s", why)
    TaskXComs.of(context["ti"]).note_warnings([why])
    context["ti"].xcom_push(NOT_TRAINED_KEY, why)
    context["ti"].xcom_push("output_model_package_arn", package)
    tell_outlets(context, task, {"model_package_arn": package, "job_arn": None})


def tell_outlets(context: Context, task: BaseOperator, extra: dict[str, Any]) -> None:
    for outlet in task.outlets:
        if isinstance(outlet, Asset | AssetAlias):
            context["outlet_events"][outlet].extra.update(extra)


def pretty(step_args: dict[str, Any]) -> str:
    request = dict(step_args["request"])
    if "JobConfigDocument" in request:
        request["JobConfigDocument"] = json.loads(request["JobConfigDocument"])
    return json.dumps({**step_args, "request": request}, indent=2, default=str)
