"""Gathers what a running job has done so far: for stop conditions, and as curves to show."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TypeVar

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.results.metric_follower import MetricFollower
from airflow_agentrft.jobs.results.metrics import MetricsUnavailableError, MlflowClient, headline
from airflow_agentrft.stopping import History, Point, StopCondition, existing_files
from airflow_agentrft.stopping.conditions import judgeable_part
from airflow_agentrft.stopping.history import Peers

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_CURVE_POINTS = 200
#: From this step on, warn of a watched metric that was never logged. AgentRFT first validates at step ten by default.
_OVERDUE_AT_STEP = 12
#: A read that has taken this many seconds counts as an outage.
_HUNG_AFTER = 30.0

Curves = dict[str, list[list[float]]]


def mlflow_run_of(aws: AwsClients, job: Job) -> tuple[MlflowClient, str] | None:
    """A reader and the job's run id, once the job has a run in MLflow."""
    if not job.mlflow or not job.mlflow.resource_arn or not job.mlflow.run_id:
        return None
    return MlflowClient.of(aws, job.mlflow.resource_arn), job.mlflow.run_id


def thinned(histories: Mapping[str, Sequence[Point]]) -> Curves:
    """At most `MAX_CURVE_POINTS` evenly spaced `[step, value]` pairs of each metric, the last point included."""
    curves = {}
    for name, points in histories.items():
        finite = [[point.step, point.value] for point in points if math.isfinite(point.value)]
        if finite:
            curves[name] = evenly_spaced(finite)
    return curves


def not_finite_steps(histories: Mapping[str, Sequence[Point]]) -> dict[str, list[int]]:
    """The steps at which each metric was NaN or infinite, which JSON cannot hold. Thinned likewise."""
    steps = {
        name: [each.step for each in points if not math.isfinite(each.value)] for name, points in histories.items()
    }
    return {name: evenly_spaced(found) for name, found in steps.items() if found}


def evenly_spaced(items: list[T]) -> list[T]:
    return items[:: -math.ceil(len(items) / MAX_CURVE_POINTS)][::-1]


class HistoryReader:
    """Follows one job. Its methods block, and `reason_to_stop` may be called while another thread is in `read`.

    When MLflow cannot be read, the curves keep the points that were read last, but no stop condition sees them.
    """

    def __init__(
        self, condition: StopCondition | None = None, refresh_every: float = 0, also: frozenset[str] = frozenset()
    ) -> None:
        """`also` names metrics that are read as often as the condition's, for `own_points`."""
        self.condition = condition
        self.headlines: dict[str, list[Point]] = {}
        #: Why the last read failed. None if it did not.
        self.outage: str | None = None
        self._needed = condition.metrics if condition else frozenset()
        self._refresh_every = refresh_every
        self._refresh_at = 0.0
        self._followers = {name: MetricFollower(name) for name in self._needed}
        self._others = {name: MetricFollower(name) for name in also}
        self._needed_are_read = False
        self._reading_since: float | None = None
        self._warned_of_absence = False
        self._warned_of_lag: set[str] = set()

    @property
    def is_stale(self) -> bool:
        """Whether the last read failed, or the present one hangs."""
        since = self._reading_since
        return self.outage is not None or (since is not None and time.monotonic() - since > _HUNG_AFTER)

    def read(self, aws: AwsClients, job: Job) -> None:
        self._needed_are_read, self._reading_since = False, time.monotonic()
        try:
            source = mlflow_run_of(aws, job)
            if source:
                for name in self._needed:
                    self._followers[name].read(*source, job)
                for follower in self._others.values():
                    follower.read(*source, job)
            self._needed_are_read = True
            if source and time.monotonic() >= self._refresh_at:
                self._read_headlines(*source, job)
        except (MetricsUnavailableError, InvalidInputError) as error:
            if not self.outage:
                log.warning("%s The job is not affected.", error)
            self.outage = str(error)
        else:
            self.outage = None
        finally:
            self._reading_since = None

    def own_points(self, name: str) -> list[Point]:
        """As last read, however long ago."""
        return self._others[name].own if name in self._others else []

    def reason_to_stop(
        self, aws: AwsClients, job: Job, now: datetime, *, just_read: bool = True, peers: Peers | None = None
    ) -> str | None:
        """Why the job should stop, going only by what is current and its own."""
        stale = self._lagging(job, now) if just_read and self._needed_are_read else self._needed
        condition = self.condition and judgeable_part(self.condition, stale)
        if condition is None:
            return None
        history = History(
            elapsed=(now - (job.created_at or now)).total_seconds(),
            metrics={name: self._followers[name].own for name in self._needed - stale},
            step=self._step(job),
            tokens=job.billed_tokens,
            files=existing_files(condition.files, lambda: aws.client("s3")),
            peers=peers or {},
        )
        return condition.reason(history)

    def _read_headlines(self, client: MlflowClient, run_id: str, job: Job) -> None:
        logged = client.latest(run_id)
        names = [*headline(logged), *sorted(self._needed)]
        self._followers = {name: self._followers.get(name) or MetricFollower(name) for name in names}
        for name in self._followers.keys() - self._needed:
            self._followers[name].read(client, run_id, job)
        self.headlines = {name: follower.points for name, follower in self._followers.items()}
        self._refresh_at = time.monotonic() + self._refresh_every
        self._warn_of_absent_metrics(job, logged)

    def _lagging(self, job: Job, now: datetime) -> frozenset[str]:
        lagging = frozenset(name for name in self._needed if self._followers[name].is_behind(job, now))
        for name in sorted(lagging - self._warned_of_lag):
            log.warning(
                "%s has fallen behind job %s. stop_when ignores the metric until it catches up.", name, job.name
            )
        self._warned_of_lag |= lagging
        return lagging

    def _step(self, job: Job) -> int | None:
        if job.progress:
            return job.progress.step
        return max((follower.own[-1].step for follower in self._followers.values() if follower.own), default=None)

    def _warn_of_absent_metrics(self, job: Job, logged: Iterable[str]) -> None:
        absent = sorted(self._needed.difference(logged))
        if absent and not self._warned_of_absence and (job.finished or (self._step(job) or 0) >= _OVERDUE_AT_STEP):
            self._warned_of_absence = True
            log.warning(
                "stop_when reads %s, which job %s has not logged. It logs: %s.",
                ", ".join(absent),
                job.name,
                ", ".join(sorted(logged)) or "nothing",
            )
