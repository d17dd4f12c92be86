"""The base of the operators that alternate between acting on AWS and waiting for it."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import TaskDeferralError, TaskDeferralTimeout

from airflow_agentrft import rendered
from airflow_agentrft.jobs.clears import TryCounters
from airflow_agentrft.jobs.submission.events import TryState, WaitEvent, WaitOutcome
from airflow_agentrft.operators.aws import AwsOperator
from airflow_agentrft.runtime import reporting

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.triggers.job import JobTrigger

DEFAULT_POLL_INTERVAL = 5
#: The trigger enforces deadlines. Airflow's own timeout, this much later, is for when no triggerer runs.
_DEFERRAL_GRACE = 60.0
#: How long a worker keeps trying a call through throttling and outages.
_WORKER_RETRY_SECONDS = 120.0


class DeferringOperator(AwsOperator):
    """Every way in which Airflow enters the task ends in `_run`, and every wait goes through `_wait_on`.

    :param deferrable: Wait in the triggerer. With False, the task holds a worker slot for as long as it waits.
    :param poll_interval: Seconds between two status checks.
    """

    def __init__(self, *, deferrable: bool = True, poll_interval: float = DEFAULT_POLL_INTERVAL, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable
        self.poll_interval = poll_interval

    def execute(self, context: Context) -> Any:
        # Airflow does not apply execution_timeout to a deferred task, so the trigger gets it as a deadline.
        deadline = time.time() + self.execution_timeout.total_seconds() if self.execution_timeout else None
        return self._run(context, TryState(deadline), None)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        ending = WaitEvent.from_json(event)
        return self._run(context, ending.carry or TryState(), ending)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralTimeout:
            ending = WaitEvent(WaitOutcome.DEADLINE)
        except TaskDeferralError as error:
            ending = WaitEvent(WaitOutcome.LOST, message=f"The trigger crashed ({error}). AWS may still be at work.")
        # With no event, the try's state is lost. Its deadline counts as passed, unless the record knows better.
        return self._run(context, TryState(0 if self.execution_timeout else None), ending)

    def _run(self, context: Context, state: TryState, event: WaitEvent | None) -> Any:
        """Act and wait in turn, until the task has its result. `event` ended the last wait, and is None at first."""
        raise NotImplementedError

    def _wait_on(self, trigger: JobTrigger) -> WaitEvent:
        """Defer, which raises, and `_run` later gets the event. Or wait on this worker and return it."""
        from airflow_agentrft.triggers.job import run_on_worker

        if self.deferrable:
            deadline = trigger.wait.deadline
            timeout = timedelta(seconds=max(0, deadline - time.time()) + _DEFERRAL_GRACE) if deadline else None
            self.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)
        return WaitEvent.from_json(run_on_worker(trigger))

    def _counters(self, context: Context) -> TryCounters:
        ti, run_clears = context["ti"], context["dag_run"].clear_number or 0
        region = getattr(ti, "region_id", None)  # Absent before Airflow 3.4, and the nil UUID outside a region.
        return TryCounters(
            ti.try_number, ti.max_tries, self.retries or 0, run_clears, str(region) if region and region.int else ""
        )

    def _interval(self) -> float:
        return rendered.seconds("poll_interval", self.poll_interval) or DEFAULT_POLL_INTERVAL

    def _retry_seconds(self) -> float:
        return min(_WORKER_RETRY_SECONDS, reporting.outage_limit())
