"""Wait for a job that something else started."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator, PokeReturnValue
from airflow.sdk.exceptions import AirflowSensorTimeout, AirflowSkipException
from botocore.exceptions import ClientError

from airflow_agentrft import errors, rendered
from airflow_agentrft.aws.errors import needs_new_keys
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import raise_unless_succeeded
from airflow_agentrft.jobs.progress_log import ProgressLog
from airflow_agentrft.jobs.results.output import result_of
from airflow_agentrft.jobs.submission.events import WaitEvent
from airflow_agentrft.jobs.submission.record import load_jobs
from airflow_agentrft.jobs.submission.task_jobs import JOBS_KEY
from airflow_agentrft.links import JOB_LINKS
from airflow_agentrft.operators.aws import AwsOperator
from airflow_agentrft.runtime import reporting
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.task_store import TaskStore
from airflow_agentrft.runtime.task_xcoms import TaskXComs

if TYPE_CHECKING:
    from airflow.sdk import Context

RETRY_SECONDS = 60.0


class JobSensor(AwsOperator, BaseSensorOperator):
    """Wait for a job that something else started. The sensor never stops the job.

    Returns what the job's own operator would: a package's ARN, or scores. Pushes the XComs ``job_arn`` and ``job``, and
    ``output_model_package_arn`` if the job made a model.

    If the job does not succeed, the sensor fails without retries, or skips with ``soft_fail``. It waits through an
    outage. But if it loses access to AWS, it fails with `LostContactError`, even with ``soft_fail``.

    :param job: The job's ARN or name.
    :param kind: ``"TrainingJob"``, ``"AgentRFT"`` or ``"AgentRFTEvaluation"``. Needed only if jobs of different kinds
        have the same name.
    :param deferrable: Wait in the triggerer. ``mode="reschedule"`` takes precedence.
    :param poke_interval: Seconds between two status checks, whether the sensor is deferred or not.
    """

    task_kind = TaskKind.WAIT
    template_fields: Sequence[str] = (*AwsOperator.template_fields, "job", "kind")
    operator_extra_links = JOB_LINKS

    def __init__(
        self,
        *,
        job: str,
        kind: str | None = None,
        deferrable: bool = True,
        poke_interval: float | timedelta = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(poke_interval=poke_interval, **kwargs)
        self.job = job
        self.kind = kind
        self.deferrable = deferrable

    def poke(self, context: Context) -> PokeReturnValue:
        with self._ending_on_final_errors():
            if (job := self._look()) is None:
                return PokeReturnValue(False)
            self._log_progress(context, job)
            if job.finished:
                return PokeReturnValue(True, self._deliver(context, job))
            if self.deferrable and not self.reschedule:
                self._defer(context, job)
            TaskXComs.of(context["ti"]).beat(job, silence=0, next_in=self.poke_interval)
            return PokeReturnValue(False)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        with self._ending_on_final_errors():
            ending = WaitEvent.from_json(event)
            if ending.job:
                return self._deliver(context, ending.job)
            try:
                if ending.error_type:
                    raise ending.error_type(ending.message)
                # The time may have run out only because access was lost, which `soft_fail` must not hide.
                job = self._look()
            except errors.LostContactError as error:
                if self.never_fail:  # Airflow applies this to every error of a poke, but only to its own on resuming.
                    raise AirflowSkipException(str(error)) from error
                raise
            if job and job.finished:
                return self._deliver(context, job)
            raise AirflowSensorTimeout(f"The job did not end within {self.timeout:g} s. It was not stopped.")

    def is_final(self, error: BaseException) -> bool:
        """A sensor starts no new job, so a job that failed for any reason would fail its retry too."""
        return isinstance(error, errors.JobFailedError) or super().is_final(error)

    @contextmanager
    def _ending_on_final_errors(self) -> Iterator[None]:
        """Treat a final error as Airflow's sensors treat `AirflowFailException`."""
        try:
            yield
        except Exception as error:
            if self.is_final(error):
                if self.soft_fail or self.never_fail:
                    raise AirflowSkipException(str(error)) from error
                self.silent_fail = False  # Otherwise Airflow would go on poking until the timeout.
            raise

    def _look(self) -> Job | None:
        """None during an outage."""
        from airflow_agentrft.jobs.polling.watched_job import ends_a_wait

        reference, kind = rendered.text("job", self.job) or "", rendered.text("kind", self.kind)
        try:
            return retry_transient(lambda: self._get_job(reference, kind), min(RETRY_SECONDS, self.timeout))
        except errors.AgentRFTError:
            raise
        except Exception as error:
            if ends_a_wait(error):
                raise errors.LostContactError(
                    f"No status of job {reference}: {error!r}. Check the connection's keys and permissions. "
                    "The job may still be running."
                ) from error
            self.log.warning("Could not read the job's status: %r", error)
            return None

    def _get_job(self, reference: str, kind: str | None) -> Job:
        try:
            return self.hook.get_job(reference, kind)
        except Exception as error:
            if not needs_new_keys(error):
                raise
        # Keys that were rotated in the Airflow connection only reach a new hook.
        del self.hook
        return self.hook.get_job(reference, kind)

    def _defer(self, context: Context, job: Job) -> None:
        from airflow_agentrft.triggers.job import JobTrigger

        limit = min(self.timeout, self.execution_timeout.total_seconds() if self.execution_timeout else self.timeout)
        trigger = JobTrigger(
            aws=self.hook.settings(),
            job=job.outline(),
            poll_interval=self.poke_interval,
            outage_limit=limit * 2,  # As when poking, only the timeout ends an outage. Lost access ends sooner.
            deadline=time.time() + limit,
            task=TaskXComs.of(context["ti"]).task.to_json(),
        )
        self.defer(trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=limit + 60))

    def _log_progress(self, context: Context, job: Job) -> None:
        if not hasattr(self, "_progress_log"):
            self._progress_log = ProgressLog(Job(job.name, job.kind, job.arn, "Unknown"))
        if lines := self._progress_log.news(job, self.hook.now()):
            self.log.info("%s", "\n".join(lines))
            reporting.push_job(context, self.hook, job)
            self._list_job(context, job)

    def _list_job(self, context: Context, job: Job) -> None:
        """Never fails the task: only the panel and the links read a sensor's list."""
        try:
            store = TaskStore(context)
            jobs = known = load_jobs(store.get)
            for previous in (each for each in known.seen[-1:] if each.name != job.name and not each.finished):
                with suppress(errors.AgentRFTError, ClientError):  # It may be in a region that the task has left.
                    jobs = jobs.having_seen(self.hook.get_job(previous.arn))
            if (jobs := jobs.having_seen(job, context["ti"].try_number)) != known:
                store.set(JOBS_KEY, jobs.to_json())
        except Exception as error:
            self.log.warning("Could not list job %s for the panel: %r", job.name, error)

    def _deliver(self, context: Context, job: Job) -> Any:
        from airflow_agentrft.runtime.evaluation_record import record_awaited

        reporting.push_final_status(context, self.hook, job, reporting.read_history(self.hook, job))
        self._list_job(context, job)
        raise_unless_succeeded(self.hook.aws, job)
        result = result_of(self.hook.aws, job)
        if isinstance(result, dict):
            record_awaited(context, self.hook.aws, job, result)
        reporting.push_model(context, self, job)
        return result
