"""The versions of what the provider stores. Each format has its own, and every earlier one stays readable.

A new field with a default needs no new version. Raise `stored_version` when an earlier release would misread the
value, and turn the old form into the new one in `migrate`.
"""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, ClassVar, Self

import msgspec

from airflow_agentrft.errors import InvalidInputError

Json = dict[str, Any]


class Stored:
    """Base of a dataclass that is stored as JSON. Its writer and all of its readers use the same class."""

    __slots__ = ()

    #: What an error calls the value, such as "job status".
    stored_name: ClassVar[str]
    stored_version: ClassVar[int] = 1

    @classmethod
    def migrate(cls, value: Json, version: int) -> Json:
        """Turn what an earlier release stored into today's fields."""
        return value

    def to_json(self) -> Json:
        # Given the dataclass itself, msgspec would leave out the defaults of a value that `from_json` made.
        fields = asdict(self)  # type: ignore[call-overload]
        # Through JSON text, so that tuples become lists. Airflow would store a tuple in a wrapper of its own.
        return {"version": self.stored_version, **msgspec.json.decode(msgspec.json.encode(fields))}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        version = stored.get("version") if isinstance(stored, dict) else None
        if type(version) is not int or not 1 <= version <= cls.stored_version:
            raise InvalidInputError(
                f"The stored {cls.stored_name} has format {version!r}, and this release reads up to format "
                f"{cls.stored_version}. Install the same airflow-agentrft on workers, triggerers and the API server, "
                "then clear the task."
            )
        fields = {key: entry for key, entry in stored.items() if key != "version"}
        try:
            return msgspec.convert(cls.migrate(fields, version), cls)
        except (msgspec.ValidationError, ValueError, OverflowError, TypeError, AttributeError) as error:
            raise InvalidInputError(
                f"The stored {cls.stored_name} is damaged: {error}. If it was edited by hand, undo the edit."
            ) from error


def check_times(*times: datetime | None) -> None:
    """For a `__post_init__`. `Stored.from_json` reports its ValueError as a damaged value."""
    if any(time and not (time.tzinfo and time.astimezone(UTC)) for time in times):
        raise ValueError("a time has no zone")
