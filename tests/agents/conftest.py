"""Real servers on loopback that record their requests and can be told to misbehave."""

import json
import threading
import time
from collections import defaultdict, deque

import pytest

from airflow_agentrft.agents.sandbox import SandboxClient
from airflow_agentrft.local.model import SimulatedModelServer
from airflow_agentrft.local.rollouts.runtime import JobRuntimeServer
from airflow_agentrft.local.sandbox import SandboxServer


class Faulty:
    """`fail(path, *faults)` queues one fault a request, and `always[path]` applies to all.

    A fault is a `(status, body[, headers])` reply, "drop" (hang up unheard), "lose" (do the work, then hang up),
    "hang" (answer when the test ends), a function of the request that gives one of these, or None.
    """

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.queued, self.always = defaultdict(deque), {}
        self.requests, self.headers = defaultdict(list), defaultdict(list)
        self.ending = threading.Event()

    def fail(self, path, *faults):
        self.queued[path].extend(faults)

    def respond(self, method, path, headers, body):
        request = json.loads(body or "null")
        self.requests[path].append(request)
        self.headers[path].append(headers)
        try:
            fault = self.queued[path].popleft()
        except IndexError:
            fault = self.always.get(path)
        fault = fault(request) if callable(fault) else fault
        if isinstance(fault, tuple):
            return fault[0], dict(*fault[2:]), json.dumps(fault[1]).encode()
        if fault == "hang":
            self.ending.wait()
        reply = None if fault == "drop" else super().respond(method, path, headers, body)
        if fault in ("drop", "lose"):
            raise ConnectionResetError
        return reply

    async def _serve(self, scope, receive, send):
        try:
            await super()._serve(scope, receive, send)
        except ConnectionResetError:
            send.__self__.transport.abort()  # ASGI has no message for hanging up, so this reaches into uvicorn.
            await receive()

    def drain(self):
        self.ending.set()


def serve(kind):
    server = type(kind.__name__, (Faulty, kind), {})().__enter__()
    yield server
    threading.Thread(target=server.__exit__).start()  # uvicorn takes 0.2 s to stop, and no test needs to wait for it.


@pytest.fixture
def sandbox():
    yield from serve(SandboxServer)


@pytest.fixture
def runtime():
    yield from serve(JobRuntimeServer)


@pytest.fixture
def model_server():
    yield from serve(SimulatedModelServer)


@pytest.fixture
def client(sandbox):
    with SandboxClient(sandbox.url) as client:
        yield client


@pytest.fixture
def connections(sandbox, model_server):
    return {
        "sandbox_default": {"conn_type": "http", "host": sandbox.url},
        "model_default": {"conn_type": "http", "host": f"{model_server.url}/v1"},
    }


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("airflow_agentrft.agents.transport._FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr("airflow_agentrft.agents.sandbox._LATE_CREATE_SECONDS", 0.2)


@pytest.fixture
def until():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.02)

    return wait
