import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
import urllib3
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from airflow_agentrft.agents.bridge.request import RolloutRequest
from airflow_agentrft.agents.bridge.rollouts import Bridge
from airflow_agentrft.agents.bridge.runtime import JobRuntime
from airflow_agentrft.agents.bridge.server import BridgeServer
from airflow_agentrft.agents.bridge.settings import Settings
from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.rollouts.driver import http_agent, play_rollouts
from airflow_agentrft.local.rollouts.policy import SimulatedPolicy
from airflow_agentrft.local.rollouts.runtime import Trajectory

JOB = "arn:aws:sagemaker:us-east-1:123456789012:job/AgentRFT/demo"
PROMPT = Task("boxes", "train-0").to_prompt()
REQUEST = {"prompt": PROMPT, "metadata": {"jobArn": JOB, "rolloutId": "r-1"}}
EXPERT = SimulatedPolicy(1.0)


@pytest.fixture
def settings(sandbox, runtime):
    return Settings(sandbox.url, runtime_endpoint=runtime.url, prompts={"system": "Be brief."})


@pytest.fixture
def bridge(settings, sandbox):
    bridge = Bridge(settings)
    yield bridge
    assert sandbox.instances == {}
    bridge.close()


@pytest.fixture
def trajectory(runtime):
    with runtime.api.expecting(JOB, Trajectory("r-1", PROMPT, EXPERT)) as trajectory:
        yield trajectory


@pytest.mark.parametrize(
    "payload",
    [
        REQUEST | {"inferenceParams": {"temperature": 0, "topP": 0.9, "maxTokens": 64}},
        {"body": json.dumps(REQUEST | {"inferenceParams": {"temperature": 0, "topP": 0.9, "maxTokens": 64}})},
        {
            "instance": json.loads(PROMPT),
            "metadata": {"job_arn": JOB, "trajectory_id": "r-1"},
            "inference_params": {"temperature": 0, "top_p": 0.9, "max_tokens": 64},
        },
    ],
)
def test_plays_a_rollout_in_each_spelling(bridge, runtime, trajectory, payload):
    assert bridge.handle(payload) == {}
    assert (trajectory.status, trajectory.reward, len(trajectory.turns)) == ("rewarded", 1.0, 2)
    sample = runtime.requests["/sample"][0]
    assert (sample["temperature"], sample["top_p"], sample["max_tokens"]) == (0, 0.9, 64)
    assert sample["messages"][0]["content"].endswith("Be brief.")


def test_a_row_can_set_prompts_but_not_the_sandbox(bridge, trajectory, model_server):
    row = json.loads(PROMPT) | {"prompts": {"system": "From the row."}, "sandbox_url": model_server.url}
    assert bridge.handle(REQUEST | {"prompt": json.dumps(row)}) == {}
    assert trajectory.turns[0].messages[0]["content"].endswith("box.\n\nFrom the row.")
    assert not model_server.requests


@pytest.mark.parametrize("text", ["", "\x00\ud83d", "<tool_call>{", "open " * 20_000], ids=range(4))
def test_nonsense_from_the_model_earns_zero(bridge, trajectory, text):
    trajectory.policy = lambda _: text
    assert bridge.handle(REQUEST) == {}
    assert (trajectory.status, trajectory.reward) == ("rewarded", 0.0)


@pytest.mark.parametrize("prompt", ["What is 2+2?", None, '{"env_type": "boxes"}', PROMPT.replace("1", "2", 1)])
def test_a_bad_row_fails_its_rollout(bridge, trajectory, sandbox, prompt):
    assert bridge.handle(REQUEST | {"prompt": prompt})["errorType"] == "ValidationError"
    assert trajectory.status == "failed"
    assert not sandbox.requests


@pytest.mark.parametrize(
    "payload", [None, [], {"body": "{"}, {"prompt": PROMPT}, {"metadata": {"jobArn": JOB, "rolloutId": "a\r\nb"}}]
)
def test_a_request_that_names_no_rollout_is_refused(bridge, runtime, payload):
    assert bridge.handle(payload)["errorType"] == "ValidationError"
    assert not runtime.requests


