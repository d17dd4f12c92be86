"""How a test says what becomes of a change to a deployment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from airflow_agentrft.errors import InvalidInputError

_KINDS = ("endpoint", "component", "import", "custom model", "deployment")


def check_deployment_kind(kind: str | None) -> None:
    if kind not in (None, *_KINDS):
        raise InvalidInputError(f"There is no kind of resource {kind!r}. Choose one of {', '.join(_KINDS)}.")


@dataclass(frozen=True, kw_only=True)
class DeploymentOutcome:
    """What one create or update does. The default succeeds after `phase_seconds`.

    :param hold: Stay `Creating` or `Updating` until the test finishes the change.
    :param failure: The reason with which a create fails, or an update is rolled back.
    :param alarm: The alarms go off, so an update that names any is rolled back.
    :param cold_start: How many calls an imported model refuses before it is loaded.
    """

    NO_CAPACITY: ClassVar[str] = (
        "Unable to provision requested ML compute capacity due to InsufficientInstanceCapacity error."
    )

    hold: bool = False
    failure: str | None = None
    alarm: bool = False
    cold_start: int = 0


@dataclass(eq=False)
class PendingChange:
    """A create, update or delete that is under way."""

    kind: str
    name: str
    #: `Creating`, `Updating` or `Deleting`.
    status: str
    #: Ends it at once, as scripted or with the outcome that is given.
    finish: Callable[..., None]
