"""Promotions at the same moment, whose calls to AWS are interleaved at random."""

import random
from contextlib import nullcontext, suppress

import pytest

from airflow_agentrft.errors import QualityGateError
from airflow_agentrft.registry import turns
from airflow_agentrft.registry.promote import Promotion
from airflow_agentrft.registry.verdict import ExpectedInUse
from tests.support.registry import Clock, statuses, writer
from tests.support.stepped_airflow import Worker, pausing_clients


def promotion(aws, package, in_use):
    def promote():
        with suppress(QualityGateError):
            Promotion(aws, writer(run_id=package), package, "Approved", expected_in_use=[ExpectedInUse(in_use)]).apply()

    return Worker(promote)


def flagged(service):
    return [
        package.arn
        for package in service.packages()
        if turns.FLAG_PROPERTY in package.description.get("CustomerMetadataProperties", {})
    ]


def race(service, aws, seed):
    """Returns each candidate that was approved at any moment. All were compared with the same model."""
    service.reset()
    chance, ever_approved = random.Random(seed), set()
    in_use = service.add_package(approval="Approved") if seed % 2 else None
    workers = [promotion(aws, service.add_package(), in_use) for _ in range(3)]
    for _ in range(2000):
        if not (alive := [worker for worker in workers if not worker.dead]):
            return ever_approved - {in_use}
        chance.choice(alive).switch()
        ever_approved |= {package.arn for package in service.packages() if package.approval == "Approved"}
    pytest.fail(f"With seed {seed}, the promotions wait for each other.")


def test_of_several_promotions_at_the_same_moment_only_one_ever_approves(service, monkeypatch):
    monkeypatch.setattr(turns, "time", Clock(0))
    aws = pausing_clients()
    for seed in range(12):
        assert (len(race(service, aws, seed)), flagged(service)) == (1, []), f"Seed {seed}"

    monkeypatch.setattr(turns, "turn", lambda *_, **__: nullcontext())
    assert any(len(race(service, aws, seed)) > 1 for seed in range(12)), "The race never collides."


def test_a_dead_workers_flag_holds_the_others_up_only_until_it_expires(service, monkeypatch):
    monkeypatch.setattr(turns, "time", clock := Clock(turns.TURN_SECONDS / 4))
    aws = pausing_clients()
    dying, waiting = (promotion(aws, service.add_package(), None) for _ in range(2))
    while not flagged(service):
        dying.switch()
    dying.throw()

    while not waiting.dead:
        waiting.switch()

    assert (statuses(service), clock.now) == ([None, "Approved"], turns.TURN_SECONDS)
