"""Joins Bedrock's records with their bodies of over 100 KB, which it keeps in files of their own."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.layouts.logs import bedrock
from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.cells import Batch
from airflow_agentrft.datasets.read.text import Quirks, UnreadableError, unpacked
from airflow_agentrft.datasets.storage import DataFile

_BODY = re.compile(r"/data/[^/]+_(input|output)(_\d+)?\.json(\.gz)?$")
_REQUEST_ID = re.compile(r"/data/[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}_")


def is_body(uri: str) -> bool:
    """A copy of the logs may lack Bedrock's own folders."""
    return bool(_BODY.search(uri) and ("BedrockModelInvocationLogs" in uri or _REQUEST_ID.search(uri)))


class Bodies:
    """Looks among the sources, and in `data/` beside the log. A record's own URI gives only the file's name."""

    def __init__(self, s3: Any) -> None:
        self._s3 = s3
        self._listed: dict[str, DataFile] = {}

    def add(self, files: Iterable[DataFile]) -> None:
        self._listed |= {_name(file.uri): file for file in files}

    def joined(self, log: str, batches: Iterator[Batch]) -> Iterator[Batch]:
        """A batch ends after each record that has grown, so that it stays small."""
        for numbers, lines in batches:
            start = 0
            for end, line in enumerate(lines if b"ModelInvocationLog" in b"".join(lines[:3]) else (), start=1):
                if b"BodyS3Path" in line:
                    yield (
                        numbers[start:end],
                        [*lines[start : end - 1], bedrock.with_bodies(line, partial(self._read, log))],
                    )
                    start = end
            yield numbers[start:], lines[start:]

    def _read(self, log: str, uri: str) -> bytes | None:
        if not _BODY.search(uri):
            return None
        folder, slash, _ = log.rpartition("/")
        beside = f"{folder}{slash}data/{uri.rpartition('/')[2]}"
        if (file := self._listed.get(_name(uri)) or storage.find_object(beside, self._s3)) is None:
            return None
        with storage.open_file(file, self._s3) as stream:
            try:
                body = unpacked(stream, Quirks()).read(limits.MAX_ROW_BYTES + 1)
            except UnreadableError:
                return None
        return body if len(body) <= limits.MAX_ROW_BYTES else None


def _name(uri: str) -> str:
    return uri.rpartition("/")[2].removesuffix(".gz")
