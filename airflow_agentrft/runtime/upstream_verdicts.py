"""Asks the gates and reviews upstream whether a model may go on.

Airflow holds back a cleared task only if the task that skipped it is its direct parent. So a task that puts a model in
use asks for itself.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow.sdk.exceptions import AirflowSkipException

from airflow_agentrft.errors import QualityGateError
from airflow_agentrft.registry.packages import group_of
from airflow_agentrft.registry.verdict import GATE_KEY, REVIEW_KEY, Review, Verdict
from airflow_agentrft.runtime import comparison, upstream
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.upstream import Task

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)


def hold_back_if_rejected(context: Context, model: str) -> list[Verdict]:
    """Skip the running task if `model` was rejected upstream, and fail it if another model was judged in its place.

    Returns the verdicts that passed it.
    """
    task = upstream.as_written(context["task"])
    passed, rejections = [], []
    for gate in upstream.ancestors(task, TaskKind.GATE):
        verdicts = _about(model, task, gate, read_verdicts(context, gate))
        passed += [verdict for verdict in verdicts if verdict.passed]
        if verdicts and not any(verdict.passed for verdict in verdicts):
            rejections.append(f"{gate.task_id} did not pass the model: {' '.join(verdicts[0].failures)}")
    if rejections and not (passed and task.trigger_rule == "one_success"):
        raise AirflowSkipException(" ".join(rejections))
    for review in upstream.ancestors(task, TaskKind.REVIEW):
        _heed_review(context, task, review, model)
    return passed


def read_verdicts(context: Context, gate: Task) -> list[Verdict]:
    """One for each instance that has judged. A gate that was skipped, or that a person marked as a success, has not."""
    verdicts = []
    for index, state in upstream.states(context, gate).items():
        stored = upstream.pull(context, gate, index, GATE_KEY)
        verdict = Verdict.from_json(stored) if stored else _verdict_of_release_0_1(context, gate, index)
        if state == "success" and (verdict is None or verdict.failed_task):
            log.warning("%s was marked as a success, which overrules it.", gate.task_id)
        elif state in ("failed", "upstream_failed") and (verdict is None or verdict.passed):
            verdicts.append(Verdict(False, [f"Its state is {state}."]))
        elif verdict:
            verdicts.append(verdict)
    return verdicts


def _verdict_of_release_0_1(context: Context, gate: Task, index: int) -> Verdict | None:
    """Such a gate stored only its result, so what it compared with is read from the tasks before it."""
    if not (returned := upstream.pull(context, gate, index)):
        return None
    verdict = Verdict.from_result(returned, fail_on_reject=bool(upstream.argument(gate, "fail_on_reject")))
    if verdict.passed and upstream.argument(gate, "min_gain") and upstream.sole_index(context, gate) is not None:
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


def _heed_review(context: Context, task: Task, review_task: Task, model: str) -> None:
    reviews = [
        Review.from_json(stored)
        for index in upstream.states(context, review_task)
        if (stored := upstream.pull(context, review_task, index, REVIEW_KEY))
    ]
    own = [review for review in reviews if review.package == model]
    if any(not review.approved for review in own):
        raise AirflowSkipException(f"{model} was rejected in {review_task.task_id}. Clear that task to ask again.")
    if reviews and not own and _same_source(task, review_task):
        raise QualityGateError(
            f"{review_task.task_id} was about {reviews[0].package}, but the model is now {model}. "
            f"Clear {review_task.task_id} and what is downstream of it."
        )


def _same_source(task: Task, other: Task | None) -> bool:
    """Whether both take their model from the same XCom, which must then have changed between them."""
    ours = upstream.references(task, "model")
    return other is not None and len(ours) == 1 and ours == upstream.references(other, "model")
