"""What a task can learn about the others in its run: where an argument comes from, and what they left in XCom."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import task_sdk
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.template_fields import HiddenValues

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)

#: An operator, or a mapped one. Airflow has no public type for the two.
Task = Any

_QUOTED = re.compile(r"""['"]([\w.-]+)['"]""")
#: Gives the same value in every task that has only one instance.
_PULL_BY_NAME = re.compile(r"""\b(ti|task_instance)\.xcom_pull\(\s*(task_ids\s*=\s*)?['"][\w.-]+['"]\s*[,)]""")
_OWN_CONTEXT = re.compile(r"\b(task|ti|task_instance|task_state_store|loop|map_index)\b")


def as_written(task: Task) -> Task:
    """The task in its DAG. The one that runs is a copy, whose arguments have been rendered."""
    return task.dag.task_dict[task.task_id]


def is_mapped(task: Task) -> bool:
    """Whether it is mapped itself, or is in a mapped group."""
    return bool(task.is_mapped or task.get_closest_mapped_task_group())


def ancestors(task: Task, kinds: TaskKind) -> list[Task]:
    found = [each for each in task.get_flat_relatives(upstream=True) if is_kind(each, kinds)]
    return sorted(found, key=lambda each: each.task_id)


def argument(task: Task, name: str) -> Any:
    """The argument before rendering."""
    task = as_written(task)
    if not task.is_mapped:
        return getattr(task, name, None)
    expanded = task.expand_input.value
    if isinstance(expanded, Mapping):
        return expanded.get(name, task.partial_kwargs.get(name))
    return task.partial_kwargs.get(name, expanded)


def references(task: Task, name: str) -> set[tuple[str, str]]:
    """The task id and XCom key of all that an argument reads, through `.output` or by naming a task in a template."""
    value = argument(task, name)
    named = {word for template in _templates(value) for word in _QUOTED.findall(template) if word in task.dag.task_dict}
    wired = {(source.task_id, key) for source, key in XComArg.iter_xcom_references(value)}
    return wired | {(task_id, "return_value") for task_id in named}


def varies_by_task(value: Any, *tasks: Task) -> bool:
    """Whether it holds a template that may render differently in each of these tasks, or at another time."""
    repeated = any(is_mapped(task) or task_sdk.enclosing_loop(task) for task in tasks)
    templates = (template if repeated else _PULL_BY_NAME.sub("", template) for template in _templates(value))
    return any(map(_OWN_CONTEXT.search, templates))


def sources(task: Task, name: str) -> list[Task]:
    return [task.dag.task_dict[task_id] for task_id in sorted({task_id for task_id, _ in references(task, name)})]


def trace(task: Task, name: str, ends: TaskKind) -> list[Task]:
    """The nearest tasks of these kinds behind an argument. Any other task is taken to pass on all that it follows."""
    found, seen, waiting = [], set(), sources(task, name)
    while waiting:
        each = waiting.pop(0)
        if each.task_id in seen:
            continue
        seen.add(each.task_id)
        if is_kind(each, ends):
            found.append(each)
        else:
            waiting += sorted(each.upstream_list, key=lambda parent: parent.task_id)
    return found


@dataclass(frozen=True)
class Instance:
    """Another task instance of the run."""

    id: TaskInstanceId
    task: Task
    state: str | None
    _pull: Callable[[str], Any] = field(repr=False, compare=False)

    @property
    def label(self) -> str:
        return self.id.label

    def pull(self, key: str = "return_value") -> Any:
        """None if it left no such XCom."""
        return self._pull(key)


