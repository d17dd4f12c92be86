"""Reads a job's metrics from SageMaker's managed MLflow, and lays them out for a log.

This speaks MLflow's REST API itself. The mlflow package is heavy for a triggerer, and its SageMaker plugin takes the
app and the signer from process-wide state, so two tasks that use different apps could read each other's.
"""

import hashlib
import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import AgentRFTError, InvalidInputError
from airflow_agentrft.stopping import Point, measurements

TIMEOUT = (5, 20)  # seconds to connect, and to wait for data
PAGE_SIZE = 10_000
MAX_COLUMNS = 6

# In order of importance. A run may log dozens of names that match one pattern, so each pattern picks at most one.
_HEADLINES = [
    r"(rollout|eval)/reward/mean|critic/rewards/mean|(train/)?reward",
    r"(train(ing)?[/_])?(total_)?loss",
    r"val/reward/mean|val-core/.*|best_score_on_valset",
    r"(val(idation)?|eval)[/_]loss",
    r"(rollout|eval)/turns/mean",
    r"training/total_tokens",
    r"training/num_trajectories",
    r"eval/reward/pass_at_1",
    r"(train/)?rewards/(margins|accuracies)",
    r"(train/)?mean_token_accuracy",
    r"actor/pg_loss",
    r"response_length/mean",
    r"val_program_average",
    r"total_metric_calls",
]


class MetricsUnavailableError(AgentRFTError):
    """MLflow could not be read. This says nothing about the job."""


@dataclass(frozen=True)
class _Resource:
    arn: str
    region: str
    is_app: bool
    name: str

    @classmethod
    def parse(cls, arn: str) -> "_Resource":
        parsed = parse_arn(arn, "mlflow app", "mlflow server")
        if parsed is None or not parsed.region:
            raise InvalidInputError(
                f"{arn!r} is not the ARN of an MLflow app or tracking server. "
                "It should look like arn:aws:sagemaker:us-west-2:123456789012:mlflow-app/app-ABC123."
            )
        return cls(arn, parsed.region, parsed.is_a("mlflow app"), parsed.path[1])

    @property
    def endpoint(self) -> str:
        host = f"mlflow.sagemaker.{self.region}.app" if self.is_app else f"{self.region}.experiments.sagemaker"
        return os.environ.get("SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT", "").rstrip("/") or f"https://{host}.aws"


@lru_cache(maxsize=16)
def _connections(
    verify: bool | str, proxies: frozenset[tuple[str, str]], proxies_config: frozenset[tuple[str, Any]]
) -> Any:
    # Each request is signed on its own, so clients with different credentials can share one pool of connections.
    from botocore.httpsession import URLLib3Session

    return URLLib3Session(
        verify=verify,
        proxies=dict(proxies),
        proxies_config=dict(proxies_config),
        timeout=TIMEOUT,
        max_pool_connections=16,
    )


def _value(metric: Mapping[str, Any]) -> float:
    value = float(metric.get("value", 0))
    # MLflow's database stores infinity as the largest float.
    return math.copysign(math.inf, value) if abs(value) == sys.float_info.max else value


def _point(metric: Mapping[str, Any]) -> Point:
    return Point(int(metric.get("step", 0)), _value(metric), int(metric.get("timestamp", 0)) / 1000)


