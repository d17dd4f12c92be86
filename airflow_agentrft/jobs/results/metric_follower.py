"""Follows one metric of a running job: reads only what is new, and tells when the metric has fallen behind the job."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.results.metrics import MlflowClient
from airflow_agentrft.stopping.history import Measurements, Point, measurements

#: A read repeats at most this many points before it moves its place forward, which costs a second request.
MAX_REPEATED_POINTS = 20
#: How many of the latest points show the metric's usual pace.
_PACE_POINTS = 10
#: A job that reports no step is timed instead: a point is overdue after this many usual gaps, and a minute.
_GAPS_TO_WAIT, _SECONDS_TO_WAIT = 3, 60.0


class MetricFollower:
    """MLflow pages a history in order of time, so a read can start at a page token that an earlier read was given."""

    __slots__ = ("_job_step_at_news", "_name", "_page", "_token", "own", "points")

    def __init__(self, name: str) -> None:
        #: The whole run's, for curves. A verl task's retries all log to one run.
        self.points = Measurements()
        #: Those logged since the job was created.
        self.own = Measurements()
        self._name = name
        self._token: str | None = None
        self._page: list[Point] = []
        self._job_step_at_news: int | None = None

    def read(self, client: MlflowClient, run_id: str, job: Job) -> None:
        """Blocks. If it raises, nothing has changed."""
        skip = len(self._page) - 1 if len(self._page) > MAX_REPEATED_POINTS else None
        pages = list(client.pages(run_id, self._name, self._token, skip))
        # A point that arrives late shifts those after it, and may itself lie before the token. NaN is compared as text.
        if self._token and repr(pages[0][1][:1]) != repr(self._page[:1]):
            pages = list(client.pages(run_id, self._name))
        self._token, self._page = next((page for page in reversed(pages) if page[1]), (None, []))

        read = [point for _, page in pages for point in page]
        created = math.floor(job.created_at.timestamp() * 1000) / 1000 if job.created_at else 0  # MLflow counts in ms.
        own = _merged(self.own, [point for point in read if point.timestamp >= created])
        if self._job_step_at_news is None:
            self._job_step_at_news = 0  # The first read finds points of any age.
        elif job.progress and own and (not self.own or own[-1].step > self.own[-1].step):
            self._job_step_at_news = job.progress.step
        self.points, self.own = _merged(self.points, read), own

    def is_behind(self, job: Job, now: datetime) -> bool:
        """Whether the job has gone past the metric's next point, as it does when it cannot write to MLflow."""
        recent = self.own[-_PACE_POINTS:]
        if not recent:
            return False
        if job.progress:
            # Also count from the last point's arrival, so that a metric with a steady delay is not taken for stale.
            due_at = max(recent[-1].step, self._job_step_at_news or 0) + _longest_gap([point.step for point in recent])
            return job.progress.step > due_at
        times = [point.timestamp - (job.created_at or now).timestamp() for point in recent]
        return now.timestamp() > recent[-1].timestamp + _GAPS_TO_WAIT * _longest_gap(times) + _SECONDS_TO_WAIT


def _longest_gap(marks: Sequence[float]) -> float:
    """`marks` count from the job's start, which stands in for an earlier mark when there is only one."""
    return max((later - earlier for earlier, later in pairwise(marks)), default=max(marks[0], 1))


def _merged(known: Measurements, read: list[Point]) -> Measurements:
    if not read:
        return known
    untouched = bisect_left(known, min(point.step for point in read), key=lambda point: point.step)
    return Measurements(known[:untouched] + measurements(known[untouched:] + read))