@pytest.mark.parametrize("fault", [(500, {"detail": "boom"}), "lose"])
@pytest.mark.parametrize("path", ["/create", "/step", "/evaluate", "/sample"])
def test_broken_infrastructure_fails_the_rollout_without_a_reward(bridge, trajectory, sandbox, runtime, path, fault):
    (runtime if path == "/sample" else sandbox).always[path] = fault
    assert bridge.handle(REQUEST)["errorType"] == "InternalServerError"
    assert trajectory.status == "failed"
    assert not runtime.requests["/update-reward"]


@pytest.mark.parametrize("fault", [(429, {}), (500, {}), "drop", "lose"])
@pytest.mark.parametrize("path", ["/complete-rollout", "/update-reward"])
def test_a_reward_gets_through_a_passing_fault(bridge, trajectory, runtime, path, fault):
    runtime.fail(path, fault)
    assert bridge.handle(REQUEST) == {}
    assert trajectory.reward == 1.0
    first, second = runtime.requests[path]
    assert first == second


def test_a_reward_that_cannot_be_delivered_is_an_error(bridge, trajectory, runtime):
    runtime.always["/update-reward"] = (500, {"Message": "down"})
    assert "UpdateReward with HTTP 500: down" in bridge.handle(REQUEST)["errorMessage"]


def test_denied_access_names_the_policy_and_hides_the_quoted_request(bridge, trajectory, runtime):
    runtime.always["/sample"] = (403, {"message": "Bad signature.\nx-amz-security-token:s3cret"})
    reply = bridge.handle(REQUEST)
    assert reply["errorType"] == "AccessDenied"
    assert reply["errorMessage"].endswith("AmazonSageMakerJobRuntimeAccess to the bridge's role. Bad signature.")


def test_repeated_deliveries_play_once(bridge, trajectory, sandbox):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(bridge.handle, [REQUEST] * 24)) == [{}] * 24
    assert (len(sandbox.requests["/create"]), len(trajectory.turns), trajectory.reward) == (1, 2, 1.0)


def test_a_repeat_in_another_process_changes_nothing(bridge, settings, trajectory, runtime):
    assert bridge.handle(REQUEST) == Bridge(settings).handle(REQUEST) == {}
    assert (len(trajectory.turns), trajectory.reward) == (2, 1.0)
    assert len(runtime.requests["/complete-rollout"]) == len(runtime.requests["/update-reward"]) == 1


def test_the_loser_of_a_race_leaves_the_reward_to_the_winner(bridge, trajectory, sandbox, runtime):
    sandbox.fail("/evaluate", lambda _: setattr(trajectory, "status", "ready"))
    assert bridge.handle(REQUEST) == {}
    assert not runtime.requests["/update-reward"]


def test_a_failed_rollout_can_be_retried_under_the_same_id(bridge, trajectory, sandbox):
    sandbox.fail("/step", "drop")
    assert bridge.handle(REQUEST) != {}
    trajectory.status = "open"
    assert bridge.handle(REQUEST) == {}
    assert trajectory.reward == 1.0


@pytest.mark.parametrize("failing", [None, "sandbox", "runtime"])
@pytest.mark.slow
def test_holds_96_rollouts_at_once_and_leaks_nothing(settings, sandbox, runtime, failing):
    held, chance = [], random.Random(0)

    def all_are_in():
        held.append(len(sandbox.instances))
        server = {"sandbox": sandbox, "runtime": runtime}.get(failing)
        for path in ("/step", "/evaluate", "/release", "/sample", "/complete-rollout") if server else ():
            server.always[path] = lambda _: chance.choice([None, None, "drop", (500, {}), (400, {})])
        sandbox.always.pop("/step", None)
        sandbox.fail("/step", *["lose"] * 10 * (failing == "sandbox"))

    everyone = threading.Barrier(96, all_are_in, timeout=120)

    def policy(request):
        if len(request.messages) == 2:
            everyone.wait()
        return EXPERT(request)

    with BridgeServer(settings) as server:
        groups = play_rollouts(
            runtime.api, http_agent(server.url), JOB, [PROMPT] * 12, policy, group_size=8, concurrency=96, max_retries=0
        )
        sandbox.always.clear()
    assert held == [96]
    assert sandbox.instances == {}
    assert {one.reward for group in groups for one in group} == ({1.0, None} if failing else {1.0})


