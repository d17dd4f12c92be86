"""Stop a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_agentrft import rendered
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import JobNotFoundError
from airflow_agentrft.operators.aws import AwsOperator, SkipsInPlan

if TYPE_CHECKING:
    from airflow.sdk import Context

RETRY_SECONDS = 120.0


class StopJobOperator(SkipsInPlan):
    """Ask SageMaker to stop a job, without waiting for it to end. Returns nothing.

    It also succeeds if the job has ended or does not exist, so it suits a teardown.

    :param job: The job's ARN or name. If it is empty, the task does nothing.
    :param kind: ``"TrainingJob"``, ``"AgentRFT"`` or ``"AgentRFTEvaluation"``. Needed only if jobs of different kinds
        have the same name.
    """

    template_fields: Sequence[str] = (*AwsOperator.template_fields, "job", "kind")

    def __init__(self, *, job: str | None, kind: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job = job
        self.kind = kind

    def execute(self, context: Context) -> None:
        if (reference := rendered.text("job", self.job)) is None:
            self.log.info("No job was given, so there is nothing to stop.")
            return
        try:
            job = retry_transient(lambda: self.hook.stop(reference, rendered.text("kind", self.kind)), RETRY_SECONDS)
        except JobNotFoundError as error:
            self.log.warning("Nothing to stop. %s", error)
        else:
            self.log.info("Job %s is %s.", job.name, job.status)
