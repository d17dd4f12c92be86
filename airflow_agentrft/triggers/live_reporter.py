"""A trigger's slow chores: reading metrics, updating the panel, and checking `stop_when` and the cost cap."""

from __future__ import annotations

import asyncio
import logging
import time
from functools import partial
from typing import Any

from airflow_agentrft import stopping
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.cost.caps import CapGuard
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.polling.shared_poller import SharedPoller
from airflow_agentrft.jobs.polling.watched_job import WatchedJob
from airflow_agentrft.jobs.results.history import HistoryReader
from airflow_agentrft.rendered import digest
from airflow_agentrft.runtime.cost import run_budget
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.stopping.conditions import STEP_TOKENS
from airflow_agentrft.stopping.history import Peers
from airflow_agentrft.triggers.heartbeats import heartbeats_of
from airflow_agentrft.triggers.peers import read_peers

log = logging.getLogger(__name__)

_POLLS_BETWEEN_CURVES = 3
_POLLS_BETWEEN_LOOKS_WITHOUT_PROGRESS = 6


class LiveReporter:
    """Works in a task of its own, so that a slow MLflow delays neither the news of an end nor a `Timeout`."""

    __slots__ = (
        "_accepted",
        "_aws",
        "_guard",
        "_heartbeats",
        "_history",
        "_peers_due",
        "_poller",
        "_reading",
        "_reason",
        "_reporting",
        "_shown",
        "_stop_when",
        "_trouble",
        "_watch",
        "_xcoms",
    )

    def __init__(
        self,
        poller: SharedPoller,
        watch: WatchedJob,
        xcoms: TaskXComs | None,
        aws: dict[str, Any],
        stop_when: dict[str, Any] | None,
        cap: dict[str, Any] | None = None,
    ) -> None:
        self._poller = poller
        self._watch = watch
        self._xcoms = xcoms
        self._aws = aws
        self._stop_when = stop_when
        self._guard = CapGuard.from_json(cap) if cap else None
        self._history: HistoryReader | None = None
        self._heartbeats = heartbeats_of(asyncio.get_running_loop())
        self._reporting: asyncio.Task[None] | None = None
        self._reading: asyncio.Task[None] | None = None
        self._reason: str | None = None
        self._accepted = False
        self._peers_due = 0.0
        self._shown: str | None = None
        self._trouble: str | None = None

    def __enter__(self) -> LiveReporter:
        if self._xcoms:
            self._heartbeats.add(self._watch, self._xcoms)
        return self

    def __exit__(self, *exception: object) -> None:
        self._heartbeats.remove(self._watch)
        for task in filter(None, (self._reporting, self._reading)):
            task.cancel()

    @property
    def interval(self) -> float | None:
        """How soon to look again if the job's snapshot does not change."""
        job = self._watch.job
        if self._may_stop or self._reporting or self._reading:
            return self._watch.interval
        behind = not job.progress or self._last_curve_step() < job.progress.step or self._curves_are_stale()
        if job.mlflow and job.mlflow.run_id and behind:
            return self._watch.interval * _POLLS_BETWEEN_LOOKS_WITHOUT_PROGRESS
        return None

    @property
    def _may_stop(self) -> bool:
        return bool(self._stop_when or self._guard)

    def look(self) -> None:
        if self._reporting and self._reporting.done():
            self._reporting = None
            if not self._may_stop and not self._reading and self._shown == self._state():
                return
        if self._xcoms and self._watch.detailed and not self._watch.settled and not self._reporting:
            self._reporting = asyncio.create_task(self._report(self._xcoms))

    async def _report(self, xcoms: TaskXComs) -> None:
        try:
            history = self._history or await self._resume(xcoms)
            aws = await self._poller.client.clients()
            job = self._watch.job
            just_read = await self._read_metrics(history, aws, job)
            if self._shown != (state := self._state()):
                self._shown = state
                await asyncio.to_thread(
                    xcoms.show, self._watch.job, self._aws, history=history, stop_reason=self._reason
                )
            if self._may_stop and _is_worth_stopping(self._watch.job):
                now, peers = self._poller.client.now(), await self._read_peers(xcoms, history)
                judge = partial(history.reason_to_stop, aws, job, now, just_read=just_read, peers=peers)
                waits_on = "s3" if history.condition and history.condition.files else ""
                reason = self._reason or await self._over_cap(xcoms, history)
                if reason := reason or await self._poller.run_in_thread(judge, waits_on):
                    await self._stop(xcoms, job, reason)
        except Exception as error:
            if repr(error) != self._trouble:
                log.warning("Could not check on job %s, which goes on.", self._watch.job.name, exc_info=True)
            self._trouble = repr(error)

    async def _read_peers(self, xcoms: TaskXComs, history: HistoryReader) -> Peers:
        """Empty between two reads, so that no trial is judged by what was true a while ago."""
        if not (history.condition and history.condition._reads_peers) or time.monotonic() < self._peers_due:
            return {}
        self._peers_due = time.monotonic() + self._watch.interval * _POLLS_BETWEEN_CURVES
        return await asyncio.to_thread(read_peers, xcoms)

    async def _over_cap(self, xcoms: TaskXComs, history: HistoryReader) -> str | None:
        if (guard := self._guard) is None:
            return None
        job, now, logged = self._watch.job, self._poller.client.now(), history.own_points(STEP_TOKENS)
        if guard.has_room(job, now, logged):
            return None

        def ask_for_more() -> str | None:
            budget = run_budget(CustomizationHook(**self._aws), xcoms.task)
            return guard.stop_reason(job, now, logged, budget)

        return await self._poller.run_in_thread(ask_for_more, "budget")

    async def _read_metrics(self, history: HistoryReader, aws: AwsClients, job: Job) -> bool:
        """Whether a read has just ended. One that takes longer than a poll goes on, and the report does without it."""
        if self._reading is None:
            server = (job.mlflow and job.mlflow.run_id and job.mlflow.resource_arn) or ""
            self._reading = asyncio.create_task(self._poller.run_in_thread(partial(history.read, aws, job), server))
            await asyncio.wait([self._reading], timeout=self._watch.interval)
        if not self._reading.done():
            return False
        reading, self._reading = self._reading, None
        await reading
        return True

    async def _resume(self, xcoms: TaskXComs) -> HistoryReader:
        condition = None
        if self._stop_when:
            try:
                condition = await asyncio.to_thread(stopping.from_json, self._stop_when)
            except Exception as error:
                if not self._guard:
                    raise
                log.warning("Only the cost cap can stop job %s, and not stop_when. %s", self._watch.job.name, error)
        if self._may_stop:
            # The triggerer may have gone down between noting a stop and making it.
            self._reason = await asyncio.to_thread(xcoms.stop_reason, self._watch.job)
        also = self._guard.metrics if self._guard else frozenset()
        self._history = HistoryReader(condition, self._watch.interval * _POLLS_BETWEEN_CURVES, also)
        return self._history

    async def _stop(self, xcoms: TaskXComs, job: Job, reason: str) -> None:
        if not self._reason:
            # Noted first: a stop without a note would pass for someone else's, and fail the task.
            await asyncio.to_thread(xcoms.request_stop, job, reason)
            self._reason = reason
            log.info("Stopping job %s: %s", job.name, reason)
        await self._poller.stop(job, self._watch.outage_limit)
        self._watch.urgent = True
        if not self._accepted:
            self._accepted = await asyncio.to_thread(xcoms.note_accepted_stop, job, self._reason)

    def _last_curve_step(self) -> int:
        """It trails the job's when MLflow is late or away, or was read only a moment before."""
        curves = self._history.headlines.values() if self._history else ()
        return max((points[-1].step for points in curves if points), default=0)

    def _curves_are_stale(self) -> bool:
        return self._history is not None and self._history.is_stale

    def _state(self) -> str:
        lengths = [len(points) for points in self._history.headlines.values()] if self._history else []
        return digest([self._watch.job, lengths, self._curves_are_stale(), self._reason])


def _is_worth_stopping(job: Job) -> bool:
    """A job that is saving its model has spent its money, and a stop could only lose the model."""
    trained = job.progress is not None and job.progress.fraction == 1
    return job.status == "InProgress" and job.secondary_status != "Uploading" and not trained
