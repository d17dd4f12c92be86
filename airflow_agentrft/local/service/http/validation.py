"""Checks a request against botocore's model of the service.

botocore's own validator leaves patterns, enums and upper limits to the server, so this one covers them too.
"""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import botocore.session
import regex

from airflow_agentrft.local.service.errors import ApiError, invalid

_NUMBER = (int, float)
_TYPES: dict[str, tuple[type, ...]] = {
    "structure": (dict,),
    "map": (dict,),
    "list": (list,),
    "string": (str,),
    "blob": (bytes,),
    "boolean": (bool,),
    "integer": (int,),
    "long": (int,),
    "float": _NUMBER,
    "double": _NUMBER,
    "timestamp": _NUMBER,
}


def service_model(service: str) -> Any:
    return _load(service, os.environ.get("AWS_DATA_PATH"))


def job_categories() -> list[str]:
    """The Job API's categories, as far as the installed botocore knows them."""
    return list(service_model("sagemaker").shape_for("JobCategory").enum)


def validate_as(shape_name: str, value: object, path: str) -> None:
    """Hold part of a job's document to the rules of the like-named part of the SageMaker API."""
    check(service_model("sagemaker").shape_for(shape_name), value, path)


def check(shape: Any, value: object, path: str = "") -> None:
    if problems := list(_problems(shape, value, path)):
        count = f"{len(problems)} validation error{'s' if len(problems) > 1 else ''}"
        raise invalid(f"{count} detected: {'; '.join(problems)}")


@cache
def _load(service: str, _data_path: str | None) -> Any:
    """botocore also reads models from `AWS_DATA_PATH`, so that is part of the cache's key."""
    return botocore.session.get_session().get_service_model(service)


@cache
def _pattern(source: str) -> Any:
    # Java spells the characters above U+FFFF as pairs.
    source = source.replace(r"\uD800\uDC00-\uDBFF\uDFFF", r"\U00010000-\U0010FFFF")
    # A few patterns put a count after the end anchor, which only Java accepts.
    return regex.compile(regex.sub(r"\$\{\d+,\d+\}$", "", source), regex.DOTALL)


def _problems(shape: Any, value: Any, path: str) -> Iterator[str]:
    if type(value) not in _TYPES[shape.type_name]:
        raise ApiError("SerializationException", f"'{path or 'The request'}' must be of type {shape.type_name}.")
    for rule in _broken_rules(shape.metadata, value):
        yield f"Value {repr(value)[:200]} at '{path}' failed to satisfy constraint: Member must {rule}"
    if shape.type_name == "structure":
        prefix = f"{path}." if path else ""
        for name in shape.required_members:
            if name not in value:
                yield f"Value null at '{prefix}{name}' failed to satisfy constraint: Member must not be null"
        for name, member in value.items():
            if name in shape.members and not getattr(shape.members[name], "is_document_type", False):
                yield from _problems(shape.members[name], member, prefix + name)
    elif shape.type_name == "list":
        for number, item in enumerate(value, 1):
            yield from _problems(shape.member, item, f"{path}.{number}")
    elif shape.type_name == "map":
        for key, item in value.items():
            yield from _problems(shape.key, key, f"{path}.key")
            yield from _problems(shape.value, item, f"{path}.{key}")


def _broken_rules(rules: dict[str, Any], value: Any) -> Iterator[str]:
    measure, size = ("value", value) if isinstance(value, _NUMBER) else ("length", len(value))
    if "min" in rules and size < rules["min"]:
        yield f"have {measure} greater than or equal to {rules['min']}"
    if "max" in rules and size > rules["max"]:
        yield f"have {measure} less than or equal to {rules['max']}"
    elif "pattern" in rules and not _pattern(rules["pattern"]).fullmatch(value):
        yield f"satisfy regular expression pattern: {rules['pattern']}"
    if "enum" in rules and value not in rules["enum"]:
        yield f"satisfy enum value set: [{', '.join(rules['enum'])}]"
