"""Decides whether a model's scores are good enough to go on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from airflow.sdk import Context, SkipMixin
from airflow.sdk.exceptions import AirflowSkipException

from airflow_agentrft.errors import InvalidInputError, QualityGateError
from airflow_agentrft.jobs.results.metrics import aligned
from airflow_agentrft.registry.rules import Rules
from airflow_agentrft.registry.verdict import COLUMNS, GATE_KEY, Verdict
from airflow_agentrft.rendered import is_empty, literal
from airflow_agentrft.runtime import comparison, loops
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.provider_operator import ProviderOperator
from airflow_agentrft.stopping.direction import direction_note

_BY_METRIC = ("scores", "baseline", "floors", "ceilings", "min_gain", "modes")


class QualityGateOperator(ProviderOperator, SkipMixin):
    """Let the tasks downstream run only if the scores meet every rule. A missing or NaN score meets none.

    Returns the verdict, `{"passed": bool, "failures": [sentence, ...]}`, which is in XCom whatever the outcome. In a
    loop it also has `model`, the model that was scored, and a rejection skips only the rest of the round.

    :param scores: `{metric: number}`, usually an evaluation task's output.
    :param baseline: The scores of the model in use. With `min_gain`, it may be None only while nothing is in use.
    :param floors: The lowest acceptable value of each metric.
    :param ceilings: The highest acceptable value of each metric.
    :param min_gain: How much better than the baseline each metric must be. 0 allows a tie, less than 0 a small loss.
    :param modes: "max" or "min" for the metrics in `min_gain` whose names do not say which way is better.
    :param confidence: Such as 0.95. Each gain in `min_gain` must then also stand out from sampling noise.
    :param fail_on_reject: Fail the task, instead of skipping everything downstream except teardowns. In a
        loop, only in the last round.
    """

    task_kind = TaskKind.GATE
    template_fields: Sequence[str] = (*_BY_METRIC, "confidence")
    ui_color = "#fdf0d5"
    # Without this, Airflow would run a skipped task that someone clears.
    inherits_from_skipmixin = True

    def __init__(
        self,
        *,
        scores: Any,
        baseline: Any = None,
        floors: Any = None,
        ceilings: Any = None,
        min_gain: Any = None,
        modes: Mapping[str, str] | None = None,
        confidence: float | str | None = None,
        fail_on_reject: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scores = scores
        self.baseline = baseline
        self.floors = floors
        self.ceilings = ceilings
        self.min_gain = min_gain
        self.modes = modes
        self.confidence = confidence
        self.fail_on_reject = fail_on_reject

    def prepare_template(self) -> None:
        # The only hook that Airflow calls after the whole DAG is built, and before it stores it.
        if self.has_dag():  # type: ignore[no-untyped-call]
            loops.go_on_after_rejection(self)

    def execute(self, context: Context) -> dict[str, Any]:
        for name in QualityGateOperator.template_fields:
            setattr(self, name, None if is_empty(value := getattr(self, name)) else literal(value))
        verdict = self._judge(context)
        returned: dict[str, Any] = {"passed": verdict.passed, "failures": verdict.failures}
        if getattr(context["ti"], "loop", None):
            returned["model"] = comparison.candidate_of(context, self, verdict)
        table = aligned([COLUMNS, *(row.cells() for row in verdict.rows)])
        self.log.info("The gate %s the model:\n%s", "passes" if verdict.passed else "rejects", table)
        for warning in verdict.warnings:
            self.log.warning("%s", warning)
        fails = not verdict.passed and bool(self._fails_on_reject(context) or self._lenient_siblings())
        context["ti"].xcom_push(GATE_KEY, replace(verdict, failed_task=fails).to_json())
        if not verdict.passed:
            # Rejecting ends the task with an exception, so nothing would be returned.
            context["ti"].xcom_push("return_value", returned)
            self._reject(context, " ".join(verdict.failures))
        return returned

    def _judge(self, context: Context) -> Verdict:
        rules = Rules(self.floors or {}, self.ceilings or {}, self.min_gain or {}, self.modes or {}, self.confidence)
        if problems := self._shape_problems() or rules.problems():
            raise InvalidInputError(problems)
        for metric in rules.min_gain:
            self.log.info("%s", direction_note(metric, rules.modes.get(metric)))
        verdict = rules.judge(self.scores, self.baseline)
        if not self.has_dag():  # type: ignore[no-untyped-call]
            return verdict
        verdict = comparison.with_models(context, self, verdict, scores=self.scores, baseline=self.baseline)
        if not self.min_gain:
            return verdict
        expected = comparison.expected_in_use(context, self, has_baseline=self.baseline is not None)
        return replace(verdict, expected_in_use=expected)

    def _fails_on_reject(self, context: Context) -> bool:
        return self.fail_on_reject and not loops.has_next_round(context)

    def _reject(self, context: Context, why: str) -> None:
        if self._fails_on_reject(context):
            raise QualityGateError(why)
        if lenient := self._lenient_siblings():
            raise QualityGateError(f"{why} The gate fails, since a skip would not hold back {', '.join(lenient)}.")
        then = "This round ends here." if loops.has_next_round(context) else "Skipping what is downstream."
        self.log.info("%s %s", why, then)
        # Named one by one, so that a lenient trigger rule cannot let a promotion through.
        self.skip(context["ti"], loops.held_back_by(context, self))
        if context["ti"].map_index not in (None, -1):
            raise AirflowSkipException(why)

    def _lenient_siblings(self) -> list[str]:
        """In a mapped task group a gate can skip only itself, which stops only tasks that need it to succeed."""
        group = self.get_closest_mapped_task_group()
        siblings = {task.task_id for task in group.iter_tasks()} if group else set()
        return sorted(
            task.task_id
            for task in self.get_flat_relatives(upstream=False)
            if task.task_id in siblings and task.trigger_rule != "all_success" and not task.is_teardown
        )

    def _shape_problems(self) -> list[str]:
        return [
            f"{name} must be a dict keyed by metric, not {value!r}. To use a task's result, pass its .output."
            for name in _BY_METRIC
            if not isinstance(value := getattr(self, name), Mapping) and (value is not None or name == "scores")
        ]
