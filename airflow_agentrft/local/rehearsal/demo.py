"""What `agentrft demo --train` adds to the demo: data that a tiny model can learn from, and a stand-in judge."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow_agentrft.agents.episode import Limits
from airflow_agentrft.agents.messages import Message, text_of
from airflow_agentrft.local.rehearsal.backend import RehearsalBackend
from airflow_agentrft.local.rehearsal.rewards import prime_math
from airflow_agentrft.local.rollouts.backend import bridge_agents
from airflow_agentrft.local.sandbox import Boxes
from airflow_agentrft.local.service import LocalService


@contextmanager
def rehearsing(service: LocalService, model: str, sandbox_url: str) -> Iterator[RehearsalBackend]:
    """Train for real on the examples' data, with a bridge to the example sandbox as the agent."""
    sums = [json.loads(line) for line in service.read(service.datasets["SFT"]).splitlines()]
    service.put(f"s3://{service.bucket}/data/sft.jsonl", sums + box_demonstrations())
    # Two turns are enough to win, and a model that flounders for longer only costs time.
    with bridge_agents(service, sandbox_url, Limits(max_turns=2)) as agents:
        backend = RehearsalBackend(model, agents=agents, judge=scripted_judge)
        backend.label += ", with a script as RLAIF's judge"
        with backend.serving(service):
            yield backend


def box_demonstrations() -> list[dict[str, Any]]:
    """Single turns from the example sandbox. Half of the opening moves open a box blindly.

    The base model hardly ever gives a valid command, so no reward could guide it. These teach it the commands, and
    leave it to AgentRFT to find that looking first pays.
    """
    rows = []
    for number, task_id in enumerate(Boxes.task_ids("train")):
        task = Boxes(task_id, {})
        chat, find, open_box = task.start(), f"find {task.wanted}", f"open {task.box_of[task.wanted]}"
        if number % 3 == 2:
            chat += [{"role": "assistant", "content": find}, {"role": "user", "content": task.step(find)[0]}]
        rows.append({"prompt": chat, "completion": open_box if number % 3 else find})
    return rows


def scripted_judge(messages: list[Message]) -> Message:
    """No model: 1 if the response ends on the reference's number, and otherwise 0."""
    parts = dict(re.findall(r"<(reference|response)>(.*?)</\1>", text_of(messages[-1]), re.DOTALL))
    score = float(prime_math(parts.get("response", ""), parts.get("reference", "")))
    return {"role": "assistant", "content": json.dumps({"score": score})}
