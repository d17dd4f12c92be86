"""Makes Airflow's task loops work with a quality gate: train, evaluate, and go round again until the gate passes.

Airflow ends each round with a task of its own that calls `until`. It is "the loop's gate" here.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, cast

from airflow.sdk import Context, TaskGroup, TriggerRule, XComArg

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.rendered import whole_number
from airflow_agentrft.runtime.compat import HAS_LOOPS
from airflow_agentrft.runtime.compat.task_sdk import enclosing_loop, identify, loop_gate
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.upstream import RunReader, Task, as_written, is_mapped

log = logging.getLogger(__name__)
P = ParamSpec("P")

#: The arguments that take one model or one model's scores, and so cannot take a value for each round.
_SINGLE_VALUED = ("model", "scores", "baseline")


def until_passed(*, max_rounds: int) -> Callable[[Callable[P, object]], Callable[P, TaskGroup]]:
    """Make a function into a task group that repeats until its last task, a `QualityGateOperator`, passes a model.

    Calling the function returns the group, in which ``rounds["sft"]`` is the task with that id. Airflow 3.3 cannot
    repeat tasks, so there the group runs one round, and its name in the UI says so.

    :param max_rounds: The most rounds to run. If the gate rejects them all, the tasks after the group are skipped.
    """
    from airflow.sdk import task_group  # It loads all of Airflow's decorators, which other DAGs need not wait for.

    most = whole_number("max_rounds", max_rounds)

    def decorate(body: Callable[P, object]) -> Callable[P, TaskGroup]:
        name = body.__name__

        @wraps(body)
        def build(*args: P.args, **kwargs: P.kwargs) -> TaskGroup:
            def add_tasks() -> None:
                body(*args, **kwargs)

            one_round: Any = task_group(group_id=name, tooltip=body.__doc__ or "")(add_tasks)
            if HAS_LOOPS:
                group = one_round.loop(max_iterations=most, until=gate_passed)
                [end] = group.get_leaves()  # The loop's gate.
                last = list(end.upstream_list)
            else:
                log.warning("The group %s runs only one round, since loops need Airflow 3.4.", name)
                group = one_round.override(group_display_name=f"{name} (one round: loops need Airflow 3.4)")()
                last = list(group.get_leaves())
            if len(last) != 1 or not is_kind(last[0], TaskKind.GATE) or is_mapped(last[0]):
                raise InvalidInputError(
                    f"{name} must end in one QualityGateOperator that is not mapped. For a loop of another shape, use "
                    "Airflow's @task_group and its method loop()."
                )
            last[0].round_task_ids = frozenset(task.task_id for task in group)
            return cast("TaskGroup", group)

        return build

    return decorate


def gate_passed(loop: Any) -> bool:
    """Ends the loop once the quality gate has passed a model, or has been marked as a success."""
    result = loop.result
    return result is None or bool(result["passed"])


def model_of_previous_round(context: Context) -> str | None:
    """The package that the running trainer made one round ago. None in the first round, and outside a loop."""
    me = identify(context["ti"])
    if not me.in_loop or me.iteration == 1:
        return None
    if model := RunReader(context).previous(as_written(context["task"]), map_index=me.map_index):
        return str(model)
    raise InvalidInputError(
        f"from_previous_round is set, but {me.task_id} left no model in round {me.iteration - 1}. "
        "Clear it in that round, and let it wait for its job."
    )


def in_same_loop(task: Task, other: Task) -> bool:
    loop = enclosing_loop(task)
    return loop is not None and loop == enclosing_loop(other)


def rounds(task: Task) -> int:
    """How many rounds the task's loop may run. 1 outside a loop."""
    loop = enclosing_loop(task)
    return int(task.dag.task_group_dict[loop].max_iterations) if loop else 1


def go_on_after_rejection(gate: Task) -> None:
    """Let the loop's gate run although `gate` has skipped the rest of the round. Call it once the DAG is complete.

    By default it needs the round's last task to succeed, so a skipped promotion would end the loop.
    """
    if (end := loop_gate(gate)) is None:
        return
    gate.set_downstream(end)
    if gate.get_closest_mapped_task_group():  # Such a gate rejects by skipping itself.
        end.set_upstream([parent for parent in gate.upstream_list if in_same_loop(gate, parent)])
    if end.trigger_rule == TriggerRule.ALL_SUCCESS:
        end.trigger_rule = TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS


def hold_back_what_follows(gate: Task) -> None:
    """Make the tasks that read from the round of `until_passed` wait for its gate. Call it once the DAG is complete.

    Airflow 3.4 does this itself for a loop.
    """
    if not HAS_LOOPS:
        members = [gate.dag.get_task(task_id) for task_id in gate.round_task_ids]
        after = {task_id for task in members for task_id in task.downstream_task_ids} - gate.round_task_ids
        gate.set_downstream([gate.dag.get_task(task_id) for task_id in sorted(after - gate.downstream_task_ids)])


def has_next_round(context: Context) -> bool:
    loop = getattr(context["ti"], "loop", None)
    return loop is not None and loop.index < loop.max_iterations


def held_back_by(context: Context, gate: Task) -> list[Task]:
    """The tasks that the running gate's rejection skips.

    In a loop that is the rest of the round. If the last round of a loop with `until` is rejected, no model has passed,
    and it is everything downstream, as outside a loop.
    """
    downstream = [task for task in gate.get_flat_relatives(upstream=False) if not task.is_teardown]
    end = loop_gate(gate)
    if end is None or (end.until and not has_next_round(context)):
        return downstream
    return [task for task in downstream if in_same_loop(gate, task) and task.task_id != end.task_id]


def use_last_round(context: Context, task: Task) -> None:
    """After a loop, Airflow renders `sft.output` as a list with a value for each round. Replace it with the last."""

    def last_round(given: object) -> object:
        if isinstance(given, list):  # A promotion takes the scores of several evaluations.
            return [last_round(each) for each in given]
        if not isinstance(given, XComArg) or not hasattr(given, "key"):
            return given
        [(source, key)] = XComArg.iter_xcom_references(given)
        if enclosing_loop(source) and not in_same_loop(source, task) and (last := RunReader(context).sole(source)):
            return last.pull(key)
        return given

    for name in _SINGLE_VALUED:
        given = getattr(task, name, None)
        if name in task.template_fields and (value := last_round(given)) is not given:
            setattr(task, name, value)
