"""Checks a dataset and its validation set, and decides what the job should read."""

import hashlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.check.report import Report
from airflow_agentrft.datasets.check.scan import Scan
from airflow_agentrft.datasets.findings import count, some, too_long
from airflow_agentrft.datasets.intake import PRESET_SCORERS, ReadOptions
from airflow_agentrft.datasets.manifest import Manifest, OutputFile, SourceFile, write_manifest
from airflow_agentrft.datasets.read.readers import looks_like_data
from airflow_agentrft.datasets.read.spelling import with_layout_columns
from airflow_agentrft.datasets.read.text import check_encoding
from airflow_agentrft.datasets.schema import EVALUATION, Schema
from airflow_agentrft.datasets.storage import AccessError, DataFile, LocationError

COPY_FOLDER = "agentrft-datasets/v1"


@dataclass
class _Dataset:
    uri: str
    scan: Scan
    files: list[DataFile] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    """Objects that SageMaker would read along with the one that the URI names."""

    def reasons_to_copy(self) -> list[str]:
        reasons = [f"{uri} {' and '.join(quirks)}" for uri, quirks in self.scan.quirks.items()]
        if len(reasons) > 3:
            reasons[3:] = [f"{count(len(reasons) - 3, 'more file')} with such problems"]
        if self.strays:
            reasons.append(f"SageMaker takes {self.uri} as a prefix, which also matches {some(self.strays)}")
        return reasons

    @property
    def must_be_copied(self) -> bool:
        return any(any(quirks.values()) for quirks in self.scan.quirks.values())


def check_dataset(
    source: str,
    technique: str,
    *,
    s3: Any = None,
    validation: str | None = None,
    batch_size: int | None = None,
    batch_sizes: Sequence[int] | None = None,
    nova: bool | None = None,
    destination: str | None = None,
    write: bool = True,
    kms_key_id: str | None = None,
    encoding: str | None = None,
    convert: bool = True,
    scorer: str | None = None,
    split_ratio: float | None = None,
    sequence_tokens: int | None = None,
) -> Report:
    """Read every row of `source` and report on it. Bad data is reported, never raised.

    :param source: an S3 object or prefix, or a local file or folder. A dataset ARN is passed through unchecked.
    :param technique: SFT, DPO, RLAIF, RLVR, AgentRFT or evaluation, in any case.
    :param s3: a boto3 S3 client. By default one is made when an S3 URI needs it.
    :param validation: a validation set, checked the same way and compared with `source`.
    :param batch_size: the rows in one step of the job.
    :param batch_sizes: those that the recipe allows, so that the advice names one of them.
    :param nova: whether the model is a Nova model. With None, the rows of either family pass.
    :param destination: the folder or S3 prefix for clean copies.
    :param write: with False, a clean copy's URI is worked out but nothing is stored.
    :param kms_key_id: encrypts clean copies in S3.
    :param encoding: the code page of files that are not UTF-8, UTF-16 or UTF-32.
    :param convert: whether the clean copy may convert other layouts, and the other model family's form.
    :param scorer: the scorer that reads an evaluation's rows, from which those without a ground truth are left out.
    :param split_ratio: the share of rows that the job trains on when it has no validation set.
    :param sequence_tokens: the recipe's sequence length. Rows that are likely to be longer earn a warning.
    """
    schema = Schema.named(technique)
    check_encoding(encoding)
    if s3 is None and any(is_s3_uri(uri) for uri in (source, validation, destination) if uri):
        import boto3

        s3 = boto3.client("s3")
    report = Report(source, schema.name, usable_uri=source, usable_validation_uri=validation or None)
    # An evaluation learns nothing from its rows, so they are always converted.
    convert = schema.rule == EVALUATION or (convert and bool(destination))
    reading = ReadOptions(with_layout_columns(schema), nova, encoding, convert, scorer, needs_truth=bool(scorer))
    new_scan = partial(Scan, with_prompts=bool(validation), sequence_tokens=sequence_tokens)
    training = _read(source, new_scan(reading), s3, report)
    if not training.scan.rows and training.scan.left_out["no_ground_truth"] and scorer not in PRESET_SCORERS:
        # A user's own scorer may need none, as when it only checks an answer's format.
        report.errors, report.warnings = [], [f"{source} holds no ground truth. Every row is scored without one."]
        training = _read(source, new_scan(reading := replace(reading, needs_truth=False)), s3, report)
    held_out = _read(validation, new_scan(reading), s3, report) if validation else None
    _count(report, training, held_out)
    if batch_size and training.scan.complete and training.scan.rows:
        _compare_with_batch(report, training, held_out, batch_size, batch_sizes, split_ratio)
    if rows := training.scan.long_rows:
        report.warnings.append(too_long(source, rows, f"the recipe's {sequence_tokens:,} tokens"))
    if not report.errors:
        sources = [uri for uri in (source, validation) if uri]
        copier = _Copier(report, s3, destination, sources, write, kms_key_id)
        report.usable_uri = copier.usable_uri(training)
        if held_out:
            report.usable_validation_uri = copier.usable_uri(held_out)
    return report


