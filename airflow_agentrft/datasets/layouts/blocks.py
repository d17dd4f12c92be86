"""Reads a message's content blocks: OpenAI's and Anthropic's, which have a "type", and those of Converse."""

from typing import Any

from airflow_agentrft.datasets.chat import Call, Chat, Turn
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.layouts.fields import as_text, reach
from airflow_agentrft.datasets.read.parsing import json_text
from airflow_agentrft.datasets.schema import Row, RowError, kind_of

ANTHROPIC = "Anthropic's Messages layout"
#: Blocks that only their vendor can read, or that report on tools which the vendor ran.
_VENDORS_OWN = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "_tool_result", "cachePoint")


def read_blocks(blocks: list[Any], turn: Turn, chat: Chat) -> list[Turn]:
    """Fills `turn`. Returns a turn for each tool's result, and then `turn` unless it held nothing else."""
    parts: list[str | Row] = []
    results: list[Turn] = []
    cited = False
    for index, block in enumerate(blocks):
        if type(block) is not dict:
            raise RowError(f"{turn.at}.content[{index}]", f'is {kind_of(block)}. Write {{"text": ...}}')
        kind = block.get("type")
        if (text := block.get("text")) is not None:
            parts.append(text if type(text) is str else as_text(text, f"{turn.at}.content[{index}].text"))
            if len(block) > 2 and (block.get("citations") or block.get("annotations")):
                cited = True
                chat.lost.append("the citations of an answer")
        elif kind is None and type(guarded := reach(block, "guardContent", "text", "text")) is str:
            parts.append(guarded)
            chat.lost.append("the mark on text that a guardrail checks")
        elif kind is None:
            if not _read_converse(block, turn, results, chat):
                parts.append(block)
        elif _read_anthropic(block, turn, results, chat):
            chat.layout = chat.layout or ANTHROPIC
        else:
            parts.append(block)
    texts = [part for part in parts if type(part) is str]
    # Citations cut one sentence into several blocks.
    turn.text = ("" if cited else "\n").join(texts)
    turn.parts = parts if len(parts) > len(texts) or (len(parts) > 1 and not cited) else None
    return results if results and not parts and not turn.calls else [*results, turn]


def _read_anthropic(block: Row, turn: Turn, results: list[Turn], chat: Chat) -> bool:
    """False if it is a picture or another attachment."""
    kind = str(block["type"])
    if kind == "tool_use":
        turn.calls = [*turn.calls, Call(block.get("id"), block.get("name"), block.get("input"))]
    elif kind == "tool_result":
        results.append(_result(block.get("tool_use_id"), block.get("content"), bool(block.get("is_error")), turn))
    elif kind == "thinking" and type(block.get("thinking")) is str:
        turn.reasoning += f"\n{block['thinking']}" if turn.reasoning else block["thinking"]
    elif kind.endswith(_VENDORS_OWN):
        chat.lost.append(f"a {some([kind])} block")
    else:
        return False
    return True


def _read_converse(block: Row, turn: Turn, results: list[Turn], chat: Chat) -> bool:
    """False if it is a picture or another attachment."""
    if (use := block.get("toolUse")) is not None:
        _must_be_object(use, "toolUse", turn)
        turn.calls = [*turn.calls, Call(use.get("toolUseId"), use.get("name"), use.get("input"))]
    elif (result := block.get("toolResult")) is not None:
        _must_be_object(result, "toolResult", turn)
        results.append(_result(result.get("toolUseId"), result.get("content"), result.get("status") == "error", turn))
        if type(items := result.get("content")) is list and any(reach(item, "json") is not None for item in items):
            chat.lost.append("the JSON type of a tool's result, which is written as text")
    elif type(thought := reach(block, "reasoningContent", "reasoningText", "text")) is str:
        turn.reasoning += f"\n{thought}" if turn.reasoning else thought
    elif "cachePoint" in block or reach(block, "reasoningContent", "redactedContent"):
        chat.lost.append(f"a {some(list(block), 1)} block")
    else:
        return False
    return True


def _must_be_object(value: object, name: str, turn: Turn) -> None:
    if type(value) is not dict:
        raise RowError(f"{turn.at}.content.{name}", f'is {kind_of(value)}. Write an object with a "toolUseId"')


def _result(call_id: object, content: Any, failed: bool, within: Turn) -> Turn:
    result = Turn("tool", "", within.field, within.index, call_id=call_id, marks={"is_error": True} if failed else None)
    parts = [_result_part(item) for item in (content if type(content) is list else [content or ""])]
    texts = [part for part in parts if type(part) is str]
    result.text, result.parts = "\n".join(texts), parts if len(parts) > len(texts) else None
    return result


def _result_part(item: Any) -> str | Row:
    if type(item) is not dict:
        return item if type(item) is str else json_text(item)
    if type(text := item.get("text")) is str:
        return text
    return item if item.get("json") is None else json_text(item["json"])
