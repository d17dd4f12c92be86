"""What a check of `agentrft doctor` returns, and how an error becomes a finding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from botocore.exceptions import NoRegionError

from airflow_agentrft.aws.errors import error_message, is_denied
from airflow_agentrft.cli.mistakes import explain
from airflow_agentrft.errors import InvalidInputError

Status = Literal["ok", "warn", "fail", "skip"]
Verdict = tuple[Status, str]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str


def run_check(name: str, check: Callable[[], Verdict]) -> Finding:
    try:
        return Finding(name, *check())
    except Exception as error:
        if is_denied(error):
            return Finding(name, "warn", f"Not checked: {error_message(error).rstrip('.')}. Allow it, and run again.")
        if (explained := explain(error)) is None:
            raise
        was_checked = isinstance(error, InvalidInputError | NoRegionError) or name == "credentials"
        return Finding(name, "fail", ("" if was_checked else "Not checked: ") + explained[1])
