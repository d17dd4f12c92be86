"""Many triggers on one event loop, as in a triggerer."""

import asyncio
import json
from dataclasses import asdict, fields

import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.jobs.polling import create_queue, status_poller
from airflow_agentrft.jobs.submission.events import TryState, Wait
from airflow_agentrft.triggers.job import JobTrigger
from benchmarks.throttling import ENDS, simulate
from tests.jobs.polling.triggers import all_end_well, in_a_loop, more_calls, until, waiting
from tests.support.tasks import both_apis


@both_apis
@in_a_loop
async def test_a_few_jobs_are_described_and_never_listed(service, unpaced, technique):
    async with waiting(service.add_jobs(3, technique)) as events:
        await more_calls(service, "Describe*Job", 9)
        await all_end_well(events)

    assert service.calls_to("List*") == []


@both_apis
@in_a_loop
async def test_many_jobs_cost_one_listing_and_two_describes_a_round(service, unpaced, technique):
    service.add_jobs(500, technique, prefix="old", finished=True, age=86400)
    jobs = service.add_jobs(250, technique, age=3600)
    async with waiting(jobs) as events:
        await until(lambda: any("CreationTimeAfter" in call.params for call in service.calls_to("List*")))
        while any("CreationTimeAfter" in call.params for call in service.calls_to("List*")):
            service.calls.clear()
            await more_calls(service, "List*", 5)
        lists, describes = len(service.calls_to("List*")), len(service.calls_to("Describe*"))
        assert 0 < describes <= status_poller.PROGRESS_DESCRIBES_PER_POLL * (lists + 1)
        await all_end_well({job: events[job] for job in jobs[::50]})


@both_apis
@pytest.mark.parametrize("skew", [0, -900, 900])
@in_a_loop
async def test_no_end_is_missed(service, unpaced, monkeypatch, technique, skew):
    monkeypatch.setattr(status_poller, "PROGRESS_DESCRIBES_PER_POLL", 0)  # Or a Describe would find the end by luck.
    service.clock_skew = skew
    [before] = service.add_jobs(1, technique, finished=True, age=3600)
    jobs = service.add_jobs(12, technique, age=3600)
    async with waiting(jobs) as events:
        await more_calls(service, "List*", 6)
        service.after("List*", lambda _: jobs[0].complete(), times=1)
        assert (await events[jobs[0]])["outcome"] == "ended"
        async with waiting([before]) as late:
            assert (await late[before])["outcome"] == "ended"
        await all_end_well({job: events[job] for job in jobs[1:4]})


@both_apis
@in_a_loop
async def test_a_denied_listing_falls_back_to_describe(service, unpaced, technique):
    denial = service.inject("access_denied", "List*")
    async with waiting(service.add_jobs(8, technique)) as events:
        await until(lambda: denial.hits)
        await all_end_well(events)

    assert denial.hits == 1


@both_apis
@pytest.mark.parametrize("others", [2, 8], ids=["few", "many"])
@pytest.mark.parametrize("trouble", ["deleted", "access_denied", "malformed"])
@in_a_loop
async def test_one_bad_job_leaves_the_others_alone(service, unpaced, technique, others, trouble):
    bad, *good = service.add_jobs(1 + others, technique)
    bad.complete()
    if trouble == "deleted":
        CustomizationHook(None).delete(bad.arn)
    else:
        service.inject(trouble, "Describe*", job=bad.name)
    patience = 60 if trouble == "deleted" else 0.5

    async with waiting(good) as events, waiting([bad], outage_limit=patience) as troubled:
        event = await troubled[bad]
        await all_end_well(events)

    assert event["outcome"] == ("missing" if trouble == "deleted" else "lost")
    assert bad.name in event["message"]


@in_a_loop
async def test_a_poller_that_dies_comes_back(service, unpaced, monkeypatch):
    deaths, due = [RuntimeError("a bug"), asyncio.CancelledError()], status_poller.StatusPoller._due

    def die_or_go_on(*arguments):
        if deaths:
            raise deaths.pop()
        return due(*arguments)

    monkeypatch.setattr(status_poller.StatusPoller, "_due", die_or_go_on)
    async with waiting(service.add_jobs(2)) as events:
        await all_end_well(events)

    assert deaths == []


@in_a_loop
async def test_polling_stays_under_the_rate_limits(service):
    jobs = service.add_jobs(12)
    service.rate_limits = True
    async with waiting(jobs, poll_interval=0.01) as events:
        await more_calls(service, "List*", 3)
        await all_end_well(events)

    assert {call.code for call in service.calls} == {"OK"}


