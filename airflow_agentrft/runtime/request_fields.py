"""Which of an operator's arguments go into its request, and which of those make it another job."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable
from typing import Any

from airflow_agentrft.jobs.requests.arguments import normal_form

#: Release 0.1 counted these at their defaults too, and its fingerprints must still match.
_ALWAYS_COUNTED = frozenset({"accept_eula", "training_type", "bedrock_agentcore_qualifier", "instance_count"})


def declared(operator: type, attribute: str) -> tuple[str, ...]:
    """The names that the class and all its bases list under `attribute`, so that a subclass cannot drop one."""
    return tuple(dict.fromkeys(name for each in operator.__mro__ for name in vars(each).get(attribute, ())))


def counted_values(task: object, names: Iterable[str], omit_defaults_of: Collection[str]) -> dict[str, Any]:
    """Leaving out an argument at its default lets a later release add one without changing any fingerprint."""
    defaults = _defaults(type(task))
    values = {name: getattr(task, name) for name in names}
    omitted = {
        name
        for name in values.keys() & defaults.keys() & set(omit_defaults_of) - _ALWAYS_COUNTED
        if normal_form({name: values[name]}) == normal_form({name: defaults[name]})
    }
    return {name: value for name, value in values.items() if name not in omitted}


def _defaults(operator: type) -> dict[str, Any]:
    """From the class that first declared each argument: a subclass's other default asks for another job."""
    return {
        name: parameter.default
        for each in operator.__mro__[:-1]
        if "__init__" in vars(each)
        for name, parameter in inspect.signature(vars(each)["__init__"]).parameters.items()
        if parameter.default is not parameter.empty
    }
