"""Asks a person whether a model should be used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import NEVER_EXPIRE, conf

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import QualityGateError
from airflow_agentrft.links.panel import task_path
from airflow_agentrft.operators.aws import AwsOperator, SkipsInPlan
from airflow_agentrft.registry import packages, review
from airflow_agentrft.registry.pairs import PairedRows
from airflow_agentrft.registry.review import QUESTION_KEY, Question
from airflow_agentrft.registry.verdict import REVIEW_KEY, Review, RowFiles
from airflow_agentrft.rendered import flag
from airflow_agentrft.runtime import compat, upstream
from airflow_agentrft.runtime.compat.task_sdk import identify
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.task_store import TaskStore
from airflow_agentrft.runtime.upstream_verdicts import hold_back_if_rejected

if TYPE_CHECKING:
    from airflow.sdk import Context

#: How long to retry recording the answer. A retry of the task would have to ask the person again.
RECORD_RETRY_SECONDS = 120.0


class ReviewModelOperator(SkipsInPlan, ApprovalOperator):
    """Show a person the candidate beside the model in use, and record the answer on the package.

    The form shows the scores of the gates upstream. If those are out of date, the task fails instead of asking or of
    accepting an approval. It also takes the arguments of Airflow's `ApprovalOperator`, and returns the same result.

    :param model: The candidate package's ARN.
    :param subject: The question. The default names the package.
    :param body: Markdown to show below the deciding scores.
    :param ask: Whether to ask. If false, the task succeeds at once, and the gate's verdict alone decides. Template it,
        as in ``"{{ params.review }}"``, to have only some runs reviewed.
    """

    task_kind = TaskKind.REVIEW
    template_fields: Sequence[str] = (*AwsOperator.template_fields, *ApprovalOperator.template_fields, "model", "ask")

    def __init__(self, *, model: Any, subject: str = "", ask: bool | str = True, **kwargs: Any) -> None:
        super().__init__(subject=subject, **kwargs)
        self.model = model
        self.ask = ask

    def execute(self, context: Context) -> Any:
        if not flag("ask", self.ask, default=True):
            hold_back_if_rejected(context, self.model)
            self.log.info("Nobody is asked, since `ask` is false.")
            return None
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
        asked = self._question(context, self.model)
        base = conf.get("api", "base_url", fallback=None)
        rows_url = (f"{base.rstrip('/')}/" if base else "") + task_path("rows", identify(context["ti"]))
        self.subject = self.subject or f"Use {packages.short_model(asked.package)}?"
        self.body = review.as_markdown(asked, self.body, rows_url, _read_pairs)
        self.log.info("%s\n\n%s", self.subject, self.body)
        asked = asked.abridged()
        context["ti"].xcom_push(QUESTION_KEY, asked.to_json())

        # Airflow 3.3 keeps a task's first form for all of its tries. Airflow 3.4 asks anew.
        store = context["task_state_store"] if compat.HAS_LOOPS else TaskStore(context)
        first = Question.from_json(stored) if not compat.HAS_LOOPS and (stored := store.get(QUESTION_KEY)) else asked
        if (first.package, first.shown or []) != (asked.package, asked.shown):
            raise QualityGateError(
                "The comparison has changed since this task first asked, and Airflow 3.3 would show the old one again. "
                f"The new one, for {asked.package}, is in this task's Fine-tuning tab and its log. To approve it, mark "
                "this task as a success. To turn it down, leave the task as it is."
            )
        store.set(QUESTION_KEY, asked.to_json(), retention=NEVER_EXPIRE)

    def _question(self, context: Context, model: Any) -> Question:
        """The question as it would be asked now. Raises if the gates' comparison is out of date."""
        verdicts = hold_back_if_rejected(context, model)
        arn, sagemaker = packages.check_package(model), self.hook.client("sagemaker")
        status = packages.describe_package(sagemaker, arn).get("ModelApprovalStatus")
        in_use = packages.model_in_use(sagemaker, str(packages.group_of(arn)))
        review.refuse_outdated(arn, status, in_use, verdicts)
        later = sorted(self.get_flat_relatives(upstream=False), key=lambda task: task.task_id)
        promotions = [
            task
            for task in later
            if is_kind(task, TaskKind.PROMOTION)
            and upstream.argument(task, "approval_status") not in (packages.REJECTED, packages.PENDING)
        ]
        deployments = [task for task in later if is_kind(task, TaskKind.DEPLOYMENT) and "model" in task.template_fields]
        return Question(
            arn,
            status,
            in_use,
            verdicts,
            next_tasks=sorted(task.task_id for task in self.downstream_list if not task.is_teardown),
            promotions=[task.task_id for task in promotions],
            deployments=[task.task_id for task in deployments],
            assets=[outlet.name for task in promotions for outlet in task.outlets if hasattr(outlet, "name")],
        )

    def _record(self, context: Context, event: dict[str, Any]) -> None:
        # Not `self.model`: it was rendered again on resuming, and the task that it comes from may have been cleared.
        asked = Question.from_json(context["task_state_store"].get(QUESTION_KEY))
        user, approved = event.get("responded_by_user") or {}, event["chosen_options"] == [self.APPROVE]
        if approved:
            self._refuse_if_changed(context, asked)
        answer = Review(
            package=asked.package,
            approved=approved,
            reviewer=user.get("name") or user.get("id"),
            decided_at=event["responded_at"].isoformat(timespec="seconds"),
            shown=asked.shown,
            remains="approved" if not approved and asked.status == packages.APPROVED else None,
        )
        # Before the write too, so that a rejection holds the promotion back even if AWS cannot be reached.
        context["ti"].xcom_push(REVIEW_KEY, answer.to_json())
        recorded = retry_transient(
            lambda: review.record(self.hook.client("sagemaker"), answer, status_shown=asked.status),
            RECORD_RETRY_SECONDS,
        )
        if recorded != answer:
            context["ti"].xcom_push(REVIEW_KEY, recorded.to_json())
        if recorded.remains:
            self.log.warning("%s", recorded.what_remains)

    def _refuse_if_changed(self, context: Context, asked: Question) -> None:
        """During the wait another model may have come into use, or a gate may have run again."""
        try:
            now = retry_transient(lambda: self._question(context, asked.package), RECORD_RETRY_SECONDS)
            if asked.shown not in (None, now.shown):
                raise QualityGateError("A gate has given other scores since. Clear this task, to be shown those.")
        except QualityGateError as error:
            context["ti"].xcom_push(QUESTION_KEY, replace(asked, out_of_date=True).to_json())
            raise QualityGateError(f"The approval does not count, since its numbers are out of date. {error}") from None


def _read_pairs(files: RowFiles) -> PairedRows:
    from airflow_agentrft.hooks.customization import CustomizationHook

    hook = CustomizationHook.from_settings(files.aws)
    return PairedRows.read(files.baseline, files.candidate, lambda: hook.aws)
