"""One scored row of an evaluation, and the JSONL file of them that the XCom `rows_uri` names."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import msgspec

from airflow_agentrft.datasets import storage
from airflow_agentrft.errors import InvalidInputError, MissingScoresError
from airflow_agentrft.formats import Json

ROWS_KEY = "rows_uri"
ROWS_FILE = "agentrft-rows.jsonl"

_VERSION = 1
_OURS = frozenset({"messages", "answer", "ground_truth", "scores", "reasons", "agentrft"})


class ScoredRow(msgspec.Struct, kw_only=True, gc=False):
    """One answer of one model."""

    #: Unique in an evaluation, and equal for the same row in another: the prompt's digest and the repeat's number.
    id: str = ""
    #: Equal for rows that are not independent: the turns of a chat, the repeats and rollouts of a prompt.
    cluster: str = ""
    #: The prompt, as `{"role": ..., "content": text}`.
    messages: list[dict[str, str]]
    answer: str
    ground_truth: Any = None
    #: By metric. None, or absent, where the row was not scored.
    scores: dict[str, float | None]
    #: A judge's explanation of each score.
    reasons: dict[str, str] = {}
    #: The dataset row's other fields. A benchmark's row has `subtask`.
    fields: Json = {}
    #: Whether the model's lineage shows that it was trained on this prompt.
    trained_on: bool = False

    def drop_text(self) -> None:
        """The prompts and answers of 100,000 rows can fill a process's memory."""
        self.messages, self.answer, self.ground_truth, self.reasons = [], "", None, {}


def read_rows(uri: str, s3: Any) -> Iterator[ScoredRow]:
    """Stream a rows file from S3 or from disk. `s3` may be None for a file on disk."""
    if (file := storage.find_object(uri, s3)) is None:
        raise MissingScoresError(
            f"The scored rows at {uri} are gone, or this connection may not read them. Allow s3:GetObject there, "
            "or clear the evaluation's task."
        )
    with storage.open_file(file, s3) as stream:
        lines: Any = stream
        for number, line in enumerate(lines if isinstance(lines, BufferedReader) else lines.iter_lines(1 << 20), 1):
            try:
                if line.strip():
                    yield _from_line(msgspec.json.decode(line))
            except (ValueError, KeyError, TypeError, AttributeError, msgspec.MsgspecError) as error:
                raise InvalidInputError(
                    f"Line {number} of {uri} is not a scored row ({error!r}). Pass an evaluation's rows_uri, unedited."
                ) from error


def write_rows(rows: Iterable[ScoredRow], uri: str, s3: Any, kms_key_id: str | None = None) -> None:
    with tempfile.TemporaryDirectory(prefix="agentrft-") as scratch:
        local = Path(scratch, ROWS_FILE)
        with local.open("wb") as file:
            file.writelines(_encoded(_to_line(row)) + b"\n" for row in rows)
        storage.store(local, uri, s3, kms_key_id)


def _encoded(line: Json) -> bytes:
    try:
        return msgspec.json.encode(line)
    except UnicodeEncodeError:  # An answer that was cut off in the middle of an emoji.
        return json.dumps(line, ensure_ascii=False).encode(errors="replace")


def _to_line(row: ScoredRow) -> Json:
    """The dataset's fields stand beside ours. One that has the same name as one of ours goes under `agentrft`."""
    notes: Json = {"version": _VERSION, "id": row.id, "cluster": row.cluster}
    if row.trained_on:
        notes["trained_on"] = True
    if hidden := _OURS.intersection(row.fields):
        notes["fields"] = {name: row.fields[name] for name in sorted(hidden)}
    line = {"messages": row.messages, "answer": row.answer, "ground_truth": row.ground_truth, "scores": row.scores}
    own = {name: value for name, value in row.fields.items() if name not in _OURS}
    return line | ({"reasons": row.reasons} if row.reasons else {}) | own | {"agentrft": notes}


def _from_line(line: Json) -> ScoredRow:
    notes = line.pop("agentrft")
    if notes["version"] > _VERSION:
        raise ValueError(f"it has format {notes['version']}, which needs a newer airflow-agentrft")
    return ScoredRow(
        id=notes["id"],
        cluster=notes["cluster"],
        messages=line.pop("messages"),
        answer=line.pop("answer"),
        ground_truth=line.pop("ground_truth"),
        scores=line.pop("scores"),
        reasons=line.pop("reasons", {}),
        fields=line | notes["fields"] if "fields" in notes else line,
        trained_on=notes.get("trained_on", False),
    )
