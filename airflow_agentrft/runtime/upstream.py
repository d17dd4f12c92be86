"""What a task can learn about the others in its run: where an argument comes from, and what they left in XCom."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg

from airflow_agentrft.runtime.hidden_values import HiddenValues
from airflow_agentrft.runtime.kinds import TaskKind, is_kind

if TYPE_CHECKING:
    from airflow.sdk import Context

#: An operator, or a mapped one. Airflow has no public type for the two.
Task = Any

_QUOTED = re.compile(r"""['"]([\w.-]+)['"]""")


def as_written(task: Task) -> Task:
    """The task in its DAG. The one that runs is a copy, whose arguments have been rendered."""
    return task.dag.task_dict[task.task_id]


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


def states(context: Context, task: Task) -> dict[int, str | None]:
    """By map index, each instance of `task` that bears on the running one."""
    ti = context["ti"]
    found = ti.get_task_states(ti.dag_id, task_ids=[task.task_id], run_ids=[ti.run_id]).get(ti.run_id, {})
    by_index = {int(key.removeprefix(task.task_id).lstrip("_") or -1): state for key, state in found.items()}
    own = sole_index(context, task)
    return dict(sorted(by_index.items())) if own is None else {own: by_index.get(own)}


def sole_index(context: Context, task: Task) -> int | None:
    """The map index of the one instance of `task` that bears on the running one. None if several may."""
    if task.is_mapped:
        return None
    group = task.get_closest_mapped_task_group()
    if group is None:
        return -1
    own_group = as_written(context["task"]).get_closest_mapped_task_group()
    return context["ti"].map_index if own_group is not None and own_group.group_id == group.group_id else None


def pull(context: Context, task: Task, index: int, key: str = "return_value") -> Any:
    if index < 0:  # Given an index, Airflow logs an error for an absent XCom.
        return context["ti"].xcom_pull(task_ids=task.task_id, key=key)
    return context["ti"].xcom_pull(task_ids=task.task_id, key=key, map_indexes=index)


def _templates(value: Any) -> Iterator[str]:
    if isinstance(value, str) and ("{{" in value or "{%" in value):
        yield value
    elif isinstance(value, HiddenValues):
        yield from _templates(value.data)
    elif isinstance(value, Mapping | list | tuple):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from _templates(entry)
