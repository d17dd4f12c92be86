"""A listing of jobs that keeps its place."""

from __future__ import annotations

import time
from typing import Any

from airflow_agentrft.jobs.job import Job, JobKind
from airflow_agentrft.jobs.polling.paced_client import PacedClient


class Listing:
    """After a page that fails it goes on from that page. Under throttling, a long one would otherwise never end."""

    def __init__(self, client: PacedClient, kind: JobKind, **filters: Any) -> None:
        #: On the monotonic clock.
        self.began = time.monotonic()
        self.pages = 0
        self.done = False
        self._client = client
        self._kind = kind
        self._filters = filters
        self._token: str | None = None

    async def next_page(self) -> list[Job]:
        page, self._token = await self._client.list_page(self._kind, self._token, **self._filters)
        self.pages, self.done = self.pages + 1, not self._token
        return page
