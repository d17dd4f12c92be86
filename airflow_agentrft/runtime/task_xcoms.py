"""The XComs through which a task's workers, its trigger and the panel tell each other about the job."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow_agentrft.errors import AgentRFTError, InvalidInputError
from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import without_log
from airflow_agentrft.jobs.results.history import HistoryReader, not_finite_steps, thinned
from airflow_agentrft.runtime import task_states

log = logging.getLogger(__name__)

#: {"version", "job", "curves", "not_finite", "curves_stale", "stop_reason", "note", "aws", "updated_at"}. `job` is
#: None until there is one.
STATUS_KEY = "agentrft_status"
STATUS_FORMAT = StoredFormat("job status")
#: {"version", "job_arn", "reason"}, written before a stop that is meant to keep the model.
STOP_KEY = "agentrft_stop"
STOP_FORMAT = StoredFormat("request to stop")
#: {"version", "job_arn"}, written when a trigger gives the task back to a worker although the job may still run.
HANDBACK_KEY = "agentrft_handback"
HANDBACK_FORMAT = StoredFormat("note of a lost job")
#: {"version", "job_arn", "heard_at", "next_at", "lost_contact"}, rewritten for as long as the job is watched.
HEARTBEAT_KEY = "agentrft_heartbeat"
HEARTBEAT_FORMAT = StoredFormat("heartbeat")
#: The first beat is due this long after the status, and no two beats of a trigger are closer.
HEARTBEAT_SECONDS = 15.0
#: {"version", "job_name", "at"}, written once SageMaker has accepted the stop of a job that its task gave up.
DROPPED_KEY = "agentrft_dropped"
DROPPED_FORMAT = StoredFormat("note of a dropped job")
#: {"version", "problems"}, written when a try of any task ends with one of our errors.
FAILURE_KEY = "agentrft_failure"
FAILURE_FORMAT = StoredFormat("failure")
#: {"version", "warnings"}, written if the check of a request gave any.
WARNINGS_KEY = "agentrft_warnings"
WARNINGS_FORMAT = StoredFormat("list of warnings")


@dataclass(frozen=True, slots=True)
class TaskXComs:
    """Its methods block. They work in a worker and, from a thread, in the triggerer."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int

    @classmethod
    def of(cls, ti: Any) -> TaskXComs:
        return cls(ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def show(
        self,
        job: Job | None,
        aws: dict[str, Any],
        *,
        history: HistoryReader | None = None,
        stop_reason: str | None = None,
        note: str | None = None,
    ) -> None:
        status = {"job": job and job.to_json(), "stop_reason": stop_reason, "note": note, "aws": aws}
        try:
            status |= self._curves(job, history) | {"updated_at": datetime.now(UTC).isoformat()}
            self._push(STATUS_KEY, STATUS_FORMAT.stamp(status))
        except Exception as error:
            log.warning("Could not update the job's panel: %r", error)

    def status(self) -> dict[str, Any] | None:
        """What `show` wrote last."""
        stored = self._pull(STATUS_KEY)
        return STATUS_FORMAT.read(stored) if stored else None

    def pull_quietly(self, key: str) -> Any:
        """For a worker. Airflow logs an error for an absent XCom, but not for an empty list of them."""
        from airflow.sdk.execution_time.xcom import XCom

        if self.map_index >= 0:  # The list would hold the value of every instance.
            return self._pull(key)
        found = XCom.get_all(key=key, dag_id=self.dag_id, run_id=self.run_id, task_id=self.task_id)
        return found[0] if found else None

    def beat(self, job: Job, *, silence: float | None, next_in: float, lost_contact: bool = False) -> None:
        """`silence` is the seconds since SageMaker last answered about the job. None if it has yet to."""
        now = datetime.now(UTC)
        beat = {
            "job_arn": job.arn,
            "heard_at": None if silence is None else (now - timedelta(seconds=silence)).isoformat(),
            "next_at": (now + timedelta(seconds=next_in)).isoformat(),
            "lost_contact": lost_contact,
        }
        self._tell_panel(HEARTBEAT_KEY, HEARTBEAT_FORMAT.stamp(beat))

    def note_dropped(self, job_name: str) -> None:
        self._tell_panel(DROPPED_KEY, DROPPED_FORMAT.stamp({"job_name": job_name, "at": datetime.now(UTC).isoformat()}))

    def note_failure(self, error: AgentRFTError) -> None:
        message = without_log(str(error))
        problems = error.problems if isinstance(error, InvalidInputError) and len(error.problems) > 1 else [message]
        self._tell_panel(FAILURE_KEY, FAILURE_FORMAT.stamp({"problems": _redacted(problems)}))

    def note_warnings(self, warnings: list[str]) -> None:
        self._tell_panel(WARNINGS_KEY, WARNINGS_FORMAT.stamp({"warnings": _redacted(warnings)}))

    def expect_stop(self) -> None:
        """A note that matches no job, so that `stop_reason` finds one and Airflow logs no error."""
        self._tell_panel(STOP_KEY, STOP_FORMAT.stamp({"job_arn": None, "reason": None}))

    def request_stop(self, job: Job, reason: str) -> None:
        self._push(STOP_KEY, STOP_FORMAT.stamp({"job_arn": job.arn, "reason": reason}))

    def stop_reason(self, job: Job) -> str | None:
        stored = self._pull(STOP_KEY)
        request = STOP_FORMAT.read(stored) if stored else {}
        return str(request["reason"]) if request.get("job_arn") == job.arn else None

    def note_handback(self, job: Job) -> None:
        try:
            self._push(HANDBACK_KEY, HANDBACK_FORMAT.stamp({"job_arn": job.arn}))
        except Exception as error:
            log.warning("Could not note that job %s may still run: %r", job.name, error)

    def was_handed_back(self, job: Job) -> bool:
        stored = self._pull(HANDBACK_KEY)
        return bool(stored) and HANDBACK_FORMAT.read(stored)["job_arn"] == job.arn

    def job_arn(self) -> object:
        """The job of the task's current try. Only its worker writes this."""
        return self._pull("job_arn")

    def given_up(self) -> bool:
        return task_states.given_up(self)

    def _curves(self, job: Job | None, history: HistoryReader | None) -> dict[str, Any]:
        if history is None or job is None:
            return {"curves": {}}
        curves = {"curves": thinned(history.headlines), "not_finite": not_finite_steps(history.headlines)}
        if not history.headlines and job.mlflow and job.mlflow.run_id:
            # A reader starts empty, so one that cannot reach MLflow would erase what an earlier one has shown.
            stored = self._pull(STATUS_KEY) or {}
            if (stored.get("job") or {}).get("arn") == job.arn:
                curves = {name: stored.get(name, {}) for name in curves}
        return curves | {"curves_stale": history.is_stale}

    def _tell_panel(self, key: str, value: dict[str, Any]) -> None:
        try:
            self._push(key, value)
        except Exception as error:
            log.warning("Could not update the job's panel: %r", error)

    def _pull(self, key: str) -> Any:
        from airflow.sdk.execution_time.xcom import XCom

        return XCom.get_one(key=key, **asdict(self))

    def _push(self, key: str, value: dict[str, Any]) -> None:
        from airflow.sdk.execution_time.xcom import XCom

        XCom.set(key, value, **asdict(self))


def _redacted(lines: list[str]) -> object:
    """With the secrets hidden that Airflow would hide in the task's log."""
    from airflow.sdk.log import redact  # type: ignore[attr-defined]

    return redact(lines)
