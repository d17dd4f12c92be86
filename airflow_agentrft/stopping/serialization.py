"""Carries a condition from the worker to the triggerer as plain JSON."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from datetime import timedelta
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.stopping import conditions
from airflow_agentrft.stopping.base import AllOf, AnyOf, Joined, StopCondition, arguments
from airflow_agentrft.stopping.peers import WorseThanPeers

# A deferred task's condition outlives an upgrade. An import path would break if a class moved, so these use names.
_BUILT_IN: dict[str, type[StopCondition]] = {
    kind.__name__: kind
    for kind in (
        AllOf,
        AnyOf,
        conditions.MaxCandidates,
        conditions.MaxMetricCalls,
        conditions.MaxSteps,
        conditions.MaxTokens,
        conditions.NoImprovement,
        conditions.ScoreThreshold,
        conditions.StopFile,
        conditions.Timeout,
        WorseThanPeers,
    )
}


@dataclass(frozen=True)
class StoredCondition(Stored):
    stored_name = "stop condition"

    #: The class's name under "type", and either its "fields" or the "conditions" that it joins.
    condition: Json


def to_json(condition: StopCondition, *, bundle_path: str | Path | None = None) -> dict[str, Any]:
    """Check a rendered condition and turn it into JSON values.

    :param bundle_path: The DAG bundle's folder, from which workers can import and triggerers cannot.
    """
    if not isinstance(condition, StopCondition):
        raise InvalidInputError(
            f"stop_when takes one stop condition, such as Timeout(3600), not {condition!r}. Join several with | or &."
        )
    if problems := condition.argument_problems():
        raise InvalidInputError(problems)
    return StoredCondition(_encode(condition, bundle_path)).to_json()


def from_json(data: Mapping[str, Any]) -> StopCondition:
    """Rebuild a condition. Builds nothing but subclasses of `StopCondition`."""
    stored = StoredCondition.from_json(dict(data))
    try:
        return _decode(stored.condition)
    except (KeyError, TypeError) as error:
        raise InvalidInputError(
            f"The stored stop condition does not fit its class ({error}). Clear the task to store it again."
        ) from error


def _encode(condition: StopCondition, bundle_path: str | Path | None) -> dict[str, Any]:
    kind = type(condition)
    name = kind.__name__ if _BUILT_IN.get(kind.__name__) is kind else _import_path(kind, bundle_path)
    if isinstance(condition, Joined):
        return {"type": name, "conditions": [_encode(part, bundle_path) for part in condition.conditions]}
    values = arguments(condition)
    if not is_dataclass(condition) and vars(condition):
        raise InvalidInputError(f"{kind.__name__} must be a dataclass, so that the triggerer can rebuild it.")
    if isinstance(condition, conditions.Timeout) and isinstance(condition.seconds, timedelta):
        values["seconds"] = condition.seconds.total_seconds()
    if isinstance(condition, conditions.StopFile):
        values["uri"] = str(condition.uri)
    try:
        return {"type": name, "fields": json.loads(json.dumps(values, allow_nan=False))}
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"{kind.__name__}'s fields must hold text, finite numbers, booleans, lists or dicts: {error}."
        ) from error


def _import_path(kind: type[StopCondition], bundle_path: str | Path | None) -> str:
    module = kind.__module__
    if "<locals>" in kind.__qualname__:
        place = "inside a function"
    elif module == "__main__" or module.startswith("unusual_prefix_"):  # Airflow's name for a DAG file
        place = "in the DAG file"
    elif bundle_path and _found_only_in(Path(bundle_path), module):
        place = "in the DAG bundle"
    else:
        path = f"{module}:{kind.__qualname__}"
        _load(path)
        return path
    raise InvalidInputError(
        f"{kind.__name__} is defined {place}, where the triggerer cannot import it. Move it to the top level of "
        "a module in an installed package or in Airflow's plugins folder."
    )


def _found_only_in(folder: Path, module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    folder = folder.resolve()
    if not file or not Path(file).resolve().is_relative_to(folder):
        return False
    top = Path(file).resolve().relative_to(folder).parts[0].removesuffix(".py")
    everywhere = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return top == module.partition(".")[0] and folder not in everywhere


def _load(name: str) -> type[StopCondition]:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    module, _, qualified = name.partition(":")
    try:
        kind: object = reduce(getattr, qualified.split("."), import_module(module))
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInputError(
            f"The stop condition {name} cannot be imported ({error}). Install its module on workers and triggerers."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, StopCondition)):
        raise InvalidInputError(f"{name} is not a subclass of StopCondition.")
    return kind


def _decode(data: Mapping[str, Any]) -> StopCondition:
    kind = _load(data["type"])
    if issubclass(kind, Joined):
        return kind(tuple(map(_decode, data["conditions"])))
    return kind(**data["fields"])
