"""Before a task pays for a job, it asks the tasks downstream whether they are bound to refuse the result.

An operator answers with a class method, which returns a sentence for each problem:

    @classmethod
    def preflight(cls, later: LaterTask) -> list[str]: ...

It may also raise an error whose `retryable` is False. If it needs an argument that is not known yet, it is left out.
Each class among the operator's bases is asked on its own, so none calls `super`.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from airflow.sdk import XComArg

from airflow_agentrft import rendered
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message
from airflow_agentrft.errors import AgentRFTError, InvalidInputError
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.planned_data import planned_by
from airflow_agentrft.runtime.upstream import Instance, RunReader, Task

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)
T = TypeVar("T")

_WRITE_NO_DATA = TaskKind.JOB | TaskKind.LOOKUP | TaskKind.GATE | TaskKind.REVIEW | TaskKind.PROMOTION
_ENTRY_POINTS = {"execute", "pre_execute", "build"}
_CONNECTION = {"aws_conn_id": "aws_default", "region_name": None, "verify": None, "botocore_config": None}


class NotKnownYet(Exception):
    """An argument depends on a task that has not succeeded, or differs between a mapped task's instances."""


class LaterTask:
    """A task of the running task's DAG, with as much of its arguments as the run has settled."""

    def __init__(
        self, context: Context, task: Task, cache: dict[Hashable, Any], own: Mapping[str, Any] | None = None
    ) -> None:
        #: The context of the running task, which is about to create a job.
        self.context = context
        #: As written in the DAG. It may be mapped.
        self.task = task
        self._cache = cache
        #: The expanded arguments, if this stands for one instance of a mapped task.
        self._own = own

    def instances(self) -> list[LaterTask]:
        """One for each instance that the DAG file spells out in `expand` or `expand_kwargs`, or else the task."""
        expanded = self.task.expand_input.value if self.task.is_mapped else None
        each: list[Mapping[str, Any] | None] = [None]
        if isinstance(expanded, list):
            each = [own if isinstance(own, Mapping) else None for own in expanded]
        elif isinstance(expanded, Mapping):
            lists = {name: values for name, values in expanded.items() if _is_spelled_out(values)}
            each = [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
        return [LaterTask(self.context, self.task, self._cache, own) for own in each]

    def other(self, task: Task) -> LaterTask:
        return LaterTask(self.context, task, self._cache)

    def value(self, name: str, default: Any = None) -> Any:
        """The rendered argument. `default` stands in where a mapped task was not given it. Raises `NotKnownYet`."""
        task = self.task
        if self._own and name in self._own:
            if not _is_spelled_out([self._own[name]]):
                raise NotKnownYet(name)
            return self._own[name]
        if task.is_mapped:
            expanded = task.expand_input.value
            # With `expand_kwargs`, an instance that is not spelled out may set any argument that `partial` leaves.
            may_be_set = self._own is None and name not in task.partial_kwargs
            if name in expanded if isinstance(expanded, Mapping) else may_be_set:
                raise NotKnownYet(name)
            if name not in task.partial_kwargs:
                return default
        written = upstream.argument(task, name)
        settled = all(map(self.has_succeeded, upstream.sources(task, name)))
        if not settled or upstream.varies_by_task(written, task, self._asker):
            raise NotKnownYet(name)
        if name not in task.template_fields:
            return written
        render = partial(self.context["task"].render_template, written, self._its_context)
        # Several tasks take the same output, and each rendering is a request to Airflow.
        return self.once(("output", str(written)), render) if _is_plain_output(written) else render()

    @property
    def _asker(self) -> Task:
        return upstream.as_written(self.context["task"])

    @cached_property
    def _its_context(self) -> Context:
        """The running task's context, with this task's own `params`. As in Airflow, the run's `conf` comes first."""
        context, conf = self.context.copy(), self.context["dag_run"].conf or {}
        layers = (self.task.dag.params, self.task.params)
        context["params"] = {name: layer[name] for layer in layers for name in layer if name not in conf} | conf
        return context

    def dataset(self) -> str | None:
        """The argument `dataset`, once its files are final. Raises `NotKnownYet`."""
        self.require_final_inputs()
        return rendered.text("dataset", self.value("dataset"))

    def require_final_inputs(self) -> None:
        """Raise `NotKnownYet` while a task upstream may still write or create what this one needs."""
        harmless = upstream.sources(self.task, "evaluator")
        for task in self.task.get_flat_relatives(upstream=True):
            if task not in harmless and not is_kind(task, _WRITE_NO_DATA) and not self.has_succeeded(task):
                raise NotKnownYet("input")
            if is_kind(task, TaskKind.DATA) and self.once(("only planned", task.task_id), partial(self._planned, task)):
                raise NotKnownYet("input")

    def _planned(self, task: Task) -> bool:
        return any(planned_by(each) for each in self.instances_in_run(task))

    def model_to_come(self) -> str:
        """The argument `model`, or a stand-in with the same base: the model that its chain of trainers starts from."""
        running = self.context["task"]
        if self.task.task_id == running.task_id:
            return rendered.required_text("model", getattr(running, "model", None))
        if trainer := self.trainer_to_come():
            return trainer.model_to_come()
        if model := rendered.text("model", self.value("model")):
            return model
        raise NotKnownYet("model")

    def trainer_to_come(self) -> LaterTask | None:
        """The trainer whose result is the argument `model`, until it has succeeded."""
        model = (self._own or {}).get("model", upstream.argument(self.task, "model"))
        outputs = {(source.task_id, key) for source, key in XComArg.iter_xcom_references(model)}
        for task_id, _ in outputs if isinstance(model, XComArg) else ():
            trainer = self.task.dag.task_dict[task_id]
            trains = is_kind(trainer, TaskKind.JOB) and getattr(trainer.operator_class, "technique", None)
            if outputs == {(task_id, "return_value")} and trains and not self.has_succeeded(trainer):
                return self.other(trainer)
        return None

    def failed_sources(self, name: str) -> list[str]:
        """The tasks that the argument comes from and that have failed for good, so that this task will not run."""
        if self.task.trigger_rule != "all_success":
            return []
        sources = [task for task in upstream.sources(self.task, name) if task in self.task.upstream_list]
        instances = [each for task in sources for each in self.instances_in_run(task)]
        return [each.label for each in instances if each.state == "failed" and not each.id.is_mapped]

    def has_succeeded(self, task: Task) -> bool:
        instances = self.instances_in_run(task)
        return bool(instances) and all(each.state == "success" for each in instances)

    def has_begun(self) -> bool:
        """Whether an instance of the task has a state, as after a clear of only the running task."""
        return any(each.state for each in self.instances_in_run(self.task))

    def instances_in_run(self, task: Task) -> list[Instance]:
        return self.once(("instances", task.task_id), lambda: RunReader(self.context).instances(task))

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Share a costly answer among all the tasks that are asked."""
        if key not in self._cache:
            self._cache[key] = compute()
        answer: T = self._cache[key]
        return answer

    def connection_settings(self) -> dict[str, Any]:
        return {name: self.value(name, default) for name, default in _CONNECTION.items()}

    @cached_property
    def aws(self) -> AwsClients:
        """The clients of the task's own connection and region."""
        settings = self.connection_settings()
        return self.once(("aws", repr(settings)), lambda: CustomizationHook(**settings).aws)


def ask_later_tasks(context: Context, aws: AwsClients) -> None:
    """Raise what a task downstream is bound to raise. A check that cannot be made stops nothing.

    :param aws: The running task's clients. They serve each later task that has the same connection arguments.
    """
    if not context["task"].downstream_task_ids:
        return
    own_settings = {name: getattr(context["task"], name) for name in _CONNECTION}
    cache: dict[Hashable, Any] = {("aws", repr(own_settings)): aws}
    problems = []
    for task, preflight in checks_of(bound_to_follow(upstream.as_written(context["task"]))):
        try:
            found = preflight(LaterTask(context, task, cache))
        except NotKnownYet as unknown:
            log.debug("Task %s was not checked ahead, since its %s is not known yet.", task.task_id, unknown)
            continue
        except InvalidInputError as error:
            found = error.problems
        except Exception as error:
            if isinstance(error, AgentRFTError) and not error.retryable:
                raise
            log.warning("Task %s could not be checked ahead: %s", task.task_id, error_message(error))
            continue
        problems += [f"No job was created, since task {task.task_id} would fail later. {each}" for each in found]
    if problems:
        raise InvalidInputError(problems)


def _is_plain_output(value: Any) -> bool:
    """Whether it is one XCom of one task, such as `data.output["test"]`, and not the result of `map` or `zip`."""
    return isinstance(value, XComArg) and hasattr(value, "key")


def _is_spelled_out(values: Any) -> bool:
    """Whether it is a list that holds neither another task's output nor a template."""
    return isinstance(values, list) and not list(XComArg.iter_xcom_references(values)) and "{{" not in repr(values)


def checks_of(tasks: list[Task]) -> Iterator[tuple[Task, Callable[[LaterTask], list[str]]]]:
    for task in tasks:
        operator = task.operator_class
        # The user's own code, in a subclass or a callback, may change the arguments before the task uses them.
        overridden = any(
            not each.__module__.startswith(("airflow.", "airflow_agentrft.")) and _ENTRY_POINTS & vars(each).keys()
            for each in operator.__mro__
        )
        if not overridden and not getattr(task, "_pre_execute_hook", None):
            own = (vars(each).get("preflight") for each in operator.__mro__)
            yield from ((task, check.__get__(None, operator)) for check in own if check)


def bound_to_follow(running: Task) -> list[Task]:
    """The tasks downstream, except those that a branch may skip while the job's result is used elsewhere."""
    branches = [task for task in running.dag.tasks if hasattr(task.operator_class, "do_branch")]
    optional = {
        each
        for branch in branches
        if running.task_id not in branch.get_flat_relative_ids(upstream=False)
        for each in branch.get_flat_relative_ids(upstream=False)
    }
    later = [task for task in running.get_flat_relatives(upstream=False) if task.task_id not in optional]
    return sorted(later, key=lambda task: task.task_id)
