"""Takes values out of a row, or says which field is wrong."""

from typing import Any

from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.schema import NULL, Row, RowError, kind_of


def required(holder: Row, name: str, needed_by: str, at: str = "") -> Any:
    if (value := holder.get(name)) is not None:
        return value
    field = f"{at}.{name}" if at else name
    if name in holder:
        raise RowError(field, NULL)
    found = f"Found {some(list(holder), 6)}" if holder else "The object is empty"
    raise RowError(field, f"is missing, and {needed_by} needs it. {found}", misnamed=not at)


def as_text(value: object, field: str) -> str:
    if type(value) is not str:
        raise RowError(field, f"is {kind_of(value)}. Write it as text, in double quotes")
    return value


def one_of(row: Row, names: tuple[str, ...], meaning: str) -> str | None:
    """The only one of `names` that the row has."""
    found = [name for name in row if name in names and row[name] is not None]
    if len(found) > 1:
        advice = "Choose one with `columns` of PrepareDatasetOperator or `agentrft prepare`"
        raise RowError(None, f"{meaning} could be any of {some(found)}. {advice}")
    return found[0] if found else None


def reach(value: Any, *names: str) -> Any:
    """The value inside nested objects. None if any step is missing."""
    for name in names:
        value = value.get(name) if type(value) is dict else None
    return value


def objects(holder: Any, name: str) -> list[Row]:
    """The objects in the list that `holder` has under `name`."""
    found = reach(holder, name)
    return [item for item in found if type(item) is dict] if type(found) is list else []


def take_truth(fields: Row) -> Any:
    """The ground truth of a row for a reward. verl's `reward_model` holds more than that, so it stays in `fields`."""
    reward = fields.get("reward_model")
    if reward is not None and type(reward) is not dict:
        raise RowError("reward_model", f'is {kind_of(reward)}. Write {{"style": ..., "ground_truth": ...}}')
    truth = reward.get("ground_truth") if reward else None
    return fields.pop("reference_answer", None) if truth is None else truth
