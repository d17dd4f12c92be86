"""A support agent that looks orders up with a tool, written on the `openai` package for AgentRFT.

Serve it with `uvicorn order_agent:app --port 8080`, or deploy `order_agent.lambda_handler` as a Lambda function.
It needs boto3, fastapi, openai and uvicorn.
"""

import base64
import json
import os
import re
from functools import cache
from typing import Any

import boto3
from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from fastapi import FastAPI
from openai import OpenAI

STATUSES = ("packed", "shipped", "delivered", "returned")
INSTRUCTIONS = f"Look the customer's order up. Then answer with one of these words: {', '.join(STATUSES)}."
LOOK_UP = {
    "name": "look_up_order",
    "description": "The status of an order.",
    "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]},
}
MAX_TURNS = 4
SESSION = boto3.Session()

app = FastAPI()


def look_up_order(order: int) -> str:
    """Stands in for your order system."""
    return STATUSES[order % len(STATUSES)]


def run_tool(name: str, arguments: str) -> str:
    """A bad call is the model's mistake. It is told so and earns less, and the rollout does not fail."""
    try:
        return {"look_up_order": look_up_order}[name](**json.loads(arguments))
    except (KeyError, TypeError, ValueError) as error:
        return f"That call failed: {error!r}"


def converse(client: OpenAI, question: str, **options: Any) -> str:
    messages: list[Any] = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]
    tools: list[Any] = [{"type": "function", "function": LOOK_UP}]
    for _ in range(MAX_TURNS):
        reply = client.chat.completions.create(model="default", messages=messages, tools=tools, **options)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message.to_dict())
        for call in message.tool_calls:
            result = run_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def reward(question: str, answer: str) -> float:
    """1 for naming the right status and no other."""
    order = int(re.findall(r"\d+", question)[0])
    return float([status for status in STATUSES if status in answer.lower()] == [look_up_order(order)])


def bearer_token(region: str) -> str:
    """What the SageMaker SDK's `generate_token` returns, for an agent that does not install the SDK."""
    request = AWSRequest("POST", "https://sagemaker.amazonaws.com/", params={"Action": "CallWithBearerToken"})
    SigV4QueryAuth(SESSION.get_credentials().get_frozen_credentials(), "sagemaker", region, 43200).add_auth(request)
    signed = request.url.removeprefix("https://") + "&Version=1"
    return "sagemaker-api-key-" + base64.b64encode(signed.encode()).decode()


@cache
def clients(endpoint: str, region: str) -> tuple[OpenAI, Any]:
    # A session must not make clients on several threads at once, so this has its own.
    runtime = boto3.Session().client("sagemakerjobruntime", region, endpoint_url=endpoint)
    return OpenAI(base_url=f"{endpoint}/v1", api_key="set for each rollout"), runtime


@app.post("/invocations")
def play(request: dict[str, Any]) -> dict[str, str]:
    metadata, given = request["metadata"], request.get("inferenceParams") or {}
    job, rollout, region = metadata["jobArn"], metadata["rolloutId"], metadata["jobArn"].split(":")[3]
    # The calls back carry this agent's credentials, so only SageMaker should be able to reach this route.
    endpoint = os.environ.get("RFT_RUNTIME_ENDPOINT") or metadata.get("endpoint")
    model, runtime = clients(endpoint or f"https://job-runtime.sagemaker.{region}.api.aws", region)
    headers = {"X-Amzn-SageMaker-Job-Arn": job, "X-Amzn-SageMaker-Trajectory-Id": rollout}
    names = {"temperature": "temperature", "topP": "top_p", "maxTokens": "max_tokens"}
    sampling = {ours: given[theirs] for theirs, ours in names.items() if theirs in given}

    model = model.with_options(api_key=bearer_token(region), default_headers=headers)
    score = reward(request["prompt"], converse(model, request["prompt"], **sampling))

    runtime.complete_rollout(JobArn=job, TrajectoryId=rollout, Status="ready")
    runtime.update_reward(JobArn=job, TrajectoryId=rollout, Rewards=[score])
    return {}


@app.get("/ping")
def ping() -> dict[str, str]:
    return {"status": "Healthy"}


def lambda_handler(event: dict[str, Any], context: object) -> dict[str, str]:
    return play(event)
