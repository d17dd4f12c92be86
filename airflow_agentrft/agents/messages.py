"""Converts chat messages between the model's form and the environment's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_agentrft.errors import InvalidInputError

Message = dict[str, Any]

PROMPT_NAMES = ("system", "user")


def bare_prompts(given: object) -> Any:
    """The prompts in a prompt search's result. Any other value is returned as it is."""
    return given["prompts"] if isinstance(given, Mapping) and isinstance(given.get("prompts"), Mapping) else given


def checked_prompts(given: object) -> dict[str, str]:
    """Accept `{"system": text, "user": text}` with either key optional, bare or as a prompt search returns it."""
    prompts = bare_prompts(given)
    if prompts is None:
        return {}
    if not isinstance(prompts, Mapping):
        raise InvalidInputError(f'prompts must be a dict such as {{"system": "..."}}, not {type(prompts).__name__}.')
    problems = [
        f"The prompt {name!r} must be text."
        if name in PROMPT_NAMES
        else f"Name the prompt {name!r} 'system' or 'user'."
        for name, text in prompts.items()
        if name not in PROMPT_NAMES or not isinstance(text, str)
    ]
    if problems:
        raise InvalidInputError(problems)
    return dict(prompts)


def with_prompts(messages: Sequence[Message], prompts: Mapping[str, str]) -> list[Message]:
    """Add each prompt to the first message of its role. The environment's text stays, as it describes the tools."""
    result = list(messages)
    for role in filter(prompts.get, PROMPT_NAMES):
        index = next((index for index, message in enumerate(result) if message["role"] == role), None)
        if index is None:
            result.insert(0 if role == "system" else len(result), {"role": role, "content": prompts[role]})
        elif isinstance(content := result[index]["content"], list):
            result[index] = result[index] | {"content": [*content, {"type": "text", "text": prompts[role]}]}
        else:
            result[index] = result[index] | {"content": f"{content}\n\n{prompts[role]}"}
    return result


def for_model(message: Message) -> Message:
    """Drop the empty fields that environments add and model servers refuse, such as `"tool_calls": []`."""
    return {key: value for key, value in message.items() if value} | {"content": message.get("content") or ""}


def as_action(reply: Message, env_type: str) -> Message:
    """The model's turn as plain text, which every environment reads. Nothing that a model can say makes this fail."""
    calls = reply.get("tool_calls")
    parts = [text_of(reply), *(_call_as_text(call, env_type) for call in (calls if isinstance(calls, list) else []))]
    # A model can emit half a surrogate pair, which UTF-8 cannot encode. The sandbox would fail on it with HTTP 500, and
    # a bad move would be counted as an outage, so it is replaced here.
    return {"role": "assistant", "content": "\n".join(filter(None, parts)).encode(errors="replace").decode()}


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return "" if content is None else str(content)


def _call_as_text(call: object, env_type: str) -> str:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return ""
    arguments = function.get("arguments") or {}
    try:
        decoded = json.loads(arguments) if isinstance(arguments, str) else arguments
        if env_type == "appworld" and isinstance(decoded, dict) and "code" in decoded:
            return f"```python\n{decoded['code']}\n```"
        text = json.dumps({"name": function.get("name"), "arguments": decoded}, ensure_ascii=False)
    except (ValueError, RecursionError):
        text = json.dumps({"name": str(function.get("name")), "arguments": str(arguments)}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>"
