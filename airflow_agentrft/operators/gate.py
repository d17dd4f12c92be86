"""Decides whether a model's scores are good enough to go on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context, SkipMixin
from airflow.sdk.exceptions import AirflowSkipException

from airflow_agentrft.aws.errors import error_message
from airflow_agentrft.errors import InvalidInputError, QualityGateError
from airflow_agentrft.jobs.results.metrics import aligned
from airflow_agentrft.operators.aws import AwsOperator
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.rejection import note_rejection
from airflow_agentrft.registry.rules import Rules
from airflow_agentrft.registry.verdict import COLUMNS, GATE_KEY, Verdict
from airflow_agentrft.rendered import is_empty, literal, names
from airflow_agentrft.runtime import loops
from airflow_agentrft.runtime.gate_inputs import GateInputs
from airflow_agentrft.runtime.gate_preflight import foreseen_problems
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.preflight import LaterTask
from airflow_agentrft.stopping.direction import direction_note

if TYPE_CHECKING:
    from airflow_agentrft.hooks.customization import CustomizationHook

_BY_METRIC = ("floors", "ceilings", "min_gain", "modes")
_RULES = (*_BY_METRIC, "confidence", "slices")


class QualityGateOperator(AwsOperator, SkipMixin):
    """Let the tasks downstream run only if the scores meet every rule. A NaN score meets none.

    Returns `{"passed": bool, "failures": [sentence, ...]}`, and pushes that to XCom after a rejection too. In a loop,
    a rejection skips only the rest of the round.

    The gate reads both evaluations' rows, and records a rejection on the candidate's package. It uses the evaluations'
    AWS connection for that, unless you set its own connection arguments.

    :param scores: The candidate's `{metric: number}`, usually an evaluation task's output.
    :param baseline: The scores to beat. With `min_gain`, it may be empty only while no model is in use.
    :param floors: `{metric: lowest acceptable value}`.
    :param ceilings: `{metric: highest acceptable value}`.
    :param min_gain: `{metric: gain over the baseline}`. 0 accepts any gain that is more than noise. -0.02 accepts a
        candidate that is shown to lose less than 0.02.
    :param modes: `{metric: "max" or "min"}`, for metrics whose names do not say whether higher is better.
    :param confidence: How sure the gate must be that a gain is not noise. The default is 0.95 for scores that come with
        rows or standard errors. False turns that test off, but not the test of `slices`.
    :param slices: Fields of the test rows, such as ``["language"]``. The candidate is rejected if it is worse by more
        than noise for any value of one. If a field holds a list, the row counts for each item.
    :param fail_on_reject: Fail the task on a rejection, instead of skipping the tasks downstream. In a loop, this
        applies only to the last round.
    """

    task_kind = TaskKind.GATE
    template_fields: Sequence[str] = ("scores", "baseline", *_RULES, *AwsOperator.template_fields)
    ui_color = "#fdf0d5"
    # Without this, Airflow would run a skipped task that someone clears.
    inherits_from_skipmixin = True
    #: The tasks of the `until_passed` group that this gate ends, if any.
    round_task_ids: frozenset[str] = frozenset()

    def __init__(
        self,
        *,
        scores: Any,
        baseline: Any = None,
        floors: Any = None,
        ceilings: Any = None,
        min_gain: Any = None,
        modes: Mapping[str, str] | None = None,
        confidence: float | bool | str | None = None,
        slices: Any = None,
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
        self.slices = slices
        self.fail_on_reject = fail_on_reject

    def prepare_template(self) -> None:
        # The only hook that Airflow calls after the whole DAG is built, and before it stores it.
        if self.has_dag():  # type: ignore[no-untyped-call]
            loops.go_on_after_rejection(self)
            loops.hold_back_what_follows(self)

    @classmethod
    def preflight(cls, later: LaterTask) -> list[str]:
        return foreseen_problems(later, _rules(later.value))

    def execute(self, context: Context) -> dict[str, Any]:
        rules = _rules(lambda name: getattr(self, name))
        self.scores, self.baseline = _rendered(self.scores), _rendered(self.baseline)
        problems = _not_a_dict("scores", self.scores)
        if problems := problems + (_not_a_dict("baseline", self.baseline) if self.baseline is not None else []):
            raise InvalidInputError(problems)
        for metric in rules.min_gain:
            self.log.info("%s", direction_note(metric, rules.modes.get(metric)))
        in_dag = self.has_dag()  # type: ignore[no-untyped-call]
        inputs = GateInputs(context, self, self.scores, self.baseline, self._hook_for) if in_dag else None
        verdict = inputs.judge(rules) if inputs else rules.judge(self.scores, self.baseline)
        returned = {"passed": verdict.passed, "failures": verdict.failures}
        self._log_verdict(verdict)
        fails = not verdict.passed and bool(self._fails_on_reject(context) or self._siblings_that_ignore_a_skip())
        context["ti"].xcom_push(GATE_KEY, replace(verdict, failed_task=fails).to_json())
        if not verdict.passed:
            if inputs:
                self._note_rejection(inputs, verdict)
            # Rejecting ends the task with an exception, so nothing would be returned.
            context["ti"].xcom_push("return_value", returned)
            self._reject(context, " ".join(verdict.failures))
        return returned

    def _log_verdict(self, verdict: Verdict) -> None:
        table = aligned([COLUMNS, *(row.cells() for row in verdict.rows)])
        counts = "".join(f"\nRows for {row.metric}: {row.counts}." for row in verdict.rows if row.counts)
        self.log.info("The gate %s the model:\n%s%s", "passes" if verdict.passed else "rejects", table, counts)
        for command in dict.fromkeys(files.command(verdict.slices) for files in verdict.row_files.values()):
            self.log.info("To read the answers that changed: %s", command)
        for warning in verdict.warnings:
            self.log.warning("%s", warning)

    def _hook_for(self, evaluations: dict[str, Any] | None) -> CustomizationHook:
        is_own = (
            self.aws_conn_id != "aws_default" or self.region_name or self.verify is not None or self.botocore_config
        )
        return self.hook if is_own or evaluations is None else type(self.hook).from_settings(evaluations)

    def _note_rejection(self, inputs: GateInputs, verdict: Verdict) -> None:
        """The verdict stands whether or not this write succeeds."""
        if not packages.group_of(model := inputs.candidate()):
            return
        try:
            note_rejection(inputs.candidates_hook().client("sagemaker"), str(model), self.scores, verdict)
        except Exception as error:
            self.log.warning("Could not note the scores and the reason on %s: %s", model, error_message(error))

    def _fails_on_reject(self, context: Context) -> bool:
        return self.fail_on_reject and not loops.has_next_round(context)

    def _reject(self, context: Context, why: str) -> None:
        if self._fails_on_reject(context):
            raise QualityGateError(why)
        if lenient := self._siblings_that_ignore_a_skip():
            raise QualityGateError(f"{why} The gate fails, since a skip would not hold back {', '.join(lenient)}.")
        then = "This round ends here." if loops.has_next_round(context) else "Skipping what is downstream."
        self.log.info("%s %s", why, then)
        # Named one by one, so that a lenient trigger rule cannot let a promotion through.
        self.skip(context["ti"], loops.held_back_by(context, self))
        if context["ti"].map_index not in (None, -1):
            raise AirflowSkipException(why)

    def _siblings_that_ignore_a_skip(self) -> list[str]:
        """In a mapped task group a gate can skip only itself. Tasks with another trigger rule would still run."""
        group = self.get_closest_mapped_task_group()
        siblings = {task.task_id for task in group.iter_tasks()} if group else set()
        return sorted(
            task.task_id
            for task in self.get_flat_relatives(upstream=False)
            if task.task_id in siblings and task.trigger_rule != "all_success" and not task.is_teardown
        )


def _rendered(value: Any) -> Any:
    return None if is_empty(value) else literal(value)


def _rules(value_of: Callable[[str], Any]) -> Rules:
    """Raises if the gate's arguments cannot work."""
    given = {name: _rendered(value_of(name)) for name in _RULES}
    if problems := [each for name in _BY_METRIC if given[name] is not None for each in _not_a_dict(name, given[name])]:
        raise InvalidInputError(problems)
    by_metric: dict[str, Any] = {name: given[name] or {} for name in _BY_METRIC}
    rules = Rules(**by_metric, confidence=given["confidence"], slices=names(given["slices"]))
    if problems := rules.problems():
        raise InvalidInputError(problems)
    return rules


def _not_a_dict(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return []
    return [f"{name} must be a dict keyed by metric, not {value!r}. To use a task's result, pass its .output."]
