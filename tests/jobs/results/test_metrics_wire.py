"""What the metrics reader sends, checked against AWS's own MLflow plugin, and how it takes bad replies."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
import requests

from airflow_agentrft import CustomizationHook
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.job import Job, MlflowRun
from airflow_agentrft.jobs.results import metrics
from airflow_agentrft.jobs.results.history import mlflow_run_of
from airflow_agentrft.jobs.results.metrics import MetricsUnavailableError, MlflowClient

APP = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-app/app-A1"
SERVER = "arn:aws-us-gov:sagemaker:us-gov-west-1:123456789012:mlflow-tracking-server/team"
RUN = "0" * 32
NAME = "val-core/a b+c&d/é"


@pytest.fixture
def session():
    return boto3.Session("AKIDREADER", "secret", "session-token")


@pytest.fixture
def server(monkeypatch):
    """Records requests. `replies` are used in turn, the last for good; None drops the connection, "hang" stalls."""
    state = SimpleNamespace(requests=[], replies=[(200, "{}")])
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            state.requests.append(SimpleNamespace(path=self.path, headers=self.headers, peer=self.client_address))
            reply = state.replies.pop(0) if len(state.replies) > 1 else state.replies[0]
            if reply == "hang":
                over.wait()
            if reply in (None, "hang"):
                self.close_connection = True
                return
            self.send_response(reply[0])
            self.send_header("Content-Length", str(len(reply[1])))
            self.end_headers()
            self.wfile.write(reply[1].encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        monkeypatch.setenv("SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT", state.url)
        metrics._connections.cache_clear()
        yield state
        metrics._connections.cache_clear()
        over.set()
        http.shutdown()


@pytest.mark.parametrize("arn", [APP, SERVER])
def test_the_host_is_the_plugins(arn, monkeypatch):
    from sagemaker_mlflow.mlflow_sagemaker_helpers import SageMakerMLflowHostMetadataProvider

    monkeypatch.delenv("SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT", raising=False)
    plugin = SageMakerMLflowHostMetadataProvider()
    plugin.set_arn(arn)
    assert metrics._Resource.parse(arn).endpoint == plugin.construct_tracking_server_url()


@pytest.mark.parametrize("arn", [APP, SERVER])
def test_route_headers_and_signature_are_the_plugins(arn, server, session, monkeypatch):
    import mlflow
    import sagemaker_mlflow
    from sagemaker_mlflow.auth_provider import AuthProvider

    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime(2026, 1, 2, tzinfo=UTC))
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", arn)
    MlflowClient(session, arn).history(RUN, [NAME])
    with sagemaker_mlflow.use_session(session):
        mlflow.MlflowClient().get_metric_history(RUN, NAME)
        plugin_signer = AuthProvider().get_auth()
    ours, theirs = server.requests[0], server.requests[-1]
    assert ours is not theirs

    def route(request):
        url = urlsplit(request.path)
        return url.path, {**parse_qs(url.query), "max_results": None}

    def aws_headers(request):
        return {
            k.lower(): v for k, v in request.headers.items() if k.lower().startswith("x-") and "client" not in k.lower()
        }

    assert route(ours) == route(theirs)
    assert aws_headers(ours) == aws_headers(theirs)
    # The plugin also signs the headers that requests adds, so let it sign the same headers as ours.
    headers = {name: value for name, value in aws_headers(theirs).items() if name.endswith("-arn")}
    unsigned = requests.Request("GET", server.url + theirs.path, {**headers, "Connection": "close"}).prepare()
    unsigned.url = server.url + ours.path
    assert ours.headers["Authorization"] == plugin_signer(unsigned).headers["Authorization"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((503, "<html>\n busy </html>"), "HTTP 503 <html> busy"),
        ((404, '{"error_code": "RESOURCE_DOES_NOT_EXIST"}'), "RESOURCE_DOES_NOT_EXIST"),
        ((403, "canonical string: session-token"), "sagemaker:CallMlflowAppApi"),
        ((200, "<html>sign in</html>"), "JSONDecodeError"),
        ((200, "[]"), "AttributeError"),
        ((200, '{"next_page_token": "again"}'), "same page of results twice"),
        (None, "ConnectionClosedError"),
        ("hang", "ReadTimeoutError"),
    ],
)
def test_every_outage_is_one_error(reply, message, server, session, monkeypatch):
    if reply == "hang":
        monkeypatch.setattr(metrics, "TIMEOUT", (5, 0.1))
    server.replies = [reply]
    with pytest.raises(MetricsUnavailableError, match=message) as caught:
        MlflowClient(session, APP).history(RUN, ["loss"])
    assert "session-token" not in str(caught.value)


def test_a_dropped_connection_is_tried_once_more(server, session):
    server.replies = [None, (200, json.dumps({"run": {"data": {"metrics": [{"key": "loss", "value": 2}]}}}))]
    assert MlflowClient(session, APP).latest(RUN) == {"loss": 2}


def test_readers_share_a_connection_but_not_an_identity(server, session):
    MlflowClient(session, APP).history(RUN, ["loss"])
    MlflowClient(boto3.Session("AKIDOTHER", "secret"), SERVER).history(RUN, ["loss"])
    first, second = server.requests
    assert first.peer == second.peer
    assert "AKIDOTHER/" in second.headers["Authorization"]
    assert not {"X-Amz-Security-Token", "x-sm-mlflow-app-arn"} & set(second.headers)


def test_proxy_settings_are_honoured(server, session, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    for no_proxy in ("", "127.0.0.1"):
        monkeypatch.setenv("no_proxy", no_proxy)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        MlflowClient(session, APP).history(RUN, ["loss"])
    # A client names the whole URL only when it speaks to a proxy.
    assert [request.path.startswith(server.url) for request in server.requests] == [True, False]


@pytest.mark.parametrize("arn", ["my-app", None, APP.replace("eu-west-1", "a.b/"), f"{APP}\n"])
def test_a_bad_arn_is_refused(arn, session):
    with pytest.raises(InvalidInputError, match="not the ARN of an MLflow app"):
        MlflowClient(session, arn)


def test_the_connections_proxy_is_used_before_the_environments(server, monkeypatch):
    extra = {"region_name": "eu-west-1", "config_kwargs": {"proxies": {"http": server.url}}}
    connection = {"conn_type": "aws", "login": "AKID", "password": "secret", "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_BEHIND_PROXY", json.dumps(connection))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    job = Job("job", "AgentRFT", "arn", "InProgress", mlflow=MlflowRun(APP, "1", RUN))

    client, run_id = mlflow_run_of(CustomizationHook("behind_proxy").aws, job)
    client.history(run_id, ["loss"])

    assert [request.path.startswith(server.url) for request in server.requests] == [True]
