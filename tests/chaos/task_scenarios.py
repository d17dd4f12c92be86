"""Faults that strike one task. They all run side by side on the same Airflow and the same shared pollers."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import psutil

from airflow_agentrft.jobs.task_instance import ENDED_STATES
from tests.chaos.trial import APIS, DUPLICATES, ORPHANS, RETRIES, SCENARIOS, STOPPED, scenario, trainer

OUTAGE_SECONDS = 40
OUTAGES = ("throttle", "server_error", "unavailable", "drop", "hang", "malformed", "expired_token", "access_denied")


def each(**axes):
    axes = {"api": APIS, "mode": ("deferred", "blocking")} | axes
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def half_of_each(axis, values):
    """Every value meets both APIs and both modes, in half the runs that all combinations would take."""
    return [
        {"api": api, "mode": ("deferred", "blocking")[(row + column) % 2], axis: value}
        for (row, value), (column, api) in product(enumerate(values), enumerate(APIS))
    ]


def one_trainer(**arguments):
    return lambda trial, api, mode, **_: [trainer(trial, api, mode, **arguments)]


def creates(trial):
    return [call.code for call in trial.service.calls_to("Create*") if trial.owns(call)]


@scenario(
    "Worker killed at the create call",
    one_trainer(),
    variants=each(side=("before", "after")) + half_of_each("side", ["host_lost"]),
)
def worker_killed(trial, api, mode, side):
    def strike(call):
        if trial.owns(call) and not trial.faults:
            trial.kill_worker(supervisor=side == "host_lost")
            if side == "before":
                trial.service.inject("drop", "Create*", job=trial.job_prefix, times=1)

    (trial.service.before if side == "before" else trial.service.after)("Create*", strike)
    trial.start()
    trial.finish(tries=2)
    assert creates(trial) == (["drop", "OK"] if side == "before" else ["OK"])


@scenario("Worker killed while waiting", one_trainer(), variants=each(mode=("blocking",)))
def waiting_worker_killed(trial, api, mode):
    """First a SIGTERM, as from a deployment. Airflow calls on_kill for it, though nobody gave the task up."""
    trial.start()
    trial.waiting()
    psutil.Process(trial.task().pid).terminate()
    trial.faults += 1
    trial.lasts(15)
    trial.kill_worker(supervisor=False)
    trial.finish(tries=2)


@scenario("Reply to the create call lost", one_trainer(), variants=each(mode=("deferred",)))
def reply_lost(trial, api, mode):
    fault = trial.service.inject("lost_reply", "Create*", job=trial.job_prefix, times=1)
    trial.start()
    trial.finish(tries=1)
    trial.faults = fault.hits
    assert fault.hits == 1


@scenario("Task cleared", one_trainer(), variants=each())
def cleared(trial, api, mode):
    """Once while it waits, and once more after it has succeeded. Each clear gives exactly one new job."""
    trial.start()
    trial.waiting()
    trial.clear(trial.job())
    trial.is_stopped(trial.job())
    tries = trial.try_after_clear(trial.job())
    trial.finish(number=2, tries=tries)
    trial.settle()
    trial.clear(trial.job(2))
    trial.finish(number=3, tries=tries + 1)


@scenario("Task cleared", one_trainer(), variants=half_of_each("when", ["job_exists"]))
def cleared_at_create(trial, api, mode, when):
    """The worker finds out by itself, before Airflow has told it."""

    def strike(call):
        if trial.owns(call) and not trial.faults:
            trial.clear(trial.service.job(call.job_name))

    trial.service.after("Create*", strike)
    trial.start()
    trial.until(lambda: trial.faults, "the clear")
    tries = trial.try_after_clear(trial.jobs[0])
    trial.waiting(tries=tries)
    trial.finish(number=len(trial.jobs), tries=tries)


@scenario(
    "Task or run marked",
    one_trainer(),
    variants=each(mark=("task_failed",)) + half_of_each("mark", ["task_success", "run_failed"]),
)
def marked(trial, api, mode, mark):
    what, state = mark.split("_")
    trial.start()
    trial.waiting()
    trial.mark(trial.job(), state, "job" if what == "task" else None)
    trial.is_stopped(trial.job())
    assert trial.ended().state == state
    assert trial.run.xcom("job") is None


@scenario("Task or run marked", one_trainer(), variants=each(mode=("deferred",)))
def marked_at_create(trial, api, mode):
    """There is no trigger yet for Airflow to cancel."""

    def strike(call):
        if trial.owns(call):
            trial.mark(trial.service.job(call.job_name))

    trial.service.after("Create*", strike)
    trial.start()
    trial.until(lambda: trial.faults, "the mark")
    trial.is_stopped(trial.jobs[0])


def two_mapped(trial, api, mode):
    return [trainer(trial, api, mode, expand={"tags": [{"arm": "a"}, {"arm": "b"}]})]


@scenario("Task or run marked", two_mapped, variants=[{"api": "agent", "mode": "deferred"}])
def marked_one_of_two(trial, api, mode):
    trial.start()

    def both_are_watched():
        tasks = trial.tasks()
        return all(t.has_job and f"(ID {t.trigger_id}) starting" in trial.log(map_index=t.map_index) for t in tasks)

    trial.until(both_are_watched, "both tasks to wait for their jobs")
    kept, dropped = sorted(trial.jobs, key=lambda job: job.tags["airflow:map-index"])
    trial.mark(dropped, task_id="job/1")
    trial.is_stopped(dropped)
    kept.complete()
    trial.settle()
    assert trial.run.xcom("job", map_index=0) == kept.package_arn


@scenario("DAG deleted", one_trainer(), variants=[{"api": "training", "mode": "deferred"}])
def deleted(trial, api, mode):
    """Airflow refuses this while a task runs on a worker, but not while it is deferred."""
    trial.start()
    trial.waiting()
    job = trial.job()
    trial.may_stop.add(job.name)
    trial.stack.admin.request("DELETE", f"dags/{trial.dag_id}").raise_for_status()
    trial.faults += 1
    trial.is_stopped(job)


@scenario("`execution_timeout` passes", one_trainer(execution_timeout=75, retries=0), variants=each())
def timed_out(trial, api, mode):
    trial.start()
    job = trial.job()
    trial.may_stop.add(job.name)
    trial.faults += 1
    assert trial.ended().state == "failed"
    trial.is_stopped(job)
    trial.until(lambda: "AirflowTaskTimeout" in trial.log(), "the log to name the timeout", timeout=60)


def on_its_own_connection(trial, api, mode, **_):
    return [trainer(trial, api, mode, aws_conn_id=trial.job_prefix)]


def add_connection(trial, conn_id):
    trial.stack.configure(connections={conn_id: {"conn_type": "aws", "login": conn_id, "password": "testing"}})


@contextmanager
def outage_of(trial, kind, operation="*"):
    """Break SageMaker for this trial's keys alone. The block begins when the first call has been hit."""
    over, hit = threading.Event(), threading.Event()

    def hang(call):
        if call.access_key == trial.job_prefix:
            hit.set()
            over.wait()

    if kind == "hang":
        fault = trial.service.before(operation, hang)
    else:
        fault = trial.service.inject(kind, operation, access_key=trial.job_prefix)
    try:
        if not trial.run:
            trial.start()
        trial.until(hit.is_set if kind == "hang" else lambda: fault.hits, "a call to meet the outage")
        trial.faults += 1
        yield
    finally:
        fault.clear()
        over.set()


