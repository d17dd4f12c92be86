"""The shared poller: one for each event loop and AWS identity, however many jobs are watched."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import TypeVar

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import is_invalid_key, is_transient
from airflow_agentrft.errors import JobNotFoundError
from airflow_agentrft.jobs.job import Job, JobKind
from airflow_agentrft.jobs.polling.create_queue import CreateQueue
from airflow_agentrft.jobs.polling.paced_client import PacedClient
from airflow_agentrft.jobs.polling.status_poller import StatusPoller

log = logging.getLogger(__name__)
T = TypeVar("T")

#: An idle poller stays this long, so that the next task finds its client and its queue.
_LINGER = 120.0
_STOP_AGAIN_AFTER = 3.0


class SharedPoller:
    def __init__(self, connect: Callable[[], AwsClients]) -> None:
        self.client = PacedClient(connect)
        #: One is made when a job of its kind first needs it.
        self.status_poller = cache(partial(StatusPoller, self.client))
        self._create_queues: dict[tuple[JobKind, str | None], CreateQueue] = {}
        self.users = 0
        self.closing: asyncio.TimerHandle | None = None
        self._side_threads: dict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(4, thread_name_prefix="agentrft-side")
        )
        self._stops: dict[str, asyncio.Task[None]] = {}

    def create_queue(self, kind: JobKind, quota: str | None) -> CreateQueue:
        """One for each quota, so that a task which waits for a full one holds up no task that needs another."""
        return self._create_queues.setdefault((kind, quota), CreateQueue(self.client, kind))

    async def run_in_thread(self, call: Callable[[], T], waits_on: str = "") -> T:
        """Run slow work, such as reading MLflow, on threads that polling does not depend on.

        :param waits_on: The server that the call may hang on. Each has its own threads, so it can hold up no other.
        """
        return await asyncio.get_running_loop().run_in_executor(
            self._side_threads[waits_on], contextvars.copy_context().run, call
        )

    async def stop(self, job: Job, retry_seconds: float) -> None:
        """The attempt outlives its caller: Airflow gives a killed trigger 30 s, and AWS allows one stop a second."""
        if job.arn not in self._stops:
            self._stops[job.arn] = asyncio.create_task(self._keep_stopping(job, time.monotonic() + retry_seconds))
            self._stops[job.arn].add_done_callback(lambda _: self._stops.pop(job.arn))
        await asyncio.shield(self._stops[job.arn])

    async def _keep_stopping(self, job: Job, until: float) -> None:
        while True:
            try:
                return await self.client.stop(job.name, job.kind)
            except JobNotFoundError:
                return None
            except Exception as error:
                # The client reconnects after an invalid key, and may find a rotated one in the connection.
                if not (is_transient(error) or is_invalid_key(error)) or time.monotonic() > until:
                    log.error("Could not stop job %s, which may still be running: %r", job.name, error)
                    raise
            await asyncio.sleep(_STOP_AGAIN_AFTER)

    @property
    def idle(self) -> bool:
        return not self.users and not self._stops

    def close(self) -> None:
        self.client.close()
        for threads in self._side_threads.values():
            threads.shutdown(wait=False, cancel_futures=True)


_pollers: dict[tuple[asyncio.AbstractEventLoop, Hashable], SharedPoller] = {}


@contextmanager
def shared_poller(identity: Hashable, connect: Callable[[], AwsClients]) -> Iterator[SharedPoller]:
    """The running loop's poller for `identity`. `connect` is called off the loop, and only by a new poller."""
    loop = asyncio.get_running_loop()
    key = (loop, identity)
    if key not in _pollers:
        for dead in [other for other in _pollers if other[0].is_closed()]:
            _pollers.pop(dead).close()
        _pollers[key] = SharedPoller(connect)
    poller = _pollers[key]

    def close_if_idle() -> None:
        if poller.idle:
            _pollers.pop(key).close()
        else:
            poller.closing = loop.call_later(_LINGER, close_if_idle)

    if poller.closing:
        poller.closing.cancel()
    poller.users += 1
    try:
        yield poller
    finally:
        poller.users -= 1
        if not poller.users and not loop.is_closed():
            poller.closing = loop.call_later(_LINGER, close_if_idle)
