"""A job's input channels: checked, and pointed at a clean copy if SageMaker could not read the original."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.lookups import dataset_location

log = logging.getLogger(__name__)


class TooFewRows(Exception):
    """The data of an `optional` trainer does not fill one batch."""


@dataclass(frozen=True)
class Datasets:
    training: str | None
    validation: str | None = None
    #: Of the training data, if it was checked.
    rows: int | None = None


def usable_datasets(
    aws: AwsClients,
    arguments: Arguments,
    given: Datasets,
    technique: str,
    *,
    batch_size: int | None = None,
    batch_sizes: Sequence[int] | None = None,
    nova: bool | None = None,
    scorer: str | None = None,
    split_ratio: float | None = None,
    sequence_tokens: int | None = None,
) -> Datasets:
    """Check the data unless `check_dataset` is off. Copies go under `s3_output_path`, but not with `plan_only`."""
    if not given.training or not arguments.flag("check_dataset", default=True):
        return given
    from airflow_agentrft.datasets import check_dataset
    from airflow_agentrft.datasets.findings import count

    with arguments.problems.collect():
        training = dataset_location(aws, given.training)
        validation = dataset_location(aws, given.validation) if given.validation else None
        if training is None:
            return given
        report = check_dataset(
            training,
            technique,
            s3=aws.client("s3"),
            validation=validation,
            batch_size=batch_size,
            batch_sizes=batch_sizes,
            nova=nova,
            # A conversion decides what the model will learn, so a task that pays never makes one unasked.
            convert=False,
            scorer=scorer,
            split_ratio=split_ratio,
            sequence_tokens=sequence_tokens,
            destination=arguments.s3_uri("s3_output_path"),
            kms_key_id=arguments.text("kms_key_id"),
            write=not arguments.flag("plan_only") and not arguments.problems,
        )
        log.info("%s", report.summary())
        is_short = report.complete and not report.bad_rows and report.rows < (batch_size or 1)
        if is_short and arguments.flag("optional"):
            needed = f"a batch needs {batch_size:,}" if batch_size else "a job needs some"
            arguments.problems.raise_any()
            raise TooFewRows(f"{training} has {count(report.rows, 'row')}, and {needed}.")
        for warning in report.warnings:
            log.warning("%s", warning)
        arguments.problems += report.errors
        if report.complete:
            arguments.workload.take_size(report)
        return Datasets(
            given.training if report.usable_uri in {None, training} else report.usable_uri,
            given.validation if report.usable_validation_uri in {None, validation} else report.usable_validation_uri,
            report.rows if report.complete else None,
        )
    return given


def channel(name: str, dataset: str, **s3_options: str) -> dict[str, Any]:
    if dataset.startswith("arn:"):
        return {"ChannelName": name, "DataSource": {"DatasetSource": {"DatasetArn": dataset}}}
    return {
        "ChannelName": name,
        "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": dataset, **s3_options}},
    }


def channels(datasets: Datasets, **s3_options: str) -> list[dict[str, Any]]:
    named = {"train": datasets.training, "validation": datasets.validation}
    return [channel(name, dataset, **s3_options) for name, dataset in named.items() if dataset]
