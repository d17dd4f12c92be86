"""From a nested dict to Hydra's override grammar."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from airflow_agentrft import rendered
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.verl.launch import quoted

_NAME = r"[A-Za-z_][\w-]*"
_KEY = re.compile(rf"{_NAME}(\.({_NAME}|\d+)|[/@]{_NAME})*", re.ASCII)
MAX_ARGUMENTS = 100
MAX_ARGUMENT_LENGTH = 256


@dataclass(frozen=True)
class Setting:
    value: Any
    #: Hydra's "+" adds a key that verl lacks, and "++" adds or replaces it.
    prefix: str = ""


Settings = dict[str, Setting]


def read_config(config: Any) -> Settings:
    """Each leaf under its dotted key. Keys may be nested, dotted or both, and a prefix holds for all below it."""
    given = {} if rendered.is_empty(config) else rendered.literal(config)
    if not isinstance(given, Mapping):
        raise InvalidInputError(f"config must be a dict or a JSON object, not a {type(given).__name__}.")
    settings: Settings = {}
    problems = rendered.Problems()
    for key, setting in _leaves(given, "", ""):
        with problems.collect():
            if not _KEY.fullmatch(key):
                raise InvalidInputError(f"config key {key!r} is not one that Hydra takes. Use names joined by dots.")
            if key in settings:
                raise InvalidInputError(f"config sets {key} twice. Keep one.")
            _spelled(key, setting.value)
            settings[key] = setting
    problems.raise_any()
    return settings


def overrides_of(settings: Settings) -> list[str]:
    return [f"{setting.prefix}{key}={_spelled(key, setting.value)}" for key, setting in settings.items()]


def split_at_limits(overrides: list[str]) -> tuple[list[str], list[str]]:
    """Those that `ContainerArguments` can carry, and the rest."""
    fitting = [each for each in overrides if len(each) <= MAX_ARGUMENT_LENGTH and each.isprintable()][:MAX_ARGUMENTS]
    return fitting, [each for each in overrides if each not in fitting]


def _leaves(config: Mapping[Any, Any], parent: str, inherited: str) -> Iterator[tuple[str, Setting]]:
    for marked, value in config.items():
        marked = str(marked).strip()
        name = marked.removeprefix("+").removeprefix("+")
        prefix = marked[: len(marked) - len(name)] or inherited
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{parent}{name}.", prefix)
        else:
            yield parent + name, Setting(value, prefix)


def _spelled(key: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str | PurePath) and "\0" not in str(value):
        return quoted(str(value))
    if isinstance(value, list | tuple):
        return f"[{','.join(_spelled(key, entry) for entry in value)}]"
    # Hydra has no way to quote the keys of a dict, so only plain names can be passed.
    if isinstance(value, Mapping) and all(re.fullmatch(_NAME, str(name), re.ASCII) for name in value):
        return "{" + ",".join(f"{name}:{_spelled(key, entry)}" for name, entry in value.items()) + "}"
    raise InvalidInputError(
        f"config's {key} holds {value!r}. Use text, numbers, booleans, None, lists, and dicts with plain keys."
    )
