"""Tasks are deferred under release 0.2 on Airflow 3.3.2, and resume under this checkout on its Airflow."""

import signal
import sys

from airflow_agentrft.local.service import DeploymentOutcome
from tests.chaos.serving_scenarios import accepted, deploy, package_of, served
from tests.chaos.trial import APIS, scenario, trainer

COMPONENTS = ("triggerer-1", "scheduler", "dag-processor", "api-server")
ARMS = {"tags": [{"arm": "a"}, {"arm": "b"}]}
JOBS = 6


def of_every_kind(trial):
    """With a cap, so that the budget's Variables and the triggers' caps go through the upgrade too."""
    single = [trainer(trial, api, task_id=api, max_run_cost=5000) for api in APIS]
    mapped = [trainer(trial, "training", task_id=name, expand=ARMS) for name in ("mapped", "cleared")]
    deployment = deploy(trial, "deploy")
    del deployment["take_over"]  # Release 0.2 has no such argument.
    return [*single, *mapped, deployment]


def wait_until_all_are_deferred(trial):
    """Through the REST API, since `Trial.tasks` knows only today's tables. Returns the deployment's pending change."""

    def held_component():
        changes = [each for each in list(trial.service.pending_changes) if each.name == f"{trial.job_prefix}-model"]
        return len(trial.jobs) == JOBS and {task["state"] for task in trial.run.tasks()} == {"deferred"} and changes

    trial.until(held_component, "every job and the component to be created")
    trial.lasts(10)  # A task that has just made its job or component may still be on its way to the next deferral.
    return trial.until(held_component, "every task to be deferred")[0]


def upgrade(trial):
    stack = trial.stack
    for name in COMPONENTS:
        stack.processes.stop(name, signal.SIGTERM)
    trial.faults += 1
    stack.python = sys.executable
    stack.migrate()
    for name in reversed(COMPONENTS):
        stack.start(name)
    stack.processes.wait_for(stack.is_healthy, "the upgraded Airflow to start")


def jobs_of(trial, task_id):
    return [job for job in trial.jobs if job.tags["airflow:task-id"] == task_id]


def succeed_with(trial, task_id, jobs):
    for job in jobs:
        job.complete()
    trial.until(lambda: all(task.state == "success" for task in trial.tasks() if task.task_id == task_id), task_id)
    for job in jobs:
        assert trial.run.xcom(task_id, map_index=int(job.tags["airflow:map-index"])) == job.package_arn is not None


@scenario("Upgrade from 0.2 on Airflow 3.3.2", of_every_kind, stack="upgrade")
def upgraded(trial):
    trial.service.script_deployment(DeploymentOutcome(hold=True), name=trial.job_prefix, kind="component")
    trial.start()
    component = wait_until_all_are_deferred(trial)
    assert trial.stack.admin.get("version")["version"] == "3.3.2"
    tries = {(task["task_id"], task["map_index"]): task["try_number"] for task in trial.run.tasks()}

    upgrade(trial)

    for task_id in (*APIS, "mapped"):
        succeed_with(trial, task_id, jobs_of(trial, task_id))
    component.finish()
    assert trial.ended("deploy").state == "success"
    assert served(trial) == [package_of(trial, "deploy")]
    assert [accepted(trial, each) for each in ("CreateEndpoint", "CreateInferenceComponent")] == [1, 1]
    assert len(trial.jobs) == JOBS
    assert all(task.try_number - task.raced <= tries[task.task_id, task.map_index] for task in trial.tasks())

    # Airflow 3.4 moves a mapped task that began on 3.3 to new task instances when all of it is cleared.
    old = jobs_of(trial, "cleared")
    trial.may_stop |= {job.name for job in old}
    trial.may_replace |= {job.name for job in old}
    trial.run.clear("cleared")
    trial.faults += 1
    for job in old:
        trial.is_stopped(job)
    trial.until(lambda: len([job for job in jobs_of(trial, "cleared") if job.started]) == 4, "the two new jobs")
    succeed_with(trial, "cleared", jobs_of(trial, "cleared")[2:])
