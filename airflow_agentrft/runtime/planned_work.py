"""Describes what later tasks would do with this task's data, to tell whether a run would repeat another."""

from __future__ import annotations

import dataclasses
import inspect
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from functools import partial
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg
from jinja2 import ChainableUndefined

from airflow_agentrft.rendered import digest
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.template_fields import declared
from airflow_agentrft.runtime.upstream import Task

if TYPE_CHECKING:
    from airflow.sdk import Context

#: Code, which Airflow does not list among a task's template fields.
_CODE = ("python_callable", "reward_function", "transform")
#: They say where results go and what they are called, not what is trained.
_LABELS = frozenset({"s3_output_path", "mlflow_experiment_name", "mlflow_run_name", "role", "lambda_role"})
_DATA = frozenset({"sources", "exclude", "dataset", "training_dataset", "validation_dataset"})
_FILES = ("source_folder", "requirements", "judge_prompt")


def work_digest(context: Context, list_data: Callable[[Any], object]) -> str:
    """Covers the jobs and gates downstream, the tasks that take the data, and the tasks that feed any of those.

    :param list_data: gives the versions of the files that a rendered argument names.
    """
    return digest(_Describer(context, list_data).tasks())


class _Describer:
    def __init__(self, context: Context, list_data: Callable[[Any], object]) -> None:
        self._context = context
        self._list_data = list_data
        self._me = upstream.as_written(context["task"])
        self._finished = self._me.get_flat_relative_ids(upstream=True)
        self._jinja = self._me.dag.get_template_env().overlay(undefined=ChainableUndefined, cache_size=0)
        # Not the run's dates or id, which would make every run differ.
        given: Mapping[str, Any] = context
        self._settings = {name: given.get(name) for name in ("params", "var", "macros")}
        self._settings["dag_run"] = {"conf": context["dag_run"].conf or {}}
        self._waiting: list[Task] = []

    def tasks(self) -> dict[str, Any]:
        downstream = self._me.get_flat_relatives(upstream=False)
        self._waiting = [task for task in downstream if is_kind(task, TaskKind.JOB | TaskKind.GATE)]
        # Without a job of ours, the work is in the user's own tasks.
        self._waiting = self._waiting or list(self._me.downstream_list)
        described: dict[str, Any] = {self._me.task_id: None}
        while self._waiting:
            if (task := self._waiting.pop()).task_id not in described:
                described[task.task_id] = self._task(task)
        return described

    def _task(self, task: Task) -> dict[str, Any]:
        operator = task.operator_class if task.is_mapped else type(task)
        names = declared(operator, "request_fields") or operator.template_fields
        counted = {*names, *_CODE} - _LABELS - set(declared(operator, "incidental_fields"))
        described: dict[str, Any] = {"operator": operator.__name__}
        for name in counted:
            value = upstream.argument(task, name)
            # Without defaults, an upgrade that adds an argument starts no job.
            if value is not None and not _is_default(operator, name, value):
                described[name] = [self._value(value), self._contents(name, value)]
                self._waiting += [each for each in upstream.sources(task, name) if each.task_id not in self._finished]
        return described

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return [value, self._rendered(value)] if "{" in value else value
        if isinstance(value, Mapping):
            given = value.data if isinstance(value, UserDict) else value
            if not isinstance(given, Mapping):
                return self._value(given)
            return {str(key): self._value(entry) for key, entry in given.items()}
        if isinstance(value, Sequence):
            return [self._value(entry) for entry in value]
        if isinstance(value, set | frozenset):
            return sorted(map(digest, map(self._value, value)))
        if value is None or isinstance(value, int | float | Path | timedelta | Enum):
            return value
        return self._object(value)

    def _object(self, value: Any) -> Any:
        if hasattr(value, "resolve"):  # Another task's output, a mapped group's argument, a param or a literal.
            wired = sorted({(task.task_id, key) for task, key in XComArg.iter_xcom_references(value)})
            if all(task_id in self._finished for task_id, _ in wired):
                with suppress(Exception):
                    return self._value(value.resolve(self._context))
            return wired
        if isinstance(value, partial):
            return self._value([value.func, value.args, value.keywords])
        if inspect.isfunction(function := inspect.unwrap(value) if callable(value) else None):
            return _code(function, set())
        if dataclasses.is_dataclass(value):
            return self._value({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)})
        return type(value).__name__

    def _rendered(self, template: str) -> str | None:
        try:
            return str(self._jinja.from_string(template).render(self._settings))
        except Exception:  # It needs a value that only its own task has.
            return None

    def _contents(self, name: str, value: Any) -> object:
        """Other data and code may change while its name stays the same."""
        if name in _FILES and isinstance(value, str | Path):
            with suppress(OSError, ValueError):
                root = Path(self._me.dag.folder, value)
                files = [path for path in [root, *sorted(root.rglob("*"))] if path.is_file() and path.suffix != ".pyc"]
                return [digest(path.read_bytes()) for path in files]
        if name in _DATA and not list(XComArg.iter_xcom_references(value)):
            with suppress(Exception):  # Its own task will say what is wrong with it.
                return self._list_data(self._me.render_template(value, self._context))
        return None


def _is_default(operator: type, name: str, value: Any) -> bool:
    signatures = (inspect.signature(vars(each)["__init__"]) for each in operator.__mro__ if "__init__" in vars(each))
    default = next((each.parameters[name].default for each in signatures if name in each.parameters), None)
    return type(default) is type(value) and bool(default == value)


def _code(function: Any, seen: set[Any]) -> list[Any]:
    """A function's source, with the constants that it reads and the functions of its own project that it calls."""
    seen.add(function)
    try:
        described: list[Any] = [inspect.getsource(function)]
    except OSError:
        described = [function.__code__.co_code.hex()]
    used = {name: function.__globals__.get(name) for name in _names(function.__code__)}
    with suppress(ValueError):
        used |= inspect.getclosurevars(function).nonlocals
    for name, value in sorted(used.items()):
        if inspect.isfunction(value) and value not in seen and "-packages" not in value.__code__.co_filename:
            described.append(_code(value, seen))
        elif isinstance(value, str | int | float | tuple | list | dict) and " at 0x" not in repr(value):
            described.append([name, repr(value)])
    return described


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
