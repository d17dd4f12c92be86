"""From raw files to training splits, as one task."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.operators.aws import AwsOperator, HeedsPlan
from airflow_agentrft.rendered import flag
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.compat.task_sdk import redact
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.openlineage import keeps_result
from airflow_agentrft.runtime.planned_data import push_unwritten, unwritten_data
from airflow_agentrft.runtime.preflight import LaterTask, NotKnownYet
from airflow_agentrft.runtime.task_xcoms import skipping

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.datasets.prepare.options import Options
    from airflow_agentrft.datasets.prepare.preparation import Preparation, ReadProgress
    from airflow_agentrft.runtime.last_data import LastRun

PROGRESS_SECONDS = 15
_OPTIONS = (
    "sources",
    "technique",
    "destination",
    "split",
    "split_by",
    "since",
    "exclude",
    "pairs_from",
    "columns",
    "model",
    "max_bad_share",
    "encoding",
    "kms_key_id",
)


class PrepareDatasetOperator(HeedsPlan):
    """Turns raw files and logs into training rows and test rows. See :doc:`/guides/preparing-data`.

    Returns ``{split: URI}``, and pushes each split as an XCom of that name. The XCom ``report`` has these keys:

    - ``ok``, ``errors``, ``warnings``: the verdict.
    - ``files``, ``rows_in``, ``rows_out``: counts. If ``complete`` is false, reading stopped early.
    - ``no_files``: whether the task skipped because the period has no files.
    - ``dropped``: rows by reason. It always has ``duplicates``, ``bad`` and ``filtered`` (by the transform). It may
      have ``excluded``, ``edited``, ``voted_down``, ``continued`` (by a longer call), ``in_train`` (a test row that
      ``train`` also has), ``votes`` (rows that are only a vote), ``unpaired``, and the keys for
      :doc:`a log's failed calls </reference/layouts>`.
    - ``bad_reasons``, ``converted``, ``lost``: rows by fault, by layout, and by the part that they lost.
    - ``splits``: each split's ``uri``, ``rows_in``, ``duplicates``, ``rows_out``, ``estimated_tokens``, ``too_long``,
      ``asked_in_train`` (rows whose question ``train`` has with another answer), and ``lengths`` in tokens
      (``median``, ``p95`` and ``max``).
    - ``manifest_uri``, ``bad_rows_uri``: where those files are.
    - ``rows_digest``: a hash that stays the same while each split has the same rows.
    - ``technique``, and the report's ``version``, which is 1.

    :param sources: A file, a folder or a glob, or a list of them. Each is in S3 or on the worker.
    :param technique: What the rows are for: ``SFT``, ``DPO``, ``RLVR``, ``RLAIF``, ``AgentRFT`` or ``evaluation``.
    :param destination: The S3 prefix or folder to write under. It must be outside the sources. The task also lists and
        reads it, and if it holds a date, the prefix above that date.
    :param split: Each split's share, such as ``{"train": 0.9, "test": 0.1}``. The shares add up to 1. By default all
        rows go to ``train``.
    :param split_by: A field, such as ``session_id``. Rows with the same value go to the same split. A dot reaches into
        an object, as in ``metadata.user``.
    :param since: Read only the files written within this time: ``"90d"``, ``"12h"``, ``"2w"`` or a ``timedelta``. If
        there are none, the task skips.
    :param exclude: A test set of your own, given like ``sources``. A row is dropped if any of its turns asks one of
        that set's questions.
    :param pairs_from: For DPO, the field that holds votes. Good and bad answers to the same prompt become pairs.
    :param columns: Maps the provider's field names to yours, as in ``{"prompt": "Ticket"}``. A dot reaches into an
        object.
    :param transform: A function that takes a row and returns a row, or None to leave it out. It runs after ``columns``,
        and before the layout is converted.
    :param model: The model to train: a hub id, or a hub or package ARN. Rows are written in its family's form, Nova or
        open-weight, and compared with its recipe's sequence length.
    :param max_bad_share: The share of rows that may be bad, such as 0.01. With more than that, the task fails.
    :param skip_if_unchanged: Skip if the last run had the same rows and the same jobs, and none of those failed.
    :param encoding: The code page of files that are not UTF-8, UTF-16 or UTF-32, such as ``"cp1252"``.
    :param kms_key_id: The KMS key that encrypts what is written to S3.
    """

    task_kind = TaskKind.DATA
    template_fields: Sequence[str] = (*_OPTIONS, "skip_if_unchanged", *AwsOperator.template_fields)

    def __init__(
        self,
        *,
        sources: Any,
        technique: Any,
        destination: Any,
        split: Any = None,
        split_by: Any = None,
        since: Any = None,
        exclude: Any = None,
        pairs_from: Any = None,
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
        self.split_by = split_by
        self.since = since
        self.exclude = exclude
        self.pairs_from = pairs_from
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
        if self.downstream_task_ids and _feeds_only_optional_trainers(context):
            options = replace(options, may_be_empty=True)
        if self._plans(context) and unwritten_data(context).keys() & set(options.sources):
            raise skipping(context, "A source was not written because of plan_only, so there is nothing to read.")
        may_skip = flag("skip_if_unchanged", self.skip_if_unchanged)
        target = find_target(self.hook.aws, options.model, options.schema.name) if options.model else Target()
        s3 = self.hook.client("s3") if options.uses_s3 else None
        self._logged_at = time.monotonic()
        with prepared(options, target, s3, self._log_progress, redact) as preparation:
            try:
                uris = self._publish(preparation, options, context, may_skip)
            finally:
                if self.do_xcom_push:
                    context["ti"].xcom_push("report", preparation.report.to_json())
        for name, uri in uris.items():
            self.log.info("%s is at %s", name, uri)
            if self.do_xcom_push:
                context["ti"].xcom_push(name, uri)
        return uris

    def _publish(self, preparation: Preparation, options: Options, context: Context, may_skip: bool) -> dict[str, str]:
        report = preparation.report
        for line in report.summary():
            self.log.info("%s", line)
        for warning in report.warnings:
            self.log.warning("%s", warning)
        if report.no_files:
            raise skipping(context, " ".join(report.summary()))
        if report.rows_digest is None:
            raise InvalidInputError(report.errors)
        last = self._last_run(options, context, report.rows_digest) if may_skip or self._may_ever_skip else None
        if last:
            self._skip_if_repeated(context, last, may_skip)
        if self._plans(context):
            uris = preparation.publish(write=False)
            push_unwritten(context, {uri: Workload().take_size(preparation.check(name)) for name, uri in uris.items()})
            return uris
        if last:
            last.claim()
        self.log.info("Writing the splits.")
        uris = preparation.publish()
        if report.bad_rows_uri:
            self.log.warning("The bad rows are in %s", report.bad_rows_uri)
        if last:
            # Two runs may have claimed the same data at once. The later claim stands.
            self._skip_if_repeated(context, last, may_skip)
        return uris

    def _skip_if_repeated(self, context: Context, last: LastRun, may_skip: bool) -> None:
        if may_skip and (run_id := last.same_run()):
            why = f"The run {run_id} had the same data and the same jobs, and none of them has failed."
            raise skipping(context, f"{why} To repeat a later step, such as a deployment, clear its task in that run.")

    def _last_run(self, options: Options, context: Context, rows_digest: str) -> LastRun:
        from airflow_agentrft.datasets.prepare.options import read_sources
        from airflow_agentrft.datasets.prepare.sources import find_files, without_dates
        from airflow_agentrft.runtime.last_data import LastRun
        from airflow_agentrft.runtime.planned_work import work_digest

        def list_data(value: Any) -> object:
            names = read_sources("sources", value)
            s3 = self.hook.client("s3") if any(map(is_s3_uri, names)) else None
            return [(file.uri, file.etag) for file in find_files(names, s3, []) or []]

        places = list(dict.fromkeys(map(without_dates, [*options.sources, options.destination])))
        transform = getattr(self.transform, "__qualname__", None)
        subject = [places, options.schema.name, options.model, options.shares, options.columns, transform]
        return LastRun(context["ti"], subject, rows_digest, work_digest(context, list_data))

    def _log_progress(self, progress: ReadProgress) -> None:
        if time.monotonic() - self._logged_at >= PROGRESS_SECONDS:
            self._logged_at = time.monotonic()
            read, total = progress.bytes_read / 1e6, progress.total_bytes / 1e6
            self.log.info(
                "Read %.0f of %.0f MB (%.0f%%), %s rows.", read, total, 100 * read / total, f"{progress.rows:,}"
            )


def _feeds_only_optional_trainers(context: Context) -> bool:
    """Such a trainer starts no job on an empty split, so a week without votes is no error."""
    me = upstream.as_written(context["task"])
    readers = [
        task for task in me.downstream_list if any(me in upstream.sources(task, name) for name in task.template_fields)
    ]
    if not readers or not all(is_kind(task, TaskKind.JOB) for task in readers):
        return False
    try:
        return all(flag("optional", LaterTask(context, task, {}).value("optional")) for task in readers)
    except NotKnownYet:
        return False
