"""Tells OpenLineage what a task read and made. Only its provider calls this, so the provider stays optional."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from airflow.sdk import BaseOperator

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.rendered import literal

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.jobs.job import Job

Operator = TypeVar("Operator", bound="ReportsLineage")
Result = TypeVar("Result")

#: Whichever operator has one of these arguments reads what it names.
_READ = (
    "model",
    "sources",
    "dataset",
    "training_dataset",
    "validation_dataset",
    "evaluator",
    "custom_reward_function",
    "reward_prompt",
    "lambda_arn",
)


class ReportsLineage(BaseOperator):
    """Inputs come from the arguments, and outputs from the result. An operator that differs overrides either.

    OpenLineage asks in a short-lived child process, so nothing here may call AWS.
    """

    #: Set by `keeps_result`.
    _lineage_result: Any = None
    #: Set once the task's job has succeeded.
    _lineage_job: Job | None = None

    def _lineage_inputs(self) -> list[Any]:
        """S3 URIs, ARNs and absolute paths, also inside lists and dicts. Anything else is left out."""
        job = self._lineage_job
        read = [job.inputs, job.source_model_package_arn or job.base_model_arn] if job else []
        return [*(literal(getattr(self, name, None)) for name in _READ), *read]

    def _lineage_outputs(self) -> list[Any]:
        made = self._lineage_job.output_model_package_arn if self._lineage_job else None
        return [self._lineage_result, made, getattr(self, "transcripts", None)]

    def get_openlineage_facets_on_start(self) -> Any:
        return _lineage(self._lineage_inputs(), [])

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return _lineage(self._lineage_inputs(), self._lineage_outputs())

    def get_openlineage_facets_on_failure(self, task_instance: Any) -> Any:
        return self.get_openlineage_facets_on_start()


def keeps_result(execute: Callable[[Operator, Context], Result]) -> Callable[..., Result]:
    """For an `execute` whose result names an output. Airflow passes no result to the `post_execute` method."""

    @wraps(execute)
    def keeping(self: Operator, context: Context) -> Result:
        self._lineage_result = result = execute(self, context)
        return result

    return keeping


def _lineage(read: list[Any], made: list[Any]) -> Any:
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import InputDataset, OutputDataset

    inputs = dict.fromkeys(_names(read))
    return OperatorLineage(
        inputs=[InputDataset(*name) for name in inputs],
        outputs=[OutputDataset(*name) for name in dict.fromkeys(_names(made)) if name not in inputs],
    )


def _names(value: Any) -> Iterator[tuple[str, str]]:
    """Namespaces and names. OpenLineage has no rule for models, so ARNs are split as its rule for Glue splits them."""
    if isinstance(value, Mapping | list | tuple):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from _names(entry)
    elif arn := parse_arn(value):
        yield str(arn).removesuffix(f":{arn.resource}"), arn.resource
    elif isinstance(value, str) and is_s3_uri(value):
        bucket, key = split_s3_uri(value)
        yield f"s3://{bucket}", key.rstrip("/") or "/"
    elif isinstance(value, str) and value.startswith("/") and "\n" not in value:
        yield "file", value
