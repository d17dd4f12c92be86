"""Tells the panel, again and again, that a trigger still watches its job and when SageMaker last answered."""

from __future__ import annotations

import asyncio
import time

from airflow_agentrft.jobs.polling.watched_job import WatchedJob
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.runtime.xcom_values import HEARTBEAT_SECONDS

#: Each beat is a write to Airflow's database, so a triggerer with many jobs spaces them out.
MAX_BEATS_PER_SECOND = 5
#: Contact counts as lost after this many polls with no answer, and this many seconds more for slow calls.
_MISSED_POLLS, _SLACK_SECONDS = 3, 10.0


class _Timetable:
    """Shared by all triggers of the process."""

    def __init__(self) -> None:
        self._last_booked = 0.0

    def book(self) -> float:
        """The time of a trigger's next beat, on the monotonic clock."""
        self._last_booked = max(time.monotonic() + HEARTBEAT_SECONDS, self._last_booked + 1 / MAX_BEATS_PER_SECOND)
        return self._last_booked


_timetable = _Timetable()


async def keep_beating(watch: WatchedJob, xcoms: TaskXComs) -> None:
    due = _timetable.book()
    while True:
        await asyncio.sleep(due - time.monotonic())
        due, silence = _timetable.book(), watch.silence
        await asyncio.to_thread(
            xcoms.beat,
            watch.job,
            silence=silence if watch.seen else None,
            next_in=due - time.monotonic(),
            lost_contact=silence > _MISSED_POLLS * watch.interval + _SLACK_SECONDS,
        )
