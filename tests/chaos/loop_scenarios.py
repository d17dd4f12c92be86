"""Faults that strike the second of a loop's three iterations. Each iteration must behave as a task of its own."""

from tests.chaos.orphan_scenarios import set_pool, sweeper, wait_out_the_grace
from tests.chaos.stack_scenarios import TRIGGERERS, down
from tests.chaos.trial import APIS, scenario, trainer

FAMILY = "Fault in a later iteration of a loop"
ON_BOTH_APIS = [{"api": api} for api in APIS]


def looped(trial, api):
    return [trainer(trial, api, iterations=3, max_run_cost=500)]


def finish_iteration(trial, iteration, *, job, tries=1):
    """`job` numbers the jobs of all iterations together."""
    trial.enter_iteration(iteration)
    trial.finish(number=job, tries=tries)


def start_and_reach_the_second_job(trial):
    trial.start()
    finish_iteration(trial, 1, job=1)
    trial.enter_iteration(2)
    trial.waiting()
    return trial.job(2)


def ends_with_jobs(trial, count):
    trial.settle()
    assert (trial.run.state(), len(trial.jobs)) == ("success", count)


@scenario(FAMILY, looped, variants=ON_BOTH_APIS)
def loop_worker_killed(trial, api):
    """The retry must adopt the job of its own iteration, and not that of the first."""

    def strike(call):
        if trial.owns(call) and len(trial.jobs) == 2 and not trial.faults:
            trial.iteration = 2
            trial.kill_worker(supervisor=False)

    trial.service.after("Create*", strike)
    trial.start()
    trial.enter_iteration(1)
    trial.waiting()
    trial.job().complete()
    finish_iteration(trial, 2, job=2, tries=2)
    finish_iteration(trial, 3, job=3)
    ends_with_jobs(trial, 3)


@scenario(FAMILY, looped, variants=ON_BOTH_APIS)
def loop_cleared(trial, api):
    job = start_and_reach_the_second_job(trial)
    trial.clear(job)
    trial.is_stopped(job)
    finish_iteration(trial, 2, job=3, tries=2)
    finish_iteration(trial, 3, job=4)
    ends_with_jobs(trial, 4)


@scenario(FAMILY, looped, variants=ON_BOTH_APIS[:1])
def loop_gate_cleared(trial, api):
    """Clearing the first iteration's gate makes Airflow replace the second iteration with new task instances."""
    job, replaced = start_and_reach_the_second_job(trial), trial.task()
    gate = next(task for task in trial.tasks() if task.task_id != "job" and task.iteration == 1)
    trial.may_stop.add(job.name)
    trial.of_deleted_tasks.add(job.name)
    trial.clear_instance(gate)
    trial.is_stopped(job)
    trial.until(lambda: any(t.iteration == 2 and t.region_id != replaced.region_id for t in trial.tasks()), "the rerun")
    finish_iteration(trial, 2, job=3)
    finish_iteration(trial, 3, job=4)
    ends_with_jobs(trial, 4)


@scenario(FAMILY, looped, variants=ON_BOTH_APIS)
def loop_marked(trial, api):
    """Marked as a success, so that the next iteration is at work while the trigger decides whether to stop its job."""
    job = start_and_reach_the_second_job(trial)
    trial.mark(job, "success")
    trial.is_stopped(job)
    finish_iteration(trial, 3, job=3)
    ends_with_jobs(trial, 3)


@scenario(FAMILY, lambda trial: [*looped(trial, "training"), sweeper(trial)], stack="failover")
def loop_swept(trial):
    """The second iteration is marked while no triggerer runs. The sweep must stop its job and spare the third's."""
    set_pool(trial, 0)
    orphan = start_and_reach_the_second_job(trial)
    with down(trial, TRIGGERERS):
        trial.mark(orphan, "success")
        trial.enter_iteration(3)
        trial.until(lambda: trial.task().state == "deferred", "the third iteration to defer")
        wait_out_the_grace(trial, trial.jobs)
        set_pool(trial, 1)
        assert trial.ended("sweep").state == "success"
    assert trial.run.xcom("sweep") == [orphan.arn]
    trial.is_stopped(orphan)
    finish_iteration(trial, 3, job=3)
