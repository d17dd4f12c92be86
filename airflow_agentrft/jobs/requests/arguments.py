"""A job operator's rendered arguments, tidied. Reading them never raises: mistakes are gathered for one report."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from airflow_agentrft import rendered
from airflow_agentrft.aws.arns import check_arn
from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.job import DAY
from airflow_agentrft.jobs.requests.step_args import read_tags
from airflow_agentrft.jobs.requests.workload import Workload


class Arguments:
    """Each getter gives None, or an empty value, for an argument that is absent or wrong."""

    def __init__(self, given: Mapping[str, Any], region: str) -> None:
        self.given = given
        self.region = region
        self.problems = rendered.Problems()
        self.workload = Workload()

    def text(self, name: str, *, required: bool = False) -> str | None:
        with self.problems.collect():
            value = rendered.text(name, self.given.get(name))
            if required and value is None:
                raise InvalidInputError(f"{name} is empty. Give it a value, or put one in default_args.")
            return value
        return None

    def flag(self, name: str, default: bool = False) -> bool:
        with self.problems.collect():
            return rendered.flag(name, self.given.get(name), default)
        return default

    def max_runtime(self, max_days: int = 28) -> int | None:
        """In whole seconds."""
        with self.problems.collect():
            if (seconds := rendered.seconds("max_runtime", self.given.get("max_runtime"))) is None:
                return None
            if seconds > max_days * DAY:
                raise InvalidInputError(
                    f"max_runtime is {seconds:.0f} s, and SageMaker allows {max_days} days. Lower it."
                )
            return max(1, round(seconds))
        return None

    def mapping(self, name: str) -> dict[str, Any]:
        with self.problems.collect():
            return rendered.mapping(name, self.given.get(name))
        return {}

    def arn(self, name: str, *kinds: str, required: bool = False) -> str | None:
        with self.problems.collect():
            if value := self.text(name, required=required):
                check_arn(name, value, self.region, *kinds)
            return value
        return None

    def s3_uri(self, name: str, *, required: bool = False) -> str | None:
        value = self.text(name, required=required)
        if value and not _names_a_bucket(value):
            self.problems.append(f"{name} must be an S3 URI such as s3://bucket/path, not {value!r}.")
            return None
        return value

    def dataset(self, name: str, *, required: bool = False) -> str | None:
        if (self.text(name) or "").startswith("arn:"):
            return self.arn(name, "dataset")
        return self.s3_uri(name, required=required)

    def tags(self) -> list[dict[str, str]]:
        with self.problems.collect():
            return read_tags(self.given.get("tags"))
        return []

    def networking(self) -> dict[str, list[str]] | None:
        """A VpcConfig, from a dict in the SDK's spelling or the API's."""
        given = {key.replace("_", "").lower(): value for key, value in self.mapping("networking").items()}
        config = {key: rendered.names(given.pop(key.lower(), None)) for key in ("SecurityGroupIds", "Subnets")}
        if not given and not any(config.values()):
            return None
        if given or not all(config.values()):
            self.problems.append(
                'networking must be {"security_group_ids": [...], "subnets": [...]}, with both filled.'
            )
            return None
        return config


def listed_name(argument: str, name: str, known: Collection[str]) -> str:
    """`name` as it is spelled in `known`, whatever its case."""
    spellings = {each.lower(): each for each in known}
    if name.lower() in spellings:
        return spellings[name.lower()]
    near = difflib.get_close_matches(name.lower(), spellings, n=1)
    hint = f"Did you mean {spellings[near[0]]!r}?" if near else f"Choose from {', '.join(known)}."
    raise InvalidInputError(f"{argument}: there is no {name!r}. {hint}")


def _names_a_bucket(uri: str) -> bool:
    bucket, _ = split_s3_uri(uri)
    return is_s3_uri(uri) and bool(bucket) and not any(map(str.isspace, bucket))


def normal_form(value: Any) -> Any:
    """Equal for values that mean the same, however they were rendered."""
    value = rendered.literal(value)
    if isinstance(value, Mapping):
        entries = {str(key): normal_form(entry) for key, entry in value.items() if not rendered.is_empty(entry)}
        return {key: entry for key, entry in entries.items() if entry != {}}
    if isinstance(value, list | tuple):
        return [normal_form(entry) for entry in value]
    return value.strip() if isinstance(value, str) else value
