"""Reads argument values the same way whether they came from Python, Jinja, XCom or the trigger form."""

from __future__ import annotations

import ast
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import Enum
from typing import Any

from airflow_agentrft.errors import InvalidInputError


class Problems(list[str]):
    """Gathers mistakes, so that they are reported together."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except InvalidInputError as error:
            self.extend(error.problems)

    def raise_any(self) -> None:
        if self:
            raise InvalidInputError(dict.fromkeys(self))


def is_empty(value: Any) -> bool:
    """Jinja renders an unset value as the text "None"."""
    return value is None or (isinstance(value, str) and value.strip() in {"", "None"})


def literal(value: Any) -> Any:
    """Undo rendering: text that spells a JSON or Python value becomes that value."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value


def text(name: str, value: Any) -> str | None:
    value = value.value if isinstance(value, Enum) else value
    if is_empty(value):
        return None
    if isinstance(value, Mapping | list | tuple | set):
        raise InvalidInputError(f"{name} must be one piece of text, not {value!r}.")
    return str(value).strip()


def required_text(name: str, value: Any) -> str:
    if not (given := text(name, value)):
        raise InvalidInputError(f"{name} is empty. Give it a value.")
    return given


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    number = literal(value)
    if type(number) is not int or not least <= number <= most:
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise InvalidInputError(f"{name} must be a whole number {span}, not {value!r}.")
    return number


def real_number(name: str, value: Any) -> float:
    number = literal(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not math.isfinite(number):
        raise InvalidInputError(f"{name} must be a number, not {value!r}.")
    return float(number)


def flag(name: str, value: Any, default: bool = False) -> bool:
    if is_empty(value):
        return default
    word = str(value).strip().lower()
    if word not in {"true", "yes", "on", "1", "false", "no", "off", "0"}:
        raise InvalidInputError(f"{name} must be true or false, not {value!r}.")
    return word in {"true", "yes", "on", "1"}


def seconds(name: str, value: Any) -> float | None:
    if is_empty(value):
        return None
    number = value.total_seconds() if isinstance(value, timedelta) else literal(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < math.inf:
        raise InvalidInputError(f"{name} must be a positive number of seconds or a timedelta, not {value!r}.")
    return float(number)


def mapping(name: str, value: Any) -> dict[str, Any]:
    """A new dict, without the entries that were left empty."""
    parsed = {} if is_empty(value) else literal(value)
    if not isinstance(parsed, Mapping):
        raise InvalidInputError(f"{name} must be a dict or a JSON object, not a {type(parsed).__name__}.")
    return {str(key).strip(): entry for key, entry in parsed.items() if not is_empty(entry)}


def names(value: Any) -> list[str]:
    """From a list, or from text with commas."""
    value = literal(value)
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(part).strip() for part in parts if not is_empty(part)]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
