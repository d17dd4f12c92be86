"""Finds the model in use, puts a new one in its place, and goes back to an earlier one."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from airflow.sdk import NEVER_EXPIRE, Context

from airflow_agentrft.aws.errors import error_message, is_denied
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.operators.aws import AwsOperator, SkipsInPlan
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.origin.provenance import StartedBy
from airflow_agentrft.registry.packages import APPROVED, REJECTED
from airflow_agentrft.registry.promote import OverruledError, Promotion
from airflow_agentrft.registry.rejection import passed_entries
from airflow_agentrft.registry.rollback import roll_back
from airflow_agentrft.registry.verdict import DECISION_KEY, LOOKUP_KEY, Decision, Lookup
from airflow_agentrft.registry.writer import STATE_KEY, Writer
from airflow_agentrft.rendered import Problems, is_empty, literal, mapping, text
from airflow_agentrft.runtime import comparison, reporting
from airflow_agentrft.runtime.compat.task_sdk import dag_version, identify
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.openlineage import keeps_result
from airflow_agentrft.runtime.task_store import TaskStore
from airflow_agentrft.runtime.task_xcoms import skipping
from airflow_agentrft.runtime.upstream import as_written
from airflow_agentrft.runtime.upstream_verdicts import hold_back_if_rejected
from airflow_agentrft.serving import inventory

_TO_GO_BACK = "To go back, use RollbackModelOperator."


class LatestModelOperator(AwsOperator):
    """Return the ARN of the model in use: a group's highest approved version that has not failed a smoke test.

    :param model_package_group: The group's name or ARN. The task fails if the group does not exist.
    :param fallback: What to return while no model is in use, such as a base model's id. Without it the task skips. But
        it fails if it feeds a deploying task and a rejected package of the group is still being served.
    """

    task_kind = TaskKind.LOOKUP
    template_fields: Sequence[str] = (*AwsOperator.template_fields, "model_package_group", "fallback")

    def __init__(self, *, model_package_group: Any, fallback: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model_package_group = model_package_group
        self.fallback = fallback

    @keeps_result
    def execute(self, context: Context) -> Any:
        group = text("model_package_group", self.model_package_group)
        sagemaker = self.hook.client("sagemaker")
        group_arn = packages.group_arn(sagemaker, group)
        approved = packages.approved_packages(sagemaker, str(group))
        arn = packages.first_usable(sagemaker, approved)
        context["ti"].xcom_push(LOOKUP_KEY, Lookup(group_arn, arn).to_json())
        for failed in approved[: approved.index(arn)] if arn else approved:
            self.log.warning(
                "%s is approved, but failed its smoke test. To try it again, clear the task that deployed it.", failed
            )
        if arn:
            self.log.info("The model in use of %s is %s", group, arn)
            return arn
        if is_empty(self.fallback):
            self._refuse_if_still_served(context, group_arn)
            raise skipping(context, f"{group} has no approved package in use, and the task has no fallback.")
        self.log.info("%s has no approved package in use. Falling back on %s", group, self.fallback)
        return self.fallback

    def _refuse_if_still_served(self, context: Context, group: str) -> None:
        """A skip would also skip the deployment, and leave a rejected package serving in a run that succeeds."""
        if not any(
            lookup.task_id == self.task_id
            for task in as_written(context["task"]).get_flat_relatives(upstream=False)
            if is_kind(task, TaskKind.DEPLOYMENT) and "model" in task.template_fields
            for lookup in comparison.producers(task, "model", TaskKind.LOOKUP)
        ):
            return
        listed = packages.list_packages(self.hook.client("sagemaker"), group, REJECTED)
        if not (rejected := {summary["ModelPackageArn"] for summary in listed}):
            return
        for each in inventory.deployments(self.hook.aws):
            if each.package in rejected:
                raise InvalidInputError(
                    f"{each.package} is rejected and still serves on {each.address}, since its group has no other "
                    "package to serve. Approve one, or delete the deployment. An endpoint with no named adapters "
                    "can also take a base model as this task's fallback."
                )

    def _lineage_inputs(self) -> list[Any]:
        return [packages.group_of(self._lineage_result), self._lineage_result]


class PromoteModelOperator(SkipsInPlan):
    """Set a package's approval status, and record its scores and this run on it. Returns the package's ARN.

    The task fails if a gate upstream compared the package with a model that is no longer in use. It skips if the
    package was rejected, or if someone has changed its status since an earlier try. Each outlet's event has
    `model_package_arn`, `approval_status`, `scores` and `model_in_use` in its `extra`.

    :param model: The package's ARN, usually a training task's output.
    :param scores: `{metric: number}`, saved as `score:<metric>` in the package's custom metadata. You can pass a list,
        such as ``[after.output, safety.output]``. If both have a `reward` and the values differ, the second is saved as
        `2/reward`.
    :param approval_status: "Approved", "Rejected" or "PendingManualApproval".
    :param description: A note on the decision, of up to 1,024 characters.
    :param metadata: `{key: text}` to add to the package's custom metadata, such as a ticket or a commit.
    """

    task_kind = TaskKind.PROMOTION
    template_fields: Sequence[str] = (
        *AwsOperator.template_fields,
        "model",
        "scores",
        "approval_status",
        "description",
        "metadata",
    )

    def __init__(
        self,
        *,
        model: Any,
        scores: Any = None,
        approval_status: str = "Approved",
        description: str | None = None,
        metadata: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.scores = scores
        self.approval_status = approval_status
        self.description = description
        self.metadata = metadata

    @keeps_result
    def execute(self, context: Context) -> str:
        scores = self._scores()
        description, metadata = text("description", self.description), mapping("metadata", self.metadata)
        status, writer = self.approval_status, _writer(context)
        verdicts = hold_back_if_rejected(context, self.model) if status == APPROVED else []
        problems = Problems(packages.approval_problems(self.model, status, scores, description))
        problems += packages.metadata_problems(metadata)
        problems.raise_any()
        model = str(self.model) if status == APPROVED else self._first_target(writer)
        promotion = Promotion(
            self.hook.aws,
            writer,
            model,
            status,
            scores=scores if model == self.model else None,
            description=description,
            metadata={**{key: str(value) for key, value in metadata.items()}, **passed_entries(verdicts)},
            expected_in_use=[each for verdict in verdicts for each in verdict.expected_in_use],
            automatic=bool(verdicts or comparison.producers(self, "model", TaskKind.LOOKUP | TaskKind.JOB)),
        )
        try:
            changed = promotion.apply()
        except OverruledError as overruled:
            raise skipping(context, str(overruled)) from None
        decision = Decision(model, status, self._in_use(promotion))
        if promotion.had_status and decision.is_superseded:
            # A success would send an event, and let a deployment downstream put the older model back.
            why = f"{model} is approved already, and the later {decision.model_in_use} stays in use."
            raise skipping(context, f"{why} {_TO_GO_BACK}")
        self._log_decision(decision, changed)
        _publish(context, self, decision, scores=dict(promotion.scores or {}))
        return model

    def _scores(self) -> Any:
        """Merges a list of scores. If a name repeats with another value, its position is added: `2/reward`."""
        given = None if is_empty(self.scores) else literal(self.scores)
        if not isinstance(given, list | tuple):
            return given
        merged: dict[str, Any] = {}
        for place, scores in enumerate((None if is_empty(each) else literal(each) for each in given), 1):
            if not isinstance(scores, Mapping | None):  # None is an evaluation that was skipped.
                return given
            for name, value in (scores or {}).items():
                merged[name if merged.get(name, value) == value else f"{place}/{name}"] = value
        return merged

    def _first_target(self, writer: Writer) -> str:
        """The package of the task's first try.

        Rejecting the model in use changes what the lookup finds. Without this, each clear would reject one more.
        """
        if not comparison.producers(self, "model", TaskKind.LOOKUP):
            return str(self.model)
        group, state = str(packages.group_of(self.model)), writer.recall()
        if state:
            same_work = state.status == self.approval_status and packages.group_of(state.package) == group
            earlier = [str(state.package)] if same_work else []
        else:
            earlier = writer.earlier_writes(self.hook.client("sagemaker"), group, self.approval_status)
        if earlier and earlier[0] != self.model:
            self.log.warning("This run is about %s. To go back further, start a new run.", earlier[0])
        return str(earlier[0] if earlier else self.model)

    def _in_use(self, promotion: Promotion) -> str | msgspec.UnsetType | None:
        try:
            return packages.model_in_use(self.hook.client("sagemaker"), promotion.group)
        except Exception as error:
            if not is_denied(error):
                raise
            self.log.warning("The event cannot name the model in use: %s", error_message(error))
            return msgspec.UNSET

    def _log_decision(self, decision: Decision, changed: bool) -> None:
        model, in_use = decision.model_package_arn, decision.model_in_use or "Nothing"
        self.log.info("%s is %s %s", model, "now" if changed else "already", decision.approval_status)
        if decision.is_superseded:
            self.log.warning("%s stays in use, since it is a later version. %s", in_use, _TO_GO_BACK)
        elif decision.is_without_effect:
            self.log.warning("%s stays in use, since %s has failed a smoke test.", in_use, model)
        elif decision.model_in_use is not msgspec.UNSET:
            self.log.info("In use: %s. An endpoint changes only when a task deploys to it.", in_use)

    def _lineage_outputs(self) -> list[Any]:
        return [packages.group_of(self._lineage_result)]


class RollbackModelOperator(SkipsInPlan):
    """Reject the model in use, so that the last one that served well takes its place.

    Returns the ARN now in use. The task changes only the registry: give it an outlet asset, and your serving DAG moves
    the endpoint. Each new run goes back one more step, but a retry or a clear does not.

    :param model_package_group: The group's name or ARN.
    :param to: The ARN or version of an approved package to go back to. Every approved version above it is rejected.
        The default is the highest earlier version that has served, or else the highest that has not failed a smoke
        test.
    """

    task_kind = TaskKind.ROLLBACK
    template_fields: Sequence[str] = (*AwsOperator.template_fields, "model_package_group", "to")

    def __init__(self, *, model_package_group: Any, to: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model_package_group = model_package_group
        self.to = to

    @keeps_result
    def execute(self, context: Context) -> str | None:
        sagemaker = self.hook.client("sagemaker")
        group = packages.group_arn(sagemaker, text("model_package_group", self.model_package_group))
        rejected = roll_back(sagemaker, _writer(context), group, text("to", self.to))
        in_use = packages.model_in_use(sagemaker, group)
        self.log.info("The rollback rejected %s. In use: %s", ", ".join(rejected) or "nothing", in_use or "nothing")
        # Shaped like a promotion's, so that a consumer which deploys each approved package follows a rollback too.
        decision = Decision(in_use, APPROVED if in_use else REJECTED, in_use, rolled_back=rejected)
        scores = packages.scores_of(packages.describe_package(sagemaker, in_use)) if in_use else {}
        _publish(context, self, decision, scores=scores)
        return in_use

    def _lineage_inputs(self) -> list[Any]:
        return [self._lineage_result]

    def _lineage_outputs(self) -> list[Any]:
        return [packages.group_of(self._lineage_result)]


def _writer(context: Context) -> Writer:
    ti, store = context["ti"], TaskStore(context)
    return Writer(
        StartedBy(**identify(ti).to_json(), dag_version=dag_version(ti)),
        first_try=ti.try_number <= 1,
        load=lambda: store.get(STATE_KEY),
        # A run can be cleared long after the store's default retention has passed.
        save=lambda state: store.set(STATE_KEY, state, retention=NEVER_EXPIRE),
    )


def _publish(context: Context, task: AwsOperator, decision: Decision, scores: dict[str, Any]) -> None:
    context["ti"].xcom_push(DECISION_KEY, decision.to_json())
    reporting.tell_outlets(context, task, decision.as_event() | {"scores": scores})
