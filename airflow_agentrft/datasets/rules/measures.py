"""How long a row is, and which prompt it has."""

import unicodedata

from airflow_agentrft.datasets.rules.rows import Example
from airflow_agentrft.datasets.schema import Schema

#: A rule of thumb. Counting bytes, not characters, keeps it near the mark for scripts that take more tokens.
BYTES_PER_TOKEN = 4

_SPACES = b" \t\r\n"
_GREETINGS = frozenset(b"hi hello hey hithere hellothere heythere goodmorning goodafternoon goodevening".split())


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "replace"))


def sequence_tokens(size: int, characters: int, spare: int) -> int:
    """About how long the model's sequence is, for texts of `size` bytes. The chat template adds its own tokens."""
    return -(-(size - size * spare // characters if spare else size) // BYTES_PER_TOKEN)


def prompt_key(example: Example, schema: Schema) -> bytes:
    """Equal for rows that must not be split apart. Prepared splits follow from it, so it must never change.

    A chat that is learned from holds every shorter version of itself, so only its first question counts. The system
    prompt does not: it is reworded, or holds the date, while the question stays the same.
    """
    questions = example.questions
    if len(questions) == 1:
        return _bare(questions[0])
    if schema.rule in ("judged", "verifiable"):
        return _bare("".join(questions))
    # So many chats open with a greeting that one split would get most of them.
    for question in questions:
        if (key := _bare(question)).rstrip(b"!.,?") not in _GREETINGS:
            return key
    return _bare("".join(questions[:1]))


def _bare(text: str) -> bytes:
    """Without case, white space, or the choice between two encodings of one letter."""
    if text.isascii():
        return text.lower().encode().translate(None, _SPACES)
    return unicodedata.normalize("NFKC", text).lower().encode("utf-8", "replace").translate(None, _SPACES)
