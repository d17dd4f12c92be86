"""Keeps the caller's identity out of the training file."""

import re
from functools import lru_cache

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.schema import Row, Schema

_WORDS = """
    user username email mail name phone ip addr address host key apikey token secret password auth authorization cookie
    arn identity principal account customer tenant team org organization client caller requester author owner
"""
_PERSONAL = frozenset(_WORDS.split())
#: Personal data can hide under any name, so a field is kept only if its name ends in one of these.
_LABEL_WORDS = """
    vote feedback rating label score up correct tag language lang locale model version variant temperature tokens
    topic category intent task domain product feature channel difficulty type kind split status reason
    timestamp time date at ts created latency ms session conversation thread chat trace turn index
"""
_LABELS = frozenset(_LABEL_WORDS.split())
_IDS_OF = ("session", "conversation", "thread", "chat", "trace", "span", "request", "message", "run", "task", "model")
#: Beside a whole chat, only these are sure to say who wrote it. Its other fields are a dataset's own columns.
_AUTHOR = re.compile(r"(?i)(user|client|customer)?_?((e_?mail|ip)(_?address)?|api_?key)|(end_?)?user(_?id|_?name)?")
_LOST = "the log's other fields, which may say who called"
#: Emails, ARNs, IPv4 and IPv6 addresses, and the usual openings of keys.
_CALLER = re.compile(r"@|arn:aws|\d+\.\d+\.\d+\.\d+|::|(\w+:){5}|\b(sk|pk)-|\bA[KS]IA|^Bearer |^eyJ")
_LONGEST_LABEL = 100


def without_callers(fields: Row, chat: Chat, schema: Schema) -> Row:
    """The labels among a log's fields, such as a session, a language or a vote. Anything else may name a person."""
    kept = {
        name: value
        for name, value in fields.items()
        if (schema.is_rewarded and name in schema.fields) or (is_neutral(name) and _is_label(value))
    }
    if len(kept) < len(fields):
        chat.lost.append(_LOST)
    return kept


def author_fields(names: frozenset[str]) -> list[str]:
    return list(filter(_AUTHOR.fullmatch, names))


def drop_author(chat: Chat, names: list[str]) -> None:
    """Takes the `author_fields` from a chat that would otherwise be written as it was saved."""
    if [name for name in names if chat.fields.pop(name, None) is not None]:
        chat.layout = chat.layout or "a log of whole chats"
        chat.lost.append(_LOST)


@lru_cache(maxsize=1024)
def is_neutral(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if not words or not _PERSONAL.isdisjoint(words):
        return bool(words) and words[-1] in ("vote", "feedback", "rating")
    if words[-1] in ("id", "uuid"):
        return len(words) == 1 or words[-2] in _IDS_OF
    return words[-1] in _LABELS


def _is_label(value: object) -> bool:
    if type(value) is str:
        return len(value) <= _LONGEST_LABEL and not value.startswith(("{", "[")) and not _CALLER.search(value)
    return isinstance(value, int | float)
