"""The log of calls, injected faults and AWS's request rates."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from airflow_agentrft.local.service.http.wire import Json

FaultKind = Literal[
    "throttle",
    "server_error",
    "unavailable",
    "drop",
    "expired_token",
    "invalid_key",
    "access_denied",
    "malformed",
    "lost_reply",
]


@dataclass(slots=True)
class Call:
    """One request to the service, with its `time`, `service`, `operation`, `access_key`, `region` and `params`.

    `code` is "OK", an error code, or a fault's name. `time` ignores `clock_skew`.
    """

    time: float
    service: str
    operation: str
    access_key: str
    region: str
    params: Json
    code: str = ""

    @property
    def job_name(self) -> str:
        name = self.params.get("TrainingJobName") or self.params.get("JobName")
        return name if isinstance(name, str) else ""


@dataclass(eq=False)
class Fault:
    """An injected fault or a callback. `hits` counts the calls that it has affected."""

    action: FaultKind | Callable[[Call], object]
    operation: str = "*"
    service: str | None = None
    job: str | None = None
    access_key: str | None = None
    times: int | None = None
    until: float = float("inf")
    hits: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @property
    def services(self) -> str:
        # A bare wildcard means SageMaker, so that an outage does not also take away the test's own S3.
        return self.service or ("sagemaker" if "*" in self.operation else "*")

    def clear(self) -> None:
        """End the fault, or remove the callback."""
        self.until = 0

    def claims(self, call: Call) -> bool:
        if not (fnmatchcase(call.operation, self.operation) and fnmatchcase(call.service, self.services)):
            return False
        if (self.job and self.job not in call.job_name) or self.access_key not in (None, call.access_key):
            return False
        with self._lock:
            if time.monotonic() >= self.until or self.hits == self.times:
                return False
            self.hits += 1
            return True


class RateLimiter:
    """Guess: each rate is a token bucket that holds one second's worth of calls."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[str, str], tuple[float, float]] = {}
        self._lock = threading.Lock()

    def allows(self, call: Call, rate: float) -> bool:
        with self._lock:
            now = time.monotonic()
            tokens, then = self._buckets.get((call.region, call.operation), (rate, now))
            tokens = min(rate, tokens + (now - then) * rate)
            self._buckets[call.region, call.operation] = (tokens - 1 if tokens >= 1 else tokens, now)
            return tokens >= 1
