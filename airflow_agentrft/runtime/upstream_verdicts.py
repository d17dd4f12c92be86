"""Asks the gates and reviews upstream whether a model may go on.

Airflow holds back a cleared task only if the task that skipped it is its direct parent. So a task that puts a model in
use asks for itself.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow_agentrft.errors import QualityGateError
from airflow_agentrft.jobs.task_instance import ENDED_STATES
from airflow_agentrft.registry.packages import group_of
from airflow_agentrft.registry.verdict import GATE_KEY, REVIEW_KEY, Review, Verdict
from airflow_agentrft.runtime import comparison, loops, upstream
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.task_xcoms import skipping
from airflow_agentrft.runtime.upstream import Instance, RunReader, Task

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)


def hold_back_if_rejected(context: Context, model: str) -> list[Verdict]:
    """Skip the running task if `model` was rejected upstream, and fail it if another model was judged in its place.

    Returns the verdicts that passed it.
    """
    task = upstream.as_written(context["task"])
    passed: dict[str, list[Verdict]] = {}
    rejections = []
    for gate in upstream.ancestors(task, TaskKind.GATE):
        verdicts = _about(model, task, gate, read_verdicts(context, gate, model))
        passed[gate.task_id] = [verdict for verdict in verdicts if verdict.passed]
        if verdicts and not any(verdict.passed for verdict in verdicts):
            rejections.append(f"{gate.task_id} did not pass the model: {' '.join(verdicts[0].failures)}")
    if rejections and not (any(passed.values()) and task.trigger_rule == "one_success"):
        raise skipping(context, " ".join(rejections))
    for review in upstream.ancestors(task, TaskKind.REVIEW):
        _heed_review(context, task, review, model, passed)
    return [verdict for verdicts in passed.values() for verdict in verdicts]


def read_verdicts(context: Context, gate: Task, model: str) -> list[Verdict]:
    """One for each instance that has judged. A gate that was skipped, or that a person marked as a success, has not."""
    verdicts = []
    for instance in _in_round_of(model, RunReader(context), gate):
        state, stored = instance.state, instance.pull(GATE_KEY)
        verdict = Verdict.from_json(stored) if stored else _verdict_of_release_0_1(context, instance)
        if state == "success" and (verdict is None or verdict.failed_task):
            log.warning("%s was marked as a success, which overrules its verdict.", gate.task_id)
        elif state in ("failed", "upstream_failed") and (verdict is None or verdict.passed):
            verdicts.append(Verdict(False, [f"Its state is {state}."]))
        elif verdict:
            verdicts.append(verdict)
        elif state not in ENDED_STATES:  # It was cleared, and Airflow 3.4 drops its verdict at once.
            verdicts.append(Verdict(False, ["It has not finished. Clear this task once it has."]))
    return verdicts


def _in_round_of(model: str, reader: RunReader, gate: Task) -> list[Instance]:
    """The gate's instances. After a loop, those of the round that scored or made the model, or else of the last."""
    instances = reader.instances(gate, all_iterations=True)
    if len({each.id.iteration for each in instances}) < 2:
        return instances
    judged = {each.id: Verdict.from_json(stored) for each in instances if (stored := each.pull(GATE_KEY))}
    if not judged and reader.every_iteration(gate, GATE_KEY):
        raise QualityGateError(
            f"{gate.task_id} left no verdict in some rounds, so it is not known which round passed {model}. "
            "Clear the rounds in which it was marked as a success."
        )
    if scored_in := [each.iteration for each, verdict in judged.items() if model in verdict.candidates.values()]:
        iteration = max(scored_in)
    else:
        before = [task for task in gate.get_flat_relatives(upstream=True) if loops.in_same_loop(gate, task)]
        makers = reader.instances(*before, all_iterations=True) if before else []
        made_in = (each.id.iteration for each in makers if each.pull() == model)
        iteration = min(made_in, default=max(each.id.iteration for each in instances))
    return [each for each in instances if each.id.iteration == iteration]


def _verdict_of_release_0_1(context: Context, instance: Instance) -> Verdict | None:
    """Such a gate stored only its result, so what it compared with is read from the tasks before it."""
    gate = instance.task
    if not (returned := instance.pull()):
        return None
    verdict = Verdict.from_result(returned, fail_on_reject=bool(upstream.argument(gate, "fail_on_reject")))
    if verdict.passed and upstream.argument(gate, "min_gain") and RunReader(context).sole(gate):
        return replace(verdict, expected_in_use=comparison.expected_in_use(context, gate, has_baseline=True))
    return verdict


def _about(model: str, task: Task, gate: Task, verdicts: list[Verdict]) -> list[Verdict]:
    """The verdicts on this model. If none names it, all count: a gate may judge an earlier stage on purpose."""
    if own := [verdict for verdict in verdicts if model in verdict.candidates.values()]:
        return own
    for verdict in verdicts:
        for task_id, scored in verdict.candidates.items():
            if verdict.passed and group_of(scored) and _same_source(task, task.dag.task_dict.get(task_id)):
                raise QualityGateError(
                    f"{gate.task_id} passed {scored}, but the model is now {model}. "
                    f"Clear {task_id} and what is downstream of it, so that this model is scored."
                )
    return verdicts


def _heed_review(context: Context, task: Task, review_task: Task, model: str, passed: dict[str, list[Verdict]]) -> None:
    """:param passed: The verdicts that pass the model now, by their gate's id."""
    instances = RunReader(context).instances(review_task, all_iterations=True)
    reviews = [Review.from_json(stored) for each in instances if (stored := each.pull(REVIEW_KEY))]
    own = [review for review in reviews if review.package == model]
    if any(not review.approved for review in own):
        raise skipping(context, f"{model} was rejected in {review_task.task_id}. Clear that task to ask again.")
    if not own and task.trigger_rule != "one_success" and any(each.state not in ENDED_STATES for each in instances):
        raise skipping(context, f"{review_task.task_id} has not been answered. Clear this task once it has.")
    for gate in upstream.ancestors(review_task, TaskKind.GATE):
        now = {verdict.digest for verdict in passed.get(gate.task_id, ())}
        if now and own and all(review.shown is not None and now.isdisjoint(review.shown) for review in own):
            raise QualityGateError(
                f"{gate.task_id} has given other scores since {model} was approved in {review_task.task_id}. "
                f"Clear {review_task.task_id} and what is downstream of it."
            )
    if reviews and not own and _same_source(task, review_task):
        raise QualityGateError(
            f"{review_task.task_id} was about {reviews[-1].package}, but the model is now {model}. "
            f"Clear {review_task.task_id} and what is downstream of it."
        )


def _same_source(task: Task, other: Task | None) -> bool:
    """Whether both take their model from the same XCom, which must then have changed between them."""
    ours = upstream.references(task, "model")
    return other is not None and len(ours) == 1 and ours == upstream.references(other, "model")
