"""Lets the tasks that want to create a job under one quota through one at a time.

That keeps them under AWS's limit of one create a second, and wakes one task, not all, when a quota slot comes free.
The queue only paces: a task let through at the wrong moment is refused by SageMaker and comes back.
"""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from airflow_agentrft.errors import JobNotFoundError
from airflow_agentrft.jobs.job import JobKind
from airflow_agentrft.jobs.polling.listing import Listing
from airflow_agentrft.jobs.polling.paced_client import PacedClient
from airflow_agentrft.jobs.polling.periodic_task import PeriodicTask
from airflow_agentrft.jobs.polling.status_poller import OVERLAP

log = logging.getLogger(__name__)

_SPACING = 1.1
#: How long a task may take from its release to its create call before the next one is let through anyway.
_TURN = 45.0
#: While no job is seen to end, one task tries again every so many polls: the quota may have been raised.
_POLLS_BETWEEN_PROBES = 24


@dataclass(eq=False)
class _Waiter:
    name: str
    since: float
    interval: float
    turn: asyncio.Future[None] = field(default_factory=lambda: asyncio.get_running_loop().create_future())


class CreateQueue(PeriodicTask):
    def __init__(self, client: PacedClient, kind: JobKind) -> None:
        self._client = client
        self._kind = kind
        self._waiters: list[_Waiter] = []
        self._released: str | None = None
        self._released_at = 0.0
        self._refused_at: float | None = None
        self._listed_at = 0.0
        self._finished: dict[str, datetime] = {}

    async def wait(self, name: str, *, since: float, refused: bool, interval: float, timeout: float) -> bool:  # noqa: ASYNC109
        """Whether the turn came within `timeout`. Whoever has waited longest, by `since`, goes first."""
        if name == self._released:
            self._released = None
        if refused:
            self._refused_at = time.monotonic()
        waiter = _Waiter(name, since, interval)
        self._waiters.append(waiter)
        self.poll_within(_SPACING)
        try:
            await asyncio.wait([waiter.turn], timeout=timeout)
        finally:
            self._waiters.remove(waiter)
        return waiter.turn.done()

    def interval(self) -> float | None:
        polls = min((waiter.interval for waiter in self._waiters), default=None)
        return polls if polls is None or self._refused_at else _SPACING

    async def poll(self) -> None:
        if self._released and not await self._turn_is_over(self._released):
            return
        if self._refused_at and not await self._slot_may_be_free(self._refused_at):
            return
        waiting = [waiter for waiter in self._waiters if not waiter.turn.done()]
        if waiting:
            first = min(waiting, key=lambda waiter: waiter.since)
            self._refused_at, self._released, self._released_at = None, first.name, time.monotonic()
            first.turn.set_result(None)

    async def _turn_is_over(self, name: str) -> bool:
        if time.monotonic() - self._released_at < _TURN:
            try:
                await self._client.describe(name, self._kind)
            except JobNotFoundError:
                return False
            except Exception as error:
                log.debug("Could not tell whether %s exists yet: %r", name, error)
                return False
            await asyncio.sleep(_SPACING)
        self._released = None
        return True

    async def _slot_may_be_free(self, refused_at: float) -> bool:
        now = time.monotonic()
        if now - refused_at > _POLLS_BETWEEN_PROBES * (self.interval() or 0):
            return True
        after = self._client.now() - timedelta(seconds=now - max(self._listed_at, refused_at)) - OVERLAP
        known = set(self._finished)
        listing = Listing(self._client, self._kind, modified_after=after)
        try:
            while not listing.done:
                page = await listing.next_page()
                self._finished |= {job.name: job.modified_at or self._client.now() for job in page if job.finished}
        except Exception as error:
            log.debug("Could not list %s jobs: %r", self._kind, error)
            return bool(self._finished.keys() - known)
        self._listed_at = now
        news = self._finished.keys() - known
        self._finished = {name: moment for name, moment in self._finished.items() if moment >= after - OVERLAP}
        return bool(news)
