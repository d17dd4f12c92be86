"""What `run_dag` returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_agentrft.jobs.task_instance import TaskInstanceId


@dataclass
class TaskResult:
    """One task instance, with its `state`, `tries`, `xcom`, `store` (its task state), `asset_events` and `error`.

    `errors`, `deferrals` and `log` cover all of its tries.
    """

    state: str | None = None
    tries: int = 0
    xcom: dict[str, Any] = field(default_factory=dict)
    store: dict[str, Any] = field(default_factory=dict)
    asset_events: list[dict[str, Any]] = field(default_factory=list)
    error: BaseException | None = None
    errors: list[BaseException] = field(default_factory=list, repr=False)
    deferrals: list[dict[str, Any]] = field(default_factory=list, repr=False)
    log: str = field(default="", repr=False)

    @property
    def output(self) -> Any:
        """What the task returned."""
        return self.xcom.get("return_value")


@dataclass(frozen=True)
class Clear:
    """Which tasks of a finished run to clear."""

    run_id: str
    task_ids: Sequence[str]
    #: None for every iteration.
    iteration: int | None
    keep_task_state: bool

    def covers(self, task: TaskInstanceId) -> bool:
        return task.task_id in self.task_ids and self.iteration in (None, task.iteration)


@dataclass
class DagResult:
    """A finished run, with its `state` and `run_id`.

    `run["sft"]` is a task's `TaskResult`, and `run["sft", 2]` is one instance of a mapped task. For a task in a loop,
    both give the last iteration.
    """

    state: str
    run_id: str
    tasks: dict[TaskInstanceId, TaskResult]
    _rerun: Callable[[Clear], DagResult] = field(repr=False)
    _iteration: int | None = None

    def __getitem__(self, key: str | tuple[str, int]) -> TaskResult:
        found = self.iterations(key) if isinstance(key, str) else self.iterations(*key)
        if not found:
            raise KeyError(f"The run has no task {key!r}. It has {list(self.states)}.")
        return found[-1]

    @property
    def states(self) -> dict[str, str | None]:
        """Each task's state: a mapped one under `task_id[index]`, and one in a loop under `task_id#iteration`."""
        return {task.label: result.state for task, result in self.tasks.items()}

    def mapped(self, task_id: str) -> list[TaskResult]:
        """Every instance of the task, by iteration and then by map index."""
        return [result for task, result in self.tasks.items() if task.task_id == task_id]

    def iterations(self, task_id: str, map_index: int = -1) -> list[TaskResult]:
        """The task in each iteration of its loop, from the first."""
        return [each for task, each in self.tasks.items() if (task.task_id, task.map_index) == (task_id, map_index)]

    def iteration(self, number: int) -> DagResult:
        """The part of the run that is this iteration of a loop, counted from 1."""
        tasks = {task: result for task, result in self.tasks.items() if task.in_loop and task.iteration == number}
        if not tasks:
            raise KeyError(f"The run has no iteration {number}. It has {list(self.states)}.")
        return replace(self, tasks=tasks, _iteration=number)

    def check(self) -> DagResult:
        """Return this result if the run succeeded. Otherwise raise the exception of the first failed task, by id."""
        for task in self.tasks.values():
            if task.state == "failed" and task.error:
                raise task.error
        if self.state != "success" or "failed" in self.states.values():
            raise AssertionError(f"The run ended {self.state}: {self.states}")
        return self

    def clear(self, *task_ids: str, keep_task_state: bool = False) -> DagResult:
        """Clear these tasks, but none downstream of them. Runs the same DAG run to its end again, and returns that.

        :param keep_task_state: Keep the tasks' state store, which Airflow 3.4 otherwise empties. 3.3 always keeps it.
        """
        return self._rerun(Clear(self.run_id, task_ids, self._iteration, keep_task_state))
