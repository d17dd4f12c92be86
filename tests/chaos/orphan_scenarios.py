"""Ways in which a job could outlive its task unnoticed."""

import time

from tests.chaos.stack_scenarios import TRIGGERERS, down, one_on_each_api, paused, sole_holder, start_on_one_triggerer
from tests.chaos.trial import APIS, scenario, trainer

GRACE = 5


def set_pool(trial, slots):
    trial.stack.admin.upsert("pools", [{"name": trial.job_prefix, "slots": slots}])


def in_its_own_pool(trial, api):
    return [trainer(trial, api, pool=trial.job_prefix)]


@scenario("Task cleared while its pool is full", in_its_own_pool, variants=[{"api": api} for api in APIS])
def cleared_behind_a_full_pool(trial, api):
    set_pool(trial, 1)
    trial.start()
    trial.waiting()
    set_pool(trial, 0)
    trial.clear(trial.job())
    trial.is_stopped(trial.job())
    trial.until(lambda: trial.task().state == "scheduled", "the task to wait for its pool")
    set_pool(trial, 1)
    trial.finish(number=2, tries=2)


@scenario("Run deleted and made again", one_on_each_api(), stack="failover")
def run_made_again(trial):
    """The old triggers' on_kill comes only when tasks of the same ids are at work again."""
    start_on_one_triggerer(trial)
    holder, _ = sole_holder(trial)
    old = trial.jobs
    trial.may_stop |= {job.name for job in old}
    trial.of_deleted_tasks |= {job.name for job in old}
    with paused(trial, trial.stack.processes.members(holder)[1:]):
        trial.run.mark("failed")  # Airflow deletes only a run that has ended.
        trial.stack.admin.request("DELETE", trial.run.path).raise_for_status()
        trial.run = trial.stack.admin.trigger(trial.dag_id, run_id=trial.run.run_id)
        trial.until(lambda: all(task.has_job for task in trial.tasks()), "the new run's jobs")
    for job in old:
        trial.is_stopped(job)
    for api in APIS:
        trial.finish(number=2, tries=1, task_id=api)


def sweeper(trial):
    """It waits until the scenario opens its pool."""
    arguments = {"task_id": "sweep", "stop": True, "grace": GRACE, "pool": trial.job_prefix}
    return {"operator": "StopOrphanedJobsOperator", **arguments}


def wait_out_the_grace(trial, jobs):
    """The sweep spares a job younger than the grace, by a clock that it reads in whole seconds."""
    trial.until(lambda: all(time.time() - job.created > GRACE + 2 for job in jobs), "the jobs to outlive the grace")


def orphans_and_others(trial):
    slow_retry = {"mode": "blocking", "retry_delay": 3600}
    return [
        trainer(trial, "agent", task_id="marked"),
        trainer(trial, "training", "blocking", task_id="killed", retries=0),
        trainer(trial, "training", task_id="between_tries", **slow_retry),
        trainer(trial, "agent", task_id="will_retry", **slow_retry),
        trainer(trial, "training", task_id="detached", wait_for_completion=False),
        trainer(trial, "training", task_id="watched"),
        sweeper(trial),
    ]


@scenario("Orphans swept", orphans_and_others, stack="failover")
def swept(trial):
    """The other Airflows of the run have jobs in the same account, whose DAGs this one does not know."""
    set_pool(trial, 0)
    trial.start()
    for task_id, state in (("killed", "failed"), ("between_tries", "up_for_retry"), ("will_retry", "up_for_retry")):
        trial.until(lambda name=task_id: trial.task(name).has_job, f"{task_id} to have a job")
        trial.kill_worker(task_id, supervisor=False)
        trial.until(lambda name=task_id, state=state: trial.task(name).state == state, f"{task_id} to be {state}")
    for task_id in ("marked", "watched"):
        trial.waiting(task_id)
    trial.ended("detached")
    orphans = [trial.job(task_id=task_id) for task_id in ("marked", "killed", "between_tries")]
    trial.may_stop.add(orphans[1].name)
    wait_out_the_grace(trial, orphans)
    with down(trial, TRIGGERERS):
        trial.mark(orphans[0], task_id="marked")
        trial.mark(orphans[2], task_id="between_tries")
        set_pool(trial, 1)
        assert trial.ended("sweep").state == "success"
    assert sorted(trial.run.xcom("sweep")) == sorted(job.arn for job in orphans)
    for job in orphans:
        trial.is_stopped(job)
    for task_id in ("will_retry", "detached", "watched"):
        trial.job(task_id=task_id).complete()
    trial.succeeds_with(trial.job(task_id="watched"), tries=1, task_id="watched")
