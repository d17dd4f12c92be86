"""Turns rows for open-weight models into Nova's Converse form and back, tool calls included."""

import json
from itertools import count
from typing import Any

from airflow_agentrft.datasets.rules import nova, pictures
from airflow_agentrft.datasets.rules.rows import pair_prompt_field
from airflow_agentrft.datasets.rules.tool_calls import parse_arguments, parse_if_json
from airflow_agentrft.datasets.schema import Row, RowError, Schema

_NO_COUNTERPART = "has no counterpart in the other model family's form. Write that form in a `transform`"
_LABELS = {"chosen": "preferred", "rejected": "non-preferred"}


def is_for_other_family(row: Row, schema: Schema, for_nova: bool) -> bool:
    if schema.rule in ("judged", "verifiable"):
        wanted, other = ("messages", "prompt") if for_nova else ("prompt", "messages")
        return row.get(wanted) is None and row.get(other) is not None
    if schema.rule not in ("demonstration", "preference"):
        return False
    has_chat = row.get("messages") is not None
    if for_nova and schema.rule == "demonstration":
        return not has_chat or "schemaVersion" not in row
    open_weight_answer = row.get("completion" if schema.rule == "demonstration" else "chosen")
    return (has_chat and open_weight_answer is None and nova.is_converse(row)) != for_nova


def for_family(row: Row, schema: Schema, for_nova: bool) -> Row:
    """`row` is for the other family, and has passed the rules as such."""
    if schema.rule in ("judged", "verifiable"):
        return _rewarded_for_nova(as_chat(row, schema)) if for_nova else _rewarded_for_open_weights(row, schema)
    if not for_nova:
        return _from_converse(row, schema)
    return _to_converse(as_chat(row, schema), schema)


def as_chat(row: Row, schema: Schema) -> Row:
    """A row for open-weight models that has passed the rules, in the form that can hold any such row."""
    rest = dict(row)
    if schema.rule in ("judged", "verifiable"):
        return rest | {"prompt": _chat(rest["prompt"], "user")}
    if schema.rule == "demonstration":
        if rest.get("completion") is None:
            return {"messages": _opening(rest, rest.pop("messages"))} | rest
        rest.pop("messages", None)
        turns = _chat(rest.pop("prompt"), "user") + _chat(rest.pop("completion"), "assistant")
        return {"messages": _opening(rest, turns)} | rest
    field = pair_prompt_field(row)
    prompt = _chat(row[field], "user") if field else []
    rest = {name: value for name, value in row.items() if name not in ("prompt", "input")}
    if not prompt and isinstance(rest["chosen"], str):
        raise RowError("prompt", "is missing, and a chat needs to know where it ends and the answers begin")
    system, chats = {"system": rest.pop("system")} if isinstance(rest.get("system"), str) else {}, {}
    for name in _LABELS:
        turns = _chat(rest.pop(name), "assistant")
        # Many datasets repeat the prompt at the start of each answer's chat.
        is_whole = any(turn in prompt for turn in turns[:2] if turn["role"] == "user")
        chats[name] = _opening(dict(system), turns if is_whole else prompt + turns)
    return chats | rest


def _chat(value: str | list[Row] | None, role: str) -> list[Row]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value or []


def _opening(rest: Row, turns: list[Row]) -> list[Row]:
    """Moves the row's `system` into the chat."""
    system = _chat(rest.pop("system") or None, "system") if isinstance(rest.get("system"), str) else []
    return turns if turns[:1] == system else system + turns


def _rewarded_for_nova(row: Row) -> Row:
    rest = {name: value for name, value in row.items() if name not in ("prompt", "reward_model", "messages")}
    truth = (row.get("reward_model") or {}).get("ground_truth")
    return {"messages": row["prompt"]} | ({} if truth in (None, "") else {"reference_answer": truth}) | rest


def _rewarded_for_open_weights(row: Row, schema: Schema) -> Row:
    rest = {name: value for name, value in row.items() if name not in ("messages", "reference_answer", "prompt")}
    reward = {"style": "llmj" if schema.rule == "judged" else "rule", "ground_truth": row.get("reference_answer")}
    return {"prompt": row["messages"]} | ({} if reward["ground_truth"] is None else {"reward_model": reward}) | rest


def _to_converse(row: Row, schema: Schema) -> Row:
    """Nova refuses extra fields, so they are left out."""
    if pictures.attached(row):
        raise RowError("images", _NO_COUNTERPART)
    if schema.rule == "demonstration":
        system, messages = _converse_turns(row["messages"])
    else:
        (system, messages), (other_system, others) = (_converse_turns(row[name]) for name in _LABELS)
        if (system, messages[:-1]) != (other_system, others[:-1]) or not messages or not others:
            raise RowError("rejected", "differs from 'chosen' before the last answer, which Nova's form cannot hold")
        ends = zip((messages.pop(), others[-1]), _LABELS.values(), strict=True)
        candidates = [{"content": end["content"], "preferenceLabel": label} for end, label in ends]
        messages.append({"role": "assistant", "candidates": candidates})
    system = _converse_blocks(row.get("system") or None) + system
    converse = {"schemaVersion": nova.SCHEMA_VERSION} | ({"system": system} if system else {}) | {"messages": messages}
    if tools := parse_if_json(row.get("tools") or row.get("functions")):
        return converse | {"toolConfig": {"tools": _tool_specs(tools)}}
    return converse | ({"toolConfig": row["toolConfig"]} if row.get("toolConfig") else {})