class RunReader:
    """Reads the states and XComs of a run's tasks, as the running task sees them.

    In a loop it sees its own iteration. From outside, a loop is its last iteration.
    """

    def __init__(self, context: Context) -> None:
        self._ti = context["ti"]
        self._task = as_written(context["task"])
        self._me = task_sdk.identify(self._ti)
        self._loop = task_sdk.enclosing_loop(self._task)

    def instances(self, *tasks: Task, all_iterations: bool = False) -> list[Instance]:
        """The instances of these tasks, or of all. In a mapped group, only those with the running task's index.

        :param all_iterations: include the earlier iterations of each loop that the running task is not in.
        """
        chosen = tasks or sorted(self._task.dag.tasks, key=lambda task: task.task_id)
        latest, me = sorted(self._latest_states([task.task_id for task in chosen]).items()), self._me
        looped = [task.task_id for task in chosen if task_sdk.enclosing_loop(task)]
        ended = task_sdk.ended_in_loops(me.dag_id, me.run_id, looped) if looped else {}
        instances = []
        for task in chosen:
            states = {index: state for (task_id, index), state in latest if task_id == task.task_id}
            its_ended = {each: state for each, state in ended.items() if each.task_id == task.task_id}
            if task.task_id in looped and not self._shares_loop(task):
                instances += self._from_outside(task, states, its_ended, all_iterations)
                continue
            if any(each.iteration > me.iteration for each in its_ended):  # An earlier iteration was cleared.
                states = {each.map_index: state for each, state in its_ended.items() if each.iteration == me.iteration}
            if tasks and (index := self._sole_index(task)) is not None:
                states = {index: states.get(index)}
            instances += [self._instance(task, index, state) for index, state in states.items()]
        return instances

    def sole(self, task: Task) -> Instance | None:
        """The one instance of `task` that bears on the running one. None if several may."""
        return None if self._sole_index(task) is None else next(iter(self.instances(task)), None)

    def count(self, task: Task) -> int:
        """How many instances a mapped task has, whichever of them the running task sees."""
        return len(self._latest_states([task.task_id]))

    def previous(self, task: Task, key: str = "return_value", map_index: int = -1) -> Any:
        """What a task of the running task's loop left in the iteration before. None in the first."""
        if not self._shares_loop(task) or self._me.iteration == 1:
            return None
        return task_sdk.pull_xcom(self._id(task, map_index), key, previous_iteration=True)

    def every_iteration(self, task: Task, key: str = "return_value") -> list[Any]:
        """The values of all the task's instances that have one. Of the running task's loop, only this iteration's."""
        return task_sdk.pull_all_xcoms(self._id(task, -1), key)

    def _latest_states(self, task_ids: list[str]) -> dict[tuple[str, int], str | None]:
        found = self._ti.get_task_states(self._me.dag_id, task_ids=task_ids, run_ids=[self._me.run_id])
        return task_sdk.parse_states(found.get(self._me.run_id, {}), task_ids)

    def _shares_loop(self, task: Task) -> bool:
        return self._loop is not None and task_sdk.enclosing_loop(task) == self._loop

    def _sole_index(self, task: Task) -> int | None:
        if task.is_mapped:
            return None
        if (group := task.get_closest_mapped_task_group()) is None:
            return -1
        own_group = self._task.get_closest_mapped_task_group()
        return self._me.map_index if own_group is not None and own_group.group_id == group.group_id else None

    def _id(self, task: Task, index: int) -> TaskInstanceId:
        if self._shares_loop(task):
            return replace(self._me, task_id=task.task_id, map_index=index, region_id=None)
        return TaskInstanceId(self._me.dag_id, self._me.run_id, task.task_id, index)

    def _instance(self, task: Task, index: int, state: str | None) -> Instance:
        # Given an index, Airflow logs an error for an absent XCom.
        which: dict[str, Any] = {"map_indexes": index} if index >= 0 else {}
        return Instance(
            self._id(task, index), task, state, lambda key: self._ti.xcom_pull(task_ids=task.task_id, key=key, **which)
        )

    def _from_outside(
        self, task: Task, latest: dict[int, str | None], ended: dict[TaskInstanceId, str], all_iterations: bool
    ) -> list[Instance]:
        @cache
        def values(key: str) -> dict[TaskInstanceId, Any]:
            if (matched := _match(self.every_iteration(task, key), ended)) is not None:
                return matched
            problem = f"Only some iterations of {task.task_id} left the XCom {key!r}, and Airflow does not say which."
            if not all_iterations:  # A caller that wants the last iteration decides on it. One that wants all reports.
                raise InvalidInputError(
                    f"{problem} Clear those that were marked by hand, or move this task into the loop."
                )
            log.warning("%s It is left out.", problem)
            return {}

        def pull(instance: TaskInstanceId, key: str) -> Any:
            return values(key).get(instance)

        if not ended:
            return [Instance(self._id(task, index), task, state, lambda _: None) for index, state in latest.items()]
        last = max(each.iteration for each in ended)
        return [
            Instance(each, task, state, partial(pull, each))
            for each, state in ended.items()
            if all_iterations or each.iteration == last
        ]


def _match(values: list[Any], ended: dict[TaskInstanceId, str]) -> dict[TaskInstanceId, Any] | None:
    """Say whose each value is. Airflow lists a loop's XComs in order, but without names and without gaps.

    With three iterations and three values, each has its own. With two values and two successes, those have them.
    Otherwise it cannot be told, and the result is None.
    """
    for having in (set(ended.values()), {"success", "failed", "skipped"}, {"success", "failed"}, {"success"}):
        owners = [each for each, state in ended.items() if state in having]
        if len(owners) == len(values):
            return dict(zip(owners, values, strict=True))
    return None if values else {}


def _templates(value: Any) -> Iterator[str]:
    if isinstance(value, str) and ("{{" in value or "{%" in value):
        yield value
    elif isinstance(value, HiddenValues):
        yield from _templates(value.data)
    elif isinstance(value, Mapping | list | tuple):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from _templates(entry)
