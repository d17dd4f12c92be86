"""Parses a job's curve only when a page asks for it. A run of 1,000 jobs holds 800,000 points, and draws few."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from airflow_agentrft.runtime.xcom_values import MAX_CURVES, JobStatus, Points

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_POINTS = msgspec.json.Decoder(Points)


class _Curves(Mapping[str, Points]):
    def __init__(self, unparsed: dict[str, msgspec.Raw]) -> None:
        self._unparsed = unparsed

    def __getitem__(self, name: str) -> Points:
        """Empty if the curve is damaged. The task's own tab says how."""
        try:
            return _POINTS.decode(self._unparsed[name])
        except msgspec.MsgspecError:
            return []

    def __iter__(self) -> Iterator[str]:
        return iter(self._unparsed)

    def __len__(self) -> int:
        return len(self._unparsed)


def parse(key: str, text: str) -> Any:
    """An XCom's value. Only `read_status` can read what this makes of a job's status."""
    with suppress(msgspec.MsgspecError, KeyError, UnicodeError):
        if key != JobStatus.key:
            return msgspec.json.decode(text)
        fields = _FIELDS.decode(text)
        if "updated_at" in fields and len(curves := _FIELDS.decode(fields.pop("curves"))) <= MAX_CURVES:
            return {name: msgspec.json.decode(value) for name, value in fields.items()} | {"curves": _Curves(curves)}
    return json.loads(text)


def read_status(value: Any) -> JobStatus:
    if not (isinstance(value, dict) and isinstance(curves := value.get("curves"), _Curves)):
        return JobStatus.from_json(value)
    status = JobStatus.from_json(value | {"curves": {}})
    object.__setattr__(status, "curves", curves)  # `replace` would check, and so parse, every point.
    return status
