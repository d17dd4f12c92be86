"""An operator's arguments: which of them define its job, which Airflow must not render, and which it must not show."""

from __future__ import annotations

import inspect
import re
from collections import UserDict
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from airflow.sdk import literal

from airflow_agentrft.jobs.requests.arguments import normal_form

if TYPE_CHECKING:
    from airflow.sdk import Context

#: Release 0.1 counted these at their defaults too, and its fingerprints must still match.
_ALWAYS_COUNTED = frozenset({"accept_eula", "training_type", "bedrock_agentcore_qualifier", "instance_count"})
_STATEMENT, _EXPRESSION = re.compile(r"\{%.*?%\}|\{#.*?#\}", re.DOTALL), re.compile(r"\{\{.*?\}\}", re.DOTALL)
_HIDDEN = "***"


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
    """Each default as the argument's first class declared it, so that a subclass's own default counts as a value."""
    return {
        name: parameter.default
        for each in operator.__mro__[:-1]
        if "__init__" in vars(each)
        for name, parameter in inspect.signature(vars(each)["__init__"]).parameters.items()
        if parameter.default is not parameter.empty
    }


def unless_misplaced(value: Any) -> Any:
    """Keep Airflow from rendering code or a prompt that was given in place of an ARN, so that the task can say so.

    Airflow would call a function, and fill in a judge's `{{ }}`. Both fail with errors that explain nothing.
    """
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


class HiddenValues(UserDict[str, Any]):
    """A template field whose values Airflow renders, but neither stores nor shows.

    Airflow masks a value only if its name looks like a secret's, which `WANDB_KEY` does not.
    `data` is what was given: a dict, or a template or XCom that stands for one.
    """

    def __init__(self, given: Any) -> None:
        self.data = given.data if isinstance(given, HiddenValues) else given

    def resolve(self, context: Context) -> HiddenValues:
        """Airflow calls this to render the field."""
        return HiddenValues(context["task"].render_template(self.data, context))

    def serialize(self) -> Any:
        """Airflow stores this in the serialized DAG and in the task's rendered fields."""
        return dict.fromkeys(self.data, _HIDDEN) if isinstance(self.data, dict) else _HIDDEN

    def __repr__(self) -> str:
        return repr(self.serialize())
