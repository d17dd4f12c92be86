"""Computes 64-bit keys for rows and for parts of rows, from one hash of each text.

History stores these keys, so they must not change between releases.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from airflow_agentrft.datasets.chat import Chat, Turn
from airflow_agentrft.datasets.read.parsing import sorted_json
from airflow_agentrft.datasets.rules import marks
from airflow_agentrft.datasets.rules.rows import Example, judge
from airflow_agentrft.datasets.schema import Row, Schema

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

_IDS = ("id", "uuid", "index", "idx", "request_id", "trace_id", "session_id", "conversation_id")
#: `label` is left out of the votes here, since it often holds what a scorer compares with.
_BOOKKEEPING = frozenset({*_IDS, "timestamp", "created", "created_at", "updated_at", *marks.VOTES - {"label"}})
_SYSTEM, _USER, _ASSISTANT, _OTHER = range(1, 5)
_ROLES = {"system": _SYSTEM, "developer": _SYSTEM, "user": _USER, "assistant": _ASSISTANT}
#: A key is a polynomial in this number, modulo 2**64. It is odd, so it has an inverse.
_BASE = 0x2545F4914F6CDD1D
_INVERSE = np.uint64(pow(_BASE, -1, 1 << 64)).astype(np.int64)


def stable_hashes(texts: Iterable[bytes]) -> Integers:
    """The `stable_hash` of each."""
    return np.frombuffer(b"".join(map(xxh3_64_digest, texts)), ">i8").astype(np.int64)


def positions_of(texts: Iterable[bytes]) -> Integers:
    """The hashes that pick splits. They are slower, but another hash would move the rows of earlier releases."""
    return np.frombuffer(b"".join([sha256(text).digest() for text in texts]), ">i8")[::4].astype(np.int64)


def integers(values: Iterable[int]) -> Integers:
    return np.fromiter(values, np.int64)


class Fingerprints:
    """The keys of a batch of rows. All their texts are kept in one array, so that numpy can work on them at once."""

    def __init__(self, examples: Sequence[Example], schema: Schema) -> None:
        self._examples = examples
        self._schema = schema
        row_texts = [example.texts for example in examples]
        texts = _encoded(list(chain.from_iterable(row_texts)))
        self._hashes = hashes = stable_hashes(texts)
        self._counts = integers(map(len, row_texts))
        self._ends = self._counts.cumsum()
        self._starts = self._ends - self._counts
        #: The bytes of each row's texts, with one more between any two.
        self.sizes: Integers = np.add.reduceat(integers(map(len, texts)), self._starts) + self._counts - 1
        turn_ends = [example.turn_ends for example in examples]
        turn_rows = np.repeat(np.arange(len(examples)), integers(map(len, turn_ends)))
        roles = [turn.role for example in examples for turn in example.chat.turns]
        #: A turn's last text has its role, and any other text 0.
        self._roles = np.zeros_like(hashes)
        self._roles[self._starts[turn_rows] + integers(chain.from_iterable(turn_ends)) - 1] = integers(
            map(_ROLES.get, roles, repeat(_OTHER))
        )
        self._rows = np.repeat(np.arange(len(examples)), self._counts)
        self._answers = np.flatnonzero(self._roles == _ASSISTANT)
        #: The row of each assistant's turn.
        self.answer_rows: Integers = self._rows[self._answers]
        marked = hashes * (2 * self._roles + 1)
        self._sums = np.append(0, (marked * np.full_like(hashes, _BASE).cumprod()).cumsum())
        self._shifts = np.full_like(hashes, _INVERSE).cumprod()

    def whole(self) -> Integers:
        """Equal for rows that neither training nor a scorer can tell apart."""
        return self._stretch(self._starts, self._ends) + self._scored(_BOOKKEEPING)

    def earlier_calls(self) -> tuple[Integers, Integers]:
        """For SFT, the `whole` key that a chat had after each of its earlier answers, and its row."""
        ends, rows = self._earlier_answers()
        return self._stretch(self._starts[rows], ends), rows

    def without_system(self, ignored: str) -> tuple[Integers, tuple[Integers, Integers]]:
        """`whole` and `earlier_calls`, as if no row had a system prompt, a list of tools or the field `ignored`."""
        starts = self._starts + integers([bool(example.chat.tools) for example in self._examples])
        spoken = np.append(0, (self._roles > _SYSTEM).cumsum())
        leading = np.flatnonzero((self._roles == _SYSTEM) & (spoken[1:] == spoken[self._starts][self._rows]))
        np.maximum.at(starts, self._rows[leading], leading + 1)
        ends, rows = self._earlier_answers()
        whole = self._stretch(np.minimum(starts, self._ends - 1), self._ends) + self._scored(_BOOKKEEPING | {ignored})
        return whole, (self._stretch(starts[rows], ends), rows)

    def answers(self) -> tuple[Integers, ...]:
        """Each answer, its row, its question, the answer before and the text after. 0 for what is not there."""
        at, rows, hashes = self._answers, self.answer_rows, self._hashes
        previous = np.roll(hashes[at], 1) * (np.diff(rows, prepend=-1) == 0)
        after = hashes.take(at + 1, mode="clip") * (at + 1 < self._ends[rows])
        return hashes[at], rows, hashes[at - 1] * self._follows_a_question(), previous, after

    def exchanges(self) -> tuple[Integers, Integers, Integers]:
        """For SFT, the `whole` key of each question with its answer, if the row has more. Then the row and answer."""
        has_more = (self._counts[self.answer_rows] > 2) & (self._schema.rule == "demonstration")
        at = self._answers[self._follows_a_question() & has_more]
        return self._stretch(at - 1, at + 1), self._rows[at], self._hashes[at]

    def replies(self) -> tuple[Integers, Mask]:
        """A key for each answer's text with the last question before it, and whether another turn follows."""
        places, rows = np.arange(len(self._roles)), self.answer_rows
        asked = np.maximum.accumulate(np.where(self._roles == _USER, places, -1))[self._answers]
        keys = self._hashes[asked] * (asked >= self._starts[rows]) * _BASE + self._hashes[self._answers]
        return keys, self._answers < np.maximum.reduceat(places * (self._roles > 0), self._starts)[rows]

    def _stretch(self, starts: Integers, ends: Integers) -> Integers:
        """Equal for the same texts with the same roles, wherever they stand."""
        keys: Integers = (self._sums[ends] - self._sums[starts]) * self._shifts[starts]
        return keys

    def _earlier_answers(self) -> tuple[Integers, Integers]:
        is_earlier = (np.diff(self.answer_rows, append=-1) == 0) & (self._schema.rule == "demonstration")
        return self._answers[is_earlier] + 1, self.answer_rows[is_earlier]

    def _follows_a_question(self) -> Mask:
        found: Mask = (self._roles[self._answers - 1] == _USER) & (self._answers > self._starts[self.answer_rows])
        return found

    def _scored(self, ignored: frozenset[str]) -> Integers | int:
        if self._schema.rule in ("demonstration", "preference"):
            return 0
        fields = [example.chat.fields and _read_by_a_scorer(example.chat.fields, ignored) for example in self._examples]
        keys = np.zeros(len(fields), np.int64)
        keys[np.fromiter(map(bool, fields), np.bool_)] = stable_hashes(
            _encoded([sorted_json(each) for each in fields if each])
        )
        return keys


def cut_off_keys(chats: list[Chat], schema: Schema) -> Integers:
    """The `replies` of calls that were cut off. An application may trim one, and a window may open with it."""
    examples = [
        judge(Chat({}, {}, [*asked, Turn("assistant", text)]), schema)
        for chat in chats
        if (last := chat.turns[-1]).role == "assistant" and last.text.strip()
        for asked in ([turn for turn in chat.turns if turn.role == "user"][-1:], [])
        for text in {last.text, last.text.strip()}
    ]
    return Fingerprints(examples, schema).replies()[0] if examples else integers([])


def _encoded(texts: list[str]) -> list[bytes]:
    try:
        return list(map(str.encode, texts))
    except UnicodeError:
        return [text.encode("utf-8", "surrogatepass") for text in texts]


def _read_by_a_scorer(fields: Row, ignored: frozenset[str]) -> Row:
    """A scorer gets the whole row, but is taken to ignore ids, times and votes, also inside `extra_info`."""
    kept = {name: value for name, value in fields.items() if name not in ignored and value is not None}
    if isinstance(extra := kept.pop("extra_info", None), dict):
        extra = _read_by_a_scorer(extra, ignored)
    return kept | {"extra_info": extra} if extra else kept
