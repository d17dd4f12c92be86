"""The shapes of what a task has stored. Users can edit XComs, so nothing is taken on trust."""

from __future__ import annotations

from typing import Any, TypeVar

import msgspec

from airflow_agentrft.errors import AgentRFTError, InvalidInputError
from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.step_args import StepArgs

T = TypeVar("T")


class UnreadableStatusError(AgentRFTError):
    """What is stored cannot be shown."""


def read_stored(kind: type[T], stored_format: StoredFormat | None, value: Any) -> T:
    """A `__post_init__` of `kind` refuses a value by raising ValueError."""
    try:
        return msgspec.convert(stored_format.read(value) if stored_format else value, kind)
    except InvalidInputError as error:
        raise UnreadableStatusError(str(error)) from None
    except (msgspec.ValidationError, ValueError, OverflowError) as error:
        raise UnreadableStatusError(f"It is damaged, or was edited: {error}.") from None


def read_plan(step_args: Any) -> Job:
    """The job that a request would make. A request has the fields of a description, less the outcome."""
    try:
        plan = StepArgs.from_json(step_args)
        details = plan.api.read_details(plan.request)
    except (InvalidInputError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnreadableStatusError(f"It is damaged, or was edited: {error}.") from None
    return read_stored(Job, None, Job("", plan.kind, "", "Planned", **details).to_json())
