"""What was spent before an upgrade still counts after it."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from airflow_agentrft import WorseThanPeers, stopping
from airflow_agentrft.jobs.cost.caps import CapGuard
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.record import STATE_KEY
from tests.support.stepped_airflow import SteppedTask, pausing_clients
from tests.support.tasks import trainer

SAMPLE = json.loads((Path(__file__).with_name("stored") / "cost-1.json").read_text())


@pytest.mark.parametrize(("cap", "left"), [({"max_cost": 60}, 40), ({"max_run_cost": 100}, 60)])
def test_stored_spending_counts_against_a_cap(service, monkeypatch, cap, left):
    """The task and another one have each spent $20."""
    task = SteppedTask(monkeypatch, pausing_clients(), lambda: trainer(service, "RLVR", aws_conn_id=None, **cap))
    task.store[STATE_KEY] = SAMPLE["record"]
    task.airflow.variables.update(SAMPLE["variables"])

    task.start()
    task.step()

    assert [job.spec.max_runtime for job in service.jobs] == [left / 80 * 3600]
    assert task.xcom["cost"].keys() >= SAMPLE["cost"].keys()
    assert task.xcom["cost"]["jobs"][0].items() >= SAMPLE["cost"]["jobs"][0].items()


def test_a_stored_trigger_keeps_its_cap_and_its_condition():
    now, guard = datetime.now(UTC), CapGuard.from_json(SAMPLE["cap"])
    jobs = [Job("j", "TrainingJob", "", "InProgress", created_at=now - timedelta(minutes=age)) for age in (44, 46)]

    assert [guard.has_room(job, now, []) for job in jobs] == [True, False]
    assert stopping.from_json(SAMPLE["stop_when"]) == WorseThanPeers("loss", 30)
