"""A background loop that runs while anything waits on it, and restarts after an error."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from abc import ABC, abstractmethod

log = logging.getLogger(__name__)

_RESTART_AFTER = 1.0


class PeriodicTask(ABC):
    _task: asyncio.Task[None] | None = None
    _rest: asyncio.Future[None] | None = None
    _next_poll_at = 0.0

    @abstractmethod
    def interval(self) -> float | None:
        """Seconds from one poll to the next, or None when nobody waits."""

    @abstractmethod
    async def poll(self) -> None: ...

    def poll_within(self, seconds: float) -> None:
        """Start the loop if it is not running. Wake it if it sleeps for longer than the new waiter's interval."""
        if self._task is None or self._task.done():
            # An empty context, or Airflow would file the loop's log lines under the trigger that came first.
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())
            self._task.add_done_callback(self._ended)
        elif time.monotonic() + seconds < self._next_poll_at:
            self._next_poll_at = time.monotonic() + seconds
            if self._rest and not self._rest.done():
                self._rest.set_result(None)

    async def _run(self) -> None:
        while (interval := self.interval()) is not None:
            self._next_poll_at = time.monotonic() + interval
            await self.poll()
            await asyncio.sleep(0)
            while (rest := self._next_poll_at - time.monotonic()) > 0:
                self._rest = asyncio.get_running_loop().create_future()
                await asyncio.wait([self._rest], timeout=rest)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("The shared poller died and will restart.", exc_info=error)
        task.get_loop().call_later(_RESTART_AFTER, self._revive)

    def _revive(self) -> None:
        if (interval := self.interval()) is not None:
            self.poll_within(interval)
