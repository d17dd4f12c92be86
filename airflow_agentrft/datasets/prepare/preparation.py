"""Reads the sources into splits on disk, judges the whole, and publishes it."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.findings import count, some, too_long
from airflow_agentrft.datasets.intake import ReadOptions
from airflow_agentrft.datasets.manifest import MANIFEST_NAME, Manifest, OutputFile, SourceFile, write_manifest
from airflow_agentrft.datasets.prepare import sources
from airflow_agentrft.datasets.prepare.options import Options
from airflow_agentrft.datasets.prepare.report import PreparationReport
from airflow_agentrft.datasets.prepare.reshape import Reshape
from airflow_agentrft.datasets.prepare.sorter import Sorter
from airflow_agentrft.datasets.prepare.splits import is_far_from_its_share
from airflow_agentrft.datasets.read.spelling import with_layout_columns
from airflow_agentrft.datasets.rules.forms import mixed_forms_warning, mixes_families, needs_one_form
from airflow_agentrft.datasets.storage import AccessError, DataFile, LocationError
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.rendered import digest

#: The shortest sequence length in the hub documents that are on record.
USUAL_SEQUENCE_TOKENS = 4096
_NAME_LENGTH = 32
_BAD_ROWS_FOLDER = "bad-rows"
_SHOWN = 10


class Target(NamedTuple):
    """What is known of the model that the rows are for."""

    nova: bool | None = None
    sequence_tokens: int | None = None


class ReadProgress(NamedTuple):
    bytes_read: int
    total_bytes: int
    rows: int


@contextmanager
def prepared(
    options: Options,
    target: Target,
    s3: Any,
    on_progress: Callable[[ReadProgress], object] = lambda _: None,
    redact: Callable[[str], str] = str,
) -> Iterator["Preparation"]:
    """Reads everything, and writes only to a temporary folder. Bad data is reported, never raised.

    :param redact: hides the secrets in a transform's error, which goes into the report and the file of bad rows.
    """
    with tempfile.TemporaryDirectory(prefix="agentrft-") as folder:
        preparation = Preparation(options, target, s3, Path(folder), redact)
        try:
            preparation.read(on_progress)
            yield preparation
        except AccessError as error:
            raise AccessError(f"{error}. Allow s3:ListBucket, s3:GetObject and s3:PutObject there.") from error


class Preparation:
    def __init__(self, options: Options, target: Target, s3: Any, folder: Path, redact: Callable[[str], str]) -> None:
        self.report = PreparationReport(options.schema.name)
        self._options = options
        self._target = target
        self._s3 = s3
        self._files: list[DataFile] = []
        self._sha256: dict[str, str] = {}
        self._reshape = Reshape(options.columns, options.transform, redact)
        reading = ReadOptions(
            with_layout_columns(options.schema, *options.columns.values()),
            target.nova,
            options.encoding,
            convert=True,
            reshape=self._reshape if options.columns or options.transform else None,
            # Files are merged, and each may have another first column.
            any_first_column=False,
        )
        self._sorter = Sorter(reading, options.shares, folder, allows_bad_rows=options.max_bad_share > 0)

    def read(self, on_progress: Callable[[ReadProgress], object]) -> None:
        report = self.report
        try:
            self._refuse_own_output()
            files = sources.find_files(self._options.sources, self._s3, report.warnings, self._options.since)
            if files is None:
                report.complete = report.no_files = True
                return
            self._files = files
            self._read_files(on_progress)
        except LocationError as error:
            report.errors.append(str(error))
            return
        self._count()
        report.errors += self._reading_errors() or self._whole_errors()
        if not report.errors:
            self._finish()

    def publish(self) -> dict[str, str]:
        """Each split's URI. A folder is whole once it has its manifest, and what is already there is left alone."""
        report, options, sorter = self.report, self._options, self._sorter
        if report.errors:
            raise InvalidInputError(report.errors)
        if sorter.bad_rows:
            # Other bad rows may come with the same splits, so they cannot share the splits' folder.
            with sorter.bad_rows_path.open("rb") as file:
                name = hashlib.file_digest(file, "sha256").hexdigest()[:_NAME_LENGTH]
            report.bad_rows_uri = self._store(sorter.bad_rows_path, f"{_BAD_ROWS_FOLDER}/{name}.jsonl")
        name = digest(self._sha256)[:_NAME_LENGTH]
        # `train` is the last of the splits, so it never stands without those that are held out from it.
        uris = {split.name: self._store(split.path, f"{name}/{split.path.name}") for split in sorter.splits}
        write_manifest(f"{options.destination}/{name}", self._manifest(), self._s3, options.kms_key_id)
        report.manifest_uri = f"{options.destination}/{name}/{MANIFEST_NAME}"
        for split, uri in uris.items():
            report.splits[split].uri = uri
        return {split: uris[split] for split in options.shares}

    def _store(self, local: Path, name: str) -> str:
        uri = f"{self._options.destination}/{name}"
        stored = storage.find_object(uri, self._s3)
        if stored is None or stored.size != local.stat().st_size:
            storage.store(local, uri, self._s3, self._options.kms_key_id)
        return uri

    def _refuse_own_output(self) -> None:
        destination = self._options.destination
        names = [f"{'0' * _NAME_LENGTH}/{split.path.name}" for split in self._sorter.splits]
        names += [f"{'0' * _NAME_LENGTH}/{MANIFEST_NAME}", f"{_BAD_ROWS_FOLDER}/{'0' * _NAME_LENGTH}.jsonl"]
        for source in self._options.sources:
            if any(sources.would_read(source, f"{destination}/{name}") for name in names):
                raise LocationError(
                    f"What is written to {destination} would become part of {source}. Choose a place outside the data."
                )

    def _read_files(self, on_progress: Callable[[ReadProgress], object]) -> None:
        total, done = sum(file.size for file in self._files), 0
        with storage.open_each(self._files, self._s3) as opened:
            for file, stream in opened:
                counted = _Counted(stream)
                for _ in self._sorter.read(file.uri, cast(IO[bytes], counted)):
                    on_progress(ReadProgress(done + counted.bytes_read, total, self._sorter.rows))
                done += file.size
                if self._sorter.gave_up:
                    return

    def _count(self) -> None:
        report, sorter = self.report, self._sorter
        limit = self._target.sequence_tokens or USUAL_SEQUENCE_TOKENS
        splits = {split.name: split.report(limit) for split in sorter.splits}
        report.splits = {name: splits[name] for name in self._options.shares}
        report.complete = not sorter.gave_up and not sorter.unreadable
        report.files, report.rows_in = len(self._files), sorter.rows
        report.rows_out = sum(split.rows_out for split in splits.values())
        duplicates = sum(split.duplicates for split in splits.values())
        report.dropped = {"duplicates": duplicates, "bad": sorter.bad_rows, "filtered": sorter.filtered}
        report.bad_reasons, report.converted = sorter.faults.counts(), dict(sorter.converted)

    def _reading_errors(self) -> list[str]:
        sorter, allowed = self._sorter, self._options.max_bad_share
        # A file that cannot be read to its end holds an unknown number of rows, so no share can allow for it.
        errors = sorter.unreadable[:_SHOWN]
        if hidden := len(sorter.unreadable[_SHOWN:]):
            errors.append(f"And {count(hidden, 'more file')} that cannot be read.")
        if sorter.rows and self._reshape.unseen:
            errors.append(f"columns: no row has {some(sorted(self._reshape.unseen))}. Write it as {{ours: yours}}.")
        if sorter.bad_rows and sorter.bad_rows / sorter.rows > allowed:
            found = f"{sorter.bad_rows:,} of {'the first ' if sorter.gave_up else ''}{count(sorter.rows, 'row')}"
            errors.append(
                f"{found} ({100 * sorter.bad_rows / sorter.rows:.3g}%) cannot be used, and max_bad_share is "
                f"{allowed:g}. Fix them, leave them out with a transform, or raise max_bad_share."
            )
            errors += sorter.faults.messages()
        return errors

    def _whole_errors(self) -> list[str]:
        report = self.report
        if not report.rows_out:
            if not report.rows_in:
                return [f"There are no rows in {some(self._options.sources)}."]
            return [
                "No row is left: each one is bad, or was filtered by the transform.",
                *self._sorter.faults.messages(),
            ]
        if mixes_families(self._sorter.forms, self._options.schema):
            return ["Some rows are in Nova's form and some are not. Name the model, so that they can be converted."]
        return [
            f"The split {name!r} gets none of the {count(report.rows_out, 'row')}, since rows with the same first "
            "question stay together. Add rows with other questions, or raise its share."
            for name, split in report.splits.items()
            if not split.rows_out
        ]

    def _finish(self) -> None:
        report, sorter, schema = self.report, self._sorter, self._options.schema
        if needs_one_form(sorter.forms, schema):
            for file in sorter.splits:
                file.rewrite_in_one_form(schema)
        else:
            report.warnings += mixed_forms_warning("The data", sorter.forms)
        digests = {split.name: split.digests() for split in sorter.splits}
        self._sha256 = {name: whole for name, (whole, _) in digests.items()}
        report.rows_digest = digest({name: rows for name, (_, rows) in digests.items()})
        report.warnings += [f"Left out: {fault}" for fault in sorter.faults.messages()] + sorter.doubts.messages()
        known = self._target.sequence_tokens
        limit = (
            f"the recipe's {known:,} tokens" if known else f"{USUAL_SEQUENCE_TOKENS:,} tokens, a common recipe's limit"
        )
        for name, split in report.splits.items():
            if split.too_long:
                report.warnings.append(too_long(f"The split {name!r}", split.too_long, limit))
            if is_far_from_its_share(split.rows_out, report.rows_out, share := self._options.shares[name]):
                report.warnings.append(
                    f"The split {name!r} has {split.rows_out / report.rows_out:.1%} of the rows, not {share:.1%}, "
                    "because many rows open with the same question and stay together."
                )

    def _manifest(self) -> Manifest:
        options, report, transform = self._options, self.report, self._options.transform
        return Manifest(
            kind="prepared",
            technique=report.technique,
            given=options.sources,
            files={
                f"{name}.jsonl": OutputFile(split.rows_out, split.estimated_tokens, self._sha256[name])
                for name, split in report.splits.items()
            },
            sources=[SourceFile.of(file) for file in self._files],
            split=options.shares,
            columns=options.columns,
            transform=getattr(transform, "__name__", type(transform).__name__) if transform else None,
            model=options.model,
            rows_digest=report.rows_digest,
            dropped=report.dropped,
            bad_rows=report.bad_rows_uri,
        )


class _Counted:
    """A stream that counts what is read from it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.bytes_read = 0

    def read(self, size: int) -> bytes:
        chunk = self._stream.read(size)
        self.bytes_read += len(chunk)
        return chunk
