"""The copy of a task's state, for when Airflow has deleted the original."""

from types import SimpleNamespace

import pytest

from airflow_agentrft.jobs import variables
from airflow_agentrft.runtime.task_store import TaskStore
from tests.support.stepped_airflow import Table
from tests.support.variables import fake_variables


@pytest.fixture
def held(monkeypatch):
    return fake_variables(monkeypatch)


def empty_store(try_number=1, clears=0, run_after="monday", map_index=-1, iteration=0, trajectory=1):
    loop = SimpleNamespace(index=iteration, trajectory=trajectory) if iteration else None
    ti = SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=map_index, try_number=try_number, loop=loop)
    ti.region_id = None
    run = SimpleNamespace(run_after=run_after, clear_number=clears)
    return TaskStore({"ti": ti, "dag_run": run, "task_state_store": Table()})


@pytest.mark.parametrize(
    ("writer", "reader", "restored"),
    [
        pytest.param({}, {"try_number": 2, "clears": 1}, True, id="cleared"),
        pytest.param({}, {"try_number": 2}, True, id="cleared without resetting the run"),
        pytest.param({"map_index": 3}, {"map_index": 3, "clears": 1}, True, id="whole mapped task replaced"),
        pytest.param({"iteration": 2}, {"iteration": 2, "trajectory": 2, "clears": 1}, True, id="loop rerun"),
        pytest.param({"iteration": 1}, {"iteration": 2, "try_number": 2}, False, id="next iteration"),
        pytest.param({"map_index": 0}, {"map_index": 1, "try_number": 2}, False, id="other map index"),
        pytest.param({}, {"run_after": "friday", "try_number": 2}, False, id="run deleted and triggered again"),
        pytest.param({}, {}, False, id="run deleted and scheduled again"),
    ],
)
def test_only_a_later_try_of_the_same_task_gets_the_state_back(held, writer, reader, restored):
    empty_store(**writer).set("job", {"name": "first"})
    assert empty_store(**reader).get("job") == ({"name": "first"} if restored else None)


def test_a_deleted_runs_copy_does_not_come_back_on_a_retry(held):
    empty_store().set("job", {"name": "of the deleted run"})
    empty_store().get("job")
    assert empty_store(try_number=2).get("job") is None


def test_one_copy_is_kept_and_expired_ones_are_deleted(held, monkeypatch):
    with monkeypatch.context() as long_ago:
        long_ago.setattr(variables, "today", lambda: "20000101")
        empty_store().set("job", "old")
        empty_store(map_index=5).set("job", "of another task")
    empty_store().set("job", "new")
    assert (len(held), empty_store(try_number=2).get("job")) == (2, "new")

    empty_store(map_index=0).set("job", "first write")
    assert [key for key in held if key.endswith("20000101")] == []
