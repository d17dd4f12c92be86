"""Reads each of SageMaker's row forms, open-weight and Nova, into the plain chats that trl takes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_agentrft.agents.messages import Message, as_action, text_of
from airflow_agentrft.datasets.intake import ReadOptions, read_example
from airflow_agentrft.datasets.schema import RowError, Schema
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.service.jobs.reward_calls import prompt_of, reference_of

Row = Mapping[str, Any]
Example = dict[str, Any]


def plain_chat(messages: Sequence[Message]) -> list[Message]:
    """Only roles and text. Tool calls are written out, since a small model's template may drop them."""
    return [{"role": one.get("role", "user"), "content": as_action(one, "")["content"]} for one in messages]


def examples_of(technique: str, rows: Sequence[Row]) -> list[Example]:
    """Each has a `prompt`, and a `completion` (SFT), a `chosen` and a `rejected` (DPO), or else a `reference`."""
    reading, examples = ReadOptions(Schema.named(technique)), []
    read = {"SFT": _demonstrations, "DPO": _preference}.get(technique, _question)
    for number, row in enumerate(rows, 1):
        try:
            read_example(json.dumps(dict(row)).encode(), reading)
            found = read(row)
            if not found or not all(example["prompt"] for example in found):
                raise RowError("prompt", "is missing: no message comes before the answer")
        except RowError as error:
            raise InvalidInputError(f"In row {number}, {error.field!r} {error}.") from error
        examples += found
    return examples


def _chat(value: str | list[Message] | None, role: str) -> list[Message]:
    return plain_chat([{"role": role, "content": value}] if isinstance(value, str) else value or [])


def _prompt(row: Row, *fields: str) -> list[Message]:
    system = text_of({"content": row.get("system")})
    asked = next((row[field] for field in fields if row.get(field) is not None), None)
    return _chat(system or None, "system") + _chat(asked, "user")


def _demonstrations(row: Row) -> list[Example]:
    if row.get("completion") is not None:
        return [{"prompt": _prompt(row, "prompt"), "completion": _chat(row["completion"], "assistant")}]
    # One example for each of the assistant's turns, so that the loss never falls on the user's words.
    chat = _prompt(row, "messages")
    return [
        {"prompt": chat[:at], "completion": [turn]}
        for at, turn in enumerate(chat)
        if at and turn["role"] == "assistant"
    ]


def _preference(row: Row) -> list[Example]:
    if row.get("chosen") is None:
        labelled = {one["preferenceLabel"]: one | {"role": "assistant"} for one in row["messages"][-1]["candidates"]}
        prompt = _prompt(row, "messages")[:-1]
        chosen, rejected = plain_chat([labelled["preferred"]]), plain_chat([labelled["non-preferred"]])
    else:
        prompt = _prompt(row, "prompt", "input")
        chosen, rejected = _chat(row["chosen"], "assistant"), _chat(row["rejected"], "assistant")
    # Two whole conversations hold their prompt in the opening that they share.
    shared = 0
    while shared + 1 < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
        shared += 1
    opening = [turn for turn in prompt if turn not in chosen[:shared]] + chosen[:shared]
    return [{"prompt": opening, "chosen": chosen[shared:], "rejected": rejected[shared:]}]


def _question(row: Row) -> list[Example]:
    """From an RL row, or from any of the forms that an evaluation takes."""
    reference = row["reference_answer"] if "reference_answer" in row else reference_of(dict(row))
    return [{"prompt": plain_chat(prompt_of(dict(row))), "reference": reference, "row": row}]
