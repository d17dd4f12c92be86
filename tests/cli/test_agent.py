import json
import socket
import threading
from contextlib import ExitStack

import pytest
import urllib3

from airflow_agentrft.agents.serving import JsonServer
from airflow_agentrft.local.rollouts import driver
from airflow_agentrft.local.rollouts.completions import chat_completion

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]


class Agent(JsonServer):
    """Earns 1 if the model calls a tool with the prompt's number, unless it has one of several faults."""

    def __init__(self, fault=None, route="/invocations"):
        super().__init__()
        self.fault, self.route, self.released = fault, route, threading.Event()

    def answer(self, method, path, body):
        if path != self.route:
            return 404, {"detail": "Not Found"}
        metadata = body["metadata"]
        ids = {"JobArn": metadata["jobArn"], "TrajectoryId": metadata["rolloutId"]}
        headers = {"X-Amzn-SageMaker-Job-Arn": ids["JobArn"], "X-Amzn-SageMaker-Trajectory-Id": ids["TrajectoryId"]}

        def post(name, route, fields, headers=None):
            token = {} if self.fault == "no token" else {"Authorization": "Bearer token"}
            if self.fault in (f"no {name}", "no calls"):
                return None
            return urllib3.request("POST", metadata["endpoint"] + route, json=fields, headers=token | (headers or {}))

        if self.fault == "slow":
            self.released.wait()
            return 500, {"detail": "Too late"}
        sampling = {} if self.fault == "own sampling" else {"temperature": body["inferenceParams"]["temperature"]}
        chat = {"messages": [{"role": "user", "content": body["prompt"]}], "tools": TOOLS, **sampling}
        route = "/chat/completions" if self.fault == "no /v1" else "/v1/chat/completions"
        reply = post("sample", route, chat, None if self.fault == "no headers" else headers)
        if reply and reply.status != 200:
            return 500, {"detail": "Sample failed"}
        calls = reply.json()["choices"][0]["message"].get("tool_calls", []) if reply else []
        reward = float(any(json.loads(call["function"]["arguments"]) == {"a": int(body["prompt"])} for call in calls))
        post("completion", "/complete-rollout", ids | {"Status": "ready"})
        post("reward", "/update-reward", ids | {"Rewards": [str(reward) if self.fault == "text reward" else reward]})
        return 202, {"status": "accepted"}


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield servers.enter_context


def test_a_sound_agent_passes_with_a_script_and_a_dataset_as_excel_saves_it(agentrft, serve, tmp_path):
    (tmp_path / "tasks.csv").write_text("Prompt;note\r\n1;a\r\n2;b\r\n", "utf-8-sig")
    (tmp_path / "script.json").write_text('[{"name": "add", "arguments": {"a": 2}}]', "utf-16")
    files = ["--dataset", tmp_path / "tasks.csv", "--script", tmp_path / "script.json"]

    result = agentrft("agent", "test", f"{serve(Agent(route='/rollout')).url}/rollout", *files, "--json")

    assert (result.code, result.json["errors"], result.json["warnings"]) == (0, [], [])
    assert [(one["prompt"], one["reward"]) for one in result.json["rollouts"]] == [("1", 0)] * 2 + [("2", 1)] * 2


def test_any_openai_compatible_model_can_play(agentrft, serve):
    class Model(JsonServer):
        def answer(self, method, path, body):
            assert (path, body["model"]) == ("/v1/chat/completions", "mine")
            return 200, chat_completion({"name": body["tools"][0]["function"]["name"], "arguments": {"a": 7}}, [])

    model = ["--model-url", f"{serve(Model()).url}/v1", "--model", "mine"]
    result = agentrft("agent", "test", serve(Agent()).url, "--prompt", "7", *model)

    assert result.code == 0
    assert "'7': reward 1, turns 1, tool calls 1" in result.out
    assert "warning: Every rollout earned 1." in result.out


@pytest.mark.parametrize(
    ("fault", "code", "finding"),
    [
        ("no reward", 1, "did not call UpdateReward after CompleteRollout"),
        ("no completion", 1, "did not call CompleteRollout"),
        ("no headers", 1, "headers lack X-Amzn-SageMaker-Job-Arn and X-Amzn-SageMaker-Trajectory-Id"),
        ("no token", 1, "no bearer token"),
        ("no /v1", 1, "refused /chat/completions: There is no such route"),
        ("no calls", 1, "set that to http://127.0.0.1:PORT and pass --runtime-port"),
        ("text reward", 1, "Rewards must be a list of finite numbers"),
        ("slow", 1, "2 of 2 rollouts failed. The agent was still at work at the timeout of 1 s"),
        ("own sampling", 0, "does not pass the request's inferenceParams"),
    ],
)
def test_what_a_job_would_stumble_on_is_named(agentrft, serve, monkeypatch, fault, code, finding):
    wait_until_settled = driver._wait_until_settled

    def time_out_once_the_agent_has_answered(trajectory, call, timeout, stopping):
        call.join()
        wait_until_settled(trajectory, call, 0, stopping)

    if fault != "slow":
        monkeypatch.setattr(driver, "_wait_until_settled", time_out_once_the_agent_has_answered)
    timeout = 1 if fault == "slow" else 60
    agent = serve(Agent(fault))
    try:
        result = agentrft("agent", "test", agent.url, "--prompt", "1", "--timeout", timeout)
    finally:
        agent.released.set()
    assert result.code == code
    assert finding in result.out


def test_a_wrong_route_is_named(agentrft, serve):
    result = agentrft("agent", "test", serve(Agent(route="/rollout")).url, "--prompt", "1")
    assert (result.code, "does not serve POST /invocations" in result.out) == (1, True)


def test_an_agent_that_is_down_and_mistaken_options_are_named(agentrft):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        down = agentrft("agent", "test", url, "--prompt", "1")
    assert (down.code, "refused" in down.out, "--runtime-port" in down.out) == (1, True, False)
    assert "either --prompt or --dataset" in agentrft("agent", "test", url).mistake(2)
    assert "must look like http://" in agentrft("agent", "test", "localhost:8080", "--prompt", "1").mistake(2)
    assert "must be a JSON list" in agentrft("agent", "test", url, "--prompt", "1", "--script", "none").mistake(2)
