"""Keeps who made a call out of the training file."""

import re
from functools import lru_cache

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.schema import Row, Schema

_WORDS = """
    user username email mail name phone ip addr address host key apikey token secret password auth authorization cookie
    arn identity principal account customer tenant team org organization client caller requester author owner
"""
_PERSONAL = frozenset(_WORDS.split())
#: Emails, ARNs, IPv4 and IPv6 addresses, and the usual openings of keys.
_CALLER = re.compile(r"@|arn:aws|\d+\.\d+\.\d+\.\d+|::|(\w+:){5}|\b(sk|pk)-|\bA[KS]IA|^Bearer |^eyJ")
_LONGEST_LABEL = 100


def without_callers(fields: Row, chat: Chat, schema: Schema) -> Row:
    """The labels among a log's fields, such as a session, a language or a vote. Anything else may name a person."""
    kept = {
        name: value
        for name, value in fields.items()
        if (schema.is_rewarded and name in schema.fields) or (_is_neutral(name) and _is_label(value))
    }
    if len(kept) < len(fields):
        chat.lost.append("the log's other fields, which may say who called")
    return kept


@lru_cache(maxsize=1024)
def _is_neutral(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return _PERSONAL.isdisjoint(words) or words[-1] in ("vote", "feedback", "rating")


def _is_label(value: object) -> bool:
    if type(value) is str:
        return len(value) <= _LONGEST_LABEL and not value.startswith(("{", "[")) and not _CALLER.search(value)
    return isinstance(value, int | float)
