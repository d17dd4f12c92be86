"""Asks a person whether a model should be used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import NEVER_EXPIRE

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import QualityGateError
from airflow_agentrft.operators.aws import AwsOperator, SkipsInPlan
from airflow_agentrft.registry import packages, review
from airflow_agentrft.registry.pairs import PairedRows
from airflow_agentrft.registry.review import QUESTION_KEY, Question
from airflow_agentrft.registry.verdict import REVIEW_KEY, Review, RowFiles
from airflow_agentrft.runtime import compat, upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.upstream_verdicts import hold_back_if_rejected

if TYPE_CHECKING:
    from airflow.sdk import Context

#: How long to retry recording the answer. A retry of the task would have to ask the person again.
RECORD_RETRY_SECONDS = 120.0


class ReviewModelOperator(SkipsInPlan, ApprovalOperator):
    """Show a person the candidate beside the model in use, and record the answer on the package.

    The scores are those of the gates upstream. It takes the arguments of `ApprovalOperator`, and returns what it does.

    :param model: The candidate package's ARN.
    :param subject: The question. The default names the package.
    :param body: Markdown to show above the comparison.
    """

    task_kind = TaskKind.REVIEW
    template_fields: Sequence[str] = (*AwsOperator.template_fields, *ApprovalOperator.template_fields, "model")

    def __init__(self, *, model: Any, subject: str = "", **kwargs: Any) -> None:
        super().__init__(subject=subject, **kwargs)
        self.model = model

    def execute(self, context: Context) -> Any:
        self._prepare_question(context)
        return ApprovalOperator.execute(self, context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        if "error" not in event:
            self.validate_chosen_options(event["chosen_options"])
            self.validate_params_input(event["params_input"] or {})
            # First, since a rejection ends the task with an exception.
            self._record(context, event)
        return super().execute_complete(context, event)

    def _prepare_question(self, context: Context) -> None:
        verdicts = hold_back_if_rejected(context, self.model)
        arn, sagemaker = packages.check_package(self.model), self.hook.client("sagemaker")
        package = packages.describe_package(sagemaker, arn)
        promotions = [
            task.task_id
            for task in self.get_flat_relatives(upstream=False)
            if is_kind(task, TaskKind.PROMOTION)
            and upstream.argument(task, "approval_status") not in (packages.REJECTED, packages.PENDING)
        ]
        in_use = packages.model_in_use(sagemaker, str(packages.group_of(arn)))
        after = sorted(task.task_id for task in self.downstream_list if not task.is_teardown)
        comparison = review.question(
            package, in_use, verdicts, promotions=sorted(promotions), after=after, read_pairs=_read_pairs
        )
        self.subject = self.subject or f"Use {arn.partition('model-package/')[2]}?"
        self.body = "\n\n".join(filter(None, [self.body, comparison]))
        self.log.info("%s\n\n%s", self.subject, self.body)

        store = context["task_state_store"]
        earlier = Question.from_json(stored).package if (stored := store.get(QUESTION_KEY)) else arn
        # Airflow 3.3 keeps a task's first question for all of its tries. Airflow 3.4 asks anew.
        if earlier != arn and not compat.HAS_LOOPS:
            raise QualityGateError(
                f"This task has asked about {earlier}, and Airflow would show that text again. The comparison for "
                f"{arn} is in this log. To approve it, mark this task as a success. Or start a new run."
            )
        asked = Question(arn, package.get("ModelApprovalStatus"))
        store.set(QUESTION_KEY, asked.to_json(), retention=NEVER_EXPIRE)

    def _record(self, context: Context, event: dict[str, Any]) -> None:
        # Not `self.model`: it was rendered again on resuming, and the task that it comes from may have been cleared.
        asked = Question.from_json(context["task_state_store"].get(QUESTION_KEY))
        user = event.get("responded_by_user") or {}
        answer = Review(
            package=asked.package,
            approved=event["chosen_options"] == [self.APPROVE],
            reviewer=user.get("name") or user.get("id"),
            decided_at=event["responded_at"].isoformat(timespec="seconds"),
        )
        context["ti"].xcom_push(REVIEW_KEY, answer.to_json())
        retry_transient(
            lambda: review.record(self.hook.client("sagemaker"), answer, status_shown=asked.status),
            RECORD_RETRY_SECONDS,
        )


def _read_pairs(files: RowFiles) -> PairedRows:
    from airflow_agentrft.hooks.customization import CustomizationHook

    hook = CustomizationHook.from_settings(files.aws)
    return PairedRows.read(files.baseline, files.candidate, lambda: hook.aws)
