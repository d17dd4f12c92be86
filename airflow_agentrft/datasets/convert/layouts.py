"""Turns the layouts of public datasets into SageMaker's rows. A row that could be read in two ways is refused."""

import json
from functools import lru_cache
from typing import Any

from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.read.spelling import plain_name
from airflow_agentrft.datasets.rules.tool_calls import parse_if_json
from airflow_agentrft.datasets.schema import EVALUATION, Row, RowError, Schema, kind_of

ALPACA, QUESTIONS, SHAREGPT = "the Alpaca layout", "a question and answer layout", "the ShareGPT layout"

_OPENINGS = {"instruction": ALPACA, "question": QUESTIONS, "conversations": SHAREGPT, "conversation": SHAREGPT}
_ANSWERS = ("output", "answer", "response", "completion")
#: Columns that a question may depend on, with no usual way of joining them to it.
_BACKGROUND = ("input", "context", "passage", "document", "choices", "options")
_KNOWN = {*_OPENINGS, *_ANSWERS, *_BACKGROUND, "system", "system_prompt", "history", "chosen", "rejected", "tools"}
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_SPEAKERS = _OTHER_ROLES | {"observation": "tool"} | {role: role for role in ("system", "user", "assistant", "tool")}
_TURN_EXTRAS = ("weight", "tool_calls", "tool_call_id")
_ANSWER_BY = "Say which with `columns` of PrepareDatasetOperator"


def from_layout(row: Row, schema: Schema) -> tuple[Row, str] | None:
    """The row as an open-weight model takes it, and its layout's name. None if it is in none of these layouts."""
    if _has_other_speakers(row.get("messages")) and not schema.takes_tables:
        return row | {"messages": _turns(row["messages"], "messages")}, SHAREGPT
    if row.get("prompt") is not None or row.get("messages") is not None:
        return None
    renames = _plain_names(tuple(row))
    if renames is None or (schema.rule == EVALUATION and row.get("query") is not None):
        return None
    # What is left of this copy, once the layout's fields are taken from it, stays in the row as extras.
    rest = {renames.get(name, name): value for name, value in row.items() if value is not None or name not in renames}
    opening = _one_of(rest, tuple(_OPENINGS), "the prompt")
    if opening is None or _needs_no_layout(rest, opening, schema):
        return None
    if _OPENINGS[opening] == SHAREGPT:
        return _from_turns(_turns(rest.pop(opening), opening), rest, schema), SHAREGPT
    converted = _from_question(_question(rest, opening), rest, schema)
    return (converted, _OPENINGS[opening]) if converted else None


def null_layout_field(row: Row) -> str | None:
    """The question or answer that keeps a row from being in a layout, by being null."""
    values = {plain_name(name): value for name, value in row.items()}
    if not _OPENINGS.keys().isdisjoint(values):
        for meaning in (_OPENINGS, _ANSWERS):
            if (names := [name for name in meaning if name in values]) and all(values[name] is None for name in names):
                return names[0]
    return None


@lru_cache(maxsize=64)
def _plain_names(names: tuple[str, ...]) -> dict[str, str] | None:
    """The usual spelling of each name that a layout knows. None if no name opens a layout."""
    known = {name: plain for name in names if (plain := plain_name(name)) in _KNOWN}
    if _OPENINGS.keys().isdisjoint(known.values()):
        return None
    for plain in known.values():
        if len(rivals := [name for name in known if known[name] == plain]) > 1:
            raise RowError(plain, f"could be any of {some(rivals)}. Keep one")
    return known


def _needs_no_layout(row: Row, opening: str, schema: Schema) -> bool:
    if schema.takes_tables:
        # The service takes an agent's prompt from the first column, which may be what the user counts on.
        first = next(iter(row))
        return _OPENINGS[opening] == SHAREGPT or not (first == opening or first.lower().endswith(("id", "index")))
    chosen = row.get("chosen")
    return isinstance(chosen, list) and any(isinstance(turn, dict) and turn.get("role") == "user" for turn in chosen)


def _one_of(row: Row, names: tuple[str, ...], meaning: str) -> str | None:
    found = [name for name in names if name in row]
    if len(found) > 1:
        raise RowError(None, f"{meaning} could be any of {some(found)}. {_ANSWER_BY}")
    return found[0] if found else None


def _question(rest: Row, opening: str) -> str:
    question = _as_text(rest.pop(opening), opening)
    if opening == "instruction" and (given := _as_text(rest.pop("input", ""), "input")).strip():
        question = f"{question}\n\n{given}"
    for name in _BACKGROUND:
        if rest.get(name):
            raise RowError(
                name,
                f"may belong in the prompt with {opening!r}. Build 'prompt' in a `transform`, or map it in `columns`",
            )
    return question


