"""Builds the panel's views from what tasks have stored. Users can edit that, so a bad value is shown as unreadable."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs import variables
from airflow_agentrft.jobs.cost.accounting import COST_KEY, TaskCost
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.submission.record import STATE_KEY, load_jobs
from airflow_agentrft.jobs.submission.task_jobs import TaskJobs
from airflow_agentrft.jobs.task_instance import ENDED_STATES
from airflow_agentrft.registry import verdict
from airflow_agentrft.registry.review import QUESTION_KEY, Question
from airflow_agentrft.runtime.compat import panel_links, panel_store
from airflow_agentrft.runtime.compat.panel_links import Run
from airflow_agentrft.runtime.compat.panel_store import InstanceRow
from airflow_agentrft.runtime.xcom_values import (
    BaseClass,
    Choice,
    DroppedJob,
    Failure,
    Heartbeat,
    JobStatus,
    SkipNote,
    StopRequest,
    Warnings,
)
from airflow_agentrft.serving import status as serving
from airflow_agentrft.ui import JOB_OPERATORS, jobless, lazy_curves
from airflow_agentrft.ui.run_view import RunView
from airflow_agentrft.ui.task_view import TaskView

log = logging.getLogger(__name__)

_MAX_SERVING_RUNS = 5


@dataclass(frozen=True)
class ServingRun:
    """A run that follows a promotion or a rollback."""

    run: Run
    #: Those of its deploying tasks.
    states: list[str | None]
    #: Its deployments of the chosen package. Empty until one has begun.
    statuses: list[serving.DeploymentStatus]

    @property
    def ended(self) -> bool:
        return all(state in ENDED_STATES for state in self.states)

    @property
    def failed(self) -> bool:
        served = self.statuses and all(each.state == "serving" for each in self.statuses)
        return not served and not {"failed", "upstream_failed"}.isdisjoint(self.states)


def _read_plan(step_args: Any) -> Job:
    """The job that a request would make. A request has the fields of a job's description, less the outcome."""
    try:
        return Job.from_json(StepArgs.from_json(step_args).as_job().to_json())  # The round trip checks the types.
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, msgspec.ValidationError) as error:
        raise InvalidInputError(f"The stored request is damaged: {error}.") from None


#: By XCom key, the field of `TaskView` that it fills and how it is read.
_READERS: dict[str, tuple[str, Callable[[Any], object]]] = {
    JobStatus.key: ("status", lazy_curves.read_status),
    Heartbeat.key: ("heartbeat", Heartbeat.from_json),
    StopRequest.key: ("stop_note", StopRequest.from_json),
    DroppedJob.key: ("dropped", DroppedJob.from_json),
    Choice.key: ("choice", Choice.from_json),
    Failure.key: ("failure", Failure.from_json),
    SkipNote.key: ("skip", SkipNote.from_json),
    Warnings.key: ("warned", Warnings.from_json),
    verdict.GATE_KEY: ("verdict", verdict.Verdict.from_json),
    QUESTION_KEY: ("question", Question.from_json),
    verdict.REVIEW_KEY: ("review", verdict.Review.from_json),
    verdict.DECISION_KEY: ("decision", verdict.Decision.from_json),
    serving.STATUS_KEY: ("deployment", serving.DeploymentStatus.from_json),
}
#: Any task may use these keys, so they are read only from one that runs jobs.
_JOB_READERS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "step_args": ("planned", _read_plan),
    COST_KEY: ("cost", TaskCost.from_json),
}
_KEYS = (*_READERS, *_JOB_READERS, BaseClass.key)
_VERDICT_KEYS = (verdict.GATE_KEY, verdict.REVIEW_KEY, "step_args")


def find_iterations(dag_id: str, run_id: str, task_id: str, map_index: int) -> list[InstanceRow]:
    """The task in each iteration of its loop, from the first. Outside a loop that is one row."""
    return panel_store.instances(dag_id, run_id, task_id, map_index, xcom_keys=_KEYS)


def read_task(row: InstanceRow) -> TaskView:
    (view,) = _with_work([_task_view(row, datetime.now(UTC), with_jobs=True)])
    return replace(view, owns_job=bool(view.job and panel_store.task_state(row, STATE_KEY)))


