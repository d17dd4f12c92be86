"""Sends an agent its rollout requests, as an AgentRFT or evaluation job does."""

import asyncio
import inspect
import json
import statistics
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from airflow_agentrft.agents.scores import reward_statistics
from airflow_agentrft.agents.transport import Transport
from airflow_agentrft.local.rollouts.policy import Policy
from airflow_agentrft.local.rollouts.runtime import JobRuntimeApi, Trajectory

Agent = Callable[[dict[str, Any]], Mapping[str, Any] | None]
"""Takes a rollout request. Returns `{}`, or an `errorType` and an `errorMessage`."""

NEVER_SAMPLED = "No sampling requests were received"
_PAUSE_SECONDS = 0.2
#: How long a stop waits for an agent's call to return, so that the agent can clean up.
_STOP_SECONDS = 2
_STOPPING = "The job is stopping"


def http_agent(url: str, *, timeout: float = 600, path: str = "/invocations") -> Agent:
    """An agent that serves AgentCore's `POST /invocations`, such as `agentrft bridge serve`."""
    transport = Transport(url)

    def invoke(payload: dict[str, Any]) -> Mapping[str, Any]:
        reply = transport.call(path, payload, timeout=timeout, attempts=1, repeatable=False)
        if isinstance(body := reply.json(), dict) and "errorType" in body:
            return body
        if reply.status in (404, 405):
            return {"errorType": f"HTTP {reply.status}", "errorMessage": f"The agent does not serve POST {path}."}
        return {} if reply.status // 100 == 2 else {"errorType": f"HTTP {reply.status}", "errorMessage": reply.detail}

    return invoke


def agent_at(url: str, *, timeout: float) -> Agent:
    """`url` is a server, or the whole address of a route such as `/rollout`."""
    Transport(url).close()  # Refuses a faulty address.
    parts = urlsplit(url)
    path = parts.path if parts.path.strip("/") else "/invocations"
    # A little longer than the rollout may take, so that the rollout's own limit is the one reported.
    return http_agent(f"{parts.scheme}://{parts.netloc}", timeout=timeout + 1, path=path)


def agent_function(function: Callable[..., Any], *, timeout: float) -> Agent:
    """`function` takes a request, or Lambda's event and context. It may be `async`."""
    parameters = inspect.signature(function).parameters.values()
    takes_context = sum(one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD for one in parameters) == 2

    def invoke(payload: dict[str, Any]) -> Any:
        deadline = time.monotonic() + timeout
        context = SimpleNamespace(get_remaining_time_in_millis=lambda: int((deadline - time.monotonic()) * 1000))
        reply = function(payload, context) if takes_context else function(payload)
        return asyncio.run(reply) if inspect.iscoroutine(reply) else reply

    return invoke


def prompt_of(row: Mapping[str, Any]) -> str:
    """All that an agent is sent of a row: its `prompt` column, or else its first."""
    prompt = row.get("prompt", next(iter(row.values()), ""))
    return prompt if isinstance(prompt, str) else json.dumps(prompt, default=str)


def play_rollouts(
    runtime: JobRuntimeApi,
    agent: Agent,
    job_arn: str,
    prompts: Sequence[str],
    policy: Policy,
    *,
    group_size: int = 1,
    inference_params: Mapping[str, Any] | None = None,
    concurrency: int = 8,
    timeout: float = 600,
    max_retries: int = 1,
    cancelled: Callable[[], bool] = lambda: False,
    endpoint: str | None = None,
) -> list[list[Trajectory]]:
    """One group of trajectories for each prompt, in order. One that failed every try has an `error` and no `reward`.

    `endpoint` is where `runtime` is served. Without it, the SageMaker SDK in an agent would call back to AWS.
    """
    interrupted = threading.Event()

    def stopping() -> bool:
        return interrupted.is_set() or cancelled()

    def attempt(prompt: str, rollout_seed: str) -> Trajectory:
        # Guess: a retry gets a new rollout id.
        trajectory = Trajectory(uuid.uuid4().hex, prompt, policy, rollout_seed)
        payload: dict[str, Any] = {"prompt": prompt, "metadata": {"jobArn": job_arn, "rolloutId": trajectory.id}}
        if endpoint:
            payload["metadata"]["endpoint"] = endpoint
        if inference_params:
            payload["inferenceParams"] = dict(inference_params)
        if stopping():
            trajectory.fail(_STOPPING)
            return trajectory
        with runtime.expecting(job_arn, trajectory):
            call = threading.Thread(target=_invoke, args=(agent, payload, trajectory), daemon=True)
            call.start()
            _wait_until_settled(trajectory, call, timeout, stopping)
        return trajectory

    def rollout(number: int) -> Trajectory:
        for _ in range(1 + max_retries):
            if (trajectory := attempt(prompts[number // group_size], f"/{number}")).reward is not None:
                break
        return trajectory

    with ThreadPoolExecutor(concurrency, thread_name_prefix="rollout") as pool:
        try:
            played = list(pool.map(rollout, range(len(prompts) * group_size)))
        finally:
            interrupted.set()  # After Ctrl-C, the pool would wait until each rollout had timed out.
    return [played[start : start + group_size] for start in range(0, len(played), group_size)]


def reward_metrics(groups: Sequence[Sequence[Trajectory]], success_threshold: float = 1.0) -> dict[str, float]:
    """SageMaker's metrics, less their `rollout/`, `val/` or `eval/` prefix. At least one rollout must have a reward."""
    rewards = reward_statistics([[one.reward for one in group] for group in groups], success_threshold)
    valid = [one for group in groups for one in group if one.reward is not None]
    turns = [len(one.turns) for one in valid]
    return {
        **{f"reward/{name}": value for name, value in rewards.items()},
        "turns/mean": statistics.fmean(turns),
        "turns/min": min(turns),
        "turns/max": max(turns),
        "tokens/response_mean": statistics.fmean(one.sample_tokens for one in valid),
    }


def _wait_until_settled(
    trajectory: Trajectory, call: threading.Thread, timeout: float, stopping: Callable[[], bool]
) -> None:
    deadline = time.monotonic() + timeout
    while call.is_alive() and time.monotonic() < deadline and not stopping():
        call.join(_PAUSE_SECONDS)
    if stopping():
        call.join(_STOP_SECONDS)
    # An agent may reply at once and play afterwards.
    while not trajectory.settled.wait(_PAUSE_SECONDS):
        if stopping():
            trajectory.fail(_STOPPING)
        elif time.monotonic() > deadline:
            late = f"The agent was still at work at the timeout of {timeout:g} s. " if call.is_alive() else ""
            trajectory.fail(late + _what_is_missing(trajectory))


def _what_is_missing(trajectory: Trajectory) -> str:
    if not trajectory.turns:
        return NEVER_SAMPLED
    uncalled = (
        "CompleteRollout or UpdateReward" if trajectory.status == "open" else "UpdateReward after CompleteRollout"
    )
    return f"No reward was received: the agent did not call {uncalled}"


def _invoke(agent: Agent, payload: dict[str, Any], trajectory: Trajectory) -> None:
    try:
        reply = agent(payload) or {}
    except Exception as error:
        reply = {"errorType": type(error).__name__, "errorMessage": str(error)}
    if isinstance(reply, Mapping) and "errorType" in reply and trajectory.reward is None:
        trajectory.fail(f"{reply['errorType']}: {reply.get('errorMessage')}")
