"""Checks a dataset as a task of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_agentrft.aws.arns import check_arn
from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.lookups import dataset_location
from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.operators.aws import AwsOperator, HeedsPlan
from airflow_agentrft.rendered import Problems, is_empty, text, whole_number
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.openlineage import keeps_result
from airflow_agentrft.runtime.planned_data import push_unwritten, unwritten_data

if TYPE_CHECKING:
    from airflow.sdk import Context


class ValidateDatasetOperator(HeedsPlan):
    """Checks a dataset, and fails without retries if it has errors or cannot be read. See :doc:`/reference/datasets`.

    Returns the URI to train on: ``dataset``, or its clean copy. The XCom ``report`` has these keys:

    - ``ok``, ``errors``, ``warnings``: the verdict. The first ten kinds of row error are listed, each with a count.
    - ``files``, ``rows``, ``bad_rows``, ``unfit_rows``, ``duplicates``, ``validation_rows``: counts. If ``complete`` is
      false, reading stopped early.
    - ``overlap``: how many distinct validation rows have a prompt that is also in the training data.
    - ``left_out``, ``lost``: the rows, and the parts of rows, that the clean copy lacks.
    - ``estimated_tokens``: the likely size of the training rows. It is None unless ``complete``.
    - ``most_tokens``, ``longest_row_bytes``, ``media_rows``: the upper bounds that cost caps use.
    - ``usable_uri``, ``usable_validation_uri``: what a job should read.
    - ``source``, ``technique``, and the report's ``version``, which is 1.

    :param dataset: An S3 object or prefix, a registered dataset's ARN, or a path on the worker.
    :param technique: What the rows are for: ``SFT``, ``DPO``, ``RLVR``, ``RLAIF``, ``AgentRFT`` or ``evaluation``.
    :param destination: The S3 prefix for a clean copy, which is written only if SageMaker needs one. The copy also
        converts other layouts, and the other model family's form.
    :param validation_dataset: A second dataset to check, and to compare with ``dataset`` for shared prompts.
    :param batch_size: The job's batch size. A dataset with fewer rows is refused.
    :param model: A hub id or hub ARN. Rows must then suit its family, Nova or open-weight. By default both forms pass.
    :param kms_key_id: The KMS key that encrypts the clean copy.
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
        if not report.complete or (validation and not report.validation_rows):
            unread = validation if report.complete else dataset
            raise InvalidInputError(
                f"Airflow's role may not read {unread}, so it was not checked. Allow s3:ListBucket and s3:GetObject on"
                " it, and for a registered dataset also sagemaker:DescribeHubContent."
            )
        if plans and report.usable_uri != dataset:
            push_unwritten(context, {report.usable_uri: Workload().take_size(report)})
        return str(text("dataset", self.dataset)) if report.usable_uri == dataset else report.usable_uri

    def _location(self, name: str) -> str | None:
        given = text(name, getattr(self, name))
        if not given or not given.startswith("arn:"):
            return given
        check_arn(name, given, self.hook.aws.region, "dataset")
        return dataset_location(self.hook.aws, given) or given
