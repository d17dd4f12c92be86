"""The log of calls, injected faults and AWS's request rates."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.protocols import AWS_JSON
from airflow_agentrft.local.service.http.wire import Json, Response
from airflow_agentrft.local.service.storage import ACCOUNT

#: These answer in XML, and their error codes do not end in `Exception`.
XML_SERVICES = ("s3", "sts", "iam")
_UNAVAILABLE = b"<html><body><h1>503 Service Unavailable</h1></body></html>"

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


def faulty_reply(fault: str | None, call: Call) -> Response | None:
    """What the caller gets in place of an answer: a broken reply, none at all, or an `ApiError`."""
    if fault == "drop":
        return None
    if fault == "unavailable":
        return Response(503, _UNAVAILABLE, {"Content-Type": "text/html"})
    if fault == "malformed":
        return Response(200, b'{"cut short', {"Content-Type": AWS_JSON})
    xml = call.service in XML_SERVICES
    suffix, refused = ("", 403) if xml or call.service == "mlflow" else ("Exception", 400)
    if fault == "throttle":
        own_codes = {"s3": ("SlowDown", 503), "mlflow": ("REQUEST_LIMIT_EXCEEDED", 429)}
        code, status = own_codes.get(call.service, (f"Throttling{suffix}", 400))
        raise ApiError(code, "Rate exceeded", status)
    if fault == "expired_token":
        raise ApiError(f"ExpiredToken{suffix}", "The security token included in the request is expired", refused)
    if fault == "invalid_key":
        usual = "InvalidClientTokenId" if xml else "UnrecognizedClientException"
        code = "InvalidAccessKeyId" if call.service == "s3" else usual
        raise ApiError(code, "The security token included in the request is invalid.", refused)
    if fault == "access_denied":
        user = f"arn:aws:iam::{ACCOUNT}:user/local"
        message = f"User: {user} is not authorized to perform: {call.service}:{call.operation}"
        raise ApiError(f"AccessDenied{suffix}", message, refused)
    raise ApiError("InternalError" if call.service == "s3" else "InternalFailure", "An internal error occurred", 500)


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
