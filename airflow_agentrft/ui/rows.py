"""Reads the rows behind a gate's verdict for their page. Large files are read once, in the background."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus

import msgspec
from fastapi import HTTPException

from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.results.rows import ROWS_FILE, read_rows
from airflow_agentrft.registry.comparison_page import Comparison
from airflow_agentrft.registry.packages import short_model
from airflow_agentrft.registry.pairs import MetricPairs, PairedRows
from airflow_agentrft.registry.verdict import RowFiles, Verdict
from airflow_agentrft.runtime.xcom_values import AwsSettings
from airflow_agentrft.ui.readings import Account, Reader, Reading
from airflow_agentrft.ui.task_view import TaskView

#: Rows that were judged never change. Reading them again only finds out that they were deleted.
_FRESH_SECONDS = 600.0
#: Each holds the text of every row that changed.
_COMPARISONS_KEPT = 3


@dataclass(frozen=True)
class Rows:
    pairs: MetricPairs
    comparison: Comparison


def find_verdict(view: TaskView, number: int, metric: str | None) -> tuple[Verdict, str]:
    """A gate's own verdict, or one of those that a review shows. With it, the metric: by default its first."""
    verdicts = [view.verdict] if view.verdict else (view.question and view.question.verdicts) or []
    files = verdicts[number].row_files if 0 <= number < len(verdicts) else {}
    if (metric := metric or next(iter(files), "")) not in files:
        raise HTTPException(
            HTTPStatus.NOT_FOUND,
            f"{view.label} has no such comparison. A gate has rows for the metrics in its min_gain, once it has "
            "compared two evaluations.",
        )
    return verdicts[number], metric


def read(verdict: Verdict, metric: str) -> Reading[Rows]:
    files = verdict.row_files[metric]
    baseline = short_model(verdict.compared_with or files.baseline)
    candidate = ", ".join(map(short_model, dict.fromkeys(verdict.candidates.values()))) or files.candidate
    lower_is_better = {each.metric: each.lower_is_better for each in verdict.row_files.values()}
    arguments = files, verdict.slices, baseline, candidate, lower_is_better
    with _lock:
        reader = _reader(msgspec.json.encode(arguments))
        reader.start_if_due(lambda: _read(*arguments), _FRESH_SECONDS)
    return reader.wait()


_lock = threading.Lock()


@lru_cache(maxsize=_COMPARISONS_KEPT)
def _reader(key: bytes) -> Reader[Rows]:
    return Reader()


def _read(files: RowFiles, slices: list[str], baseline: str, candidate: str, lower_is_better: dict[str, bool]) -> Rows:
    """Users can edit the XCom that names the files. The digest keeps them from reading another DAG's rows that way."""
    uris = files.baseline, files.candidate
    if not all(is_s3_uri(uri) and uri.endswith(f"/{ROWS_FILE}") for uri in uris):
        raise InvalidInputError("The verdict names files that are no evaluation's rows. Clear the gate.")
    settings = msgspec.convert(files.aws, AwsSettings)
    s3 = Account(settings.aws_conn_id, settings.region_name).hook().client("s3")
    rows = PairedRows(*(read_rows(uri, s3) for uri in uris))
    pairs = rows.on(files.metric, lower_is_better=files.lower_is_better)
    if pairs.digest != files.digest:
        raise InvalidInputError("These files no longer hold the rows that the gate judged. Clear the gate.")
    for position in pairs.chosen[pairs.gains[pairs.chosen] == 0]:
        for row in rows.pairs[position]:  # No page lists a row whose score stayed the same.
            row.drop_text()
    return Rows(pairs, Comparison.of(rows, baseline, candidate, slices, pairs, lower_is_better))
