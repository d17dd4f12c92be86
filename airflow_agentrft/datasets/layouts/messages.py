"""Reads lists of messages into turns. Every layout that holds a chat uses it."""

from typing import Any

from airflow_agentrft.datasets.chat import TOOL_ROLES, Call, Chat, Turn
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.layouts.blocks import ANTHROPIC, read_blocks
from airflow_agentrft.datasets.layouts.fields import as_text, required
from airflow_agentrft.datasets.read.parsing import json_text, parse_if_json, sorted_json
from airflow_agentrft.datasets.read.spelling import plain_message
from airflow_agentrft.datasets.schema import ROLES, Doubt, Row, RowError, kind_of

SHAREGPT = "the ShareGPT layout"
_SPEAKERS = dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant") | {"human": "user", "observation": "tool"}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_PLACED = frozenset({"role", "content", "tool_calls", "function_call", "tool_call_id"})
_MESSAGE = '{"role": ..., "content": ...}'
_CALL = '{"id": ..., "function": {"name": ..., "arguments": ...}}'


def read_turns(messages: Any, field: str, chat: Chat) -> list[Turn]:
    """What is odd about the messages, or has no place in a turn, is noted in `chat`."""
    if type(messages) is not list or not messages:
        raise RowError(field, f"is {'empty' if messages == [] else kind_of(messages)}. Write a list of {_MESSAGE}")
    turns: list[Turn] = []
    for index, message in enumerate(messages):
        if type(message) is not dict:
            raise RowError(f"{field}[{index}]", f"is {kind_of(message)}. Write {_MESSAGE}")
        role, text = message.get("role"), message.get("content")
        # Most messages are only a usual role and some text.
        if len(message) == 2:
            if role is None:
                if (speaker := message.get("from")) == "human" or speaker == "gpt":
                    role, text, chat.layout = _SPEAKERS[speaker], message.get("value"), chat.layout or SHAREGPT
            elif type(text) is list and len(text) == 1 and type(block := text[0]) is dict and len(block) == 1:
                text = block.get("text")
            if type(text) is str and role in ROLES:
                turns.append(Turn(role, text, field, index))
                continue
        if message.get("role") not in ROLES or "content" not in message:
            turns += _read_unusual(messages, field, index, chat)
        else:
            turns += _read_message(message, Turn(message["role"], "", field, index), chat)
    return turns


def read_words(value: Any, field: str, role: str, chat: Chat) -> list[Turn]:
    """A field that holds text, which `role` says, or a list of messages."""
    return read_turns(value, field, chat) if type(value) is list else [Turn(role, as_text(value, field), field)]


def with_system(turns: list[Turn], system: Any, chat: Chat) -> list[Turn]:
    """The turns after a system prompt that stood beside them, as text or as blocks."""
    if not system:
        return turns
    first = Turn("system", system, "system")
    if type(system) is list:
        if type(system[0]) is dict and "type" in system[0]:
            chat.layout = chat.layout or ANTHROPIC
        read_blocks(system, first, chat)
    elif type(system) is not str:
        raise RowError("system", f"is {kind_of(system)}, not text")
    return turns if turns and turns[0].role == "system" and turns[0].text == first.text else [first, *turns]


def _read_unusual(messages: list[Row], field: str, index: int, chat: Chat) -> list[Turn]:
    """A message that is misspelt, lacks a field, or uses ShareGPT's words."""
    message, at = plain_message(messages[index]), f"{field}[{index}]"
    if message is not messages[index]:
        messages[index], chat.respelt = message, True
    if message.get("from") is not None and message.get("role") is None:
        chat.layout = chat.layout or SHAREGPT
        message = message.copy()
        message["role"], message["content"] = message.pop("from"), message.pop("value", message.get("content"))
    if not isinstance(role := required(message, "role", "a message", at), str):
        raise RowError(f"{at}.role", f"is {kind_of(role)}, not text")
    if (speaker := role.strip().lower()) in ("human", "gpt"):
        chat.layout = chat.layout or SHAREGPT
    if chat.layout and speaker == "function_call":
        if not isinstance(calls := parse_if_json(message.get("content")), dict | list):
            raise RowError(at, "is a tool call that is cut off, or is not JSON")
        turns = _read_message(message | {"content": "", "tool_calls": calls}, Turn("assistant", "", field, index), chat)
        for call in turns[0].calls:
            call.saved = None
        return turns
    if chat.layout and (role := _SPEAKERS.get(speaker, speaker)) not in ROLES:
        raise RowError(at, f"is from {some([speaker])}, who could be the user or the model. Use 'user' or 'assistant'")
    return _read_message(message, Turn(role, "", field, index), chat)


def _read_message(message: Row, turn: Turn, chat: Chat) -> list[Turn]:
    """Several turns if it holds the results of tools."""
    if calls := message.get("tool_calls") or message.get("function_call"):
        turn.calls = _read_calls(calls, turn)
    turn.call_id = message.get("tool_call_id")
    if not _PLACED.issuperset(message):
        _read_marks(message, turn)
    content = message.get("content")
    if type(content) is str:
        turn.text = content
    elif type(content) is list:
        return read_blocks(content, turn, chat)
    elif type(content) is dict:
        # A question decides its row's split, which the order of its keys must not change.
        turn.text = sorted_json(content) if turn.role == "user" else json_text(content)
        if turn.role not in TOOL_ROLES or not chat.layout:
            chat.doubts.append(Doubt(f"{turn.at}.content", "is an object, not text"))
    elif content is not None or not turn.calls:
        as_text(required(message, "content", "a message", turn.at), f"{turn.at}.content")
    return [turn]


def _read_marks(message: Row, turn: Turn) -> None:
    marks = {name: value for name, value in message.items() if value is not None and name not in _PLACED}
    for name in _REASONING:
        if type(marks.get(name)) is str and (not turn.reasoning or marks[name] in ("", turn.reasoning)):
            reasoning = marks.pop(name)
            if reasoning and not turn.reasoning:
                turn.reasoning, turn.reasoning_name = reasoning, name
    turn.marks = marks or None


def _read_calls(calls: Any, turn: Turn) -> list[Call]:
    if type(calls) is dict:
        calls = [calls]
    elif type(calls) is not list:
        raise RowError(f"{turn.at}.tool_calls", f"is {kind_of(calls)}. Write a list of {_CALL}")
    found: list[Call] = []
    for call in calls:
        if type(call) is not dict or type(function := call.get("function", call)) is not dict:
            raise RowError(f"{turn.at}.tool_calls[{len(found)}]", f"is not a tool call. Write {_CALL}")
        # OpenAI writes the arguments as JSON text, and Hugging Face as an object.
        saved = function.get("arguments")
        arguments = {} if saved is None or saved == "" else parse_if_json(saved)
        found.append(Call(call.get("id"), function.get("name"), arguments, saved))
    return found
