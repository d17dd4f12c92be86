import json
import signal
import threading

import boto3
import pytest
import urllib3

from airflow_agentrft.local.rollouts.driver import play_rollouts, reward_metrics
from airflow_agentrft.local.rollouts.runtime import Trajectory

JOB = "arn:aws:sagemaker:us-west-2:123456789012:job/AgentRFT/demo"
IDS = {"JobArn": JOB, "TrajectoryId": "r-1"}
CHAT = {"messages": [{"role": "user", "content": "ping"}]}


def echo(request):
    return request.messages[-1]["content"]


@pytest.fixture
def trajectory(runtime):
    with runtime.api.expecting(JOB, Trajectory("r-1", "row", echo)) as trajectory:
        yield trajectory


@pytest.fixture
def agent_client(runtime):
    return boto3.client("sagemakerjobruntime", endpoint_url=runtime.url)


def test_calls_out_of_order_are_refused(agent_client, trajectory):
    refused = agent_client.exceptions.ValidationException
    streamed = agent_client.sample_with_response_stream(**IDS, Body=json.dumps(CHAT))["Body"].read()
    assert b'"content": "ping"' in streamed
    assert streamed.endswith(b"[DONE]\n\n")
    with pytest.raises(refused, match="Cannot transition"):
        agent_client.update_reward(**IDS, Rewards=[1])
    agent_client.complete_rollout(**IDS)
    with pytest.raises(refused, match="not in valid status"):
        agent_client.sample(**IDS, Body=json.dumps(CHAT))
    with pytest.raises(refused, match="finite"):
        agent_client.update_reward(**IDS, Rewards=[float("nan")])
    with pytest.raises(refused, match="no trajectory"):
        agent_client.update_reward(JobArn=f"{JOB}2", TrajectoryId="r-1", Rewards=[1])
    agent_client.update_reward(**IDS, Rewards=[0.25])
    assert trajectory.reward == 0.25


def test_the_bearer_form_works(runtime, trajectory):
    token = {"Authorization": "Bearer sagemaker-api-key-x"}
    ids = {"X-Amzn-SageMaker-Job-Arn": JOB, "X-Amzn-SageMaker-Trajectory-Id": "r-1"}
    assert urllib3.request("POST", f"{runtime.url}/v1/chat/completions", json=CHAT, headers=ids).status == 403
    reply = urllib3.request("POST", f"{runtime.url}/v1/chat/completions", json=CHAT, headers=token | ids)
    assert reply.json()["choices"][0]["message"]["content"] == "ping"
    urllib3.request("POST", f"{runtime.url}/complete-rollout", json=IDS | {"Status": "ready"}, headers=token)
    urllib3.request("POST", f"{runtime.url}/update-reward", json=IDS | {"Rewards": [1]}, headers=token)
    assert trajectory.reward == 1


def test_the_driver_retries_and_waits_for_an_agent_that_plays_after_replying(runtime, agent_client):
    calls = []

    def play(payload):
        ids = {"JobArn": JOB, "TrajectoryId": payload["metadata"]["rolloutId"]}
        agent_client.sample(**ids, Body=json.dumps(CHAT))
        agent_client.complete_rollout(**ids)
        agent_client.update_reward(**ids, Rewards=[float(payload["prompt"])])

    def agent(payload):
        calls.append(payload)
        if len(calls) == 1 or payload["prompt"] == "bad":
            raise RuntimeError("cold start")
        threading.Thread(target=play, args=(payload,)).start()

    groups = play_rollouts(runtime.api, agent, JOB, ["1", "0", "bad"], echo, group_size=2, concurrency=1)
    assert [[one.reward for one in group] for group in groups] == [[1, 1], [0, 0], [None, None]]
    assert groups[2][0].error == "RuntimeError: cold start"
    metrics = reward_metrics(groups)
    assert (metrics["reward/mean"], metrics["reward/pass_at_2"]) == (0.5, 0.5)
    assert [metrics[f"reward/{name}_rollouts"] for name in ("succeeded", "failed", "broken")] == [2, 2, 2]


def test_a_silent_agent_times_out(runtime):
    [[trajectory]] = play_rollouts(runtime.api, lambda _: {}, JOB, ["row"], echo, timeout=0, max_retries=0)
    assert trajectory.error == "No sampling requests were received"


@pytest.mark.parametrize("by_ctrl_c", [False, True])
def test_a_stop_does_not_wait_for_an_agent_that_hangs(runtime, by_ctrl_c):
    called, released, returned = threading.Event(), threading.Event(), threading.Event()
    player = threading.get_ident()

    def hang(request):
        called.set()
        if by_ctrl_c and not released.wait(0.2):
            signal.pthread_kill(player, signal.SIGINT)
        released.wait(15)
        returned.set()
        return {"errorType": "Hung"}

    def play(**options):
        return play_rollouts(runtime.api, hang, JOB, ["row"], echo, max_retries=0, **options)[0][0]

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if by_ctrl_c:
            with pytest.raises(KeyboardInterrupt):
                play()
        else:
            assert play(cancelled=called.is_set).error == "The job is stopping"
        assert not returned.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, handler)


def test_a_reward_that_is_no_double_is_refused(agent_client, trajectory):
    agent_client.sample(**IDS, Body=json.dumps(CHAT))
    agent_client.complete_rollout(**IDS)
    with pytest.raises(agent_client.exceptions.ValidationException, match="finite numbers"):
        agent_client.update_reward(**IDS, Rewards=[True])
