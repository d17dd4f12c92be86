"""One identity's job client for async callers: off the event loop, and under AWS's fixed rate limits."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import needs_new_keys
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job, JobKind

T = TypeVar("T")

_RECONNECT_EVERY = 10.0


class PacedClient:
    def __init__(self, connect: Callable[[], AwsClients]) -> None:
        self._connect = connect
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="agentrft-poll")
        self._connected: tuple[AwsClients, JobClient] | None = None
        self._connected_at = 0.0
        self._stale = False
        self._connecting = asyncio.Lock()
        self._next_call: dict[tuple[str, str], float] = defaultdict(float)

    async def clients(self) -> AwsClients:
        return (await self._connection())[0]

    def now(self) -> datetime:
        """The time on SageMaker's clock."""
        return self._connected[1].now() if self._connected else datetime.now(UTC)

    async def describe(self, name: str, kind: JobKind) -> Job:
        return await self._call("describe", kind, lambda client: client.describe(name, kind))

    async def stop(self, name: str, kind: JobKind) -> None:
        await self._call("stop", kind, lambda client: client.stop(name, kind))

    async def list_page(self, kind: JobKind, token: str | None, **filters: Any) -> tuple[list[Job], str | None]:
        return await self._call("list", kind, lambda client: client.list_page(kind, token, **filters))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _call(self, operation: str, kind: JobKind, call: Callable[[JobClient], T]) -> T:
        _, client = await self._connection()
        api = api_of(kind)
        limit = (operation, api.rate_group)
        # Slots are not booked ahead: after a stall, all the booked calls would leave at once.
        while (early := self._next_call[limit] - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(early)
        self._next_call[limit] = time.monotonic() + 1 / api.calls_per_second[operation]
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call, client)
        except Exception as error:
            # Keys that are rotated in the Airflow connection only reach a new session.
            self._stale |= needs_new_keys(error) and time.monotonic() - self._connected_at > _RECONNECT_EVERY
            raise

    async def _connection(self) -> tuple[AwsClients, JobClient]:
        async with self._connecting:
            if self._connected is None or self._stale:
                self._connected = await asyncio.get_running_loop().run_in_executor(self._threads, self._open)
                self._connected_at, self._stale = time.monotonic(), False
            return self._connected

    def _open(self) -> tuple[AwsClients, JobClient]:
        aws = self._connect()
        return aws, JobClient(partial(aws.client, single_try=True))
