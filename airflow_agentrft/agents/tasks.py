"""A reference to one sandbox task, and its form in an AgentRFT prompt dataset."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_agentrft.agents.messages import checked_prompts
from airflow_agentrft.errors import InvalidInputError

_FORMAT = 1


@dataclass(frozen=True)
class Task:
    """One of a sandbox's tasks. It holds no address, so a dataset cannot send the bridge to another server."""

    env_type: str
    task_id: str
    params: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)

    def to_prompt(self) -> str:
        """The text for a dataset's `prompt` column, which is all that AgentRFT hands to the agent."""
        reference = {"format": _FORMAT, "env_type": self.env_type, "task_id": self.task_id, "params": self.params}
        return json.dumps(reference | ({"prompts": self.prompts} if self.prompts else {}))

    @classmethod
    def from_prompt(cls, prompt: object) -> "Task":
        try:
            reference = json.loads(prompt) if isinstance(prompt, str) else prompt
        except (ValueError, RecursionError):
            reference = None
        if not isinstance(reference, dict):
            raise InvalidInputError(
                f'The prompt must be a task reference such as {{"env_type": "bfcl", "task_id": "7"}}, '
                f"not {str(prompt)[:80]!r}. Write the dataset with SandboxDatasetOperator."
            )
        if reference.get("format", _FORMAT) != _FORMAT:
            raise InvalidInputError(
                f"The task reference has format {reference['format']!r}, and this bridge reads format {_FORMAT}. "
                "Deploy the bridge from the release that wrote the dataset."
            )
        env_type, task_id, params = reference.get("env_type"), reference.get("task_id"), reference.get("params") or {}
        problems = []
        if not isinstance(env_type, str) or not env_type:
            problems.append("The task reference needs an env_type, as text.")
        if isinstance(task_id, bool) or not isinstance(task_id, str | int) or task_id == "":
            problems.append("The task reference needs a task_id, as text or a whole number.")
        if not isinstance(params, dict):
            problems.append("The task reference's params must be an object.")
        if problems:
            raise InvalidInputError(problems)
        return cls(str(env_type), str(task_id), params, checked_prompts(reference.get("prompts")))


def in_epochs(task_ids: Sequence[str], *, seed: int, min_rows: int = 0) -> Iterator[str]:
    """Repeat all ids, shuffled each time, until there are `min_rows`. Each task appears equally often."""
    # Sorted first, because a server may list its tasks in a different order on each start.
    epoch, shuffler = sorted(set(task_ids)), random.Random(seed)
    for _ in range(max(1, -(-min_rows // len(epoch))) if epoch else 0):
        shuffler.shuffle(epoch)
        yield from epoch
