"""Keeps Airflow from rendering code or a prompt that was given in place of an ARN, so that the task can say so."""

from __future__ import annotations

import inspect
import re
from typing import Any

from airflow.sdk import literal

_STATEMENT, _EXPRESSION = re.compile(r"\{%.*?%\}|\{#.*?#\}", re.DOTALL), re.compile(r"\{\{.*?\}\}", re.DOTALL)


def unless_misplaced(value: Any) -> Any:
    """Airflow would call a function, and fill in a judge's `{{ }}`. Both fail with errors that explain nothing."""
    return literal(value) if _is_users_function(value) or _is_prose(value) else value


def _is_users_function(value: Any) -> bool:
    if not callable(value):
        return False
    try:
        # A function with these two arguments is Airflow's own way to compute a template field.
        inspect.signature(value).bind(context=None, jinja_env=None)
    except (TypeError, ValueError):
        return True
    return False


def _is_prose(value: Any) -> bool:
    """A template that gives a name or an ARN has no spaces outside its tags."""
    parts = _STATEMENT.split(value) if isinstance(value, str) else ()
    return any(len(_EXPRESSION.sub("x", part).split()) > 1 for part in parts)
