"""What a triggerer writes so that the panel can tell live from stale. The clock is simulated."""

import asyncio
from types import SimpleNamespace

import pytest

from airflow_agentrft import Job
from airflow_agentrft.jobs.polling import watched_job
from airflow_agentrft.jobs.polling.watched_job import WatchedJob
from airflow_agentrft.triggers import heartbeats


class Triggerer:
    def __init__(self, monkeypatch):
        self.now, self.writes_work, self.watches, self._written = 0, True, [], []
        for module in (heartbeats, watched_job):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(heartbeats, "MAX_BEATS_PER_SECOND", float("inf"))
        self.heartbeats = heartbeats.Heartbeats()
        self.heartbeats.poll_within = lambda _: None

    def watch(self, count):
        for number in range(count):
            self.watches.append(WatchedJob(Job(str(number), "AgentRFT", "arn", "InProgress"), 5, 3600, seen=True))
            self.watches[-1].covered_by_listing()
            self.heartbeats.add(self.watches[-1], self)

    def beat(self, job, **beat):
        self._written.append(beat)
        return self.writes_work

    def run(self, seconds, *, sagemaker_answers=True):
        """The heartbeats of that time."""

        async def rounds():
            for _ in range(seconds // 5):
                self.now += 5
                for watch in self.watches if sagemaker_answers else ():
                    watch.covered_by_listing()
                await self.heartbeats.poll()

        self._written = []
        asyncio.run(rounds())
        return self._written


@pytest.fixture
def triggerer(monkeypatch):
    return Triggerer(monkeypatch)


@pytest.mark.parametrize(("jobs", "an_hour"), [(1, 240), (3, 720), (60, 720)])
def test_more_jobs_make_no_more_routine_writes(triggerer, jobs, an_hour):
    triggerer.watch(jobs)
    assert len(triggerer.run(15)) == jobs
    assert len(triggerer.run(3600)) == an_hour


def test_every_job_tells_at_once_of_an_outage_and_of_its_end(triggerer):
    triggerer.watch(100)
    triggerer.run(15)
    assert triggerer.run(25, sagemaker_answers=False) == []
    assert [(beat["lost_contact"], beat["silence"]) for beat in triggerer.run(60, sagemaker_answers=False)] == [
        (True, 30)
    ] * 100
    assert [beat["lost_contact"] for beat in triggerer.run(5)] == [False] * 100


def test_a_failed_write_is_repeated_soon_and_an_ended_watch_has_none(triggerer):
    triggerer.watch(100)
    triggerer.writes_work = False
    triggerer.run(15)
    triggerer.writes_work = True
    triggerer.heartbeats.remove(triggerer.watches[0])
    assert len(triggerer.run(60)) == 99
