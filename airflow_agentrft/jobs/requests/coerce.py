"""Gives a rendered request the types that botocore's model asks for."""

import json
from typing import Any

from airflow_agentrft.rendered import literal

_SCALARS = {"integer": (int,), "long": (int,), "float": (int, float), "double": (int, float), "boolean": (bool,)}


def coerced(value: Any, shape: Any) -> Any:
    """Jinja makes text of a count, and native rendering makes a number of "3". What fits no type is left as it is."""
    kind = shape.type_name if shape else None
    if kind == "string":
        return json.dumps(value) if isinstance(value, dict | list) else str(value)
    parsed = literal(value)
    if kind == "list" and isinstance(parsed, list | tuple):
        return [coerced(entry, shape.member) for entry in parsed]
    if kind in ("structure", "map") and isinstance(parsed, dict):
        return {
            key: coerced(entry, shape.value if kind == "map" else shape.members.get(key))
            for key, entry in parsed.items()
            if entry is not None
        }
    return parsed if type(parsed) in _SCALARS.get(str(kind), ()) else value
