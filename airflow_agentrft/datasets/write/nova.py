"""Writes Nova's rows: the Converse form for SFT and DPO, and plain messages for a reward or a scorer."""

from airflow_agentrft.datasets import chat as forms
from airflow_agentrft.datasets.chat import TOOL_ROLES, Chat, Tool, Turn
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.rules import pictures
from airflow_agentrft.datasets.rules.nova import MEDIA_FORMATS, SCHEMA_VERSION
from airflow_agentrft.datasets.schema import EVALUATION, Row, RowError, Schema
from airflow_agentrft.datasets.write.open_weights import messages as plain_messages
from airflow_agentrft.datasets.write.open_weights import with_other_fields

_NO_COUNTERPART = "has no counterpart in Nova's form. Write that form in a `transform`"
_NO_ROOM = ", which Nova's form cannot hold"


def write(chat: Chat, schema: Schema) -> tuple[Row, str]:
    """The row and its form."""
    if chat.form == forms.NO_PROMPT:
        raise RowError("prompt", "is missing, so the pair cannot become a chat. Give the prompt a field of its own")
    if schema.rule == EVALUATION:
        return _scored(chat), forms.MESSAGES
    if schema.is_rewarded:
        return _rewarded(chat, chat.turns, chat.truth), forms.MESSAGES
    return _converse(chat), forms.CONVERSE


def _rewarded(chat: Chat, turns: list[Turn], truth: object) -> Row:
    row: Row = {"messages": plain_messages(turns)}
    if truth is not None and truth != "":
        row["reference_answer"] = truth
    reward = with_other_fields(row, chat).pop("reward_model", None)
    if type(reward) is dict and not reward.keys() <= {"style", "ground_truth"}:
        row["reward_model"] = reward
    return row


def _scored(chat: Chat) -> Row:
    turns, truth = chat.turns, chat.truth
    if truth is None and turns[-1].role == "assistant":
        turns, truth = turns[:-1], turns[-1].text or None
    for turn in turns:
        if turn.calls or turn.role in TOOL_ROLES or not all(type(part) is str for part in turn.parts or ()):
            raise RowError(turn.at, "holds a picture or a tool's call, but a scorer of Nova takes only plain text")
    if pictures.attached(chat.fields):
        raise RowError("images", "holds a picture, but a scorer of Nova takes only plain text")
    if chat.rejected:
        chat.lost.append("the rejected answer, which a scorer does not read")
    if any(turn.reasoning or turn.marks for turn in chat.turns):
        chat.lost.append("the reasoning and other fields of messages, since a scorer of Nova takes only plain text")
    return _rewarded(chat, [Turn(turn.role, turn.text) for turn in turns], truth)


def _converse(chat: Chat) -> Row:
    if chat.fields:
        if pictures.attached(chat.fields):
            raise RowError("images", _NO_COUNTERPART)
        chat.lost += [f"the field {some([name])}{_NO_ROOM}" for name in chat.fields if chat.fields[name] is not None]
    system, messages = _messages(chat.turns, chat)
    if chat.rejected:
        other_system, others = _messages(chat.rejected, chat)
        if system != other_system or messages[:-1] != others[:-1] or not messages or not others:
            raise RowError("rejected", "differs from 'chosen' before the last answer, which Nova's form cannot hold")
        candidates = [
            {"content": messages[-1]["content"], "preferenceLabel": "preferred"},
            {"content": others[-1]["content"], "preferenceLabel": "non-preferred"},
        ]
        messages[-1] = {"role": "assistant", "candidates": candidates}
    row: Row = {"schemaVersion": SCHEMA_VERSION, "system": system, "messages": messages}
    if not system:
        del row["system"]
    if chat.tools:
        row["toolConfig"] = {"tools": [_tool_spec(tool, chat) for tool in chat.tools]}
    return row


def _messages(turns: list[Turn], chat: Chat) -> tuple[list[Row], list[Row]]:
    """The system blocks, and the messages. Neighbours with one role are joined, since Nova's must alternate."""
    system: list[Row] = []
    messages: list[Row] = []
    waiting: list[str] = []
    calls, last_role = 0, ""
    for turn in turns:
        role = turn.role
        blocks: list[Row]
        if turn.parts:
            blocks = [_block(part, turn) for part in turn.parts if part]
        else:
            blocks = [{"text": turn.text}] if turn.text else []
        if turn.marks:
            chat.lost += [f"a message's {some([name])}{_NO_ROOM}" for name in turn.marks]
        if turn.reasoning:
            blocks.insert(0, {"reasoningContent": {"reasoningText": {"text": turn.reasoning}}})
        for call in turn.calls:
            calls += 1
            waiting.append(str(call.id or f"call_{calls}"))
            blocks.append({"toolUse": {"toolUseId": waiting[-1], "name": call.name, "input": call.arguments}})
        if role != "user" and role != "assistant":
            if role in TOOL_ROLES:
                role, blocks = "user", [_tool_result(turn, blocks, waiting)]
            elif role in ("system", "developer") and not messages:
                system += blocks
                continue
            else:
                raise RowError(f"{turn.at}.role", f"is {some([role])}, which at that place {_NO_COUNTERPART}")
        if role == last_role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
        last_role = role
    return system, messages


def _block(part: str | Row, turn: Turn) -> Row:
    if isinstance(part, str):
        return {"text": part}
    # Nova wants each picture's format and the account that owns its bucket, which other forms do not hold.
    if "type" in part or MEDIA_FORMATS.keys().isdisjoint(part):
        raise RowError(turn.at, f"holds a picture or another block that {_NO_COUNTERPART}")
    return part


def _tool_result(turn: Turn, blocks: list[Row], waiting: list[str]) -> Row:
    call_id = str(turn.call_id)
    if turn.call_id is None or call_id not in waiting:
        if len(waiting) != 1:
            raise RowError(turn.at, "does not say which call it answers. Give each call an id")
        call_id = waiting[0]
    waiting.remove(call_id)
    return {"toolResult": {"toolUseId": call_id, "content": blocks or [{"text": ""}]}}


def _tool_spec(tool: Tool, chat: Chat) -> Row:
    if tool.name is None:
        raise RowError("tools", f"lists a tool that is not a function, which {_NO_COUNTERPART}")
    if tool.other:
        chat.lost += [f"a tool's {some([name])}{_NO_ROOM}" for name in tool.other]
    spec: Row = {"name": tool.name}
    if tool.description is not None:
        spec["description"] = tool.description
    spec["inputSchema"] = {"json": tool.parameters or {"type": "object", "properties": {}}}
    return {"toolSpec": spec}