def test_the_server_meets_agentcores_contract(settings, trajectory):
    with BridgeServer(settings) as server:
        pings = []
        trajectory.policy = lambda asked: pings.append(urllib3.request("GET", f"{server.url}/ping")) or EXPERT(asked)
        chunks = iter(json.dumps(REQUEST).encode().partition(b","))
        played = urllib3.request("POST", f"{server.url}/invocations", body=chunks, timeout=60)
        assert (played.status, played.json(), trajectory.reward) == (200, {}, 1.0)
        assert pings[0].json() == {"status": "HealthyBusy"}
        assert urllib3.request("GET", f"{server.url}/ping").json() == {"status": "Healthy"}
        refused = urllib3.request("POST", f"{server.url}/invocations", body=b"not json")
        assert (refused.status, refused.json()["errorType"]) == (400, "ValidationError")


def test_calls_match_what_boto3_sends(bridge, trajectory, runtime):
    bridge.handle(REQUEST)
    peer = boto3.client("sagemakerjobruntime", region_name="us-east-1", endpoint_url=runtime.url)
    trajectory.status = "open"
    ids = {"JobArn": JOB, "TrajectoryId": "r-1"}
    peer.sample(**ids, Body=json.dumps(runtime.requests["/sample"][0]))
    peer.complete_rollout(**ids, Status="ready", ClientToken=runtime.requests["/complete-rollout"][0]["ClientToken"])
    peer.update_reward(**ids, Rewards=[1.0], ClientToken=runtime.requests["/update-reward"][0]["ClientToken"])
    for path in ("/sample", "/complete-rollout", "/update-reward"):
        assert runtime.requests[path][0] == runtime.requests[path][-1]
        ours, theirs = runtime.headers[path][0], runtime.headers[path][-1]
        named = [{key: value for key, value in sent.items() if "sagemaker" in key} for sent in (ours, theirs)]
        assert named[0] == named[1] != {}
        scope = "/us-east-1/sagemaker/aws4_request"
        assert scope in ours["Authorization"]
        assert scope in theirs["Authorization"]
        # Sign what arrived, as the service would.
        covered = ours["Authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
        arrived = {key: value for key, value in ours.items() if key.lower() in covered}
        request = AWSRequest("POST", runtime.url + path, arrived, json.dumps(runtime.requests[path][0]).encode())
        request.context["timestamp"] = ours["X-Amz-Date"]
        signer = SigV4Auth(Credentials("testing", "testing"), "sagemaker", "us-east-1")
        signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        assert ours["Authorization"].endswith(signature)


@pytest.mark.parametrize(
    ("offered", "used"),
    [
        (None, False),
        ("https://job-runtime-fips.sagemaker.us-east-1.api.aws", True),
        ("https://job-runtime.sagemaker.us-east-1.api.aws.invalid", False),
        ("http://job-runtime.sagemaker.us-east-1.api.aws", False),
        ("http://127.0.0.1:9", False),
    ],
)
def test_a_request_can_steer_signed_calls_only_to_the_job_runtime(offered, used):
    request = RolloutRequest.parse({"metadata": REQUEST["metadata"] | {"endpoint": offered}})
    default = "https://job-runtime.sagemaker.us-east-1.api.aws"
    assert JobRuntime().endpoint_for(request) == (offered if used else default)


def test_every_bad_setting_is_named_at_once():
    with pytest.raises(InvalidInputError, match=r"(?s)SANDBOX_URL.*MAX_TURNS.*whole.*EPISODE_TIMEOUT"):
        Settings.from_environment({"AGENTRFT_MAX_TURNS": "2.5", "AGENTRFT_EPISODE_TIMEOUT": "nan"})
