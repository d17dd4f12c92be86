"""The XComs through which a task's workers, its trigger and the panel tell each other about the job."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from airflow.sdk import Context, Variable
from airflow.sdk.exceptions import AirflowSkipException

from airflow_agentrft.errors import AgentRFTError, InvalidInputError
from airflow_agentrft.jobs import variables
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import without_log
from airflow_agentrft.jobs.results.history import HistoryReader, not_finite_steps, thinned
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import task_sdk
from airflow_agentrft.runtime.xcom_values import (
    AwsSettings,
    BaseClass,
    DroppedJob,
    Failure,
    Handback,
    Heartbeat,
    JobStatus,
    SkipNote,
    StopRequest,
    Warnings,
    XComValue,
)

log = logging.getLogger(__name__)

V = TypeVar("V", bound=XComValue)


@dataclass(frozen=True, slots=True)
class TaskXComs:
    """Its methods block. They work in a worker and, from a thread, in the triggerer."""

    task: TaskInstanceId

    @classmethod
    def of(cls, ti: Any) -> TaskXComs:
        return cls(task_sdk.identify(ti))

    def show(
        self,
        job: Job | None,
        aws: dict[str, Any],
        *,
        history: HistoryReader | None = None,
        stop_reason: str | None = None,
        note: str | None = None,
        stops: str | None = None,
    ) -> None:
        try:
            curves = self._curves(job, history) if job and history else {}
            settings, now = AwsSettings(**aws), datetime.now(UTC)
            self._write(JobStatus(settings, now, job, stop_reason=stop_reason, note=note, stops=stops, **curves))
        except Exception as error:
            log.warning("Could not update the job's panel: %r", error)

    def status(self) -> JobStatus | None:
        """What `show` wrote last."""
        return self._read(JobStatus)

    def pull_quietly(self, key: str) -> Any:
        """For a worker. Airflow logs an error for an absent XCom, but not for an empty list of them."""
        if self.task.is_mapped:  # The list would hold the value of every instance.
            return self._pull(key)
        return next(iter(task_sdk.pull_all_xcoms(self.task, key)), None)

    def beat(self, job: Job, *, silence: float | None, next_in: float, lost_contact: bool = False) -> bool:
        """`silence` is the seconds since SageMaker last answered about the job. None if it has yet to."""
        now = datetime.now(UTC)
        heard_at = None if silence is None else now - timedelta(seconds=silence)
        return self._tell_panel(Heartbeat(job.arn, heard_at, now + timedelta(seconds=next_in), lost_contact))

    def note_dropped(self, job_name: str) -> None:
        key = DroppedJob.variable_prefix(self.task, job_name) + variables.today()
        note = json.dumps(DroppedJob(job_name, datetime.now(UTC)).to_json())
        try:
            Variable.set(key, note, f"Tells the panel that {self.task} stopped its job.")
        except Exception as error:
            log.warning("Could not update the job's panel: %r", error)
        variables.delete_expired(Variable, DroppedJob.variable_family)

    def note_failure(self, error: AgentRFTError) -> None:
        message = without_log(str(error))
        problems = error.problems if isinstance(error, InvalidInputError) and len(error.problems) > 1 else [message]
        self._tell_panel(Failure(task_sdk.redact(problems)))

    def note_warnings(self, warnings: list[str]) -> None:
        self._tell_panel(Warnings(task_sdk.redact(warnings)))

    def note_skip(self, reason: str, try_id: str) -> None:
        self._tell_panel(SkipNote(task_sdk.redact(reason), try_id))

    def note_base_class(self, name: str) -> None:
        self._tell_panel(BaseClass(name))

    def expect_stop(self) -> None:
        """Write an empty request. Airflow would log an error if `stop_reason` found no XCom."""
        self._tell_panel(StopRequest())

    def request_stop(self, job: Job, reason: str) -> None:
        self._write(StopRequest(job.arn, reason))

    def note_accepted_stop(self, job: Job, reason: str) -> bool:
        return self._tell_panel(StopRequest(job.arn, reason, accepted=True))

    def stop_reason(self, job: Job) -> str | None:
        request = self._read(StopRequest)
        return request.reason_for(job) if request else None

    def note_handback(self, job: Job) -> None:
        try:
            self._write(Handback(job.arn))
        except Exception as error:
            log.warning("Could not note that job %s may still run: %r", job.name, error)

    def was_handed_back(self, job: Job) -> bool:
        return self._read(Handback) == Handback(job.arn)

    def job_arn(self) -> object:
        """The job of the task's current try. Only its worker writes this."""
        return self._pull("job_arn")

    def _curves(self, job: Job, history: HistoryReader) -> dict[str, Any]:
        curves: dict[str, Any] = {
            "curves": thinned(history.headlines),
            "not_finite": not_finite_steps(history.headlines),
        }
        if not history.headlines and job.mlflow and job.mlflow.run_id:
            # A reader starts empty, so one that cannot reach MLflow would erase what an earlier one has shown.
            with suppress(InvalidInputError):  # An edited status is simply replaced.
                if (shown := self.status()) and shown.job and shown.job.arn == job.arn:
                    curves = {"curves": shown.curves, "not_finite": shown.not_finite}
        return curves | {"curves_stale": history.is_stale}

    def _tell_panel(self, value: XComValue) -> bool:
        """Whether it was written. Only the panel depends on this value, so a failed write does not fail the task."""
        try:
            self._write(value)
        except Exception as error:
            log.warning("Could not update the job's panel: %r", error)
            return False
        return True

    def _read(self, kind: type[V]) -> V | None:
        stored = self._pull(kind.key)
        return kind.from_json(stored) if stored else None

    def _write(self, value: XComValue) -> None:
        task_sdk.push_xcom(self.task, value.key, value.to_json())

    def _pull(self, key: str) -> Any:
        return task_sdk.pull_xcom(self.task, key)


def skipping(context: Context, reason: str) -> AirflowSkipException:
    """Tells the panel why the running task skips, and returns the exception to raise."""
    TaskXComs.of(context["ti"]).note_skip(reason, str(context["ti"].id))
    return AirflowSkipException(reason)
