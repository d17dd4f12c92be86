"""Scenarios that need a whole Airflow to themselves. Those on one stack play in turn."""

import shutil
import signal
import threading
from collections import Counter
from contextlib import contextmanager
from math import inf

from airflow_agentrft.jobs.task_instance import ENDED_STATES
from airflow_agentrft.local.service import Outcome
from tests.chaos.trial import APIS, scenario, trainer

TRIGGERERS = ("triggerer-1", "triggerer-2")
WORKERS = ("worker-1", "worker-2")
QUOTA, MAPPED = 2, 20
CHAIN = "customization_chain"


def triggers_run_by(trial, name):
    """A triggerer keeps a log open for each trigger that it runs. The names end in its id."""
    files = trial.stack.processes.members(name)[0].open_files()
    return [int(file.path.split(".")[-2]) for file in files if f"dag_id={trial.dag_id}/" in file.path]


def sole_holder(trial):
    """Wait until one triggerer owns and runs all the trial's triggers, and the other none. Returns its name and id."""

    def holder():
        owners = [task.triggerer_id for task in trial.tasks()]
        running = {name: ids for name in TRIGGERERS if (ids := triggers_run_by(trial, name))}
        return list(running.values()) == [owners] and (*running, owners[0])

    return trial.until(holder, "one triggerer to run every trigger")


def start_on_one_triggerer(trial):
    trial.stack.processes.stop("triggerer-2")
    try:
        trial.start()
        for task in trial.tasks():
            trial.waiting(task.task_id)
    finally:
        trial.stack.start("triggerer-2")


@contextmanager
def paused(trial, processes):
    for process in processes:
        process.suspend()
    trial.faults += 1
    try:
        yield
    finally:
        for process in processes:
            process.resume()


@contextmanager
def down(trial, names, polite_signal=0):
    for name in names:
        trial.stack.processes.stop(name, polite_signal)
    trial.faults += 1
    try:
        yield
    finally:
        for name in names:
            trial.stack.start(name)


def one_on_each_api(**arguments):
    return lambda trial: [trainer(trial, api, task_id=api, **arguments) for api in APIS]


@scenario("Triggerer restarted, killed or paused", one_on_each_api(), stack="failover")
def triggerer_faults(trial):
    """Each fault strikes the triggerer that holds the triggers, and lasts until the other has taken them over."""
    start_on_one_triggerer(trial)

    def owners():
        tasks = trial.tasks()
        assert {task.state for task in tasks} == {"deferred"}
        return {task.triggerer_id for task in tasks}

    for fault in ("pause", "restart", "pause its event loop", "kill"):
        holder, holder_id = sole_holder(trial)
        members = trial.stack.processes.members(holder)
        with {
            "pause": paused(trial, members),
            "restart": down(trial, [holder], signal.SIGTERM),
            "pause its event loop": paused(trial, members[1:]),
            "kill": down(trial, [holder]),
        }[fault]:
            trial.until(lambda struck=holder_id: not owners() & {None, struck}, f"a takeover after '{fault}'")
    woke = [name for name in TRIGGERERS if "reassigned to another triggerer" in trial.stack.processes.log(name)]
    assert woke, "A paused triggerer should have woken to find its triggers taken over."

    with down(trial, TRIGGERERS):  # The jobs end while nobody is watching.
        for job in trial.jobs:
            job.complete()
    for api in APIS:
        trial.succeeds_with(trial.job(task_id=api), tries=1, task_id=api)


def cleared_and_marked(trial):
    return [trainer(trial, api, task_id=f"{action}_{api}") for action in ("cleared", "marked") for api in APIS]


@scenario("Cleared or marked under a paused triggerer", cleared_and_marked, stack="failover")
def acted_on_while_paused(trial):
    """The old triggers' on_kill comes only after the cleared tasks have their new jobs."""
    start_on_one_triggerer(trial)
    holder, _ = sole_holder(trial)
    with paused(trial, trial.stack.processes.members(holder)[1:]):
        for api in APIS:
            trial.clear(trial.job(task_id=f"cleared_{api}"), f"cleared_{api}")
            trial.mark(trial.job(task_id=f"marked_{api}"), "failed", f"marked_{api}")
        for api in APIS:
            trial.waiting(f"cleared_{api}", tries=2)
    for api in APIS:
        trial.is_stopped(trial.job(task_id=f"marked_{api}"))
        trial.finish(number=2, tries=2, task_id=f"cleared_{api}")


