"""Agents on the real `openai` package and the SageMaker SDK, attached to the local service's jobs."""

import base64
import json
import runpy
import threading
from datetime import UTC, datetime
from pathlib import Path

import boto3
import openai
import pytest

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.airflow.processes import ProcessGroup
from airflow_agentrft.local.demo.examples import script_jobs, seed_examples
from airflow_agentrft.local.demo.order_agent import OrderAgent
from airflow_agentrft.testing import tool_call
from tests.docs.pages import blocks

ROOT = Path(__file__).parents[3]


@pytest.fixture
def example(service):
    return runpy.run_path(ROOT / "dags/agents/order_agent.py")


@pytest.fixture
def evaluate(service):
    def run(*prompts):
        service.put(service.datasets["AgentRFT"], [{"prompt": prompt} for prompt in prompts])
        name = f"job-{len(service.jobs)}"
        service.client().create_job(**service.sample_request("AgentRFTEvaluation", name, eval_group_size=1))
        return service.job(name).wait()

    return run


def mean_reward(job):
    assert job.status == "Completed", job.failure_reason
    return job.metrics["eval/reward/mean"][0][1]


def test_the_example_goes_from_tasks_to_a_gated_model(run_dag, local_sagemaker_with_mlflow, attach_agent):
    service = local_sagemaker_with_mlflow
    variables = seed_examples(service)
    script_jobs(service)
    with ProcessGroup() as processes:
        rollouts = attach_agent(OrderAgent(service, processes), arn=variables["agentrft_order_agent"], timeout=120)
        run = run_dag(ROOT / "dags/own_agent.py", variables=variables).check()

    assert run["gate"].output["passed"], run["gate"].output
    assert len(rollouts) == 16 * (4 + 2)
    assert {one.reward for one in rollouts} == {0, 1}
    assert all(one.turns[1].messages[-1]["role"] == "tool" for one in rollouts if one.reward)


def test_a_script_calls_tools_at_once_and_with_broken_arguments(example, attach_agent, evaluate):
    calls = ["Let me see.", tool_call("look_up_order", order=5), {"name": "look_up_order", "arguments": '{"order'}]
    rollouts = attach_agent(example["lambda_handler"], [calls, "It has shipped."])

    assert mean_reward(evaluate("Order 5?", "Order 6?")) == 0.5
    *_, asked, found, failed = rollouts[0].turns[1].messages
    assert (asked["content"], found["content"]) == ("Let me see.", "shipped")
    assert [found["tool_call_id"], failed["tool_call_id"]] == [call["id"] for call in asked["tool_calls"]]
    assert "JSONDecodeError" in failed["content"]


def test_a_function_plays_the_model(example, attach_agent, evaluate):
    def model(request):
        assert request.tools[0]["function"]["name"] == "look_up_order"
        order = int(request.messages[1]["content"])
        return request.messages[-1]["content"] if request.turn else tool_call("look_up_order", order=order)

    attach_agent(example["play"], model)
    assert mean_reward(evaluate("1", "2", "3")) == 1


def test_an_async_agent_streams_text_and_tool_calls(service, attach_agent, evaluate):
    seen, runtime = {}, boto3.client("sagemakerjobruntime")

    async def agent(request):
        job, rollout = request["metadata"]["jobArn"], request["metadata"]["rolloutId"]
        headers = {"X-Amzn-SageMaker-Job-Arn": job, "X-Amzn-SageMaker-Trajectory-Id": rollout}
        chat = {"model": "default", "messages": [{"role": "user", "content": request["prompt"]}]}
        async with (
            openai.AsyncOpenAI(base_url=f"{service.url}/v1", api_key="token", default_headers=headers) as client,
            client.chat.completions.stream(**chat, stream_options={"include_usage": True}) as stream,
        ):
            seen["pieces"] = [event.delta async for event in stream if event.type == "content.delta" and event.delta]
            seen["final"] = await stream.get_final_completion()
        runtime.complete_rollout(JobArn=job, TrajectoryId=rollout)
        runtime.update_reward(JobArn=job, TrajectoryId=rollout, Rewards=[0.25])
        return 0.25

    attach_agent(agent, [["Two  calls\n", tool_call("add", a=1, b=2), tool_call("note", name="é")]])

    assert mean_reward(evaluate("Go")) == 0.25
    [choice] = seen["final"].choices
    assert (seen["pieces"], choice.finish_reason) == (["Two  ", "calls\n"], "tool_calls")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert calls == [("add", {"a": 1, "b": 2}), ("note", {"name": "é"})]
    assert seen["final"].usage.prompt_tokens == 1


def test_the_manuals_agent_on_the_sagemaker_sdk_runs_unchanged(attach_agent, evaluate, monkeypatch):
    page = {}
    exec(blocks(ROOT / "docs/guides/own-agent.md", "python")[0], page)
    attach_agent(page["rollout"], ["4"])
    monkeypatch.delenv("RFT_RUNTIME_ENDPOINT")  # As for an agent in another process.

    assert mean_reward(evaluate(*(json.dumps({"question": "?", "answer": answer}) for answer in "45"))) == 0.5


def test_the_example_makes_the_token_that_the_sdk_makes(example, monkeypatch):
    pytest.importorskip("sagemaker")
    from sagemaker.core.token_generator import generate_token

    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime(2026, 1, 1, tzinfo=UTC))
    token = example["bearer_token"]("eu-west-1")
    assert token == generate_token(region="eu-west-1")
    assert b"20260101" in base64.b64decode(token.removeprefix("sagemaker-api-key-"))


def test_an_agent_that_hangs_fails_the_job_at_the_timeout(attach_agent, evaluate):
    release = threading.Event()
    attach_agent(lambda request: release.wait(), timeout=0.1)
    job = evaluate("Go")
    release.set()
    assert "still at work at the timeout of 0.1 s. No sampling requests" in job.failure_reason


def test_a_script_that_is_too_short_fails_the_job_with_that_reason(example, attach_agent, evaluate):
    attach_agent(example["play"], [tool_call("look_up_order", order=1)])
    assert "asked for reply 2, past the script's end" in evaluate("1").failure_reason


@pytest.mark.parametrize("script", ["Hello", [], [4], [{"tool": "look_up_order"}]])
def test_a_faulty_script_is_refused_at_once(attach_agent, script):
    with pytest.raises(InvalidInputError, match=r"A script is a list|A reply must be text"):
        attach_agent(print, script)
