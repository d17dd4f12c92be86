"""Tells the panel that each job is still watched, and whether SageMaker answers about it.

Each heartbeat is a write to Airflow's database. The panel learns of a dead triggerer from Airflow's own health check,
so a job needs a heartbeat only when its watch begins and when contact is lost or regained. The routine ones in between
cover the rare triggerer that is alive but cannot write XComs.
"""

from __future__ import annotations

import asyncio
import contextvars
import time
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Literal

from airflow_agentrft.jobs.polling.periodic_task import PeriodicTask
from airflow_agentrft.jobs.polling.watched_job import WatchedJob
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.runtime.xcom_values import HEARTBEAT_SECONDS

#: Over all jobs of a triggerer. With 3 jobs each has one every 15 s, and with 1,000 every 83 minutes.
SECONDS_BETWEEN_ROUTINE_BEATS = 5.0
#: An outage makes every job need one at once. Airflow starts triggers at this rate too.
MAX_BEATS_PER_SECOND = 50
CHECK_EVERY = 2.0
#: Contact counts as lost after this many polls with no answer, and this many seconds more for slow calls.
_MISSED_POLLS, _SLACK_SECONDS = 3, 10.0

_Contact = Literal["not yet", "answers", "lost"]


@dataclass(slots=True)
class _Entry:
    xcoms: TaskXComs
    #: When the next heartbeat is due even without a change, on the monotonic clock.
    due: float
    #: What the last heartbeat said. None before the first.
    told: _Contact | None = None
    #: The trigger's. Airflow finds the task that a write belongs to in it.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)


class Heartbeats(PeriodicTask):
    def __init__(self) -> None:
        self._entries: dict[WatchedJob, _Entry] = {}

    def add(self, watch: WatchedJob, xcoms: TaskXComs) -> None:
        self._entries[watch] = _Entry(xcoms, time.monotonic() + HEARTBEAT_SECONDS)
        self.poll_within(CHECK_EVERY)

    def remove(self, watch: WatchedJob) -> None:
        self._entries.pop(watch, None)

    def interval(self) -> float | None:
        return CHECK_EVERY if self._entries else None

    async def poll(self) -> None:
        for watch in [watch for watch in self._entries if self._needs_beat(watch)]:
            if self._needs_beat(watch):  # Its trigger may have ended, or contact returned, during the earlier writes.
                await asyncio.gather(self._beat(watch), asyncio.sleep(1 / MAX_BEATS_PER_SECOND))

    def _needs_beat(self, watch: WatchedJob) -> bool:
        entry = self._entries.get(watch)
        return entry is not None and (time.monotonic() >= entry.due or entry.told not in {None, _contact(watch)})

    async def _beat(self, watch: WatchedJob) -> None:
        if (entry := self._entries.get(watch)) is None:
            return
        entry.told = contact = _contact(watch)
        next_in = max(HEARTBEAT_SECONDS, len(self._entries) * SECONDS_BETWEEN_ROUTINE_BEATS)
        silence = watch.silence if watch.heard else None
        write = partial(entry.xcoms.beat, watch.job, silence=silence, next_in=next_in, lost_contact=contact == "lost")
        written = await asyncio.to_thread(entry.context.run, write)
        entry.due = time.monotonic() + (next_in if written else HEARTBEAT_SECONDS)


@lru_cache(maxsize=1)
def heartbeats_of(loop: asyncio.AbstractEventLoop) -> Heartbeats:
    """A triggerer has one loop, and all of its triggers share this."""
    return Heartbeats()


def _contact(watch: WatchedJob) -> _Contact:
    if watch.silence > _MISSED_POLLS * watch.interval + _SLACK_SECONDS:
        return "lost"
    return "answers" if watch.heard else "not yet"
