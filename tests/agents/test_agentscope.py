"""The client and the bridge against agentscope-runtime's own server. Run by `make test-agentscope`."""

import os
import runpy
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import urllib3

from airflow_agentrft.agents.bridge.server import BridgeServer
from airflow_agentrft.agents.bridge.settings import Settings
from airflow_agentrft.agents.errors import InstanceExpiredError, SandboxError
from airflow_agentrft.agents.sandbox import SandboxClient
from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.local.rollouts.driver import http_agent, play_rollouts

SERVE = Path(__file__).parent / "agentscope" / "serve.py"
JOB = "arn:aws:sagemaker:us-west-2:123456789012:job/AgentRFT/demo"
require_only_loopback = runpy.run_path(str(SERVE))["require_only_loopback"]


def test_the_server_refuses_to_start_beside_a_network():
    require_only_loopback([(1, "lo")])
    with pytest.raises(SystemExit, match="eth0"):
        require_only_loopback([(1, "lo"), (2, "eth0")])


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    require_only_loopback(socket.if_nameindex())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ["AGENTSCOPE_PYTHON"], SERVE, tmp_path_factory.mktemp("agentscope"), str(port)]
    server = subprocess.Popen(command, start_new_session=True)
    try:
        while SandboxClient(url := f"http://127.0.0.1:{port}").health_problem():
            assert server.poll() is None, "the server exited"
            time.sleep(0.2)
        yield url
    finally:
        server.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def real(server_url):
    client = SandboxClient(server_url)
    yield client
    assert urllib3.request("GET", f"{server_url}/instances").json() == []
    client.close()


@pytest.mark.agentscope
def test_the_client_speaks_the_whole_protocol(real):
    assert real.task_ids("guess") == ["1", "2", "3"]
    with real.instance(Task("guess", "2")) as instance:
        assert urllib3.request("GET", f"{real.url}/instances").json() == [instance.id]
        assert real.step(instance.id, {"role": "assistant", "content": "1"}).messages[0]["content"] == "higher"
        assert real.evaluate(instance.id) == 0
        assert real.step(instance.id, {"role": "assistant", "content": "2"}).done
        assert real.evaluate(instance.id) == real.evaluate(instance.id, {"sparse": True}) == 1
        assert real.info(instance.id) == "guess"
    for call in (real.evaluate, real.info, lambda gone: real.step(gone, {"role": "assistant", "content": "1"})):
        with pytest.raises(InstanceExpiredError):
            call(instance.id)


@pytest.mark.agentscope
def test_failures_are_explained_and_leave_nothing(real):
    with pytest.raises(SandboxError, match="no first state"):
        real.create(Task("guess", "1", {"crash": True}))
    with pytest.raises(SandboxError, match="no-such-split"):
        real.task_ids("guess", "no-such-split")


@pytest.mark.agentscope
def test_the_bridge_plays_good_and_bad_rollouts(real, runtime):
    def bisect(request):
        return {"higher": "3", "lower": "1"}.get(request.messages[-1]["content"], "2")

    prompts = [Task("guess", task_id).to_prompt() for task_id in "123"]
    with BridgeServer(Settings(real.url, runtime_endpoint=runtime.url)) as bridge:
        good = play_rollouts(runtime.api, http_agent(bridge.url), JOB, prompts, bisect, max_retries=0)
        [[bad]] = play_rollouts(runtime.api, http_agent(bridge.url), JOB, prompts[:1], lambda _: "no", max_retries=0)
        assert urllib3.request("GET", f"{real.url}/instances").json() == []
    assert [(one.reward, len(one.turns)) for [one] in good] == [(1, 2), (1, 1), (1, 2)]
    assert (bad.status, bad.reward) == ("rewarded", 0)