def _converse_turns(turns: list[Row]) -> tuple[list[Row], list[Row]]:
    """The system blocks, and the messages. Neighbours with one role are joined, since Nova's must alternate."""
    system: list[Row] = []
    messages: list[Row] = []
    waiting: list[str] = []
    new_ids = (f"call_{number}" for number in count(1))
    for turn in turns:
        role, blocks = turn["role"], _converse_blocks(turn.get("content"))
        if role in ("system", "developer") and not messages:
            system += blocks
            continue
        if role in ("tool", "function", "ipython"):
            role, blocks = "user", [_tool_result(turn, blocks, waiting)]
        elif role not in ("user", "assistant"):
            raise RowError("role", f"is {role!r} in the middle of the chat, which {_NO_COUNTERPART}")
        if isinstance(thought := turn.get("reasoning_content"), str) and thought:
            blocks.insert(0, {"reasoningContent": {"reasoningText": {"text": thought}}})
        calls = turn.get("tool_calls") or turn.get("function_call") or []
        for call in calls if isinstance(calls, list) else [calls]:
            function = call.get("function", call)
            waiting.append(str(call.get("id") or next(new_ids)))
            use = {"name": function.get("name"), "input": parse_arguments(function.get("arguments"))}
            blocks.append({"toolUse": {"toolUseId": waiting[-1]} | use})
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    return system, messages


def _converse_blocks(content: object) -> list[Row]:
    if isinstance(content, str) or content is None:
        return [{"text": content}] if content else []
    if not isinstance(content, list):
        return [{"text": json.dumps(content, ensure_ascii=False)}]
    # Nova wants each picture's format and the account that owns its bucket, which other forms do not hold.
    if not all(isinstance(block, dict) and ("type" not in block or block.get("text") is not None) for block in content):
        raise RowError("content", f"holds a picture or another block that {_NO_COUNTERPART}")
    return [{"text": block["text"]} if "type" in block else block for block in content]


def _tool_result(turn: Row, blocks: list[Row], waiting: list[str]) -> Row:
    call_id = turn.get("tool_call_id")
    if call_id is None or str(call_id) not in waiting:
        if len(waiting) != 1:
            raise RowError("tool_call_id", "does not say which call a tool's result answers. Give each call an id")
        call_id = waiting[0]
    waiting.remove(str(call_id))
    return {"toolResult": {"toolUseId": str(call_id), "content": blocks or [{"text": ""}]}}


def _tool_specs(tools: object) -> list[Row]:
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("tools", 'is not a list of {"type": "function", "function": ...}')
    specs = []
    for tool in tools:
        if not isinstance(function := tool.get("function", tool), dict) or "name" not in function:
            raise RowError("tools", f"lists a tool that is not a function, which {_NO_COUNTERPART}")
        schema = function.get("parameters") or {"type": "object", "properties": {}}
        named = {name: function[name] for name in ("name", "description") if name in function}
        specs.append({"toolSpec": named | {"inputSchema": {"json": schema}}})
    return specs


def _from_converse(row: Row, schema: Schema) -> Row:
    rest = {name: value for name, value in row.items() if name not in nova.FIELDS}
    turns = _plain_turns("system", row["system"]) if row.get("system") else []
    for message in row["messages"] if schema.rule == "demonstration" else row["messages"][:-1]:
        *results, turn = _plain_turns(message["role"], message.get("content"))
        turns += [*results, message | turn]
    if tools := _functions(row.get("toolConfig")):
        rest["tools"] = tools
    if schema.rule == "demonstration":
        return {"messages": turns} | rest
    if len(candidates := row["messages"][-1]["candidates"]) != 2:
        raise RowError("candidates", "does not hold exactly two answers, so there is no one pair to take")
    answers = {candidate.get("preferenceLabel"): candidate.get("content") for candidate in candidates}
    return {name: turns + _plain_turns("assistant", answers.get(label)) for name, label in _LABELS.items()} | rest


def _plain_turns(role: str, content: object) -> list[Row]:
    """One message as several, since each tool's result is a message of its own."""
    if not isinstance(content, list):
        return [{"role": role, "content": content}]
    results: list[Row] = []
    texts: list[str] = []
    extras: Row = {}
    for block in content:
        match block:
            case {"text": str(text)}:
                texts.append(text)
            case {"toolUse": {"name": name, "input": arguments} as use}:
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                call = {"id": use.get("toolUseId"), "type": "function", "function": function}
                extras.setdefault("tool_calls", []).append(call)
            case {"toolResult": {"content": list(items)} as result}:
                text = "\n".join(map(_result_text, items))
                results.append({"role": "tool", "tool_call_id": result.get("toolUseId"), "content": text})
            case {"reasoningContent": {"reasoningText": {"text": str(thought)}}}:
                extras["reasoning_content"] = extras.get("reasoning_content", "") + thought
            case _:
                raise RowError("content", f"holds a picture or another block that {_NO_COUNTERPART}")
    if results and not texts and not extras:
        return results
    return [*results, {"role": role, "content": "\n".join(texts)} | extras]


def _result_text(item: object) -> str:
    match item:
        case {"text": str(text)}:
            return text
        case {"json": value}:
            return json.dumps(value, ensure_ascii=False)
        case _:
            raise RowError("toolResult", f"holds a picture or another block that {_NO_COUNTERPART}")


def _functions(config: Any) -> list[Row]:
    functions = []
    tools = config.get("tools") if isinstance(config, dict) else None
    for tool in tools if isinstance(tools, list) else []:
        match tool:
            case {"toolSpec": {"name": _, "inputSchema": {"json": schema}} as spec}:
                named = {name: spec[name] for name in ("name", "description") if name in spec}
                functions.append({"type": "function", "function": named | {"parameters": schema}})
            case _:
                raise RowError("toolConfig", "lists a tool with no name or no inputSchema")
    return functions