def _read(uri: str, scan: Scan, s3: Any, report: Report) -> _Dataset:
    dataset = _Dataset(uri, scan)
    try:
        if uri.startswith("arn:"):
            scan.complete = False
            report.warnings.append(f"{uri} is a registered dataset, so its rows were not checked.")
            return dataset
        _choose_files(dataset, s3, report)
        _read_files(scan, dataset.files, s3)
        if scan.must_read_again and not scan.errors():
            scan = dataset.scan = scan.restarted()
            _read_files(scan, dataset.files, s3)
    except AccessError as error:
        scan.complete = False
        report.warnings.append(f"{error}, so the data was not fully checked. The job's role may still read it.")
    except LocationError as error:
        scan.complete = False
        scan.add_error(str(error))
    if scan.complete and not scan.rows:
        lacks = (
            "ground truth, so the scorer has nothing to compare with" if scan.left_out["no_ground_truth"] else "rows"
        )
        scan.add_error(f"{uri} holds no {lacks}.")
    report.errors += scan.errors()
    report.warnings += scan.warnings(uri)
    return dataset


def _read_files(scan: Scan, files: list[DataFile], s3: Any) -> None:
    with storage.open_each(files, s3) as opened:
        for file, stream in opened:
            scan.read(file.uri, stream)
            if scan.gave_up:
                break


def _choose_files(dataset: _Dataset, s3: Any, report: Report) -> None:
    uri = dataset.uri
    if not uri.strip() or ("://" in uri and not is_s3_uri(uri)):
        raise LocationError(f"{uri!r} is neither an S3 URI nor a local path. Write it as s3://bucket/key.")
    listed = _list(uri, s3, report)
    if not listed:
        raise LocationError(f"There is nothing at {uri}. Check the name, and that the data is written by now.")
    files = [file for file in listed if file.size]
    # An empty object beside "<its key>/..." is how some tools mark a folder.
    is_folder = any(file.uri.startswith(f"{uri}/") for file in files)
    if any(file.uri == uri and (file.size or not is_folder) for file in listed):
        dataset.files = [file for file in files if file.uri == uri]
        dataset.strays = [file.uri for file in files if file.uri != uri]
        return
    dataset.files = [file for file in files if looks_like_data(file.uri)] or files
    chosen = set(dataset.files)
    if skipped := [file.uri for file in files if file not in chosen]:
        report.warnings.append(f"{uri} also holds {some(skipped)}. The check and any clean copy skip such files.")
    outside = [file.uri for file in dataset.files if not file.uri.startswith(f"{uri}/")]
    if is_folder and outside and is_s3_uri(uri):
        report.warnings.append(f"{uri} also matches {some(outside)}. End it with '/' to mean only the folder.")


def _list(uri: str, s3: Any, report: Report) -> list[DataFile]:
    try:
        return storage.list_files(uri, s3)
    except AccessError as denied:
        if (file := storage.find_object(uri, s3)) is None:
            raise
        report.warnings.append(f"{denied}, so only that object was checked. A job also reads keys that start with it.")
        return [file]


def _count(report: Report, training: _Dataset, held_out: _Dataset | None) -> None:
    scan = training.scan
    report.complete, report.files = scan.complete, len(training.files)
    report.rows, report.bad_rows, report.duplicates = scan.rows, scan.bad_rows, scan.index.duplicates()
    report.unfit_rows, report.left_out, report.lost = scan.unfit_rows, dict(scan.left_out), dict(scan.lost)
    if scan.complete:
        report.estimated_tokens, report.most_tokens = scan.estimated_tokens, scan.most_tokens
        report.longest_row_bytes, report.media_rows = scan.longest_row_bytes, scan.media_rows
    if report.duplicates:
        report.warnings.append(f"{training.uri} has {count(report.duplicates, 'duplicate row')}.")
    if held_out:
        report.validation_rows, report.overlap = (
            held_out.scan.rows,
            held_out.scan.prompts.rows_with_a_prompt_of(scan.prompts),
        )
        if report.overlap:
            inside = storage.matches(training.uri, held_out.uri)
            report.warnings.append(
                f"{held_out.uri} shares the prompts of {count(report.overlap, 'row')} with the training data"
                f"{', whose URI matches it too' if inside else ''}, so validation scores will be too high."
            )