def read_run(dag_id: str, run_id: str) -> RunView | None:
    if (state := panel_store.run_state(dag_id, run_id)) is None:
        return None
    rows, now = panel_store.instances(dag_id, run_id, xcom_keys=_KEYS, parse=lazy_curves.unparsed), datetime.now(UTC)
    # Each list of jobs costs a query, so it is read only where there can be more than one job.
    views = [_task_view(row, now, with_jobs=row.try_number > 1) for row in rows]
    return RunView(state, _with_work([view for view in views if view.is_ours]))


def read_serving_runs(view: TaskView, dag_ids: list[str], may_read: Callable[[str], bool]) -> list[ServingRun]:
    """The runs of these DAGs that deployed a decision's package after it, and those that its asset events started."""
    if not (view.decision and view.row.end_date):
        return []
    found: dict[Run, list[serving.DeploymentStatus]] = {
        run: [] for run in panel_links.runs_started_by(view.task) if may_read(run.dag_id)
    }
    for run, stored in panel_links.xcoms_since(serving.STATUS_KEY, dag_ids, view.row.end_date):
        with suppress(InvalidInputError):
            status = serving.DeploymentStatus.from_json(_resolved(stored))
            # A later run that finds the package serving already has not deployed it.
            if status.model_package_arn == view.decision.model_package_arn and (status.changed or run in found):
                found.setdefault(run, []).append(status)
    runs = [ServingRun(run, _deploying_states(run), found[run]) for run in list(found)[-_MAX_SERVING_RUNS:]]
    return [each for each in runs if each.states]


def _deploying_states(run: Run) -> list[str | None]:
    rows = panel_store.instances(*run, xcom_keys=[serving.STATUS_KEY])
    return [row.state for row in rows if row.xcoms or row.operator in jobless.DEPLOYERS]


def read_waiting_reviews(dag_ids: list[str]) -> dict[str, Run]:
    """By package, the run of these DAGs in which a reviewer has yet to answer."""
    now = datetime.now(UTC)
    return {
        view.question.package: run
        for run, task_id in panel_links.tasks_awaiting_input(dag_ids)
        for row in panel_store.instances(*run, task_id, xcom_keys=[QUESTION_KEY])
        if (view := _task_view(row, now, with_jobs=False)).question and view.awaits_answer
    }


def read_causes(view: TaskView) -> list[TaskView]:
    """The tasks upstream because of which this one has not started, or never will."""
    if view.state not in {None, "skipped", "upstream_failed"} or view.skip_reason:
        return []
    task, parents = view.task, panel_links.parents(view.task)
    rows = defaultdict(list)
    for row in panel_store.instances(task.dag_id, task.run_id, xcom_keys=(SkipNote.key, *_VERDICT_KEYS)):
        if not (row.task.in_loop and task.in_loop) or row.task.iteration == task.iteration:
            rows[row.task.task_id].append(row)
    causes, todo, seen = [], sorted(parents.get(task.task_id, ())), set()
    while todo:
        if (task_id := todo.pop(0)) in seen:
            continue
        seen.add(task_id)
        for parent in (_task_view(row, view.now, with_jobs=False) for row in rows[task_id]):
            if _holds_back(parent, view.state):
                causes.append(parent)
            elif parent.state == view.state or (view.state == "skipped" and parent.state == "success"):
                todo += sorted(parents.get(task_id, ()))
    return causes


def _holds_back(upstream: TaskView, state: str | None) -> bool:
    """Whether this task itself explains the state of one downstream of it."""
    if state is None:
        return upstream.state is not None and not upstream.ended
    if state == "upstream_failed":
        return upstream.state == "failed"
    rejected = (upstream.verdict and not upstream.verdict.passed) or (upstream.review and not upstream.review.approved)
    return bool(upstream.skip_reason or ((rejected or upstream.planned) and not upstream.left_over))


