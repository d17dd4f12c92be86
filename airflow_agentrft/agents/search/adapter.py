"""Lets GEPA score prompts on sandbox episodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gepa.core.adapter import EvaluationBatch

from airflow_agentrft.agents.batch import Player
from airflow_agentrft.agents.chat import ChatEndpoint
from airflow_agentrft.agents.episode import Episode
from airflow_agentrft.agents.messages import Message, text_of
from airflow_agentrft.agents.tasks import Task

_MAX_CHARACTERS = 6000
_ENDINGS = {
    "finished": "The episode ran to its end",
    "turn_cap": "The agent ran out of turns",
    "time_cap": "The agent ran out of time",
    "context_full": "The conversation grew too long for the model",
    "action_rejected": "The environment rejected the agent's last message as invalid",
}


class SandboxAdapter:
    def __init__(self, player: Player) -> None:
        self._player = player

    def evaluate(
        self, batch: list[Task], candidate: dict[str, str], capture_traces: bool = False
    ) -> EvaluationBatch[Episode, str]:
        tasks = [replace(task, prompts=candidate) for task in batch]
        first = self._player.play(tasks, max_broken=len(tasks))
        # GEPA needs a score for every task, but a broken episode has none, and a zero would blame the prompt for an
        # outage. So each broken episode is played once more, and a second break fails the search.
        second = iter(self._player.play([outcome.task for outcome in first if not outcome.episode], max_broken=0))
        episodes = [episode for outcome in first if (episode := outcome.episode or next(second).episode)]
        return EvaluationBatch(
            outputs=[episode.ending for episode in episodes],
            scores=[episode.reward for episode in episodes],
            trajectories=episodes if capture_traces else None,
        )

    def make_reflective_dataset(
        self, candidate: dict[str, str], eval_batch: EvaluationBatch[Episode, str], components_to_update: list[str]
    ) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        examples = [_feedback(episode) for episode in eval_batch.trajectories or []]
        return dict.fromkeys(components_to_update, examples)


def reflection_through(endpoint: ChatEndpoint) -> Callable[[str | list[Message]], str]:
    return lambda asked: text_of(endpoint([{"role": "user", "content": asked}] if isinstance(asked, str) else asked))


def _feedback(episode: Episode) -> dict[str, str]:
    roles = [message["role"] for message in episode.messages]
    opening = roles.index("assistant")
    return {
        "Inputs": _shortened(episode.messages[:opening]),
        "Generated Outputs": _shortened(episode.messages[opening:]),
        "Feedback": f"{_ENDINGS[episode.ending]}, after {episode.turns} turns. Its reward was {episode.reward:g}.",
    }


def _shortened(messages: Sequence[Message]) -> str:
    text, half = "\n".join(f"{message['role']}: {text_of(message)}" for message in messages), _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
