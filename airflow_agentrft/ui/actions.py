"""The two things that the panel asks of AWS. Each first makes sure that the job is this DAG's."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus

from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError
from fastapi import HTTPException, Request

from airflow_agentrft.aws.errors import error_code, error_message, is_transient
from airflow_agentrft.errors import AgentRFTError
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.owner import id_tags
from airflow_agentrft.jobs.requests.step_args import OWN_TAGS, tag_value
from airflow_agentrft.jobs.submission.task_jobs import TaskJob
from airflow_agentrft.runtime.compat import panel_store
from airflow_agentrft.runtime.xcom_values import JobStatus, StopRequest
from airflow_agentrft.ui.task_view import TaskView, why_not_stoppable

log = logging.getLogger(__name__)

#: A person is waiting for the answer and can click again, so a call fails sooner than a task's would.
SHORT_TIMEOUTS = {"connect_timeout": 5, "read_timeout": 15, "retries": {"total_max_attempts": 2}}


class _MayHaveArrivedError(HTTPException):
    """The stop was sent, and SageMaker neither accepted nor refused it."""


def from_our_page(request: Request) -> None:
    """Another site's form cannot set a header, and browsers say where a script's request comes from."""
    if "x-requested-with" not in request.headers or request.headers.get("sec-fetch-site") not in {None, "same-origin"}:
        raise HTTPException(HTTPStatus.FORBIDDEN, "Send this from the panel, or set the X-Requested-With header.")


def stop_and_keep(view: TaskView, confirmed_arn: str, user: str) -> None:
    with _audited(view, user, "agentrft_stop_job", confirmed_arn):
        if refusal := view.why_not_stoppable:
            raise HTTPException(HTTPStatus.CONFLICT, refusal)
        if not view.job or view.job.arn != confirmed_arn:
            raise HTTPException(HTTPStatus.CONFLICT, "The task has started another job since. Nothing was stopped.")
        with as_http_errors():
            hook, job = _live_job(
                view, confirmed_arn, id_tags(view.task), "This task did not start that job, so it cannot stop it."
            )
        if refusal := why_not_stoppable(job):
            raise HTTPException(HTTPStatus.CONFLICT, refusal)
        _send_stop(view, hook, job, user)


def mlflow_url(view: TaskView, job_name: str | None, user: str) -> str:
    """`job_name` picks the job of an earlier try."""
    jobs: list[Job | TaskJob] = [*filter(None, [view.job]), *reversed(view.jobs.seen)]
    arn = next((job.arn for job in jobs if job_name in {None, job.name}), None)
    # Any job of this DAG will do, so that a sensor's link and a reused job's work too.
    refusal = "The job was not started by this DAG. Open its MLflow run from the task that started it."
    with _audited(view, user, "agentrft_open_mlflow", arn), as_http_errors():
        hook, job = _live_job(view, arn, {OWN_TAGS[0]: view.task.dag_id}, refusal)
        return hook.get_mlflow_url(job)


def _send_stop(view: TaskView, hook: CustomizationHook, job: Job, user: str) -> None:
    request = StopRequest(job.arn, view.stop_request or f"{user} stopped it from the Airflow UI")
    if not view.stop_request:
        # A task fails if its job was stopped and it finds no note that asked for it. So write the note first.
        _write(view, request)
    try:
        with as_http_errors():
            JobClient(hook.client).stop(job.name, job.kind)
    except HTTPException as error:
        # After a lost reply the stop may have been made, so only a plain refusal withdraws the note.
        if not isinstance(error.__cause__, ClientError) or is_transient(error.__cause__):
            detail = f"{error.detail} The job may or may not be stopping. It is safe to try again."
            raise _MayHaveArrivedError(error.status_code, detail) from error
        if not view.stop_request:
            _write(view, StopRequest(None, "SageMaker refused the stop"))
        raise
    try:
        _write(view, replace(request, accepted=True))
    except Exception as error:  # The stop was made all the same, and the next poll will show it.
        log.warning("Could not note that SageMaker accepted the stop of %s: %r", job.name, error)


def _write(view: TaskView, request: StopRequest) -> None:
    panel_store.set_xcom(view.row, request.key, request.to_json())


@contextmanager
def _audited(view: TaskView, user: str, event: str, job_arn: str | None) -> Iterator[None]:
    """Airflow's own `action_logging` writes its entry first, so a refusal would read as done."""
    try:
        yield
    except HTTPException as error:
        outcome = "unconfirmed" if isinstance(error, _MayHaveArrivedError) else "refused"
        panel_store.add_audit_entry(view.row, f"{event}_{outcome}", user, {"job_arn": job_arn, "reason": error.detail})
        raise
    panel_store.add_audit_entry(view.row, event, user, {"job_arn": job_arn})


def _live_job(view: TaskView, arn: str | None, own_tags: dict[str, str], refusal: str) -> tuple[CustomizationHook, Job]:
    """The job as SageMaker describes it, if it has `own_tags`. The XCom only says where to look."""
    if not view.status or not arn:
        raise HTTPException(
            HTTPStatus.NOT_FOUND, view.unreadable.get(JobStatus.key, "This task has no such job at the moment.")
        )
    # Not its `verify` or `botocore_config`: an edited proxy would be sent the API server's signed requests.
    identity = view.status.aws
    hook = CustomizationHook.from_settings(
        {"aws_conn_id": identity.aws_conn_id, "region_name": identity.region_name, "botocore_config": SHORT_TIMEOUTS}
    )
    job = hook.get_job(arn)
    pages = hook.get_conn().get_paginator("list_tags").paginate(ResourceArn=job.arn)
    tags = {tag["Key"]: tag["Value"] for page in pages for tag in page.get("Tags", ())}
    if any(tags.get(key) != tag_value(value) for key, value in own_tags.items()):
        raise HTTPException(HTTPStatus.FORBIDDEN, refusal)
    return hook, job


@contextmanager
def as_http_errors() -> Iterator[None]:
    try:
        yield
    except AgentRFTError as error:
        raise HTTPException(HTTPStatus.CONFLICT, str(error)) from error
    except (ClientError, BotoCoreError, ResponseParserError) as error:
        raise HTTPException(HTTPStatus.BAD_GATEWAY, describe_error(error)) from error


def describe_error(error: Exception) -> str:
    """What a page may say of a failed call to AWS."""
    if isinstance(error, AgentRFTError):
        return str(error)
    if isinstance(error, ClientError):
        return f"AWS answered {error.operation_name} with {error_code(error)}: {error_message(error)}"
    # The text can name a connection's endpoint or proxy, which this user may not be allowed to see.
    log.warning("The panel could not call AWS: %r", error)
    return f"The API server could not call AWS ({type(error).__name__}). Its log has the details."
