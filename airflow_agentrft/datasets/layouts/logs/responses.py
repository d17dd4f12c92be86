"""Reads OpenAI's Responses API, whose requests and replies are lists of items. Only some items are messages."""

from typing import Any

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.layouts.fields import reach
from airflow_agentrft.datasets.schema import LeftOut, Row, RowError

_ENDINGS = {"incomplete": "length", "in_progress": "length", "queued": "error", "failed": "error", "cancelled": "error"}
_RUN_BY_OPENAI = ("web_search", "file_search", "tool_search", "code_interpreter", "mcp_")


def is_item(value: Any) -> bool:
    return reach(value, "type") in ("reasoning", "function_call", "message")


def ending(reply: Row) -> str | None:
    """Why the reply ended, in the words of Chat Completions."""
    return _ENDINGS.get(str(reply.get("status")))


def as_messages(items: list[Any], chat: Chat) -> list[Any]:
    """Reasoning and calls join the assistant's message that they belong to."""
    messages: list[Any] = []
    thoughts: list[str] = []
    for item in items:
        kind = reach(item, "type")
        if kind is None or "role" in item:
            messages.append(item)
        elif kind == "reasoning":
            texts = [reach(part, "text") for part in _listed(item.get("content") or item.get("summary"))]
            thoughts += [text for text in texts if type(text) is str]
            if not texts and item.get("encrypted_content"):
                chat.lost.append("encrypted reasoning")
            continue
        elif kind == "function_call":
            if not messages or reach(messages[-1], "role") != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = {"id": item.get("call_id"), "function": {name: item.get(name) for name in ("name", "arguments")}}
            messages[-1] = messages[-1] | {"tool_calls": [*_listed(messages[-1].get("tool_calls")), call]}
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        else:
            _leave_out(str(kind), chat)
            continue
        if thoughts and reach(messages[-1], "role") == "assistant":
            earlier = messages[-1].get("reasoning_content")
            messages[-1] = messages[-1] | {
                "reasoning_content": "\n".join([*([str(earlier)] if earlier else []), *thoughts])
            }
            thoughts = []
    if thoughts:
        chat.lost.append("reasoning that no answer follows")
    return messages


def _leave_out(kind: str, chat: Chat) -> None:
    if kind in ("item_reference", "compaction"):
        raise LeftOut("incomplete")
    if not kind.startswith(_RUN_BY_OPENAI):
        raise RowError(None, f"the call holds a {some([kind])} item, which a chat cannot hold. Use a `transform`")
    chat.lost.append(f"a {some([kind])} item")


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else []