class MlflowClient:
    """Reads runs of one MLflow app or tracking server with one session's credentials. Its methods block."""

    def __init__(
        self, boto_session: Any, resource_arn: str, *, verify: bool | str | None = None, config: Any = None
    ) -> None:
        self._session = boto_session
        self._proxies = config and config.proxies
        self._proxies_config = (config and config.proxies_config) or {}
        self._resource = _Resource.parse(resource_arn)
        bundle = os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE")
        self._verify = (bundle or True) if verify is None else verify

    @classmethod
    def of(cls, aws: AwsClients, resource_arn: str) -> "MlflowClient":
        """With the keys, the certificates and the proxy that the connection's boto3 clients use."""
        return cls(aws.session, resource_arn, verify=aws.verify, config=aws.config)

    def latest(self, run_id: str) -> dict[str, float]:
        """The last value of every metric that the run has logged."""
        with self._outages(f"read run {run_id}"):
            run = self._send("runs/get", None, {"run_uuid": run_id, "run_id": run_id})["run"]
            return {metric["key"]: _value(metric) for metric in run.get("data", {}).get("metrics", [])}

    def history(self, run_id: str, names: Iterable[str]) -> dict[str, list[Point]]:
        """Each metric's points, one a step and in step order. A metric that was never logged has none."""
        return {name: measurements(point for _, page in self.pages(run_id, name) for point in page) for name in names}

    def call(self, route: str, body: Mapping[str, Any] | None = None, *, version: int = 2, **query: str) -> Any:
        """Any route of MLflow's REST API, such as `runs/search`: a POST of `body`, or else a GET."""
        with self._outages(f"call {route}"):
            return self._send(route, body, query, version)

    def pages(
        self, run_id: str, name: str, token: str | None = None, first_size: int | None = None
    ) -> Iterator[tuple[str | None, list[Point]]]:
        """A metric's points as they were logged, from `token` on. Each page comes with the token that led to it."""
        query = {"run_uuid": run_id, "metric_key": name, "run_id": run_id}
        size, seen = min(first_size or PAGE_SIZE, PAGE_SIZE), {token}
        with self._outages(f"read run {run_id}"):
            while True:
                place = {"max_results": str(size)} | ({"page_token": token} if token else {})
                page = self._send("metrics/get-history", None, query | place)
                yield token, [_point(metric) for metric in page.get("metrics", [])]
                if not (token := page.get("next_page_token")):
                    return
                if token in seen:
                    raise ValueError("the server returned the same page of results twice")
                seen.add(token)
                size = PAGE_SIZE

    @contextmanager
    def _outages(self, action: str) -> Iterator[None]:
        # A credential provider can raise any exception, and a proxy can answer with any body, so catch them all.
        try:
            yield
        except Exception as error:
            raise MetricsUnavailableError(
                f"Could not {action} at {self._resource.arn}: {type(error).__name__}: {error}"
            ) from error

    def _send(self, route: str, body: Mapping[str, Any] | None, query: Mapping[str, str], version: int = 2) -> Any:
        from botocore.exceptions import ConnectionClosedError
        from botocore.utils import get_environ_proxies

        path = f"api/{version}.0/mlflow/{route}?{urlencode(query, quote_via=quote)}".removesuffix("?")
        url = f"{self._resource.endpoint}/{path}"
        proxies = get_environ_proxies(url) if self._proxies is None else self._proxies
        connections = _connections(self._verify, frozenset(proxies.items()), frozenset(self._proxies_config.items()))
        try:
            reply = connections.send(self._signed(url, body))
        except ConnectionClosedError:  # The server may have closed an idle pooled connection. Open a new one.
            reply = connections.send(self._signed(url, body))
        if reply.status_code in (401, 403):
            # The body of a refusal can quote the signed headers, session token included, so it is left out.
            action = "sagemaker:CallMlflowAppApi and " * self._resource.is_app + "sagemaker-mlflow actions"
            raise PermissionError(f"HTTP {reply.status_code}. The connection needs valid keys that allow {action}.")
        if reply.status_code != 200:
            raise OSError(f"HTTP {reply.status_code} {' '.join(reply.text.split())[:200]}")
        return json.loads(reply.content)

    def _signed(self, url: str, body: Mapping[str, Any] | None) -> Any:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        resource = self._resource
        header = "x-sm-mlflow-app-arn" if resource.is_app else "x-mlflow-sm-tracking-server-arn"
        data = b"" if body is None else json.dumps(body).encode()
        headers = {header: resource.arn, "X-Amz-Content-SHA256": hashlib.sha256(data).hexdigest()}
        if data:
            headers["Content-Type"] = "application/json"
        request = AWSRequest("POST" if data else "GET", url, headers, data)
        credentials = self._session.get_credentials()
        SigV4Auth(
            credentials and credentials.get_frozen_credentials(),
            "sagemaker" if resource.is_app else "sagemaker-mlflow",
            resource.region,
        ).add_auth(request)
        return request.prepare()


def presigned_url(
    sagemaker_client: Any, resource_arn: str, experiment_id: str | None = None, run_id: str | None = None
) -> str:
    """A link that signs its holder in to MLflow, once and within five minutes. Keep it out of logs and XCom."""
    resource = _Resource.parse(resource_arn)
    logging.getLogger("botocore.parsers").addFilter(_holds_no_presigned_url)
    if resource.is_app:
        reply = sagemaker_client.create_presigned_mlflow_app_url(Arn=resource.arn, ExpiresInSeconds=300)
    else:
        reply = sagemaker_client.create_presigned_mlflow_tracking_server_url(
            TrackingServerName=resource.name, ExpiresInSeconds=300
        )
    url: str = reply["AuthorizedUrl"]
    if experiment_id is None:
        return url
    run = f"/runs/{quote(run_id, safe='')}" if run_id else ""
    return f"{url.partition('#')[0]}#/experiments/{quote(experiment_id, safe='')}{run}?workspace=default"


def _holds_no_presigned_url(record: logging.LogRecord) -> bool:
    """At DEBUG, botocore logs the body of every reply, and this reply's URL would sign in whoever reads the log."""
    return "AuthorizedUrl" not in record.getMessage()


def headline(names: Iterable[str]) -> list[str]:
    """The few of a run's metrics that deserve a curve or a column, the most important first."""
    names = sorted(names)
    matches = (next((name for name in names if re.fullmatch(pattern, name)), None) for pattern in _HEADLINES)
    chosen = [name for name in matches if name]
    # AWS does not document every recipe's metrics, so a run may match no pattern. Fall back on likely names.
    return (chosen or [name for name in names if re.search("loss|reward|score", name)] or names)[:MAX_COLUMNS]


def format_table(histories: Mapping[str, Sequence[Point]], max_rows: int = 20) -> str:
    """One column a metric and one row a step, thinned to `max_rows`. Empty if nothing was logged."""
    columns = {
        name: {point.step: point.value for point in measurements(points)}
        for name, points in histories.items()
        if points
    }
    if not columns:
        return ""
    steps = _rows(columns, max_rows)
    cells = [
        [str(step), *(format_number(column[step]) if step in column else "" for column in columns.values())]
        for step in steps
    ]
    return aligned([["step", *columns], *cells])


def _rows(columns: Mapping[str, Mapping[int, float]], limit: int) -> list[int]:
    every = sorted({step for column in columns.values() for step in column})
    # Validation is logged every few steps, and evenly spaced rows could miss it. Give it half of the rows.
    rarest = min((sorted(column) for column in columns.values()), key=len)
    chosen = {every[0], every[-1], *_spread(rarest, limit // 2 - 1)}
    rest = [step for step in every if step not in chosen]
    return sorted(chosen | _spread(rest, limit - len(chosen), ends=False))


def _spread(steps: Sequence[int], count: int, *, ends: bool = True) -> set[int]:
    if len(steps) <= count:
        return set(steps)
    if ends and count > 1:
        return {steps[index * (len(steps) - 1) // (count - 1)] for index in range(count)}
    return {steps[(index + 1) * len(steps) // (count + 1)] for index in range(count)}


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as text: the first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )
