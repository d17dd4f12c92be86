"""Reads the rows that an evaluation was given, and matches its scored rows to them by the prompt."""

from __future__ import annotations

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.asked import Unread, examples_in
from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.intake import ReadOptions
from airflow_agentrft.datasets.manifest import read_manifest
from airflow_agentrft.datasets.read.readers import looks_like_data
from airflow_agentrft.datasets.schema import EVALUATION, Schema
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.results.rows import ScoredRow

Turns = Sequence[dict[str, str]]


def read_dataset(uri: str, s3: Any, *, agent: bool) -> list[ScoredRow]:
    """Each usable row with its id and its cluster, and with no answer yet."""
    listed = storage.list_files(uri, s3)
    files = [file for file in listed if file.uri == uri] or [file for file in listed if looks_like_data(file.uri)]
    reading = ReadOptions(Schema.named("AgentRFT" if agent else EVALUATION))
    rows = [_unanswered(example.chat) for example in examples_in(files, reading, s3, Unread())]
    manifest = read_manifest(uri, s3)
    if manifest and manifest.kind == "clean copy":
        manifest = read_manifest(manifest.given[0], s3)
    identify(rows, split_by=manifest.split_by if manifest else None)
    return rows


def identify(rows: Sequence[ScoredRow], split_by: str | None = None) -> None:
    """Set each row's `id` and `cluster`. An `id` that is already set stands in for the prompt."""
    by_prompt: dict[str, list[ScoredRow]] = defaultdict(list)
    for row in rows:
        by_prompt[_digest([row.id]) if row.id else _digest(_spoken(row.messages))].append(row)
    answered = {(prompt, _truth(row)) for prompt, repeats in by_prompt.items() for row in repeats}
    for prompt, repeats in by_prompt.items():
        # Sorted, so that two jobs number the repeats alike in whatever order they wrote them.
        if len(repeats) > 1:
            repeats.sort(key=lambda row: (_whole(row.messages), _truth(row)))
        sessions = {json.dumps(field_of(row.fields, split_by)) for row in repeats} if split_by else {"null"}
        # A prompt that many sessions share, such as "Hi", is a cluster of its own. Joining them would leave only one.
        if len(sessions) == 1 and sessions != {"null"}:
            cluster = _digest(["session", *sessions])
        else:
            cluster = _start_of_chat(repeats[0].messages, answered) or prompt
        for number, row in enumerate(repeats):
            row.id, row.cluster = f"{prompt}-{number}", cluster


def join(scored: Sequence[ScoredRow], dataset: Sequence[ScoredRow]) -> int:
    """Give each scored row the id, the prompt and the fields of its row in the dataset. Returns how many have none."""
    index, uses, unmatched = _Index(dataset), Counter[str](), []
    for row in scored:
        if (source := index.take(row)) is None:
            unmatched.append(row)
            continue
        # An agent plays each row several times.
        row.id = f"{source.id}.{uses[source.id]}" if uses[source.id] else source.id
        uses[source.id] += 1
        row.cluster, row.messages, row.fields = source.cluster, source.messages, row.fields | source.fields
        if source.ground_truth is not None:
            row.ground_truth = source.ground_truth
    identify(unmatched)
    for row in unmatched:
        while uses[row.id]:
            row.id += "+"
    return len(unmatched)


class _Index:
    """Finds a dataset's row from any of the ways in which AWS writes its prompt."""

    def __init__(self, dataset: Sequence[ScoredRow]) -> None:
        self._rows: dict[tuple[str, str | None], list[ScoredRow]] = defaultdict(list)
        self._taken = Counter[tuple[str, str | None]]()
        last_turns: dict[tuple[str, str | None], list[ScoredRow]] = defaultdict(list)
        for row in dataset:
            labelled = " ".join(f"{turn['role'].title()}: {turn['content']}" for turn in row.messages)
            whole = {_whole(row.messages), _plain(labelled)}
            parts = {_plain(" ".join(_spoken(row.messages))), _plain(row.messages[-1]["content"])} - whole
            for truth in (_truth(row), None):
                for table, texts in ((self._rows, whole), (last_turns, parts)):
                    for text in texts:
                        table[text, truth].append(row)
        self._rows = last_turns | self._rows

    def take(self, row: ScoredRow) -> ScoredRow | None:
        """Pick among the rows with this prompt by their ground truth. Identical rows are matched in order."""
        for text in _readings(row.messages):
            for key in ((text, _truth(row)), (text, None)):
                if found := self._rows.get(key):
                    self._taken[key] += 1
                    return found[(self._taken[key] - 1) % len(found)]
        return None


def _readings(messages: Turns) -> Iterator[str]:
    """The prompt as it stands, without a system turn that AWS added, and without paragraphs that an agent added."""
    yield _whole(messages)
    yield _plain(" ".join(_spoken(messages)))
    text = messages[-1]["content"]
    while text:
        yield _plain(text)
        text = text.rpartition("\n\n")[0]


def _start_of_chat(messages: Turns, answered: set[tuple[str, str]]) -> str | None:
    """The prompt of the earliest row that this one continues. `answered` holds each row's prompt and truth."""
    turns = [turn for turn in messages if turn["role"] != "system"]
    for position, turn in enumerate(turns):
        if position and turn["role"] == "assistant":
            prompt = _digest(_spoken(turns[:position]))
            if (prompt, "") in answered or (prompt, _plain(turn["content"])) in answered:
                return prompt
    return None


def _unanswered(chat: Chat) -> ScoredRow:
    turns, truth = chat.turns, chat.truth
    if len(turns) > 1 and turns[-1].role == "assistant":
        turns, truth = turns[:-1], turns[-1].text if truth is None else truth
    messages = [{"role": turn.role, "content": turn.text} for turn in turns]
    return ScoredRow(messages=messages, answer="", ground_truth=truth, scores={}, fields=chat.fields)


def field_of(fields: Json, path: str) -> Any:
    """`path` is a name, or names joined by dots. None if the row has no such field."""
    if path in fields:
        return fields[path]
    outer, _, inner = path.partition(".")
    return field_of(fields[outer], inner) if isinstance(fields.get(outer), dict) else None


def _plain(text: str) -> str:
    return " ".join(text.split())


def _whole(messages: Turns) -> str:
    return _plain(" ".join(turn["content"] for turn in messages))


def _spoken(messages: Turns) -> list[str]:
    return [turn["content"] for turn in messages if turn["role"] != "system"]


def _truth(row: ScoredRow) -> str:
    truth = row.ground_truth
    return "" if truth is None else _plain(truth if isinstance(truth, str) else json.dumps(truth, ensure_ascii=False))


def _digest(texts: Iterable[str]) -> str:
    return hashlib.blake2b("\0".join(map(_plain, texts)).encode(errors="replace"), digest_size=10).hexdigest()
