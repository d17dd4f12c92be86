"""One scenario at work: its DAG run, its jobs, and the faults that it was dealt."""

import time
from dataclasses import dataclass, field

import psutil
from sqlalchemy import text

from airflow_agentrft.jobs.task_instance import ENDED_STATES

APIS = ("training", "agent")
RETRY_SECONDS = 420
RETRIES = 3
DUPLICATES, ORPHANS, STOPPED = "Duplicates", "Orphans", "Healthy jobs stopped"

# Dozens of scenarios poll at once, which through the REST API would cost more than the tasks do.
# `raced` counts the tries that Airflow took by mistaking a deferring worker's exit for a crash (apache/airflow#72716).
TASKS = text("""
    select ti.id, task_id, state, try_number, max_tries, pid, trigger_id, triggerer_id, region_id,
        case when region.node_id <> task_id then -1 else region_index end as map_index,
        case when region.node_id <> task_id then region_index else 0 end as iteration,
        exists(select from xcom_v2 where (task_instance_id, key) = (ti.id, 'job_arn')) as has_job,
        (
            select count(distinct attempt.id)
            from task_instance attempt
                join log mismatch on mismatch.task_instance_id = attempt.id
                join log deferral on deferral.task_instance_id = attempt.id
            where (attempt.dag_id, attempt.task_id, attempt.region_id, attempt.region_index)
                    = (ti.dag_id, ti.task_id, ti.region_id, ti.region_index)
                and deferral.event = 'deferred' and mismatch.event = 'state mismatch'
                and mismatch.extra like '%finished with state success%'
        ) as raced
    from task_instance ti
        left join trigger on trigger.id = trigger_id
        left join dynamic_region region on region.id = region_id
    where ti.dag_id = :dag_id and working_set order by task_id, region_index
""")

SCENARIOS = {}


@dataclass
class Scenario:
    name: str
    family: str
    stack: str
    play: object
    tasks: object
    options: dict
    #: For a control, whose operator is broken on purpose: the damage that must be found.
    causes: str | None = None


def scenario(family, tasks, *, stack="main", variants=({},)):
    """Register `play(trial, **variant)` for each variant. `tasks(trial, **variant)` describes its DAG."""

    def register(play):
        for options in variants:
            name = "-".join([play.__name__, *options.values()])
            SCENARIOS[name] = Scenario(name, family, stack, play, tasks, options)
        return play

    return register


def trainer(trial, api, mode="deferred", **arguments):
    service = trial.service
    common = {
        "task_id": "job",
        "base_job_name": trial.job_prefix,
        "deferrable": mode == "deferred",
        "model": service.model,
        "role": service.role_arn,
        "s3_output_path": service.output_path,
        "model_package_group": service.group,
        "accept_eula": True,
        "retries": RETRIES,
    }
    if api == "training":
        return common | {"operator": "SFTOperator", "training_dataset": service.datasets["SFT"]} | arguments
    agent = {
        "operator": "AgentRFTOperator",
        "training_dataset": service.datasets["AgentRFT"],
        "agent_env": service.agent_arn,
        "checkpoint_package_group": service.checkpoint_group,
        "mlflow_resource_arn": service.mlflow_app_arn,
    }
    return common | agent | arguments


