"""Reads AWS for the pages, in the background, and keeps each answer for a moment. A slow AWS holds up no page."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Generic, TypeVar

from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.serving import inventory
from airflow_agentrft.serving.inventory import Deployment
from airflow_agentrft.ui.actions import SHORT_TIMEOUTS, describe_error

T = TypeVar("T")

#: How long a page waits for AWS. After that it shows what it has, and refreshes until the answer is there.
PATIENCE_SECONDS = 0.7
FRESH_SECONDS = 20.0
_RETRY_SECONDS = 5.0
_MAX_KEPT = 512


@dataclass(frozen=True)
class Reading(Generic[T]):
    #: The last answer, and when it was asked for. Both are None if there has been none.
    value: T | None = None
    at: datetime | None = None
    #: Why the latest attempt failed. `value` is then that of an earlier one.
    error: str | None = None
    #: AWS is being read now.
    pending: bool = False

    @staticmethod
    def together(readings: Sequence[Reading[Any]]) -> Reading[Any]:
        """How several stand: as old as the oldest, with each one's error. It has no value."""
        errors = " ".join(dict.fromkeys(each.error for each in readings if each.error))
        oldest = min((each.at for each in readings if each.at), default=None)
        return Reading(None, oldest, errors or None, any(each.pending for each in readings))


class Reader(Generic[T]):
    """One question to AWS, which all the requests of this process share."""

    def __init__(self) -> None:
        self._reading: Reading[T] = Reading()
        self._idle = threading.Event()
        self._idle.set()
        self._ended_at = -math.inf

    def wait(self, deadline: float | None = None) -> Reading[T]:
        """:param deadline: From `patience()`, for a page that waits for several readers."""
        pending = not self._idle.wait((deadline or patience()) - time.monotonic())
        return replace(self._reading, pending=pending)

    def start_if_due(self, ask: Callable[[], T], fresh_seconds: float) -> None:
        pause = min(fresh_seconds, _RETRY_SECONDS) if self._reading.error else fresh_seconds
        if self._idle.is_set() and time.monotonic() >= self._ended_at + pause:
            self._idle.clear()
            threading.Thread(target=self._read, args=(ask,), name="agentrft-read", daemon=True).start()

    def _read(self, ask: Callable[[], T]) -> None:
        asked_at = datetime.now(UTC)
        try:
            self._reading = Reading(ask(), asked_at)
        except Exception as error:
            self._reading = replace(self._reading, error=describe_error(error))
        self._ended_at = time.monotonic()
        self._idle.set()


@dataclass(frozen=True)
class Account:
    """An Airflow connection and a region."""

    aws_conn_id: str | None
    region: str

    def hook(self, *, patient: bool = False) -> CustomizationHook:
        """Not with a task's `verify` or `botocore_config`, whose proxy would get the API server's signed requests."""
        config = None if patient else SHORT_TIMEOUTS
        return CustomizationHook.from_settings(
            {"aws_conn_id": self.aws_conn_id, "region_name": self.region, "botocore_config": config}
        )

    def read(self, ask: Callable[..., T], *arguments: Hashable, fresh_seconds: float = FRESH_SECONDS) -> Reader[T]:
        """Starts `ask(hook, *arguments)`, unless its answer is fresh or on its way. It does not wait."""
        key = (self, ask, arguments)
        with _lock:
            reader = _readers.pop(key, None) or Reader()
            _readers[key] = reader  # The most recently used comes last.
            if len(_readers) > _MAX_KEPT:
                del _readers[next(iter(_readers))]
            reader.start_if_due(lambda: ask(_shared_hook(self, time.monotonic() // 60), *arguments), fresh_seconds)
        return reader

    def deployments(self, fresh_seconds: float = FRESH_SECONDS) -> Reader[list[Deployment]]:
        return self.read(_deployments, fresh_seconds=fresh_seconds)


_readers: dict[Hashable, Reader[Any]] = {}
_lock = threading.Lock()


def patience(extra_seconds: float = 0) -> float:
    """The moment until which a page that starts now waits."""
    return time.monotonic() + PATIENCE_SECONDS + extra_seconds


def forget() -> None:
    """After a change, so that no page of this process shows the state before it."""
    with _lock:
        _readers.clear()
    _shared_hook.cache_clear()


@lru_cache(maxsize=32)
def _shared_hook(account: Account, minute: float) -> CustomizationHook:
    """Making a client takes longer than a call. `minute` lets an edited connection take effect."""
    return account.hook()


def _deployments(hook: CustomizationHook) -> list[Deployment]:
    return list(inventory.deployments(hook.aws))
