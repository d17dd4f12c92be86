"""Reads the layouts of public datasets: Alpaca, questions with answers, ShareGPT, and OpenAI's preference files."""

from functools import lru_cache
from typing import Any

from airflow_agentrft.datasets import chat as forms
from airflow_agentrft.datasets.chat import Chat, Turn
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.layouts.fields import as_text, one_of, required, take_truth
from airflow_agentrft.datasets.layouts.messages import SHAREGPT, read_turns, read_words, with_system
from airflow_agentrft.datasets.layouts.sagemaker import AFTER_AN_ANSWER, join_pair
from airflow_agentrft.datasets.layouts.tools import take_tools
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.read.spelling import plain_name
from airflow_agentrft.datasets.schema import EVALUATION, NULL, Row, RowError, Schema

ALPACA, QUESTIONS, PREFERENCES = "the Alpaca layout", "a question and answer layout", "OpenAI's preference layout"

_OPENINGS = {"instruction": ALPACA, "question": QUESTIONS, "conversations": SHAREGPT, "conversation": SHAREGPT}
_ANSWERS = ("output", "answer", "response", "completion")
#: Columns that a question may depend on, with no usual way of joining them to it.
_BACKGROUND = ("input", "context", "passage", "document", "choices", "options")
_KNOWN = {*_OPENINGS, *_ANSWERS, *_BACKGROUND, "system", "system_prompt", "history", "chosen", "rejected", "tools"}


def has_fields(names: frozenset[str]) -> bool:
    return not _OPENINGS.keys().isdisjoint(map(plain_name, names))


def read(row: Row, schema: Schema) -> Chat | None:
    if row.get("prompt") is not None or row.get("messages") is not None:
        return None
    if schema.rule == EVALUATION and row.get("query") is not None:
        return None
    renames, openings = _plain_names(tuple(row))
    # What is left of this copy, once the layout's fields are taken from it, are the row's other fields.
    rest = {renames.get(name, name): value for name, value in row.items() if value is not None or name not in renames}
    opening = openings[0] if len(openings) == 1 and openings[0] in rest else one_of(rest, openings, "the prompt")
    if opening is None:
        raise RowError(openings[0], NULL)
    if (schema.takes_tables or "chosen" in rest) and _needs_no_layout(rest, opening, schema):
        return None
    chat = Chat(row, rest, layout=_OPENINGS[opening])
    if chat.layout == SHAREGPT:
        chat.turns = read_turns(parse_if_json(rest.pop(opening)), opening, chat)
    else:
        chat.turns, chat.form = [Turn("user", _question(rest, opening), opening)], forms.TEXT
        if schema.takes_tables:
            return chat
        if "history" in rest:
            chat.turns, chat.form = _history(rest.pop("history")) + chat.turns, forms.MESSAGES
    if not _take_answers(chat, schema):
        if nulls := [name for name in row if renames.get(name) in _ANSWERS]:
            raise RowError(nulls[0], NULL)
        return None
    if rest:
        _take_system(chat)
        take_tools(rest, chat)
    return chat


def read_preferences(row: Row, schema: Schema) -> Chat | None:
    if schema.rule not in ("preference", EVALUATION) or row.get("chosen") is not None:
        return None
    chat = Chat(row, row.copy(), form=forms.WHOLE_CHATS, layout=PREFERENCES)
    names = ("input", "preferred_output", "non_preferred_output")
    request, chosen, rejected = (parse_if_json(required(row, name, schema.name)) for name in names)
    for name in names:
        del chat.fields[name]
    request = dict(request) if type(request) is dict else {"messages": request}
    prompt = read_words(request.pop("messages", None), "input.messages", "user", chat)
    join_pair(chat, prompt, _answer(chosen, names[1], chat), _answer(rejected, names[2], chat))
    take_tools(request, chat)
    chat.fields |= request
    return chat


