"""Checks a dataset as a task of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_agentrft.aws.arns import check_arn
from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.lookups import dataset_location
from airflow_agentrft.operators.aws import AwsOperator, HeedsPlan
from airflow_agentrft.rendered import Problems, is_empty, text, whole_number
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.openlineage import keeps_result
from airflow_agentrft.runtime.planned_data import push_unwritten, unwritten_data

if TYPE_CHECKING:
    from airflow.sdk import Context


class ValidateDatasetOperator(HeedsPlan):
    """Runs the trainers' dataset check alone, and fails without retries if the data is unfit.

    Returns the URI to train on: ``dataset``, or its clean copy. The whole report is pushed to the XCom ``report``.

    :param dataset: An S3 object or prefix, a registered dataset's ARN, or a path on the worker.
    :param technique: SFT, DPO, RLAIF, RLVR, AgentRFT or evaluation.
    :param destination: The S3 prefix for a clean copy, written only if SageMaker needs one.
    :param validation_dataset: Checked too, and compared with ``dataset``.
    :param batch_size: Fewer rows than this are refused.
    :param model: A hub id or hub ARN. Without it, the rows of Nova and of open-weight models both pass.
    :param kms_key_id: Encrypts the clean copy.
    :param encoding: The code page of files that are not UTF-8, UTF-16 or UTF-32, such as ``"cp1252"``.
    """

    task_kind = TaskKind.DATA
    template_fields: Sequence[str] = (
        "dataset",
        "technique",
        "destination",
        "validation_dataset",
        "batch_size",
        "model",
        "kms_key_id",
        "encoding",
        *AwsOperator.template_fields,
    )

    def __init__(
        self,
        *,
        dataset: Any,
        technique: Any,
        destination: Any = None,
        validation_dataset: Any = None,
        batch_size: Any = None,
        model: Any = None,
        kms_key_id: Any = None,
        encoding: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dataset = dataset
        self.technique = technique
        self.destination = destination
        self.validation_dataset = validation_dataset
        self.batch_size = batch_size
        self.model = model
        self.kms_key_id = kms_key_id
        self.encoding = encoding

    @keeps_result
    def execute(self, context: Context) -> str:
        from airflow_agentrft.datasets import check_dataset, is_nova

        problems = Problems(f"{name} is empty." for name in ("dataset", "technique") if is_empty(getattr(self, name)))
        batch_size = None
        if not is_empty(self.batch_size):
            with problems.collect():
                batch_size = whole_number("batch_size", self.batch_size)
        problems.raise_any()
        dataset, validation = str(self._location("dataset")), self._location("validation_dataset")
        unwritten = unwritten_data(context) if (plans := self._plans(context)) else {}
        if dataset in unwritten:
            self.log.info("%s is only planned, so it was not checked.", dataset)
            return dataset
        validation = None if validation in unwritten else validation
        destination = text("destination", self.destination)
        uses_s3 = any(is_s3_uri(uri) for uri in (dataset, validation, destination) if uri)
        report = check_dataset(
            dataset,
            str(text("technique", self.technique)),
            s3=self.hook.client("s3") if uses_s3 else None,
            validation=validation,
            batch_size=batch_size,
            nova=is_nova(text("model", self.model)),
            destination=destination,
            kms_key_id=text("kms_key_id", self.kms_key_id),
            encoding=text("encoding", self.encoding),
            write=not plans,
        )
        self.log.info("%s", report.summary())
        for warning in report.warnings:
            self.log.warning("%s", warning)
        if self.do_xcom_push:
            context["ti"].xcom_push("report", report.to_json())
        if report.errors:
            raise InvalidInputError(report.errors)
        if plans and report.usable_uri != dataset:
            push_unwritten(context, {report.usable_uri: (report.rows, report.estimated_tokens or 0)})
        return str(text("dataset", self.dataset)) if report.usable_uri == dataset else report.usable_uri

    def _location(self, name: str) -> str | None:
        given = text(name, getattr(self, name))
        if not given or not given.startswith("arn:"):
            return given
        check_arn(name, given, self.hook.aws.region, "dataset")
        return dataset_location(self.hook.aws, given) or given
