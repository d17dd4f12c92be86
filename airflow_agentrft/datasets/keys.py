"""Tells when two rows ask the same. Earlier splits depend on these keys, so they must not change."""

import re
import struct
import unicodedata

from xxhash import xxh3_64_digest

from airflow_agentrft.datasets.schema import Schema

_integer = struct.Struct(">q").unpack
_LOWER_CASE = bytes(range(256)).lower()
_SPACES = b" \t\r\n"
#: Not operators or brackets: "2 * 3" and "2 / 3" are different questions.
_PUNCTUATION = b".,!?;:'\"`~"
_DECORATION = re.compile(
    "[\u0300-\u036f"  # Accents.
    "\xa1\xab\xbb\xbf\u02bc\u060c\u061f\u0964\u200b-\u200f\u2018-\u201f\u3001\u3002\u300c-\u300f\u301c"  # Punctuation.
    "\u2600-\u27bf\ufe0f\ufeff\U0001f300-\U0001faff]"  # Emoji.
)
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015"
_GREETING_WORDS = (
    "hi, hello, hey, hi there, hello there, hey there, good morning, good afternoon, good evening, hola, buenas, "
    "buenos días, buenas tardes, buenas noches, bonjour, bonsoir, salut, hallo, guten tag, guten morgen, guten abend, "
    "ciao, salve, buongiorno, buonasera, olá, oi, bom dia, boa tarde, boa noite, hoi, hej, hei, cześć, dzień dobry, "
    "ahoj, dobrý den, merhaba, halo, xin chào, привет, здравствуйте, добрый день, привіт, مرحبا, السلام عليكم, שלום, "
    "नमस्ते, สวัสดี, 你好, 您好, こんにちは, こんばんは, おはよう, おはようございます, 안녕, 안녕하세요"
)


def stable_hash(data: bytes) -> int:
    """64 bits, signed. Unlike `hash`, it is the same in every process."""
    key: int = _integer(xxh3_64_digest(data))[0]
    return key


def bare(text: str) -> bytes:
    """Without case, white space, or the choice between two encodings of one letter."""
    if text.isascii():
        return text.encode().translate(_LOWER_CASE, _SPACES)
    return unicodedata.normalize("NFKC", text).lower().encode("utf-8", "replace").translate(None, _SPACES)


def loose(question: bytes) -> bytes:
    """A bare question without punctuation, accents and emoji, unless it has nothing else."""
    plain = question
    if not question.isascii():
        text = _DECORATION.sub("", unicodedata.normalize("NFD", question.decode()))
        for dash in _DASHES:
            text = text.replace(dash, "-")
        plain = text.encode()
    return plain.translate(None, _PUNCTUATION) or question


_GREETINGS = frozenset(loose(bare(words)) for words in _GREETING_WORDS.split(","))
_LONGEST_GREETING = 80


def opening(questions: list[str], schema: Schema) -> tuple[bytes, int]:
    """The bare question that decides a row's split, and how many of the user's messages go up to its end.

    A chat that is learned from holds every shorter version of itself, so its first question decides. A greeting does
    not count, or one split would get most chats. Nor does the system prompt, which is often reworded.
    """
    if len(questions) > 1 and schema.rule not in ("judged", "verifiable"):
        for number, question in enumerate(questions, start=1):
            if len(key := bare(question)) > _LONGEST_GREETING or loose(key) not in _GREETINGS:
                return key, number
        return bare(questions[0]), len(questions)
    return bare("".join(questions)), len(questions)


def prompt_key(questions: list[str], schema: Schema) -> int:
    """Equal for rows that belong in one split."""
    return stable_hash(loose(opening(questions, schema)[0]))


def asked_key(questions: list[str]) -> int:
    """Equal for prompts in which the user says the same things, however they are spelled."""
    said = [loose(bare(question)) for question in questions]
    return stable_hash(b"\0".join([words for words in said if words not in _GREETINGS] or said))


def asked_keys(questions: list[str], schema: Schema) -> list[int]:
    """The `asked_key` of every prompt that a row teaches. For SFT, a chat teaches an answer to each of its turns."""
    first = 1 if schema.rule == "demonstration" else len(questions)
    return [asked_key(questions[:end]) for end in range(first, len(questions) + 1)]