@dataclass
class Trial:
    """`may_replace` and `may_stop` name the jobs that the user gave up. All else that the service holds is damage."""

    scenario: Scenario
    job_prefix: str
    service: object
    dag_id: str
    stack: object = None
    database: object = None
    run: object = None
    faults: int = 0
    #: The iteration that the methods mean for a task in a loop.
    iteration: int = 0
    may_replace: set = field(default_factory=set)
    may_stop: set = field(default_factory=set)
    of_deleted_tasks: set = field(default_factory=set)
    notes: list = field(default_factory=list)

    def start(self):
        self.run = self.stack.trigger(self.dag_id)

    def until(self, condition, what, timeout=RETRY_SECONDS):
        def unharmed_and_met():
            assert not self.duplicates(), "A job was paid for twice."
            assert not self.wrongly_stopped(), "A healthy job was stopped."
            return condition()

        return self.stack.processes.wait_for(unharmed_and_met, what, timeout, every=1)

    # What there is to see.

    def tasks(self):
        with self.database.connect() as connection:
            return connection.execute(TASKS, {"dag_id": self.dag_id}).all()

    def task(self, task_id="job"):
        return next(task for task in self.tasks() if task.task_id == task_id and task.iteration in (0, self.iteration))

    def enter_iteration(self, iteration):
        self.until(lambda: any(task.iteration == iteration for task in self.tasks()), f"iteration {iteration}")
        self.iteration = iteration

    def about(self, task_id, method="GET", suffix="", **options):
        """Call the REST API about one task instance. In a loop, Airflow needs its region."""
        task = self.task(task_id)
        region = {"region_id": str(task.region_id), "region_index": task.iteration} if task.iteration else {}
        path = f"{self.run.path}/taskInstances/{task_id}{suffix}"
        return self.stack.admin.request(method, path, params=region, **options).raise_for_status().json()

    def log(self, task_id="job", map_index=-1):
        return self.stack.task_log(self.run, task_id, map_index, self.iteration)

    @property
    def jobs(self):
        jobs = self.service.jobs
        return [j for j in jobs if j.name.startswith(self.job_prefix) or j.tags.get("airflow:dag-id") == self.dag_id]

    def owns(self, call):
        return call.job_name.startswith(self.job_prefix)

    def job(self, number=1, task_id="job"):
        """Wait for a task's job. One that a sensor watches has no tags."""

        def exists():
            task = self.task(task_id)
            jobs = [job for job in self.jobs if job.started and job.tags.get("airflow:task-id", "job") == task_id]
            assert len(jobs) >= number or task.state not in ENDED_STATES, f"{task} ended without job {number}"
            return jobs[number - 1 :]

        return self.until(exists, f"job {number} of {task_id}")[0]

    def waiting(self, task_id="job", tries=1):
        """Wait until this try is watching its job, from a trigger or from its worker."""

        def is_watching():
            task = self.task(task_id)
            assert task.state not in ENDED_STATES, f"{task} ended instead of waiting"
            if task.try_number - task.raced < tries or not task.has_job:
                return False
            if self.scenario.options.get("mode", "deferred") != "deferred":
                return task.state == "running" and ": InProgress" in self.log(task_id).rpartition("Pre Execute")[2]
            return task.state == "deferred" and f"(ID {task.trigger_id}) starting" in self.log(task_id)

        self.until(is_watching, f"try {tries} of {task_id} to wait for its job")

    def ended(self, task_id="job"):
        self.until(lambda: self.task(task_id).state in ENDED_STATES, f"{task_id} to end")
        return self.task(task_id)

    def succeeds_with(self, job, *, tries, task_id="job"):
        task = self.ended(task_id)
        assert (task.state, task.try_number - task.raced) == ("success", tries)
        assert job.package_arn
        assert self.about(task_id, suffix="/xcomEntries/return_value")["value"] == job.package_arn

    def finish(self, *, tries, number=1, task_id="job"):
        """Complete the job once its task waits for it, and expect that job's package from the task."""
        job = self.job(number, task_id)
        self.waiting(task_id, tries)
        job.complete()
        self.succeeds_with(job, tries=tries, task_id=task_id)

    def is_stopped(self, job):
        self.until(lambda: job.status == "Stopped", f"{job.name} to be stopped", timeout=150)

    # What people and machines do to a task.

    def clear(self, job, task_id="job"):
        self.may_stop.add(job.name)
        self.may_replace.add(job.name)
        self.clear_instance(self.task(task_id))

    def clear_instance(self, task):
        """With Airflow's defaults, which also delete the task's stored state."""
        body = {"dag_run_id": self.run.run_id, "task_instance_ids": [str(task.id)], "only_failed": False}
        self.stack.admin.post(f"dags/{self.dag_id}/clearTaskInstances", body | {"dry_run": False})
        self.faults += 1

    def try_after_clear(self, job):
        """The number of the try that carries on after a first clear.

        Of several tasks cleared on their workers at once, Airflow counts one as cleared and merely retries the rest.
        Such a retry finds its job stopped, and must ask for another clear instead of paying for a job unasked.
        """
        self.until(lambda: self.task().try_number > 1, "the second try")
        if self.task().max_tries > RETRIES or job.status == "InProgress":
            return 2
        self.settle()
        assert "Clear the task to start a new job" in self.log()
        self.notes.append(f"{self.scenario.name}: Airflow took the clear for a retry, so it was repeated.")
        self.run.clear("job")
        return 3

    def mark(self, job, state="failed", task_id="job"):
        self.may_stop.add(job.name)
        if self.iteration:
            self.about(task_id, "PATCH", json={"new_state": state})
        else:
            self.run.mark(state, task_id)
        self.faults += 1

    def kill_worker(self, task_id="job", *, supervisor):
        """SIGKILL the task's process and, as when a machine is lost, the one that would report its death."""
        task = psutil.Process(self.task(task_id).pid)
        victims = [task.parent(), task] if supervisor else [task]
        assert set(victims) <= set(self.stack.processes.members("scheduler")[1:])
        self.faults += 1
        for victim in victims:
            victim.kill()

    def settle(self):
        """Wait until Airflow is done with the run. The scheduler overwrites a clear that comes as it ends a run."""
        pid = self.task().pid
        self.until(lambda: self.run.state() in ENDED_STATES, "the run to end")
        self.until(lambda: pid not in {p.pid for p in self.stack.processes.members("scheduler")}, "the worker to exit")

    def lasts(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end, f"{seconds} s to pass")

    # The verdict, from the service's own state.

    def duplicates(self):
        """Jobs that follow one of the same task that was not given up, or that had not ended yet."""
        latest, found = {}, []
        for job in (job for job in self.jobs if job.name not in self.of_deleted_tasks):
            task = tuple(job.tags.get(f"airflow:{name}") for name in ("task-id", "map-index", "iteration"))
            old, latest[task] = latest.get(task), job
            if old and (old.name not in self.may_replace or old.running or old.ended > job.created):
                found.append(job)
        return found

    def wrongly_stopped(self):
        return [job for job in self.jobs if job.status in ("Stopping", "Stopped") and job.name not in self.may_stop]

    def damage(self):
        """For when the scenario is over. It has ended every job that a task still wanted."""
        orphans = [job for job in self.jobs if job.status == "InProgress"]
        return {DUPLICATES: self.duplicates(), ORPHANS: orphans, STOPPED: self.wrongly_stopped()}
