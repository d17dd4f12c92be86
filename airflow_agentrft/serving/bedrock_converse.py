"""Translates between OpenAI's chat format and Bedrock's Converse, which a Nova deployment takes."""

from __future__ import annotations

import json
from collections.abc import Iterable
from itertools import groupby

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json

_SAMPLING = {
    "max_tokens": "maxTokens",
    "max_completion_tokens": "maxTokens",
    "temperature": "temperature",
    "top_p": "topP",
    "stop": "stopSequences",
}
_OPTIONS = (*_SAMPLING, "top_k", "tools", "tool_choice")


def request(chat: Json) -> Json:
    if unknown := sorted(chat.keys() - {"messages", *_OPTIONS}):
        raise InvalidInputError(f"Nova in Bedrock does not take {', '.join(unknown)}. It takes {', '.join(_OPTIONS)}.")
    if isinstance(chat.get("stop"), str):
        chat = chat | {"stop": [chat["stop"]]}
    turns = [each for each in chat["messages"] if each["role"] != "system"]
    # Roles must alternate, and a tool's result counts as the user's.
    by_role = groupby(turns, key=lambda each: "assistant" if each["role"] == "assistant" else "user")
    converse = {
        "system": _blocks(each for each in chat["messages"] if each["role"] == "system"),
        "messages": [{"role": role, "content": _blocks(run)} for role, run in by_role],
        "inferenceConfig": {name: chat[key] for key, name in _SAMPLING.items() if key in chat},
        "additionalModelRequestFields": "top_k" in chat and {"inferenceConfig": {"topK": chat["top_k"]}},
        "toolConfig": chat.get("tools") and _tool_config(chat["tools"], chat.get("tool_choice", "auto")),
    }
    return {key: value for key, value in converse.items() if value}


def tool_calls(blocks: Iterable[Json]) -> list[Json]:
    return [
        {
            "id": use["toolUseId"],
            "type": "function",
            "function": {"name": use["name"], "arguments": json.dumps(use["input"])},
        }
        for block in blocks
        if (use := block.get("toolUse"))
    ]


def _blocks(messages: Iterable[Json]) -> list[Json]:
    blocks: list[Json] = []
    for message in messages:
        content = message.get("content") or []
        parts = [{"text": content}] if isinstance(content, str) else list(content)
        parts = [{"text": part["text"]} if part.get("type") == "text" else part for part in parts]
        if message["role"] == "tool":
            parts = [{"toolResult": {"toolUseId": message["tool_call_id"], "content": parts}}]
        blocks += parts
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"toolUse": {"toolUseId": call["id"], "name": name, "input": arguments}})
    return blocks


def _tool_config(tools: list[Json], choice: str | Json) -> Json:
    specs = []
    for tool in tools:
        function = tool["function"]
        spec = {key: function[key] for key in ("name", "description") if function.get(key)}
        specs.append({"toolSpec": spec | {"inputSchema": {"json": function.get("parameters", {"type": "object"})}}})
    if not isinstance(choice, str):
        return {"tools": specs, "toolChoice": {"tool": {"name": choice["function"]["name"]}}}
    if choice not in ("auto", "required"):
        raise InvalidInputError(f'For Nova, tool_choice must be "auto", "required" or a function, not {choice!r}.')
    return {"tools": specs, "toolChoice": {"auto" if choice == "auto" else "any": {}}}
