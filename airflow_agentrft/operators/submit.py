"""Submit step arguments that were made elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.submission.submit import Plan
from airflow_agentrft.operators.base import JobOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class SubmitJobOperator(JobOperator):
    """Run a job from a ready request, with the trainers' handling of retries, clears and caps.

    Returns the model package's ARN if the job makes one, and pushes :ref:`the XComs of a job task <job-xcoms>`.

    :param step_args: ``{"operation": "CreateTrainingJob" or "CreateJob", "request": {...}}``, whose job name is
        ignored. Or a function that takes the SageMaker SDK's ``PipelineSession`` and returns ``trainer.train()``. If
        the request comes from a task with ``plan_only``, put back the hidden values of ``Environment``, and plan on the
        output of `ValidateDatasetOperator`, because a plan writes no clean copy of its data.
    """

    template_fields: Sequence[str] = (*JobOperator.template_fields, "step_args")
    template_fields_renderers = {"step_args": "json"}  # noqa: RUF012

    def __init__(self, *, step_args: dict[str, Any] | str | Callable[[Any], Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Airflow would call a function in a template field, with arguments of its own.
        self.step_args = None if callable(step_args) else step_args
        self.make_step_args = step_args if callable(step_args) else None

    @cached_property
    def _given(self) -> dict[str, Any]:
        """Step arguments as JSON. A capture also says which of its names the SDK made up."""
        if self.make_step_args is None:
            given = StepArgs.from_json(self.step_args)
            JobClient(self.hook.client).require(given.kind)
            return given.coerced(self.hook.get_conn()).to_json()
        from airflow_agentrft.jobs.requests.sdk.capture import capture

        return capture(self.make_step_args, self.hook.aws)

    def arguments(self, context: Context) -> Any:
        from airflow_agentrft.jobs.requests.sdk.capture import without_generated_names

        return without_generated_names(self._given)

    def build(self, context: Context, earlier: list[Job]) -> Plan:
        return Plan(StepArgs.from_json(self._given))

    def result(self, context: Context, job: Job) -> str | None:
        return job.output_model_package_arn if job.makes_model else None