def _compare_with_batch(
    report: Report,
    training: _Dataset,
    held_out: _Dataset | None,
    batch_size: int,
    allowed: Sequence[int] | None,
    split_ratio: float | None,
) -> None:
    rows, batch = training.scan.rows, f"one batch of {batch_size:,}"
    needs_more = training.scan.reading.schema.rule == "agent_task"

    def advice(most: int) -> str:
        if allowed is None:
            return "Add rows, or lower the hyperparameter global_batch_size."
        if size := max((size for size in allowed if size <= most), default=None):
            return f"Add rows, or set the hyperparameter global_batch_size to {size}."
        return f"Add rows: the recipe's smallest batch is {min(allowed):,}."

    if rows < batch_size:
        report.errors.append(
            f"{training.uri} has {count(rows, 'row')}, fewer than {batch}. {advice(rows - needs_more)}"
        )
    elif rows == batch_size and needs_more:
        report.errors.append(
            f"{training.uri} has {count(rows, 'row')}, and the job needs more than {batch}. {advice(rows - 1)}"
        )
    # AWS documents no rule for the splits, but a job is reported to have failed on a validation split below one batch.
    elif held_out:
        if held_out.scan.complete and 0 < (held := held_out.scan.rows) < batch_size:
            report.warnings.append(
                f"{held_out.uri} has {count(held, 'row')}, fewer than {batch}, so the job may fail. {advice(held)}"
            )
    elif split_ratio and split_ratio < 1 and min(trained := int(rows * split_ratio), rows - trained) < batch_size:
        report.warnings.append(
            f"At train_val_split_ratio {split_ratio:g}, {training.uri} gives about {count(trained, 'row')} to train on "
            f"and {rows - trained:,} to validate on. The job may fail unless both hold {batch}. "
            + advice(min(trained, rows - trained))
        )


@dataclass
class _Copier:
    report: Report
    s3: Any
    destination: str | None
    sources: list[str]
    write: bool
    kms_key_id: str | None

    def usable_uri(self, dataset: _Dataset) -> str:
        why = "; ".join(dataset.reasons_to_copy())
        if not why:
            return dataset.uri
        risk = f"{why}. SageMaker {'cannot' if dataset.must_be_copied else 'may not'} read that correctly"
        if not dataset.scan.complete:
            self.report.warnings.append(f"{risk}, and no clean copy can be made of data that was not fully read.")
            return dataset.uri
        if not self.destination:
            self.report.warnings.append(f"{risk}. Set destination to get a clean copy. Training tasks write their own.")
            return dataset.uri
        try:
            uri = self._copy(dataset, self.destination)
        except (AccessError, LocationError) as error:
            findings = self.report.errors if dataset.must_be_copied else self.report.warnings
            findings.append(f"{risk}, and no clean copy could be written: {str(error).removesuffix('.')}.")
            return dataset.uri
        self.report.warnings.append(f"{why}. The job {'reads' if self.write else 'would read'} a clean copy: {uri}")
        return uri

    def _copy(self, dataset: _Dataset, destination: str) -> str:
        if "://" in destination and not is_s3_uri(destination):
            raise LocationError(f"{destination!r} is neither an S3 URI nor a local path")
        # Named by its source and its rows alone, so that a retry builds the same request.
        digest = hashlib.sha256(dataset.uri.encode("utf-8", "backslashreplace") + b"\n")
        with tempfile.TemporaryDirectory(prefix="agentrft-") as folder:
            local = Path(folder, "data.jsonl")
            with local.open("wb") as copy, storage.open_each(dataset.files, self.s3) as opened:
                for file, stream in opened:
                    for lines in dataset.scan.clean_lines(file.uri, stream):
                        digest.update(lines)
                        copy.write(lines)
            uri = f"{destination.rstrip('/')}/{COPY_FOLDER}/{digest.hexdigest()[:32]}/{local.name}"
            for source in self.sources:
                if storage.matches(source, uri):
                    raise LocationError(
                        f"under {destination} it would become part of {source}. Choose a place outside the data"
                    )
            if self.write:
                storage.store(local, uri, self.s3, self.kms_key_id)
                manifest = Manifest(
                    kind="clean copy",
                    technique=self.report.technique,
                    given=[dataset.uri],
                    files={local.name: OutputFile(dataset.scan.rows, dataset.scan.estimated_tokens)},
                    sources=[SourceFile.of(file) for file in dataset.files],
                )
                write_manifest(uri.rpartition("/")[0], manifest, self.s3, self.kms_key_id)
        return uri
