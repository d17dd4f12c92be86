"""No name that the user docs show changes by accident."""

import pytest

from tests.release.surface import breaks, current, imported_by, named_in, recorded


def test_the_documented_names_are_as_recorded():
    assert current() == recorded(), "If you meant to change them, run `make surface`."


@pytest.mark.parametrize("after", [{}, {"f": ["a!"]}, {"f": ["a!", "b=2"]}, {"f": ["a!", "b=1", "c!"]}])
def test_a_break_is_noticed(after):
    assert breaks({"f": ["a!", "b=1"]}, after)


def test_a_path_in_prose_is_found_and_must_lead_somewhere():
    text = "See `airflow_agentrft.errors` and airflow_agentrft.agents.tasks.Task."

    assert list(named_in(text)) == [("airflow_agentrft.errors", None), ("airflow_agentrft.agents.tasks", "Task")]
    with pytest.raises(AttributeError):
        list(named_in("airflow_agentrft.errors.Moved"))


def test_imports_are_found_wherever_they_stand():
    source = "import airflow_agentrft.a\ndef task():\n    from airflow_agentrft.b import (C as D,\n E)\nimport os"

    assert list(imported_by(source)) == [("airflow_agentrft.a", None), *(("airflow_agentrft.b", name) for name in "CE")]
