"""Keeps Airflow's API server from waiting for a SQLite lock that it holds itself.

A request takes SQLite's one write lock on a thread, and needs the event loop again before it commits. Airflow 3.3
writes its audit log on that loop. If a second request does so meanwhile, each waits for the other until one answers
500. The Trigger button sends such a pair for a paused DAG: one request unpauses it, and one starts the run.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin


class OneWriter:
    """ASGI middleware that lets in one writing request at a time. The others wait without blocking the loop."""

    def __init__(self, app: Callable[[Any, Any, Any], Awaitable[None]]) -> None:
        self._app, self._turn = app, asyncio.Lock()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # The panel's buttons wait for AWS, and commit without going back to the loop.
        if scope.get("method", "GET") in ("GET", "HEAD") or scope["path"].startswith("/agentrft/"):
            await self._app(scope, receive, send)
        else:
            async with self._turn:
                await self._app(scope, receive, send)


class OneWriterPlugin(AirflowPlugin):
    name = "agentrft_one_writer"
    fastapi_root_middlewares = [{"name": "One writer at a time", "middleware": OneWriter}]  # noqa: RUF012
