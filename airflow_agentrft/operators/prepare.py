"""From raw files to training splits, as one task."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowSkipException

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.operators.aws import AwsOperator
from airflow_agentrft.rendered import flag
from airflow_agentrft.runtime import last_data
from airflow_agentrft.runtime.openlineage import keeps_result

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.datasets.prepare.preparation import Preparation, ReadProgress

PROGRESS_SECONDS = 15
_OPTIONS = (
    "sources",
    "technique",
    "destination",
    "split",
    "columns",
    "model",
    "max_bad_share",
    "encoding",
    "kms_key_id",
)


class PrepareDatasetOperator(AwsOperator):
    """Merges raw files, converts their layout, drops duplicates and bad rows, and splits the rest.

    Returns ``{split: URI}``. Each split is also an XCom, as is ``report``.

    :param sources: One or a list of files, folders and globs, in S3 or on the worker.
    :param technique: SFT, DPO, RLAIF, RLVR, AgentRFT or evaluation.
    :param destination: The S3 prefix or folder under which the splits get a folder named by their content.
    :param split: Each split's share, such as ``{"train": 0.9, "test": 0.1}``. By default all rows go to ``train``.
    :param columns: ``{ours: theirs}``, such as ``{"prompt": "Ticket"}``. A dot reaches into an object.
    :param transform: A function of a row that returns a row, or None to leave it out. It runs after ``columns``.
    :param model: A hub id, or a hub or package ARN. Rows are converted to the form of its family.
    :param max_bad_share: The share of rows that may be bad. They go to a file of their own. Beyond it, the task fails.
    :param skip_if_unchanged: Skip if the last run that went ahead had the same rows, and succeeded.
    :param encoding: The code page of files that are not UTF-8, UTF-16 or UTF-32, such as ``"cp1252"``.
    :param kms_key_id: Encrypts what is written to S3.
    """

    template_fields: Sequence[str] = (*_OPTIONS, "skip_if_unchanged", *AwsOperator.template_fields)

    def __init__(
        self,
        *,
        sources: Any,
        technique: Any,
        destination: Any,
        split: Any = None,
        columns: Any = None,
        transform: Callable[[dict[str, Any]], dict[str, Any] | None] | None = None,
        model: Any = None,
        max_bad_share: Any = 0,
        skip_if_unchanged: Any = False,
        encoding: Any = None,
        kms_key_id: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sources = sources
        self.technique = technique
        self.destination = destination
        self.split = split
        self.columns = columns
        self.transform = transform
        self.model = model
        self.max_bad_share = max_bad_share
        self.skip_if_unchanged = skip_if_unchanged
        self.encoding = encoding
        self.kms_key_id = kms_key_id
        # A template may turn skipping off for one run. The next run must still be able to compare with that one.
        self._may_ever_skip = skip_if_unchanged is not False
        self._logged_at = 0.0

    @keeps_result
    def execute(self, context: Context) -> dict[str, str]:
        from airflow_agentrft.datasets.prepare.options import read_options
        from airflow_agentrft.datasets.prepare.preparation import Target, prepared
        from airflow_agentrft.jobs.requests.data_target import find_target

        options = read_options(transform=self.transform, **{name: getattr(self, name) for name in _OPTIONS})
        may_skip = flag("skip_if_unchanged", self.skip_if_unchanged)
        target = find_target(self.hook.aws, options.model, options.schema.name) if options.model else Target()
        s3 = self.hook.client("s3") if options.uses_s3 else None
        self._logged_at = time.monotonic()
        with prepared(options, target, s3, self._log_progress) as preparation:
            try:
                uris = self._publish(preparation, context["ti"], may_skip)
            finally:
                if self.do_xcom_push:
                    context["ti"].xcom_push("report", preparation.report.to_json())
        for name, uri in uris.items():
            self.log.info("%s is at %s", name, uri)
            if self.do_xcom_push:
                context["ti"].xcom_push(name, uri)
        return uris

    def _publish(self, preparation: Preparation, ti: Any, may_skip: bool) -> dict[str, str]:
        report = preparation.report
        for line in report.summary():
            self.log.info("%s", line)
        for warning in report.warnings:
            self.log.warning("%s", warning)
        if report.rows_digest is None:
            raise InvalidInputError(report.errors)
        if may_skip and (run_id := last_data.run_that_had(ti, report.rows_digest)):
            raise AirflowSkipException(f"The data is the same as in the run {run_id}, which succeeded.")
        self.log.info("Writing the splits.")
        uris = preparation.publish()
        if report.bad_rows_uri:
            self.log.warning("The bad rows are in %s", report.bad_rows_uri)
        if may_skip or self._may_ever_skip:
            last_data.remember(ti, report.rows_digest)
        return uris

    def _log_progress(self, progress: ReadProgress) -> None:
        if time.monotonic() - self._logged_at >= PROGRESS_SECONDS:
            self._logged_at = time.monotonic()
            read, total = progress.bytes_read / 1e6, progress.total_bytes / 1e6
            self.log.info(
                "Read %.0f of %.0f MB (%.0f%%), %s rows.", read, total, 100 * read / total, f"{progress.rows:,}"
            )
