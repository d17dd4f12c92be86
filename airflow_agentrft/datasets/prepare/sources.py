"""Finds the files that a list of files, folders and globs stands for."""

import glob
import math
import re
import time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.prepare.bodies import Bodies, is_body
from airflow_agentrft.datasets.read.readers import looks_like_data
from airflow_agentrft.datasets.storage import AccessError, DataFile, LocationError

_WILDCARD = re.compile(r"[*?[]")
#: As in 2026-01-31, 2026/01/31/23, 20260131 and year=2026/month=01/day=31.
_DATE = re.compile(r"(?<!\d)20\d\d[-/_]?(?:month=)?[01]\d(?:[-/_]?(?:day=)?[0-3]\d(?:[/T_](?:hour=)?[0-2]\d)?)?(?!\d)")


def find_files(
    sources: list[str], s3: Any, warnings: list[str], since: float | None = None, bodies: Bodies | None = None
) -> list[DataFile] | None:
    """Each file once, in the order of their names. None if the days that the sources cover have no files.

    A source that matches nothing is an error, unless it names a date, or `since` is set and another source has files.

    :param since: the age in seconds of the oldest file to take.
    :param bodies: collects the files in which Bedrock stores large requests and replies.
    """
    found: dict[str, DataFile] = {}
    empty = []
    for source in sources:
        if not (files := _in_s3(source, s3) if is_s3_uri(source) else _on_disk(source)):
            empty.append(source)
        files = [file for file in files if file.size]
        if its_bodies := [file for file in files if is_body(file.uri)]:
            files = [file for file in files if not is_body(file.uri)]
            if bodies:
                bodies.add(its_bodies)
        visible = [file for file in files if not _is_hidden(file.uri, source)]
        chosen = [file for file in visible if looks_like_data(file.uri)] or visible
        if skipped := sorted({file.uri for file in files} - {file.uri for file in chosen}):
            warnings.append(f"{source} also holds {some(skipped)}. Such files are not read as data.")
        found |= {_absolute(file.uri): file for file in chosen}
    for source in empty:
        if not _DATE.search(source) and not (since and found):
            raise LocationError(f"There is nothing at {source}. Check the name, and that the data is written by now.")
    if empty:
        warnings.append(f"There are no files at {some(empty)}.")
    oldest = time.time() - since if since else -math.inf
    recent = [found[name] for name in sorted(found) if found[name].modified >= oldest]
    return recent if recent or not (found or empty) else None


def without_dates(source: str) -> str:
    return _DATE.sub("", source)


def on_other_days(folder: str, s3: Any) -> list[str]:
    """The folders whose names differ from this one's only in a date and the digits after it, such as a time."""
    if not (dates := list(_DATE.finditer(folder, len(f"s3://{split_s3_uri(folder)[0]}") if is_s3_uri(folder) else 0))):
        return []
    found, start = [""], 0
    for name in folder.split("/"):
        dated = [
            max(date.start() - start, 0) for date in dates if start < date.end() and date.start() < start + len(name)
        ]
        if dated:
            alike = re.compile(re.escape(name[: dated[0]]) + re.sub(r"\d", r"\\d", re.escape(name[dated[0] :])))
            found = [f"{up}{each}/" for up in found for each in storage.list_folders(up, s3) if alike.fullmatch(each)]
        else:
            found = [f"{up}{name}/" for up in found]
        start += len(name) + 1
    return [other for other in (each.removesuffix("/") for each in found) if other != folder]


def would_read(source: str, uri: str) -> bool:
    """Whether `source` would match a file at `uri`."""
    if is_s3_uri(source) != is_s3_uri(uri):
        return False
    pattern, name = _absolute(source).rstrip("/"), _absolute(uri)
    return name.startswith(f"{pattern}/") or _matches(name.split("/"), pattern.split("/"))


def _in_s3(source: str, s3: Any) -> list[DataFile]:
    """Unlike SageMaker, this does not take `chats` to mean `chats-old/` too."""
    prefix = source if split_s3_uri(source)[1] else f"{source.rstrip('/')}/"
    try:
        listed = storage.list_files(_WILDCARD.split(prefix)[0], s3)
    except AccessError:
        if (file := storage.find_object(source, s3)) is None:
            raise
        return [file]
    # A key may hold the characters of a wildcard, so it is first taken as it is written.
    folder = f"{source.rstrip('/')}/"
    if named := [file for file in listed if file.uri == source or file.uri.startswith(folder)]:
        return named
    pattern = source.rstrip("/").split("/")
    return [file for file in listed if _matches(file.uri.split("/"), pattern)]


def _on_disk(source: str) -> list[DataFile]:
    paths = [source] if Path(source).exists() else glob.glob(source, recursive=True)  # noqa: PTH207
    return [file for path in paths for file in storage.list_files(path, None)]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """`*` stays within one folder and `**` crosses any number. A folder that matches brings all that is in it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _is_hidden(uri: str, source: str) -> bool:
    """Spark's `_temporary/` and Jupyter's `.ipynb_checkpoints/` hold unfinished or old copies of the data."""
    spelt_out = source.split("/")
    return any(
        part.startswith((".", "_")) and not any(name[:1] == part[0] and _is_named(part, name) for name in spelt_out)
        for part in uri.split("/")
    )


def _is_named(part: str, name: str) -> bool:
    return part == name or fnmatchcase(part, name)


def _absolute(uri: str) -> str:
    return uri if is_s3_uri(uri) else Path(uri).resolve().as_posix()
