"""Reads the parts that SageMaker's replies share. Every optional field may be missing or empty."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.job import MlflowRun, TrainingProgress


def read_mlflow(config: Json, details: Json) -> MlflowRun | None:
    known = {key.removeprefix("Mlflow"): str(value) for key, value in (config | details).items() if value}
    keys = ("ResourceArn", "ExperimentId", "RunId", "ExperimentName", "RunName")
    return MlflowRun(*(known.get(key) for key in keys)) if known else None


def read_progress(info: Json) -> TrainingProgress | None:
    step, epoch, epochs = (read_count(info.get(key)) for key in ("CurrentStep", "CurrentEpoch", "MaxEpoch"))
    per_epoch = read_count(info.get("TotalStepCountPerEpoch") or info.get("StepsPerEpoch"))
    if step is None:
        return None
    if total := read_count(info.get("MaxSteps")):
        return TrainingProgress(step, total, epoch, epochs)
    if not per_epoch:
        return TrainingProgress(step, None, epoch, epochs)
    earlier = max(0, (epoch or 1) - 1) * per_epoch if step <= per_epoch else 0
    return TrainingProgress(earlier + step, per_epoch * epochs if epochs else None, epoch, epochs)


def read_inputs(body: Json) -> dict[str, str]:
    channels = body.get("InputDataConfig")
    inputs = {}
    # In a category whose schema we do not know, this key may hold anything.
    for channel in channels if isinstance(channels, list) else ():
        source = part(channel, "DataSource") if isinstance(channel, dict) else {}
        if uri := part(source, "S3DataSource").get("S3Uri") or part(source, "DatasetSource").get("DatasetArn"):
            inputs[str(channel.get("ChannelName"))] = str(uri)
    return inputs


def part(reply: Json, key: str) -> Json:
    value = reply.get(key)
    return value if isinstance(value, dict) else {}


def read_count(value: Any) -> int | None:
    try:
        return int(value)
    except (TypeError, ValueError):
        return None


def read_time(value: datetime | str | None) -> datetime | None:
    if not value:
        return None
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
