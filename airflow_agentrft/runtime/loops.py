"""Makes Airflow's task loops work with a quality gate: train, evaluate, and go round again until the gate passes.

Airflow ends each round with a task of its own that calls `until`. It is "the loop's gate" here.
"""

from __future__ import annotations

from airflow.sdk import Context, TriggerRule, XComArg

from airflow_agentrft.runtime.compat.task_sdk import enclosing_loop, loop_gate
from airflow_agentrft.runtime.upstream import RunReader, Task

#: The arguments that take one model or one model's scores, and so cannot take a value for each round.
_SINGLE_VALUED = ("model", "scores", "baseline")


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
