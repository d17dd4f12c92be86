"""Parses a job's curve only when a page asks for it. A run of 1,000 jobs holds 800,000 points, and draws few."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from airflow_agentrft.runtime.xcom_values import MAX_CURVES, JobStatus, Points

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_POINTS = msgspec.json.Decoder(Points)


class _Curves(Mapping[str, Points]):
    def __init__(self, text: msgspec.Raw) -> None:
        self._text = text

    @cached_property
    def _unparsed(self) -> dict[str, msgspec.Raw]:
        """Empty if the curves are damaged as a whole."""
        with suppress(msgspec.MsgspecError):
            if len(curves := _FIELDS.decode(self._text)) <= MAX_CURVES:
                return curves
        return {}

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


def unparsed(key: str, text: str) -> msgspec.Raw:
    """Parsed one task at a time, the JSON's dicts are freed young, and bring on no full garbage collection."""
    return msgspec.Raw(text.encode(errors="surrogatepass"))


def parse(key: str, text: Any) -> Any:
    """The value behind `unparsed`, or any other as it is. Only `read_status` can read what this makes of a status."""
    if not isinstance(text, msgspec.Raw):
        return text
    with suppress(msgspec.MsgspecError, KeyError, UnicodeError):
        if key != JobStatus.key:
            return msgspec.json.decode(text)
        fields = _FIELDS.decode(text)
        if "updated_at" in fields:
            curves = _Curves(fields.pop("curves"))
            return {name: msgspec.json.decode(value) for name, value in fields.items()} | {"curves": curves}
    return json.loads(bytes(text))


def read_status(value: Any) -> JobStatus:
    if not (isinstance(value, dict) and isinstance(curves := value.get("curves"), _Curves)):
        return JobStatus.from_json(value)
    status = JobStatus.from_json(value | {"curves": {}})
    object.__setattr__(status, "curves", curves)  # `replace` would check, and so parse, every point.
    return status
