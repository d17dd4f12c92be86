"""Matches the tool calls of one row with their results, in OpenAI's form and in Nova's."""

import json
from typing import Any

import msgspec

from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.schema import Doubt, Row, RowError, kind_of

_CALL_FORM = '{"id": ..., "function": {"name": ..., "arguments": ...}}'


class ToolCalls:
    """Is told of a row's messages in order, and adds to `doubts`."""

    def __init__(self, row: Row, doubts: list[Doubt]) -> None:
        self._doubts = doubts
        self._declared = _declared_names(row)
        #: The id and the place of each call that has no result yet.
        self._waiting: list[tuple[object, str]] = []

    def openai_calls(self, calls: object, field: str, role: str) -> list[tuple[object, object]]:
        """Returns each call's name and arguments."""
        if not isinstance(calls, list | dict):
            raise RowError(field, f"is {kind_of(calls)}. Write a list of {_CALL_FORM}")
        found = []
        for index, call in enumerate(calls if isinstance(calls, list) else [calls]):
            at = f"{field}[{index}]"
            if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
                raise RowError(at, f"is not a tool call. Write {_CALL_FORM}")
            name, arguments = function.get("name"), function.get("arguments")
            self._call(call.get("id"), name, at, role)
            if not isinstance(parsed := parse_arguments(arguments), dict):
                self._unfit(at, "has arguments that are cut off, or are not a JSON object")
                parsed = arguments
            found.append((name, parsed))
        return found

    def converse_block(self, block: Row, at: str, role: str) -> list[object]:
        """Returns what the model sees of a `toolUse` or a `toolResult`."""
        name = "toolResult" if block.get("toolUse") is None else "toolUse"
        if not isinstance(part := block[name], dict):
            raise RowError(f"{at}.{name}", f'is {kind_of(part)}. Write an object with a "toolUseId"')
        if name == "toolResult":
            self.result(part.get("toolUseId"), at)
            return [part.get("content")]
        self._call(part.get("toolUseId"), part.get("name"), at, role)
        if not isinstance(part.get("input"), dict):
            self._unfit(at, "has an 'input' that is not a JSON object")
        return [part.get("name"), part.get("input")]

    def result(self, call_id: object, at: str) -> None:
        if call_id is None:
            # Some chat templates write calls into the assistant's text, or all results into one message.
            if not self._waiting:
                self._doubts.append(Doubt(at, "is a tool's result, but no 'tool_calls' come before it"))
            self._waiting.clear()
            return
        for index, (waiting_id, _) in enumerate(self._waiting):
            if waiting_id == call_id or waiting_id is None:
                del self._waiting[index]
                return
        self._unfit(at, "is a tool's result, but no call with its id is waiting for one")

    def chat_goes_on(self, role: str) -> None:
        """A message that is neither a call nor a result. A row may end on a call, to teach only the call."""
        if self._waiting:
            # A user's message may hold the result as text. An assistant's would teach the model to invent one.
            self._doubts.append(Doubt(self._waiting[0][1], "has no result, but the chat goes on", role == "assistant"))
            self._waiting.clear()

    def _call(self, call_id: object, name: object, at: str, role: str) -> None:
        if role != "assistant":
            self._unfit(at, "is a tool call, which only the assistant can make")
        if not isinstance(name, str) or not name.strip():
            self._unfit(at, "names no tool")
        elif self._declared is not None and name not in self._declared:
            self._unfit(at, f"calls {some([name])}, which is not among the row's tools")
        if self._waiting and call_id is not None and any(call_id == other for other, _ in self._waiting):
            self._doubts.append(Doubt(at, "has the same id as another call"))
        self._waiting.append((call_id, at))

    def _unfit(self, at: str, reason: str) -> None:
        self._doubts.append(Doubt(at, reason, unfit=True))


def parse_arguments(arguments: object) -> Any:
    """OpenAI writes them as JSON text, and Hugging Face as an object. Text that is not JSON comes back as it is."""
    return {} if arguments is None or arguments == "" else parse_if_json(arguments)


def parse_if_json(value: object) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return msgspec.json.decode(value)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(value)  # It also reads NaN and half a surrogate pair.
    except (ValueError, RecursionError):
        return value


def _declared_names(row: Row) -> set[str] | None:
    """None if the row does not say. Tools may also be described in the system prompt."""
    config = row.get("toolConfig")
    tools = config.get("tools") if isinstance(config, dict) else row.get("tools", row.get("functions"))
    if tools is None or not isinstance(tools := parse_if_json(tools), list):
        return None
    names = set()
    for tool in tools:
        match tool:
            case {"function": {"name": str(name)}} | {"toolSpec": {"name": str(name)}} | {"name": str(name)}:
                names.add(name)
            case _:
                return None
    return names