@scenario("Triggerers killed during a `stop_when` stop", one_on_each_api(stop_when=2), stack="failover")
def killed_while_stopping(trial):
    """SageMaker has taken the stop, but its reply never arrives. The stop must still count as ours."""
    killed = threading.Event()
    trial.service.script(*[Outcome(hold=True, steps=10, stop_seconds=inf)] * 2, name=trial.job_prefix)
    trial.service.after("Stop*", lambda call: trial.owns(call) and killed.wait())
    try:
        trial.start()
        for api in APIS:
            trial.waiting(api)
        jobs = {api: trial.job(task_id=api) for api in APIS}
        for job in jobs.values():
            trial.may_stop.add(job.name)
            job.step(2)
        trial.until(lambda: all(job.status == "Stopping" for job in trial.jobs), "stop_when to stop both jobs")
        with down(trial, TRIGGERERS):
            jobs["training"].finish_stopping()
    finally:
        killed.set()

    # This one stopped while no triggerer ran, and left no model.
    assert trial.ended("training").state == "failed"
    trial.until(lambda: "left no model" in trial.log("training"), "the log to say that no model was left", timeout=60)
    # This one is still stopping when the new trigger finds it.
    assert trial.task("agent").state == "deferred"
    jobs["agent"].finish_stopping()
    trial.succeeds_with(jobs["agent"], tries=1, task_id="agent")
    assert "2 steps" in trial.run.xcom("agent", "job")["stop_reason"]


@scenario("Chain on Celery, a worker and its disk lost", None, stack="celery")
def celery_chain(trial):
    """The worker that created the first job is replaced, disk and all, before that job ends."""
    stack = trial.stack
    stack.processes.stop("worker-2")
    try:
        trial.start()
        trial.waiting("sft")
        # Killed earlier, it would take Celery's own report of the deferral with it.
        trial.until(lambda: " succeeded in " in stack.processes.log("worker-1"), "worker-1 to report")
        with down(trial, ["worker-1"]):
            shutil.rmtree(stack.processes.directory / "worker-1")
    finally:
        stack.start("worker-2")
    trial.until(lambda: all(stack.processes.log(name).count(" ready.") == 2 for name in WORKERS), "the workers")

    parents = {"sft": None, "dpo": "sft", "agent_rft": "sft", "rlvr": "dpo", "rlaif": "dpo"}
    for task_id, parent in parents.items():
        trial.finish(tries=1, task_id=task_id)
        source = trial.job(task_id=task_id).spec.source
        assert (source and source.arn) == (parent and trial.run.xcom(parent))
    assert all(any((stack.processes.directory / name).glob("logs/dag_id=*")) for name in WORKERS)


def sweep(trial):
    rates = [{"learning_rate": (number + 1) * 1e-6} for number in range(MAPPED)]
    return [trainer(trial, "training", aws_conn_id="small_account", expand={"hyperparameters": rates})]


@scenario(f"{MAPPED} mapped tasks on a quota of {QUOTA}", sweep, stack="celery")
def quota(trial):
    """On the stack with one triggerer, since each triggerer paces only the tasks that it holds."""

    def has_ended():
        # Jobs end only when a task has been refused, or none is left to be, so the quota bites at any speed.
        codes = [call.code for call in trial.service.calls_to("CreateTrainingJob")]
        if codes[-1:] == ["ResourceLimitExceeded"] or len(trial.jobs) == MAPPED:
            for job in [job for job in trial.service.running if job.started]:
                job.complete()
        return all(task.state in ENDED_STATES for task in trial.tasks())

    trial.start()
    trial.until(has_ended, "the sweep to end", timeout=1800)
    creates = Counter(call.code for call in trial.service.calls_to("CreateTrainingJob"))
    trial.notes.append(
        f"Quota: {creates['OK']} creates accepted, {creates['ResourceLimitExceeded']} refused for quota, "
        f"{creates['ThrottlingException']} throttled; {sum(task.try_number - 1 for task in trial.tasks())} retries."
    )
    assert [(task.state, task.try_number - task.raced) for task in trial.tasks()] == [("success", 1)] * MAPPED
    made = {int(job.tags["airflow:map-index"]): job.package_arn for job in trial.jobs}
    assert {index: trial.run.xcom("job", map_index=index) for index in range(MAPPED)} == made
    assert not creates["ThrottlingException"]
