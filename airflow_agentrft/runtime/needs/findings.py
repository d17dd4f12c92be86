"""What a check returns, and how its errors become findings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from airflow_agentrft.aws.errors import error_message, is_denied
from airflow_agentrft.errors import AgentRFTError, InvalidInputError

Status = Literal["ok", "warn", "fail", "skip", "unchecked"]
Verdict = tuple[Status, str]
Check = Callable[[], Verdict]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str


def verdict_of(check: Check) -> Verdict:
    """Bad input gives `fail`, and an IAM denial gives `unchecked`. Other errors, such as an outage, are raised."""
    try:
        return check()
    except Exception as error:
        if denial := next((each for each in (error, error.__cause__) if each and is_denied(each)), None):
            return "unchecked", f"{error_message(denial).rstrip('.')}. Allow it, and run again."
        if isinstance(error, InvalidInputError):
            return "fail", " ".join(error.problems)
        if isinstance(error, AgentRFTError) and not error.retryable:
            return "fail", str(error)
        raise


def at_most_a_warning(check: Check) -> Verdict:
    status, message = check()
    return "warn" if status == "fail" else status, message
