"""Puts a streamed reply back together, from a list of its events or from the text of server-sent events."""

import re
from typing import Any

from airflow_agentrft.datasets.layouts.fields import objects, reach
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import Row, RowError

_SENT = re.compile(r"\s*(event:.*\n)?data: ?\{")
_DATA = re.compile(r"(?m)^data: ?(\{.*)")
#: A stream that never says why it stopped was cut off.
_NO_ENDING = "length"


def is_stream(reply: Any) -> bool:
    if type(reply) is not list:
        return type(reply) is str and bool(_SENT.match(reply))
    match reply:
        case [{"type": "message_start" | "response.created"} | {"choices": [{"delta": _}, *_]}, *_]:
            return True
        case [{"choices": []}, {"choices": [{"delta": _}, *_]}, *_]:  # Azure opens with its verdict on the prompt.
            return True
        case _:
            return False


def joined(stream: str | list[Any]) -> Row:
    """The reply that the same API would have given without streaming."""
    events = [parse_if_json(data) for data in _DATA.findall(stream)] if isinstance(stream, str) else stream
    for event in events:
        if reach(event, "error") or reach(event, "type") == "error":
            return {"error": event}
        if reach(event, "amazon-bedrock-guardrailAction") == "INTERVENED":
            return {"content": [], "stop_reason": "guardrail_intervened"}
    # The last may be cut off. One in the middle would leave a hole in the answer.
    if not is_stream(events) or any(type(event) is not dict for event in events[:-1]):
        raise RowError(None, "the reply is a stream of events that cannot be read. Join them in a `transform`")
    if events[0].get("type") == "response.created":
        # Each event about the whole response holds all of it so far.
        return [{}, *(found for event in events if type(found := reach(event, "response")) is dict)][-1]
    return _from_anthropic(events) if "type" in events[0] else _from_chunks(events)


def _from_anthropic(events: list[Any]) -> Row:
    blocks: list[Row] = []
    ending = _NO_ENDING
    for event in events:
        match event:
            case {"type": "content_block_start", "content_block": dict(block)}:
                blocks.append(dict(block))
            case {"type": "content_block_delta", "delta": dict(delta)} if blocks:
                _append(blocks[-1], delta, "text", "thinking", "partial_json")
            case {"type": "message_delta", "delta": {"stop_reason": str(reason)}}:
                ending = reason
    for block in blocks:
        if arguments := block.pop("partial_json", None):
            block["input"] = parse_if_json(arguments)
    return {"content": blocks, "stop_reason": ending}


def _from_chunks(chunks: list[Any]) -> Row:
    """OpenAI's Chat Completions. The pieces of several choices, and of several calls, may alternate."""
    choices: dict[str, Row] = {}
    calls: dict[tuple[str, str], Row] = {}
    for piece in (piece for chunk in chunks for piece in objects(chunk, "choices")):
        index, delta = str(piece.get("index") or 0), piece.get("delta")
        empty = {"message": {"role": "assistant", "content": ""}, "finish_reason": _NO_ENDING}
        choice = choices.setdefault(index, empty)
        choice["finish_reason"] = piece.get("finish_reason") or choice["finish_reason"]
        message = choice["message"]
        _append(message, delta, "content", "refusal", "reasoning_content", "reasoning")
        if old_call := reach(delta, "function_call"):
            _append(message.setdefault("function_call", {}), old_call, "name", "arguments")
        for part in objects(delta, "tool_calls"):
            if (place := (index, str(part.get("index", part.get("id"))))) not in calls:
                calls[place] = {"id": part.get("id"), "function": {}}
                message.setdefault("tool_calls", []).append(calls[place])
            _append(calls[place]["function"], part.get("function"), "name", "arguments")
    return {"choices": [choices[index] for index in sorted(choices)]}


def _append(whole: Row, delta: Any, *names: str) -> None:
    for name in names:
        if type(text := reach(delta, name)) is str:
            whole[name] = f"{whole.get(name) or ''}{text}"
