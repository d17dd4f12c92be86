"""A template field whose values Airflow renders, but neither stores nor shows."""

from __future__ import annotations

from collections import UserDict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow.sdk import Context

_HIDDEN = "***"


class HiddenValues(UserDict[str, Any]):
    """Airflow masks a value only if its name looks like a secret's, which `WANDB_KEY` does not.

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