def _from_question(question: str, rest: Row, schema: Schema) -> Row | None:
    if schema.takes_tables:
        return {"prompt": question} | rest
    if "history" in rest:
        opening = [*_history(rest.pop("history")), _say("user", question)]
    else:
        opening = [_say("user", question)] if schema.rule in ("judged", "verifiable") else []
    if schema.rule == "preference":
        if opening:
            return _from_turns(opening, rest, schema)
        return _system(rest) | {"prompt": question} | rest
    name = _one_of(rest, _ANSWERS, "the answer")
    if name is None and schema.rule in ("demonstration", "verifiable"):
        return None
    if schema.rule in ("judged", "verifiable"):
        reward = {"style": "llmj" if schema.rule == "judged" else "rule", "ground_truth": rest.pop(name or "", "")}
        return {"prompt": _with_system(opening, rest), "reward_model": reward} | rest
    answer = None if name is None else _as_text(rest.pop(name), name)
    if opening:
        return _from_turns(opening if answer is None else [*opening, _say("assistant", answer)], rest, schema)
    fields = ("query", "response") if schema.rule == EVALUATION else ("prompt", "completion")
    return _system(rest) | {fields[0]: question} | ({} if answer is None else {fields[1]: answer}) | rest


def _from_turns(turns: list[Row], rest: Row, schema: Schema) -> Row:
    turns = _with_system(turns, rest)
    if tools := parse_if_json(rest.pop("tools", None)):
        rest["tools"] = [_function(tool) for tool in tools] if isinstance(tools, list) else tools
    if schema.rule in ("preference", EVALUATION) and "chosen" in rest:
        answers = {name: turns + _answer(rest.pop(name), name) for name in ("chosen", "rejected") if name in rest}
        if turns[-1]["role"] == "assistant":
            raise RowError(
                "chosen", "could follow the chat's last answer or replace it. End the chat with the question"
            )
        return answers | rest
    if schema.rule not in ("judged", "verifiable"):
        return {"messages": turns} | rest
    if turns[-1]["role"] == "assistant":
        raise RowError(
            None, "the chat's last answer could be the ground truth or part of the prompt. Use a `transform`"
        )
    return {"prompt": turns} | rest


def _has_other_speakers(messages: object) -> bool:
    turns = [turn for turn in messages if isinstance(turn, dict)] if isinstance(messages, list) else []
    # "from" and "value" are ShareGPT's names. Some chats use only its words for the roles.
    return any(("from" in turn and "role" not in turn) or turn.get("role") in ("human", "gpt") for turn in turns)


def _turns(turns: object, field: str) -> list[Row]:
    if not isinstance(turns := parse_if_json(turns), list) or not turns:
        raise RowError(field, 'is not a list of {"from": ..., "value": ...}')
    return [_turn(turn, f"{field}[{index}]") for index, turn in enumerate(turns)]


def _turn(turn: object, at: str) -> Row:
    if not isinstance(turn, dict):
        raise RowError(at, f'is {kind_of(turn)}. Write {{"from": ..., "value": ...}}')
    speaker, content = str(turn.get("from", turn.get("role"))).strip().lower(), turn.get("value", turn.get("content"))
    extras = {name: value for name, value in turn.items() if name in _TURN_EXTRAS and value is not None}
    if speaker == "function_call":
        calls = parse_if_json(content)
        if not isinstance(calls, dict | list):
            raise RowError(at, "is a tool call that is cut off, or is not JSON")
        return _say("assistant", "") | {"tool_calls": list(map(_call, calls if isinstance(calls, list) else [calls]))}
    if speaker not in _SPEAKERS:
        raise RowError(at, f"is from {some([speaker])}, who could be the user or the model. Use 'human' or 'gpt'")
    return _say(_SPEAKERS[speaker], content) | extras


def _call(call: object) -> Any:
    if isinstance(call, dict) and isinstance(call.get("arguments"), dict):
        call = call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return _function(call)


def _function(function: object) -> Any:
    return {"type": "function", "function": function} if isinstance(function, dict) and "name" in function else function


def _answer(answer: object, field: str) -> list[Row]:
    if isinstance(answer, str):
        return [_say("assistant", answer)]
    return _turns(answer, field) if isinstance(answer, list) else [_turn(answer, field)]


def _history(history: object) -> list[Row]:
    pairs = parse_if_json(history) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError("history", "is not a list of [question, answer] pairs")
    return [turn for asked, answer in pairs for turn in (_say("user", asked), _say("assistant", answer))]


def _system(rest: Row) -> Row:
    name = _one_of(rest, ("system", "system_prompt"), "the system prompt")
    return {} if name is None else {"system": rest.pop(name)}


def _with_system(turns: list[Row], rest: Row) -> list[Row]:
    if not (system := _system(rest).get("system")) or turns[0] == _say("system", system):
        return turns
    if turns[0]["role"] == "system":
        raise RowError("system", "differs from the chat's own system message. Keep one")
    return [_say("system", system), *turns]


def _as_text(value: object, field: str) -> str:
    """A whole number has one spelling. 1.10 and true do not."""
    if type(value) is not str and type(value) is not int:
        raise RowError(field, f"is {kind_of(value)}. Write it as text, in double quotes")
    return str(value)


def _say(role: str, content: object) -> Row:
    return {"role": role, "content": content}
