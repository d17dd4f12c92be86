"""Writes the rows that open-weight models train on, and those of an evaluation."""

from typing import Any

from airflow_agentrft.datasets import chat as forms
from airflow_agentrft.datasets.chat import Call, Chat, Tool, Turn
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.read.parsing import json_text
from airflow_agentrft.datasets.schema import CHAT_FIELDS, Row, RowError, Schema


def write(chat: Chat, schema: Schema) -> tuple[Row, str]:
    """The row and its form. Plain texts stay texts, and anything else is written as a chat."""
    turns, form = chat.turns, chat.form
    if schema.takes_tables:
        return {"prompt": turns[0].text} | chat.fields, form
    if schema.is_rewarded or form == forms.VERL:
        row, form = _rewarded(chat, schema), forms.LISTS if schema.is_rewarded else form
    elif form in (forms.TEXT, forms.QUERY):
        row = _texts(chat)
    elif form == forms.NO_PROMPT:
        raise RowError("prompt", "is missing, so the pair cannot become a chat. Give the prompt a field of its own")
    elif chat.rejected:
        row, form = {"chosen": messages(turns), "rejected": messages(chat.rejected)}, forms.WHOLE_CHATS
    elif form == forms.COMPLETION:
        row = {"prompt": messages(turns[:-1]), "completion": messages(turns[-1:])}
    else:
        row, form = {"messages": messages(turns)}, forms.MESSAGES
        if chat.truth is not None:
            row["reference_answer"] = chat.truth
    return with_other_fields(row, chat), form


def with_other_fields(row: Row, chat: Chat) -> Row:
    if chat.tools:
        row["tools"] = [_tool(tool) for tool in chat.tools]
    for name, value in chat.fields.items():
        if name not in CHAT_FIELDS:  # A job would read such a field in place of what is written.
            row.setdefault(name, value)
        elif value:
            chat.lost.append(f"the field {name!r}")
    return row


def messages(turns: list[Turn]) -> list[Row]:
    written = []
    for turn in turns:
        message: Row = {"role": turn.role, "content": turn.text}
        if turn.parts and not all(type(part) is str for part in turn.parts):
            message["content"] = [_block(part, turn) for part in turn.parts]
        if turn.reasoning:
            message[turn.reasoning_name] = turn.reasoning
        if turn.calls:
            message["tool_calls"] = [_call(call) for call in turn.calls]
        if turn.call_id is not None:
            message["tool_call_id"] = turn.call_id
        written.append(message | turn.marks if turn.marks else message)
    return written


def _texts(chat: Chat) -> Row:
    turns = chat.turns
    row: Row = {"system": turns[0].text} if turns[0].role == "system" else {}
    if chat.form == forms.QUERY:
        return row | {"query": turns[-1].text} | ({} if chat.truth is None else {"response": chat.truth})
    row["prompt"] = turns[-2].text
    if chat.rejected:
        row["chosen"], row["rejected"] = turns[-1].text, chat.rejected[-1].text
    else:
        row["completion"] = turns[-1].text
    return row


def _rewarded(chat: Chat, schema: Schema) -> Row:
    row: Row = {"prompt": messages(chat.turns)}
    if chat.truth is not None:
        given = chat.fields.get("reward_model")
        style = {"style": "llmj" if schema.rule == "judged" else "rule"}
        row["reward_model"] = (given if type(given) is dict else style) | {"ground_truth": chat.truth}
    return row


def _block(part: str | Row, turn: Turn) -> Row:
    """Pictures get OpenAI's form, which chat templates read."""
    url: Any
    match part:
        case str():
            return {"type": "text", "text": part}
        case {"type": "image", "source": {"media_type": kind, "data": data}}:
            url = f"data:{kind};base64,{data}"
        case {"image": {"format": kind, "source": {"bytes": str(data)}}}:
            url = f"data:image/{kind};base64,{data}"
        case (
            {"type": "image", "source": {"url": url}}
            | {"type": "input_image", "image_url": str(url)}
            | {"image": {"source": {"s3Location": {"uri": url}}}}
        ):
            pass
        case {"type": kind} if kind not in ("document", "file", "input_file", "search_result", "uri", "blob"):
            return part
        case _:
            block = some([str(part.get("type") or next(iter(part), ""))])
            raise RowError(turn.at, f"holds a {block} block, which has no counterpart for open-weight models")
    return {"type": "image_url", "image_url": {"url": url}}


def _call(call: Call) -> Row:
    function = {"name": call.name, "arguments": call.saved or json_text(call.arguments)}
    if call.id is None:
        return {"type": "function", "function": function}
    return {"id": call.id, "type": "function", "function": function}


def _tool(tool: Tool) -> Any:
    if tool.name is None:
        return tool.other
    function: Row = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return {"type": "function", "function": function | tool.other if tool.other else function}
