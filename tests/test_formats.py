from dataclasses import dataclass

import pytest

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Stored


@dataclass(frozen=True)
class Note(Stored):
    stored_name = "note"
    stored_version = 2

    text: str
    tags: tuple[str, ...] = ("new",)

    @classmethod
    def migrate(cls, value, version):
        return {"text": value["words"]} if version == 1 else value


def test_an_earlier_format_is_written_back_in_todays_with_its_defaults():
    assert Note.from_json({"version": 1, "words": "hi"}).to_json() == {"version": 2, "text": "hi", "tags": ["new"]}


@pytest.mark.parametrize(
    ("stored", "problem"), [({"version": 3, "text": "hi"}, "has format 3"), ({"version": 2, "text": 1}, "is damaged")]
)
def test_a_later_format_or_a_damaged_value_is_refused(stored, problem):
    with pytest.raises(InvalidInputError, match=problem):
        Note.from_json(stored)