@scenario(f"{OUTAGE_SECONDS} s outage while waiting", on_its_own_connection, variants=half_of_each("kind", OUTAGES))
def outage(trial, api, mode, kind):
    """The job ends halfway through, so that the news has to be found afterwards."""
    add_connection(trial, trial.job_prefix)
    trial.start()
    trial.waiting()
    with outage_of(trial, kind):
        trial.lasts(OUTAGE_SECONDS / 2)
        trial.job().complete()
        trial.lasts(OUTAGE_SECONDS / 2)
        assert trial.task().state not in ENDED_STATES
    trial.succeeds_with(trial.job(), tries=1)


@scenario(
    f"{OUTAGE_SECONDS} s outage at the create call",
    on_its_own_connection,
    variants=half_of_each("kind", ["throttle", "lost_reply"]),
)
def outage_at_create(trial, api, mode, kind):
    add_connection(trial, trial.job_prefix)
    with outage_of(trial, kind, "Create*"):
        trial.lasts(OUTAGE_SECONDS)
    trial.finish(tries=1)


@scenario(f"Task marked during a {OUTAGE_SECONDS} s outage", on_its_own_connection, variants=each(mode=("deferred",)))
def marked_in_outage(trial, api, mode):
    """The outage is longer than the 30 s that Airflow gives a trigger's on_kill."""
    add_connection(trial, trial.job_prefix)
    trial.start()
    trial.waiting()
    with outage_of(trial, "unavailable"):
        trial.mark(trial.job())
        trial.lasts(OUTAGE_SECONDS)
    trial.is_stopped(trial.job())


