"""`agentrft agent`: try your own agent before a job is paid for."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from airflow_agentrft.cli.account import Profile, Region
from airflow_agentrft.cli.reward import finish, rows_of
from airflow_agentrft.cli.terminal import AsJson
from airflow_agentrft.cli.validate import Encoding
from airflow_agentrft.errors import InvalidInputError

if TYPE_CHECKING:
    from airflow_agentrft.local.rollouts import Policy, Trajectory

app = typer.Typer(name="agent", help="Try an AgentRFT agent on this machine.", no_args_is_help=True)


@app.command("test")
def try_agent(
    url: Annotated[str, typer.Argument(help="The agent's address. Without a path, /invocations is called.")],
    prompt: Annotated[list[str] | None, typer.Option(help="A task to play. Repeat it for more.")] = None,
    dataset: Annotated[str | None, typer.Option(help="A file, a folder or an S3 prefix to take tasks from.")] = None,
    tasks: Annotated[int, typer.Option(min=1, help="How many tasks of --dataset to play, each twice.")] = 2,
    script: Annotated[Path | None, typer.Option(help="A JSON list of the model's replies, one a turn.")] = None,
    model_url: Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint, ending in /v1.")] = None,
    model: Annotated[str, typer.Option(help="The model's name at --model-url.")] = "default",
    model_token: Annotated[str | None, typer.Option(envvar="AGENTRFT_MODEL_TOKEN", help="Its API key.")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds allowed for a rollout.")] = 60,
    runtime_port: Annotated[int, typer.Option(help="The port for the agent's calls back; 0 picks a free one.")] = 0,
    as_json: AsJson = False,
    encoding: Encoding = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Play a few rollouts as AgentRFT would. Exits with 1 if the agent would fail in a job."""
    from airflow_agentrft.local.rollouts.check import check_agent
    from airflow_agentrft.local.rollouts.driver import agent_at, prompt_of

    if bool(prompt) == bool(dataset):
        raise InvalidInputError("Give the tasks with either --prompt or --dataset.")
    policy = _policy(script, model_url, model, model_token)
    rows = rows_of(dataset, encoding, profile, region, count=tasks, techniques=["AgentRFT"]) if dataset else []
    prompts = prompt or [prompt_of(row) for _, row in rows]
    report = check_agent(agent_at(url, timeout=timeout), prompts, policy, timeout=timeout, port=runtime_port)
    rollouts = [
        {"prompt": one.prompt, "turns": len(one.turns), "reward": one.reward, "error": one.error}
        for one in report.rollouts
    ]
    finish({"rollouts": rollouts} if as_json else None, map(_line, report.rollouts), report.errors, report.warnings)


def _line(rollout: "Trajectory") -> str:
    calls = sum(len(turn.tool_calls) for turn in rollout.turns)
    reward = "no reward" if rollout.reward is None else f"reward {rollout.reward:g}"
    return f"{rollout.prompt!r:.60}: {reward}, turns {len(rollout.turns)}, tool calls {calls}"


def _policy(script: Path | None, url: str | None, model: str, token: str | None) -> "Policy":
    from airflow_agentrft.agents.transport import Transport
    from airflow_agentrft.local.rollouts.policy import EndpointPolicy, ScriptedPolicy, SimulatedPolicy

    if script and url:
        raise InvalidInputError("Give either --script or --model-url.")
    if url:
        Transport(url, token=token).close()  # Refuses a faulty address now, so that the agent is not blamed.
        return EndpointPolicy(url, model, token)
    try:
        return ScriptedPolicy(json.loads(script.read_bytes())) if script else SimulatedPolicy(1)
    except (OSError, json.JSONDecodeError, UnicodeError) as error:
        raise InvalidInputError(f"{script} must be a JSON list of the model's replies: {error}") from error
