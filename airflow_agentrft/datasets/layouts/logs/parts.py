"""Reads OpenTelemetry's GenAI messages, which have `parts` in place of `content`. Langfuse stores them too."""

from typing import Any

from airflow_agentrft.datasets.layouts.fields import reach
from airflow_agentrft.datasets.read.parsing import json_text, parse_if_json


def with_content(messages: list[Any]) -> list[Any]:
    """The messages, with each list of parts as Anthropic's content blocks."""
    return [
        {name: value for name, value in message.items() if name != "parts"} | {"content": blocks(message["parts"])}
        if type(reach(message, "parts")) is list
        else message
        for message in messages
    ]


def blocks(parts: list[Any]) -> list[Any]:
    return [_block(part) for part in parts]


def _block(part: Any) -> Any:
    match part:
        case {"type": "text", "content": text}:
            return {"type": "text", "text": text}
        case {"type": "reasoning" | "thinking", "content": text}:
            return {"type": "thinking", "thinking": text}
        case {"type": "tool_call"}:
            arguments = parse_if_json(part.get("arguments") or {})
            return {"type": "tool_use", "id": part.get("id"), "name": part.get("name"), "input": arguments}
        case {"type": "tool_call_response"}:
            result = part.get("response", part.get("result"))
            text = result if type(result) is str else json_text(result)
            return {"type": "tool_result", "tool_use_id": part.get("id"), "content": text}
        case {"type": "uri", "modality": "image", "uri": uri}:
            return {"type": "image_url", "image_url": {"url": uri}}
        case {"type": "blob", "modality": "image", "mime_type": kind, "content": data}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
        case _:
            return part
