"""Puts a streamed reply of Anthropic's Messages API back together. Bedrock logs it as a list of events."""

from typing import Any

from airflow_agentrft.datasets.layouts.fields import reach
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import Row


def is_stream(reply: Any) -> bool:
    return type(reply) is list and bool(reply) and reach(reply[0], "type") == "message_start"


def from_stream(events: list[Any]) -> Row:
    blocks: list[Row] = []
    ending = "max_tokens"  # A stream that never says why it stopped was cut off.
    for event in events:
        if reach(event, "amazon-bedrock-guardrailAction") == "INTERVENED":
            return {"content": blocks, "stop_reason": "guardrail_intervened"}
        match event:
            case {"type": "content_block_start", "content_block": dict(block)}:
                blocks.append(dict(block))
            case {"type": "content_block_delta", "delta": dict(delta)} if blocks:
                for name in ("text", "thinking", "partial_json"):
                    if type(delta.get(name)) is str:
                        blocks[-1][name] = f"{blocks[-1].get(name) or ''}{delta[name]}"
            case {"type": "message_delta", "delta": {"stop_reason": str(reason)}}:
                ending = reason
    for block in blocks:
        if arguments := block.pop("partial_json", None):
            block["input"] = parse_if_json(arguments)
    return {"content": blocks, "stop_reason": ending}