@lru_cache(maxsize=64)
def _plain_names(names: tuple[str, ...]) -> tuple[dict[str, str], tuple[str, ...]]:
    """The usual spelling of each name that these layouts know, and those of them that hold the prompt."""
    known = {name: plain for name in names if (plain := plain_name(name)) in _KNOWN}
    for plain in known.values():
        if len(rivals := [name for name in known if known[name] == plain]) > 1:
            raise RowError(plain, f"could be any of {some(rivals)}. Keep one")
    return known, tuple(name for name in _OPENINGS if name in known.values())


def _needs_no_layout(row: Row, opening: str, schema: Schema) -> bool:
    if schema.takes_tables:
        # The service takes an agent's prompt from the first column, which may be what the user counts on.
        first = next(iter(row))
        return _OPENINGS[opening] == SHAREGPT or not (first == opening or first.lower().endswith(("id", "index")))
    chosen = row.get("chosen")
    return type(chosen) is list and any(type(turn) is dict and turn.get("role") == "user" for turn in chosen)


def _question(rest: Row, opening: str) -> str:
    question = _as_text(rest.pop(opening), opening)
    if opening == "instruction" and (given := _as_text(rest.pop("input", ""), "input")).strip():
        question = f"{question}\n\n{given}"
    for name in rest:
        if name in _BACKGROUND and rest[name]:
            advice = "Build 'prompt' in a `transform`, or map it in `columns`"
            raise RowError(name, f"may belong in the prompt with {opening!r}. {advice}")
    return question


def _take_answers(chat: Chat, schema: Schema) -> bool:
    """False if the row lacks an answer that the technique needs."""
    rest, is_chat = chat.fields, chat.layout == SHAREGPT
    if schema.rule == "preference" or (schema.rule == EVALUATION and "chosen" in rest):
        if chat.turns[-1].role == "assistant" and "chosen" in rest:
            raise RowError("chosen", AFTER_AN_ANSWER)
        chosen, rejected = (required(rest, name, schema.name) for name in ("chosen", "rejected"))
        del rest["chosen"], rest["rejected"]
        join_pair(chat, chat.turns, _answer(chosen, "chosen", chat), _answer(rejected, "rejected", chat))
        if chat.form != forms.TEXT or type(chosen) is not str or type(rejected) is not str:
            chat.form = forms.WHOLE_CHATS
        return True
    name = None if is_chat and chat.turns[-1].role == "assistant" else one_of(rest, _ANSWERS, "the answer")
    if name is None and not is_chat and schema.rule in ("demonstration", "verifiable"):
        return False
    if schema.is_rewarded:
        chat.form = forms.LISTS
        if (truth := take_truth(rest)) is None and (name or not is_chat):
            truth = rest.pop(name) if name else ""
        chat.truth = truth
    elif schema.rule == EVALUATION and chat.form == forms.TEXT:
        chat.form, chat.truth = forms.QUERY, name and _as_text(rest.pop(name), name)
    elif name:
        chat.turns.append(Turn("assistant", _as_text(rest.pop(name), name), name))
    return True


def _answer(answer: Any, field: str, chat: Chat) -> list[Turn]:
    return read_words([answer] if type(answer) is dict else answer, field, "assistant", chat)


def _history(history: object) -> list[Turn]:
    pairs = parse_if_json(history) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError("history", "is not a list of [question, answer] pairs")
    said = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
    return [Turn(role, _as_text(text, "history"), "history") for pair in said for role, text in pair]


def _take_system(chat: Chat) -> None:
    if (name := one_of(chat.fields, ("system", "system_prompt"), "the system prompt")) is None:
        return
    system = chat.fields.pop(name)
    if system and chat.turns[0].role == "system" and chat.turns[0].text != system:
        raise RowError("system", "differs from the chat's own system message. Keep one")
    chat.turns = with_system(chat.turns, system, chat)
    chat.rejected = chat.rejected and with_system(chat.rejected, system, chat)


def _as_text(value: object, field: str) -> str:
    """A whole number has one spelling. 1.10 and true do not."""
    return str(value) if type(value) is int else as_text(value, field)
