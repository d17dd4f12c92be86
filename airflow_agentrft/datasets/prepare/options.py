"""The arguments of a preparation, read alike from Python, Jinja, XCom and the command line."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from airflow_agentrft import rendered
from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.datasets.read.text import check_encoding
from airflow_agentrft.datasets.schema import Row, Schema
from airflow_agentrft.errors import InvalidInputError

_SPLIT_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")
#: Each split becomes an XCom, so it cannot take the name of one of these.
_RESERVED = ("report", "return_value")
_AGE = re.compile(r"(\d+(?:\.\d+)?) *(h|hours?|d|days?|w|weeks?)")
_SECONDS = {"h": 3600, "d": 86_400, "w": 7 * 86_400}


@dataclass(frozen=True)
class Options:
    sources: list[str]
    schema: Schema
    destination: str
    shares: dict[str, float]
    columns: dict[str, str]
    transform: Callable[[Row], Any] | None
    model: str | None
    max_bad_share: float
    encoding: str | None
    kms_key_id: str | None
    #: The age of the oldest file to read, in seconds.
    since: float | None
    split_by: str | None
    exclude: list[str]
    pairs_from: str | None
    #: Whether a split may get no rows, because the tasks that read it can do without.
    may_be_empty: bool = False

    @property
    def uses_s3(self) -> bool:
        return any(map(is_s3_uri, [*self.sources, *self.exclude, self.destination]))


def read_options(**given: Any) -> Options:
    """Takes the arguments of `PrepareDatasetOperator`. Raises one `InvalidInputError` that lists every mistake."""
    problems = rendered.Problems()

    def read(name: str, parse: Callable[[str, Any], Any]) -> Any:
        with problems.collect():
            return parse(name, given.get(name))

    options = Options(
        sources=read("sources", read_sources),
        schema=read("technique", lambda _, value: Schema.named(value)),
        destination=read("destination", _destination),
        shares=read("split", _shares),
        columns=read("columns", _columns),
        transform=read("transform", _transform),
        model=read("model", rendered.text),
        max_bad_share=read("max_bad_share", _bad_share),
        encoding=read("encoding", _encoding),
        kms_key_id=read("kms_key_id", rendered.text),
        since=read("since", _age),
        split_by=read("split_by", rendered.text),
        exclude=read("exclude", _optional_sources),
        pairs_from=read("pairs_from", rendered.text),
    )
    if options.pairs_from and options.schema and options.schema.rule != "preference":
        problems.append(f"pairs_from makes DPO pairs, but technique is {options.schema.name}. Remove one of them.")
    problems.raise_any()
    return options


def read_sources(name: str, value: Any) -> list[str]:
    # Jinja renders a list as text. A path such as 2026 must not be read as a number.
    if isinstance(value, str) and isinstance(parsed := rendered.literal(value), list | tuple):
        value = parsed
    sources = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    if not sources:
        raise InvalidInputError(f"{name} is an empty list.")
    return [_location(name, source) for source in sources]


def _optional_sources(name: str, value: Any) -> list[str]:
    return [] if rendered.is_empty(value) or rendered.literal(value) in ([], ()) else read_sources(name, value)


def _destination(name: str, value: Any) -> str:
    return _location(name, value).rstrip("/") or "/"


def _location(name: str, value: Any) -> str:
    if (uri := rendered.text(name, value)) is None:
        raise InvalidInputError(f"{name} is empty, or has an empty entry.")
    is_path = "://" not in uri and not uri.startswith("arn:")
    if not is_path and not (is_s3_uri(uri) and split_s3_uri(uri)[0]):
        raise InvalidInputError(f"{name}: {uri!r} is neither an S3 URI nor a local path. Write it as s3://bucket/key.")
    return uri


def _shares(name: str, value: Any) -> dict[str, float]:
    shares = {split: rendered.literal(share) for split, share in rendered.mapping(name, value).items()}
    for split, share in shares.items():
        if not _SPLIT_NAME.fullmatch(split) or split in _RESERVED:
            raise InvalidInputError(f"{name}: {split!r} cannot name a split. Use a word in lower case, such as 'test'.")
        if type(share) not in (int, float) or not 0 < share <= 1:
            raise InvalidInputError(f"{name}: {split} is {share!r}. Give a share above 0 and up to 1, such as 0.1.")
    if shares and not math.isclose(total := math.fsum(shares.values()), 1, abs_tol=1e-6):
        raise InvalidInputError(f"{name}: the shares add up to {total:g}. Make them add up to 1.")
    return shares or {"train": 1.0}


def _columns(name: str, value: Any) -> dict[str, str]:
    columns = rendered.mapping(name, value)
    if not all(isinstance(theirs, str) for theirs in columns.values()):
        raise InvalidInputError(f"{name} must map a field's name to your column, as in {{'prompt': 'Ticket'}}.")
    return columns


def _transform(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise InvalidInputError(f"{name} must be a function of a row, not {value!r}.")
    return value


def _bad_share(name: str, value: Any) -> float:
    share = 0 if rendered.is_empty(value) else rendered.literal(value)
    if type(share) not in (int, float) or not 0 <= share <= 1:
        raise InvalidInputError(f"{name} is {value!r}. Give a share from 0 to 1: one row in a hundred is 0.01.")
    return float(share)


def _age(name: str, value: Any) -> float | None:
    if rendered.is_empty(value) or isinstance(value, timedelta):
        return rendered.seconds(name, value)
    if not (match := _AGE.fullmatch(str(value).strip().lower())) or not float(match[1]):
        raise InvalidInputError(f"{name} is {value!r}. Give an age with its unit, such as '90d', '12h' or '2w'.")
    return float(match[1]) * _SECONDS[match[2][0]]


def _encoding(name: str, value: Any) -> str | None:
    check_encoding(encoding := rendered.text(name, value))
    return encoding
