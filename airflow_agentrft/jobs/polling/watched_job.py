"""One waiter's view of one job. The poller writes to it and the waiter sleeps on it."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field, replace

from airflow_agentrft.aws.errors import is_denied, is_expired, is_invalid_key, is_transient
from airflow_agentrft.errors import AgentRFTError, JobNotFoundError, LostContactError
from airflow_agentrft.jobs.job import Job

MAX_MISSES = 3
_LOST_ACCESS_LIMIT = 120.0
MAX_BACKOFF = 20.0


@dataclass(eq=False, slots=True)
class WatchedJob:
    job: Job
    interval: float
    outage_limit: float
    #: A stop condition reads its progress, so it is described ahead of jobs whose progress is only shown.
    eager: bool = False
    #: The waiter must stop the job if its task ends, so giving up leaves the job unguarded.
    owned: bool = False
    #: Set when the poller gives up on the job.
    error: AgentRFTError | None = None
    #: Seen since the watch began, so that an incremental listing is enough from here on.
    seen: bool = False
    #: SageMaker has answered about the job during this watch. Unlike `seen`, this is never reset.
    heard: bool = False
    #: Not seen since the last sweep began. No incremental listing shows that a job was deleted.
    unswept: bool = False
    #: Only a Describe can tell what has become of the job.
    urgent: bool = False
    #: Described at least once, so that `job` holds more than a status.
    detailed: bool = False
    described_at: float = 0.0
    retry_at: float = 0.0
    _contact_at: float = field(default_factory=time.monotonic)
    _failures: int = 0
    _misses: int = 0
    _last_failure: Exception | None = None
    _changed: bool = False
    _wakeup: asyncio.Future[None] | None = None

    @property
    def settled(self) -> bool:
        return self.error is not None or self.job.finished

    @property
    def silence(self) -> float:
        """Seconds since SageMaker last answered about the job."""
        return time.monotonic() - self._contact_at

    async def changed(self, timeout: float) -> None:  # noqa: ASYNC109
        """Sleep until there is news, at most `timeout` seconds.

        A plain future keeps the message of a cancellation, by which Airflow tells a kill from a shutdown.
        """
        if not self._changed:
            loop = asyncio.get_running_loop()
            self._wakeup = loop.create_future()
            timer = loop.call_later(timeout, self._wake)
            try:
                await self._wakeup
            finally:
                timer.cancel()
        self._changed = False

    def described(self, job: Job) -> None:
        self.described_at = self._contact_at = time.monotonic()
        self.heard = True
        self.seen, self.unswept, self.detailed, self.urgent = True, False, True, False
        self._failures, self._misses, self._last_failure = 0, 0, None
        if not self.job.finished:  # Two Describes can be under way at once, and the older may answer last.
            self._show(job)

    def listed(self, summary: Job) -> None:
        self.seen, self.unswept = True, False
        if summary.finished:
            self.urgent = True  # A summary has neither the package nor the failure reason.
        elif not self.settled and not _is_older(summary, self.job):
            listed = replace(self.job, status=summary.status, secondary_status=summary.secondary_status)
            if listed != self.job:
                self.described_at = -1.0  # First in line for the progress ration.
                self._show(listed)

    def covered_by_listing(self) -> None:
        if self.seen and not self.urgent:
            self._contact_at, self.heard = time.monotonic(), True

    def describe_failed(self, error: Exception) -> None:
        self.described_at = time.monotonic()
        self._failures += 1
        self._last_failure = error
        # When AWS only throttles, a job whose end is already listed is worth a call in every round.
        if not (self.urgent and is_transient(error)):
            self.retry_at = self.described_at + min(self.interval * 2 ** min(self._failures - 1, 10), MAX_BACKOFF)
        if isinstance(error, JobNotFoundError):
            self._misses += 1
            self.urgent = True
            if self._misses >= MAX_MISSES:
                self._give_up(error)

    def check_contact(self, shared_failure: Exception | None) -> None:
        cause = self._last_failure or shared_failure
        silence = self.silence
        if cause and silence > self._patience_with(cause):
            self._give_up(
                LostContactError(
                    f"No status of job {self.job.name} for {silence:.0f} s: {cause!r}. The job may still be running."
                )
            )

    def _patience_with(self, cause: Exception) -> float:
        lost_access = is_denied(cause) or is_invalid_key(cause) if self.owned else ends_a_wait(cause)
        return min(self.outage_limit, _LOST_ACCESS_LIMIT) if lost_access else self.outage_limit

    def _show(self, job: Job) -> None:
        if job != self.job:
            self.job = job
            self._wake()

    def _give_up(self, error: AgentRFTError) -> None:
        self.error = error
        self._wake()

    def _wake(self) -> None:
        self._changed = True
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)


def ends_a_wait(error: Exception) -> bool:
    """Whether the error needs a person, as when a token stays expired until someone edits the connection."""
    return is_expired(error) or not is_transient(error)


def _is_older(summary: Job, job: Job) -> bool:
    return bool(summary.modified_at and job.modified_at and summary.modified_at < job.modified_at)
