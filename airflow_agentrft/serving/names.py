"""The names of a deployment's resources. SageMaker's creates take no idempotency token, so names are derived."""

from __future__ import annotations

import re
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.rendered import digest, text

MAX_NAME_LENGTH = 63
_DIGEST_LENGTH = 12
#: Leaves room for the longest ending: an import job's digest and number.
_MAX_STEM_LENGTH = 45
_ENDPOINT_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?")
_ADAPTER_NAME = re.compile(r"[\w .:/=+@-]{1,128}")
_BEDROCK_NAME = re.compile(r"[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*")


def endpoint_name(value: Any) -> str:
    return _checked("endpoint_name", value, _ENDPOINT_NAME, "hyphens")


def bedrock_name(value: Any) -> str:
    return _checked("name", value, _BEDROCK_NAME, "single hyphens")


def adapter_name(value: Any) -> str:
    """An empty name is refused, since no name means the whole endpoint."""
    name = text("adapter_name", value) or ""
    if not _ADAPTER_NAME.fullmatch(name):
        raise InvalidInputError(
            f"adapter_name must be 1 to 128 letters, digits, spaces or _ . : / = + @ -, not {value!r}."
        )
    return name


def _checked(argument: str, value: Any, pattern: re.Pattern[str], hyphens: str) -> str:
    name = text(argument, value) or ""
    if len(name) > MAX_NAME_LENGTH or not pattern.fullmatch(name):
        raise InvalidInputError(
            f"{argument} must be up to {MAX_NAME_LENGTH} letters and digits, with {hyphens} between them, "
            f"not {value!r}."
        )
    return name


def stem(name: str) -> str:
    """How the names of a deployment's resources start. SageMaker ignores case in an endpoint's name."""
    name = name.lower()
    return name if len(name) <= _MAX_STEM_LENGTH else f"{name[: _MAX_STEM_LENGTH - 9].rstrip('-')}-{digest(name)[:8]}"


def derived(name: str, content: Any) -> str:
    """The same content gets the same name, so a repeated create finds the resource instead of making another."""
    return f"{stem(name)}-{digest(content)[:_DIGEST_LENGTH]}"


def is_derived(name: str, candidate: str) -> bool:
    return bool(re.fullmatch(rf"{stem(name)}-[0-9a-f]{{{_DIGEST_LENGTH}}}", candidate))


def component(name: str) -> str:
    """The inference component that callers name, whichever package it holds."""
    return f"{stem(name)}-model"


def adapter(name: str, adapter_name: str) -> str:
    """The component that one customer calls: `support-adapter-acme`. A name that does not fit gets a digest."""
    plain = f"{stem(name)}-adapter-{adapter_name}"
    if len(plain) <= MAX_NAME_LENGTH and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", adapter_name):
        return plain
    readable = re.sub(r"[^a-z0-9]+", "-", plain.lower())[: MAX_NAME_LENGTH - 10].rstrip("-")
    # No plain name has two hyphens in a row.
    return f"{readable}--{digest([name.lower(), adapter_name])[:8]}"


def trial(name: str, adapter_name: str | None = None) -> str:
    """Where a model is tested before callers get it. The name is fixed, so a later run finds one that was left."""
    return f"{stem(name)}-trial-{digest([name.lower(), adapter_name])[:10]}"


def base_component(name: str, base_model: str) -> str:
    return f"{stem(name)}-base-{digest(base_model)[:8]}"
