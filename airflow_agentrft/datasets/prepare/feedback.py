"""Reads votes, and makes DPO pairs from the good and the bad answers to one prompt."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import cycle, islice
from typing import TypeVar

from airflow_agentrft.datasets.chat import WHOLE_CHATS, Chat
from airflow_agentrft.datasets.intake import ReadOptions, example_of, read_example
from airflow_agentrft.datasets.layouts.logs.callers import author_fields, is_neutral
from airflow_agentrft.datasets.prepare.reshape import value_at
from airflow_agentrft.datasets.read.parsing import sorted_json
from airflow_agentrft.datasets.rules import marks
from airflow_agentrft.datasets.rules.rows import Example
from airflow_agentrft.datasets.schema import Row, Schema

T = TypeVar("T")

NO_VOTE, UP, DOWN, UNCLEAR = range(4)
#: Rows with votes are read as SFT rows.
ANSWERS = Schema.named("SFT")
_BESIDE_A_VOTE = frozenset({*marks.IDS, *marks.VOTES, "comment", "note", "event", "source"})
#: A row that has none of these fields cannot be voted on by another.
NAMED_BY = frozenset({*marks.IDS, "response"})
_IDS = frozenset(marks.IDS)
_PICTURES = ("images", "image")
_WORDS = {
    **dict.fromkeys(("", "none", "null", "nan", "neutral"), NO_VOTE),
    **dict.fromkeys(("true", "1", "+1", "yes", "up", "thumbsup", "good", "like", "positive", "chosen", "👍"), UP),
    **dict.fromkeys(("false", "0", "-1", "no", "down", "thumbsdown", "bad", "dislike", "negative", "rejected"), DOWN),
    "👎": DOWN,
}


def read_vote(value: object) -> int:
    word = "".join(str(value).lower().replace("_", " ").replace("thumbs-", "thumbs").split())
    return _WORDS.get(word.removesuffix(".0"), UNCLEAR)


def lone_vote(pairs_from: str | None, row: Row) -> int:
    """The vote of a row that holds nothing else but ids, times, who voted and a comment. `NO_VOTE` for other rows."""
    for name in _content_fields(tuple(row), pairs_from):
        if row[name]:
            return NO_VOTE
    if not names_of(row):
        return NO_VOTE
    if pairs_from:
        return vote if (vote := read_vote(value_at(row, pairs_from))) != UNCLEAR else NO_VOTE
    return DOWN if marks.answer_doubts(row, "") else UP if marks.is_voted_up(row) else NO_VOTE


def names_of(row: Row) -> list[int]:
    """A key for each id of a row or its reply. Loggers disagree on a field's name, so that counts only for numbers."""
    found = [] if _IDS.isdisjoint(row) else [(name, row[name]) for name in marks.IDS if name in row]
    if type(reply := row.get("response")) is dict and "id" in reply:
        found.append(("response_id", reply["id"]))
    return [hash((name, text) if text.isdecimal() else text) for name, value in found if (text := as_name(value))]


def as_name(value: object) -> str:
    """The session 7 is one session, whether a file gives it as 7, 7.0 or "7"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value).strip()


@lru_cache(maxsize=256)
def _content_fields(names: tuple[str, ...], pairs_from: str | None) -> list[str]:
    beside = {*_BESIDE_A_VOTE, *author_fields(frozenset(names)), pairs_from, (pairs_from or "").partition(".")[0]}
    return [name for name in names if name not in beside and not is_neutral(name)]


def prompt_hash(chat: Chat) -> int:
    """The prompt ends with the last question that was answered. The answer's tool calls are no part of it."""
    roles = [turn.role for turn in chat.turns[: _end(chat)]]
    asked = max((index + 1 for index, role in enumerate(roles) if role == "user"), default=0)
    pictures = [chat.fields.get(name) for name in _PICTURES]
    return hash(sorted_json([chat.tools, pictures, [turn.said for turn in chat.turns[:asked]]]))


def matched(good: list[T], bad: list[T]) -> Iterator[tuple[T, T]]:
    """Uses each answer at least once: 3 good answers and 2 bad ones give 3 pairs, not 6."""
    return islice(zip(cycle(good), cycle(bad)), max(len(good), len(bad)))


def pair(good_line: bytes, bad_line: bytes, writing: ReadOptions) -> Example:
    """From two rows that the intake wrote. Raises `RowError`."""
    good, bad = (read_example(line, ReadOptions(ANSWERS, nova=False)).chat for line in (good_line, bad_line))
    fields = {name: good.fields[name] for name in _PICTURES if name in good.fields}
    turns, rejected = good.turns[: _end(good)], bad.turns[: _end(bad)]
    return example_of(Chat({}, fields, turns, rejected, good.tools, form=WHOLE_CHATS), writing)


def _end(chat: Chat) -> int:
    """A "Thanks!" after the last answer is neither prompt nor answer."""
    return max((index + 1 for index, turn in enumerate(chat.turns) if turn.role == "assistant"), default=0)