@in_a_loop
async def test_two_connections_never_share_credentials(service, unpaced, monkeypatch):
    for team in ("RED", "BLUE"):
        monkeypatch.setenv(f"AIRFLOW_CONN_{team}", json.dumps({"conn_type": "aws", "login": team, "password": "x"}))
    red, blue = service.add_jobs(2)

    async with waiting([red], conn_id="red") as first, waiting([blue], conn_id="blue") as second:
        await more_calls(service, "Describe*", 6)
        await all_end_well(first | second)

    assert {(call.job_name, call.access_key) for call in service.calls} == {(red.name, "RED"), (blue.name, "BLUE")}


@pytest.mark.parametrize("conn_id", ["only_on_workers", "aws_default"])
@in_a_loop
async def test_a_connection_that_the_triggerer_lacks_is_named(run_dag, service, conn_id):
    [job] = service.add_jobs(1)

    async with waiting([job], conn_id=conn_id, poll_interval=0.001) as events:
        event = await events[job]

    assert (event["outcome"], service.calls) == ("no_connection", [])
    assert repr(conn_id) in event["message"]


def test_a_trigger_is_the_same_after_storage(service):
    [job] = service.add_jobs(1)
    given = {
        "aws": CustomizationHook(None).settings(),
        "job": {"name": job.name, "kind": "TrainingJob"},
        "poll_interval": 7,
        "outage_limit": 90,
        "deadline": 1.5,
        "task": {"dag_id": "dag", "run_id": "run", "task_id": "train", "map_index": 2},
        "owns_job": True,
        "stop_when": {"type": "MaxSteps"},
        "slot": {"since": 1.0, "refused": True, "quota": "training"},
        "carry": asdict(TryState(waits_for="slot")),
        "cap": {"usd": 5.0},
        "version": 1,
    }

    path, kwargs = JobTrigger(**given).serialize()

    assert given.keys() == {"version", *(field.name for field in fields(Wait))}
    assert (path, json.loads(json.dumps(kwargs))) == ("airflow_agentrft.triggers.job.JobTrigger", given)


@in_a_loop
async def test_a_create_queue_that_dies_comes_back(service, monkeypatch):
    deaths, go_on = [RuntimeError("a bug")], create_queue.CreateQueue.poll

    async def die_or_go_on(self):
        if deaths:
            raise deaths.pop()
        await go_on(self)

    monkeypatch.setattr(create_queue.CreateQueue, "poll", die_or_go_on)
    [job] = service.add_jobs(1)
    async with waiting([job], slot={"since": 0, "refused": False}) as events:
        assert ((await events[job])["outcome"], deaths) == ("turn", [])


@pytest.mark.parametrize("blocked_quota", [{"quota": "training"}, {}], ids=["named", "stored_by_0.1"])
@in_a_loop
async def test_a_full_quota_holds_up_only_its_own_tasks(service, unpaced, blocked_quota):
    blocked, behind_it, free = service.add_jobs(3)
    patient = {"poll_interval": 30}
    async with (
        waiting([blocked], slot={"since": 0, "refused": True, **blocked_quota}, **patient) as first,
        waiting([behind_it], slot={"since": 1, "refused": False, **blocked_quota}, **patient) as second,
    ):
        await until(lambda: service.calls_to("List*"))
        async with waiting([free], slot={"since": 2, "refused": False, "quota": "evaluation"}, **patient) as third:
            assert (await third[free])["outcome"] == "turn"
        assert not first[blocked].done()
        assert not second[behind_it].done()


def test_one_call_in_ten_throttled_loses_no_job_and_hides_no_end():
    # A sweep of 40 pages almost never passes whole, and one comes due while jobs are ending.
    outcome = simulate(jobs=4000, minutes=13, throttled=0.1, outage_limit=120)

    assert (outcome.given_up, len(outcome.delays)) == (0, ENDS)
    assert max(outcome.delays) < 60


@in_a_loop
async def test_the_end_of_an_upload_is_seen_between_rounds(service, unpaced, monkeypatch):
    monkeypatch.setattr(status_poller, "UPLOAD_LOOKS_PER_POLL", 10_000)
    uploading, training = service.add_jobs(2)
    uploading._enter("Uploading")
    async with waiting([uploading, training], poll_interval=600) as events:
        await more_calls(service, "Describe*", 5)
        await all_end_well({uploading: events[uploading]})

    assert [call.job_name for call in service.calls_to("Describe*")].count(training.name) <= 1


@pytest.mark.parametrize("trouble", ["slow", "throttled"])
@in_a_loop
async def test_a_troubled_upload_is_left_to_the_rounds(service, unpaced, monkeypatch, trouble):
    monkeypatch.setattr(status_poller, "UPLOAD_LOOKS_PER_POLL", 100_000)
    [job] = service.add_jobs(1)
    job._enter("Uploading")
    async with waiting([job], poll_interval=600):
        await more_calls(service, "Describe*", 3)
        if trouble == "slow":
            monkeypatch.setattr(status_poller, "MAX_UPLOAD_SECONDS", 0)
        else:
            service.inject("throttle", "Describe*")
        service.calls.clear()
        await asyncio.sleep(0.5)

    assert len(service.calls) <= 2
