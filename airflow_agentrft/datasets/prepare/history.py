"""Remembers where earlier preparations put each row, so that a trained row never becomes a test row.

Each preparation adds `history/<its folder>-<digest>.keys` with what was new to it: pairs of 64-bit integers, little
endian. The first is the hash of a row, question, exchange or session. The second is `TRAINED`, `TAUGHT`, or the `mark`
of a held-out split.
"""

import re
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.asked import Unread, examples_in
from airflow_agentrft.datasets.fingerprints import Fingerprints, Integers, integers
from airflow_agentrft.datasets.intake import ReadOptions, read_example
from airflow_agentrft.datasets.keys import prompt_key, stable_hash
from airflow_agentrft.datasets.layouts.serialized import with_chat_parsed
from airflow_agentrft.datasets.manifest import read_manifest
from airflow_agentrft.datasets.prepare.table import Entries, Table
from airflow_agentrft.datasets.read.parsing import encode_row
from airflow_agentrft.datasets.rules.rows import Example
from airflow_agentrft.datasets.schema import EVALUATION, RowError, Schema
from airflow_agentrft.datasets.storage import DataFile, LocationError

FOLDER = "history"
TRAINED = 0
#: Marks a chat that was in `train`, whatever its system prompt. Unlike `TRAINED`, it moves no related rows there.
TAUGHT = 1
_STORED = np.dtype("<i8")
_ENTRY_BYTES = 2 * _STORED.itemsize
_BATCH = 1 << 14
_ROWS = 256
_KEYS = re.compile(rf"{FOLDER}/(\w{{32}})-\w+\.keys")
_TRAIN = re.compile(r"(\w{32})/train\.jsonl")


def mark(split: str, shares: dict[str, float]) -> int:
    """A held-out row stays in its split only while the shares stay the same."""
    return TRAINED if split == "train" else stable_hash(repr((split, sorted(shares.items()))).encode())


class History:
    def __init__(self, folder: Path) -> None:
        self.table = Table(folder / "history", 2)
        self._folder = folder
        self._new = folder / ".new.keys"
        self._new.touch()
        self._recovered: dict[str, Path] = {}

    def load(self, destinations: list[str], s3: Any, *, holds_out: bool) -> None:
        """:param holds_out: whether there is a test split. If so, train files without keys, as 0.2 wrote, are read."""
        files = [
            (file.uri.removeprefix(root.removeprefix("./")), file)
            for root in (f"{each}/" if "://" in each else f"{Path(each)}/" for each in destinations)
            for file in storage.list_files(root, s3)
        ]
        stored = {file: match[1] for name, file in files if (match := _KEYS.fullmatch(name))}
        with storage.open_each(list(stored), s3) as opened:
            for file, stream in opened:
                if file.size % _ENTRY_BYTES:
                    raise LocationError(f"{file.uri} is damaged. Delete it, and the next run rebuilds it.")
                rest = b""
                while block := stream.read(_BATCH * _ENTRY_BYTES):
                    block = rest + block
                    whole = len(block) - len(block) % _ENTRY_BYTES
                    self.table.add(np.frombuffer(block[:whole], _STORED).astype(np.int64).reshape(-1, 2))
                    rest = block[whole:]
        covered = set(stored.values())
        for name, file in files:
            if holds_out and (match := _TRAIN.fullmatch(name)) and match[1] not in covered:
                self._recover(match[1], file, s3)

    def add(self, entries: Entries) -> None:
        _append(self._new, entries)

    def files(self, name: str) -> dict[str, Path]:
        """What to store, by the folder that it describes. `name` is this preparation's."""
        return self._recovered | ({name: self._new} if self._new.stat().st_size else {})

    def _recover(self, name: str, train: DataFile, s3: Any) -> None:
        # Without a manifest the folder was never finished, so no job has read it.
        if (manifest := read_manifest(train.uri, s3)) is None or manifest.technique == EVALUATION:
            return
        schema = Schema.named(manifest.technique)
        examples = examples_in([train], ReadOptions(schema, convert=True), s3, Unread())
        path = self._recovered[name] = self._folder / f".{name}.keys"
        path.touch()
        while batch := list(islice(examples, _ROWS)):
            keys = _trained_keys(batch, schema)
            entries = np.column_stack([keys, np.full_like(keys, TRAINED)])
            self.table.add(entries)
            _append(path, entries)


def _trained_keys(examples: list[Example], schema: Schema) -> Integers:
    asked = [example.questions for example in examples]
    asked += filter(None, [_questions_inside(questions) for questions in asked])
    prints = Fingerprints(examples, schema)
    return np.concatenate([integers(prompt_key(each, schema) for each in asked), prints.whole(), prints.exchanges()[0]])


def _questions_inside(questions: list[str]) -> list[str]:
    """Release 0.2 took a chat in JSON text for one question, and may have written it as a user's message."""
    if len(questions) != 1 or not questions[0].startswith(("[", "{")):
        return []
    if type(messages := with_chat_parsed({"prompt": questions[0]}, "prompt")["prompt"]) is not list:
        return []
    try:
        return read_example(encode_row({"prompt": messages}, True), ReadOptions(Schema.named(EVALUATION))).questions
    except RowError:
        return []


def _append(path: Path, entries: Entries) -> None:
    with path.open("ab") as file:
        file.write(entries.astype(_STORED).tobytes())