def _with_work(views: list[TaskView]) -> list[TaskView]:
    """Adds what each task without a job did. Other tasks' results can be large, and are not read."""
    told = [
        view.row
        for view in views
        if view.row.operator in jobless.OPERATORS and (view.state == "success" or view.skip_reason or view.problems)
    ]
    rows = {row.task: row for row in panel_store.with_xcoms(told, jobless.KEYS)}
    return [_read_work(view, rows[view.task]) if view.task in rows else view for view in views]


def _read_work(view: TaskView, row: InstanceRow) -> TaskView:
    try:
        xcoms = {key: _xcom(row, key) for key in row.xcoms.keys() & jobless.KEYS}
        return replace(view, work=jobless.read_work(row.operator, row.state, xcoms))
    except InvalidInputError as error:
        return replace(view, unreadable=view.unreadable | {jobless.RESULT: str(error)})


def read_jobs(row: InstanceRow) -> TaskJobs:
    """Empty if the list cannot be read, as when workers keep their state in a backend of their own."""
    with suppress(InvalidInputError, ValueError):
        return load_jobs(lambda key: panel_store.task_state(row, key))
    return TaskJobs()


def _task_view(row: InstanceRow, now: datetime, *, with_jobs: bool) -> TaskView:
    if BaseClass.key in row.xcoms:
        with suppress(InvalidInputError):
            row = replace(row, operator=BaseClass.from_json(_xcom(row, BaseClass.key)).name)
    runs_jobs = JobStatus.key in row.xcoms or row.operator in JOB_OPERATORS
    readers = _READERS | _JOB_READERS if runs_jobs else _READERS
    values: dict[str, Any] = {}
    unreadable = {}
    for key in row.xcoms.keys() & readers.keys():
        name, read = readers[key]
        try:
            values[name] = read(_xcom(row, key))
        except InvalidInputError as error:
            unreadable[key] = str(error)
    job = values["status"].job if "status" in values else None
    if runs_jobs and (with_jobs or (job and job.is_evaluation)):  # A judge runs two jobs in one try.
        values["jobs"] = read_jobs(row)
    if "deployment" in values and row.state in ENDED_STATES:
        values["deployment"] = _after_a_mark(row, values["deployment"])
    view = TaskView(row, now, runs_jobs=runs_jobs, unreadable=unreadable, **values)
    return replace(view, dropped=_read_dropped(row, job)) if job and view.staleness == "unwatched" else view


def _after_a_mark(row: InstanceRow, status: serving.DeploymentStatus) -> serving.DeploymentStatus:
    """What the trigger went on to do, if the task was marked in the middle of its deployment."""
    prefix = variables.key_without_date(serving.STATUS_VARIABLES, row.task, status.name)
    with suppress(InvalidInputError, ValueError):
        if status.in_flight and (stored := panel_store.variable_starting_with(prefix)):
            return max(status, serving.DeploymentStatus.from_json(json.loads(stored)), key=lambda each: each.updated_at)
    return status


def _read_dropped(row: InstanceRow, job: Job) -> DroppedJob | None:
    with suppress(InvalidInputError, ValueError):
        if stored := panel_store.variable_starting_with(DroppedJob.variable_prefix(row.task, job.name)):
            return DroppedJob.from_json(json.loads(stored))
    return None


def _xcom(row: InstanceRow, key: str) -> Any:
    return _resolved(lazy_curves.parse(key, row.xcoms[key]))


def _resolved(stored: Any) -> Any:
    """Our values are plain JSON. Airflow's deserializer, which builds any object an edited value names, is kept out."""
    value = stored
    if isinstance(value, str):  # Airflow's XCom editor stores JSON text.
        with suppress(ValueError):
            value = json.loads(value)
    is_ours = isinstance(value, dict) and not {"updated_at", "job_arn", "jobs"}.isdisjoint(value)
    if is_ours or not panel_store.has_xcom_backend():
        return value
    if any(mark in json.dumps(value) for mark in ('"__classname__"', '"__type"')):
        return value
    try:
        return panel_store.load_xcom(stored)
    except Exception as error:
        log.warning("The XCom backend could not read a job's status: %r", error)
        raise InvalidInputError(
            f"The XCom backend raised {type(error).__name__}. Give the API server access to the backend's storage."
        ) from error
