"""Which Airflow task instance this is. It imports no Airflow, so tags, budgets and the registry can all use it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

#: The states in which a task instance, or a DAG run, will not run again unless it is cleared.
ENDED_STATES = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})


@dataclass(frozen=True, slots=True, order=True)
class TaskInstanceId:
    """The same for every try of a task instance, and after a clear."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1
    #: The round of the enclosing loop, counted from 1 as Airflow does. 0 outside a loop.
    iteration: int = 0
    #: Clearing a loop's gate replaces the later iterations with new task instances. Airflow numbers these reruns of
    #: the loop: the first run is trajectory 1.
    trajectory: int = 1
    #: Airflow's key for the part of a loop that holds it, which finds its state among those of other iterations. Only
    #: a worker and a job's tags know it, so it is no part of the identity.
    region_id: str | None = field(default=None, compare=False)

    @property
    def is_mapped(self) -> bool:
        return self.map_index >= 0

    @property
    def in_loop(self) -> bool:
        return self.iteration > 0

    @property
    def label(self) -> str:
        """Its name within the run: `sft`, `sft[3]` if mapped, `sft#2` or `sft#2[3]` in a loop's second iteration."""
        iteration = f"#{self.iteration}" if self.in_loop else ""
        return self.task_id + iteration + (f"[{self.map_index}]" if self.is_mapped else "")

    def __str__(self) -> str:
        return f"{self.dag_id}.{self.label} of run {self.run_id}"

    def with_map_index(self, map_index: int) -> TaskInstanceId:
        return self if map_index == self.map_index else replace(self, map_index=map_index)

    def to_json(self) -> dict[str, Any]:
        """The loop's fields appear only in a loop, so names and digests made from this stay as 0.2 made them."""
        ids = {"dag_id": self.dag_id, "run_id": self.run_id, "task_id": self.task_id, "map_index": self.map_index}
        return ids | ({"iteration": self.iteration, "trajectory": self.trajectory} if self.in_loop else {})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> TaskInstanceId:
        """Other keys in `stored` are ignored."""
        ids = (stored["dag_id"], stored["run_id"], stored["task_id"], stored["map_index"])
        return cls(*ids, stored.get("iteration", 0), stored.get("trajectory", 1))
