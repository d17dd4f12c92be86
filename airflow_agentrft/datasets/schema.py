"""Which fields a technique's rows have, and the error for a row that cannot be used."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.techniques import find_technique, technique_names

Row = dict[str, Any]

EVALUATION = "evaluation"
ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
#: The fields from which a job reads a chat or a part of one.
CHAT_FIELDS = ("messages", "prompt", "completion", "chosen", "rejected")
NULL = "is null. Fill it in, or drop the row"
#: Why a row that is not bad may be left out. Each completes "3 rows ...".
LEFT_OUT = {
    "filtered": "filtered by the transform",
    "failed": "whose call failed or was refused",
    "cut_off": "whose reply was cut off",
    "after_cut_off": "whose chat holds a reply that was cut off",
    "not_a_chat": "that log something other than a chat",
    "incomplete": "whose log does not hold the whole request and reply",
    "no_ground_truth": "with no ground truth for the scorer to compare with",
}

_REWARDED = ("prompt", "messages", "reward_model", "reference_answer"), ("data_source", "extra_info")
#: For each row rule, its main fields and its other fields.
_FIELDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "demonstration": (("prompt", "completion", "messages"), ("system",)),
    "preference": (("prompt", "chosen", "rejected", "messages"), ("system",)),
    "judged": _REWARDED,
    "verifiable": _REWARDED,
    "agent_task": (("prompt",), ()),
    EVALUATION: (("query", "response", "prompt", "completion", "chosen", "rejected", "messages"), ("system",)),
}
_JSON_TYPES = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}


@dataclass(frozen=True)
class Schema:
    #: The technique's name, for messages.
    name: str
    #: Its `row_rule`. Techniques with the same rule take the same rows.
    rule: str
    #: Columns that are mapped or converted to its fields.
    other_columns: tuple[str, ...] = ()
    #: Whether a reply that was cut off is read like any other, so that it can be looked for in later calls.
    takes_cut_off: bool = False

    @cached_property
    def main_fields(self) -> tuple[str, ...]:
        return _FIELDS[self.rule][0]

    @cached_property
    def header_words(self) -> tuple[str, ...]:
        """The columns by which a table's header is recognised."""
        return self.main_fields + self.other_columns

    @cached_property
    def known_columns(self) -> tuple[str, ...]:
        return self.fields + self.other_columns

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return self.main_fields + _FIELDS[self.rule][1]

    @cached_property
    def takes_tables(self) -> bool:
        """Whether the service reads CSV, Parquet and JSON arrays as well as JSONL."""
        return self.rule == "agent_task"

    @cached_property
    def is_rewarded(self) -> bool:
        """Whether the model writes its own answers to the rows, for a reward or a judge to score."""
        return self.rule in ("judged", "verifiable")

    @staticmethod
    def named(name: object) -> "Schema":
        if technique := find_technique(name):
            return Schema(technique.name, technique.row_rule)
        if str(name).strip().lower() == EVALUATION:
            return Schema(EVALUATION, EVALUATION)
        raise InvalidInputError(f"technique is {name!r}. Use one of {', '.join(schema_names())}.")


def schema_names() -> list[str]:
    return [*technique_names(), EVALUATION]


class RowError(Exception):
    """One row cannot be used. The rest of its file can."""

    def __init__(self, field: str | None, reason: str, *, misnamed: bool = False) -> None:
        super().__init__(reason)
        self.field = field
        #: Whether the row may hold the field under another name.
        self.misnamed = misnamed


class LeftOut(Exception):
    """A row is not bad, but has nothing to teach or to score. `reason` is a key of `LEFT_OUT`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Doubt(NamedTuple):
    """A warning about a row."""

    field: str
    reason: str
    #: Whether the row would train or score the wrong thing.
    unfit: bool = False


def kind_of(value: object) -> str:
    return _JSON_TYPES.get(type(value), "a number")