def worker_only(trial, api):
    return [trainer(trial, api, aws_conn_id=f"worker_only_{api}", retries=1)]


@scenario("Connection missing in the triggerer", worker_only, variants=[{"api": api} for api in APIS])
def connection_missing(trial, api):
    """The task names the connection and polls as no one else. Once it is added, a clear adopts the job."""
    conn_id = f"worker_only_{api}"
    trial.start()
    trial.faults += 1
    assert trial.ended().state == "failed"
    trial.settle()
    assert any("ConnectionMissingError" in line and conn_id in line for line in trial.log().splitlines())
    assert {call.access_key for call in trial.service.calls_to("*") if trial.owns(call)} == {conn_id}
    add_connection(trial, conn_id)
    task = trial.task()
    trial.run.clear("job")
    trial.finish(tries=task.try_number - task.raced + 1)


def sensor(trial, api, mode, ending):
    (job,) = trial.service.add_jobs(1, "SFT" if api == "training" else "AgentRFT", prefix=trial.job_prefix)
    waiting = {"deferrable": mode == "deferred", "timeout": 20 if ending == "timeout" else 3600}
    return [{"operator": "JobSensor", "task_id": "job", "job": job.arn, "retries": RETRIES, **waiting}]


@scenario("Sensor cleared, marked or timed out", sensor, variants=half_of_each("ending", ["marked", "timeout"]))
def sensor_ends(trial, api, mode, ending):
    trial.start()
    if ending == "marked":
        trial.waiting()
        trial.run.clear("job")
        trial.faults += 1
        trial.waiting(tries=2)
        trial.run.mark("failed", "job")
    trial.faults += 1
    task = trial.ended()
    assert task.state == "failed"
    trial.settle()
    assert ending == "marked" or "AirflowSensorTimeout" in trial.log()
    trial.run.clear("job")
    trial.finish(tries=task.try_number - task.raced + 1)


def add_control(operator, name, causes):
    """Play a scenario again with an operator that lacks one safeguard."""
    original = SCENARIOS[name]

    def tasks(trial, **options):
        return [task | {"operator": operator} for task in original.tasks(trial, **options)]

    SCENARIOS[f"control-{operator}"] = replace(original, name=f"control-{operator}", tasks=tasks, causes=causes)


add_control("ForgetsItsJob", "worker_killed-training-deferred-after", DUPLICATES)
add_control("IgnoresKills", "marked-training-blocking-task_failed", ORPHANS)
add_control("StopsWhatItWatches", "sensor_ends-agent-deferred-timeout", STOPPED)
