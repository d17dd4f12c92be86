"""Reads the sources into splits on disk, judges the whole, and publishes it."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.asked import Unread, examples_in
from airflow_agentrft.datasets.check.checker import check_dataset
from airflow_agentrft.datasets.check.report import Report
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.intake import ReadOptions
from airflow_agentrft.datasets.keys import prompt_key
from airflow_agentrft.datasets.manifest import MANIFEST_NAME, Manifest, OutputFile, SourceFile, write_manifest
from airflow_agentrft.datasets.prepare import feedback, history, problems, sources
from airflow_agentrft.datasets.prepare.bodies import Bodies
from airflow_agentrft.datasets.prepare.chunks import Judge, Lines, lines_of
from airflow_agentrft.datasets.prepare.cores import judging, usable_cores
from airflow_agentrft.datasets.prepare.options import Options
from airflow_agentrft.datasets.prepare.report import PreparationReport
from airflow_agentrft.datasets.prepare.reshape import Reshape
from airflow_agentrft.datasets.prepare.sorter import Sorter
from airflow_agentrft.datasets.read import cells
from airflow_agentrft.datasets.read.spelling import with_layout_columns
from airflow_agentrft.datasets.rules.forms import in_one_form, needs_one_form
from airflow_agentrft.datasets.schema import EVALUATION, Schema
from airflow_agentrft.datasets.storage import AccessError, DataFile, LocationError
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.rendered import digest

_NAME_LENGTH = 32
_BAD_ROWS_FOLDER = "bad-rows"
#: Below this, starting processes takes longer than it saves.
PARALLEL_FROM_BYTES = 4 << 20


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
        self._folder = folder
        self._files: list[DataFile] = []
        self._sha256: dict[str, str] = {}
        self._redact = redact
        self._sorter = Sorter(options.shares, folder, allows_bad_rows=options.max_bad_share > 0)
        self._bodies = Bodies(s3)
        self._history = history.History(folder)

    def read(self, on_progress: Callable[[ReadProgress], object]) -> None:
        report, options = self.report, self._options
        try:
            self._refuse_own_output()
            files = sources.find_files(options.sources, self._s3, report.warnings, options.since, self._bodies)
            if files is None:
                report.complete = report.no_files = True
                return
            self._files = files
            self._read_files(on_progress)
            if not problems.reading_errors(self._sorter, options):
                self._sort()
        except LocationError as error:
            report.errors.append(str(error))
            return
        self._count()
        sorter = self._sorter
        report.errors += problems.reading_errors(sorter, options) or problems.whole_errors(report, sorter, options)
        if not report.errors:
            self._finish()

    def publish(self, *, write: bool = True) -> dict[str, str]:
        """Writes the splits, then their manifest, and returns each split's URI. Existing files are left alone."""
        report, options, sorter = self.report, self._options, self._sorter
        if report.errors:
            raise InvalidInputError(report.errors)
        name = digest(self._sha256)[:_NAME_LENGTH]
        if not write:
            files = {split.name: split.path.name for split in sorter.splits}
            return {split: f"{options.destination}/{name}/{files[split]}" for split in options.shares}
        if report.dropped["bad"]:
            # Other bad rows may come with the same splits, so they cannot share the splits' folder.
            path = sorter.bad_rows_path
            report.bad_rows_uri = self._store(path, f"{_BAD_ROWS_FOLDER}/{_name_of(path)}.jsonl")
        # `train` is written last, so it never exists without its test split.
        uris = {split.name: self._store(split.path, f"{name}/{split.path.name}") for split in sorter.splits}
        write_manifest(f"{options.destination}/{name}", self._manifest(), self._s3, options.kms_key_id)
        # An evaluation's "train" is only the default name of its one split.
        if options.schema.rule != EVALUATION and "train" in options.shares:
            for described, keys in self._history.files(name).items():
                self._store(keys, f"{history.FOLDER}/{described}-{_name_of(keys)}.keys")
        report.manifest_uri = f"{options.destination}/{name}/{MANIFEST_NAME}"
        for split, uri in uris.items():
            report.splits[split].uri = uri
        return {split: uris[split] for split in options.shares}

    def check(self, name: str) -> Report:
        """Measure an unwritten split as a job's own check would, so that a plan gets the job's estimate."""
        (path,) = (split.path for split in self._sorter.splits if split.name == name)
        return check_dataset(str(path), self._options.schema.name, nova=self._target.nova, write=False)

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
                    f"The next run would read the output in {destination} as part of {source}. "
                    "Choose a destination outside the data."
                )

    def _judge(self) -> Judge:
        options = self._options
        reshapes = options.columns or options.transform
        reshape = Reshape(options.columns, options.transform, self._redact) if reshapes else None
        schema, nova = (feedback.ANSWERS, False) if options.pairs_from else (options.schema, self._target.nova)
        reading = ReadOptions(
            with_layout_columns(schema, *options.columns.values()),
            nova,
            options.encoding,
            convert=True,
            reshape=reshape,
            # Files are merged, and each may have another first column.
            any_first_column=False,
            lone_vote=None if schema.rule == "preference" else partial(feedback.lone_vote, options.pairs_from),
        )
        allows_bad_rows, excluded = options.max_bad_share > 0, self._excluded()
        return Judge(reading, self._folder, allows_bad_rows, reshape, options.split_by, options.pairs_from, excluded)

    def _excluded(self) -> frozenset[int]:
        options = self._options
        if not options.exclude:
            return frozenset()
        # An evaluation takes the rows of every technique, and rows that are only a question.
        reading = ReadOptions(with_layout_columns(Schema.named(EVALUATION)), encoding=options.encoding, convert=True)
        files, unread = sources.find_files(options.exclude, self._s3, self.report.warnings) or [], Unread()
        examples = examples_in(files, reading, self._s3, unread)
        keys = frozenset(prompt_key(example.questions, options.schema) for example in examples)
        if unread or not keys:
            why = unread[0] if unread else f"there are no rows in {some(options.exclude)}"
            raise LocationError(f"exclude cannot be read whole, so its rows might be trained on: {why}.")
        return keys

    def _read_files(self, on_progress: Callable[[ReadProgress], object]) -> None:
        judge, sorter = self._judge(), self._sorter
        total, bytes_read = sum(file.size for file in self._files), 0

        def work(opened: Iterator[tuple[DataFile, IO[bytes]]]) -> Iterator[Lines]:
            nonlocal bytes_read
            for file, stream in opened:
                before = bytes_read
                for lines in lines_of(file.uri, stream, judge.reading, self._bodies):
                    bytes_read = before + stream.tell()
                    yield lines
                    if file.uri in sorter.unreadable:
                        break
                bytes_read = before + file.size

        # A transform may keep state, or call Airflow, which only the task's own process can.
        cores = 1 if self._options.transform or total < PARALLEL_FROM_BYTES else usable_cores()
        with judging(judge, cores) as judged, storage.open_each(self._files, self._s3) as opened:
            for chunk in judged(work(opened)):
                sorter.add(chunk)
                on_progress(ReadProgress(bytes_read, total, sorter.rows))
                if sorter.gave_up:
                    return

    def _sort(self) -> None:
        options, sorter = self._options, self._sorter
        if "train" in options.shares:
            self._history.load(self._destinations(), self._s3, holds_out=len(options.shares) > 1)
        # Votes are about logged answers, which RLVR, RLAIF and AgentRFT do not train on.
        heeds_votes = not options.schema.is_rewarded and not options.schema.takes_tables
        sorter.sort(self._history, for_pairs=bool(options.pairs_from), heeds_votes=heeds_votes)
        if options.pairs_from:
            sorter.write_pairs(ReadOptions(options.schema, self._target.nova, convert=True))
            return
        rewrites: list[Callable[[bytes], bytes]] = []
        if mixed := cells.mixed(sorter.columns):
            rewrites.append(partial(cells.with_text_in, names=mixed))
        if needs_one_form(sorter.forms, options.schema):
            rewrites.append(partial(in_one_form, schema=options.schema))
        sorter.write_rows(rewrites)

    def _destinations(self) -> list[str]:
        """A destination that is templated by date shares its history with those of other days."""
        destination = self._options.destination
        try:
            return [destination, *sources.on_other_days(destination, self._s3)]
        except AccessError as error:
            self.report.warnings.append(
                f"{error}, so a row that was in train on another day may be held out today. Allow s3:ListBucket there."
            )
            return [destination]

    def _count(self) -> None:
        report, sorter = self.report, self._sorter
        limit = self._target.sequence_tokens or problems.USUAL_SEQUENCE_TOKENS
        splits = {split.name: split.report(limit) for split in sorter.splits}
        report.splits = {name: splits[name] for name in self._options.shares}
        report.complete = not sorter.gave_up and not sorter.unreadable
        report.files, report.rows_in = len(self._files), sorter.rows
        report.rows_out = sum(split.rows_out for split in splits.values())
        report.dropped, report.bad_reasons = dict(sorter.dropped), sorter.faults.counts()
        report.converted, report.lost = dict(sorter.converted), dict(sorter.lost)

    def _finish(self) -> None:
        report, sorter = self.report, self._sorter
        digests = {split.name: split.digests() for split in sorter.splits}
        self._sha256 = {name: whole for name, (whole, _) in digests.items()}
        report.rows_digest = digest({name: rows for name, (_, rows) in digests.items()})
        report.warnings += problems.warnings(report, sorter, self._options, self._target.sequence_tokens)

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
            split_by=options.split_by,
            pairs_from=options.pairs_from,
            exclude=options.exclude or None,
            columns=options.columns,
            transform=getattr(transform, "__name__", type(transform).__name__) if transform else None,
            model=options.model,
            rows_digest=report.rows_digest,
            dropped=report.dropped,
            bad_rows=report.bad_rows_uri,
        )


def _name_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_NAME_LENGTH]
