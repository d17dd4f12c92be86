"""The sweep, over real task instances in Airflow's database."""

import json
from dataclasses import replace

import pytest
from airflow.models import DagRun, TaskInstance, Variable
from airflow.sdk import DAG, task_group
from airflow.sdk import task as python_task
from airflow.utils.session import create_session
from sqlalchemy import delete, update
from typer.testing import CliRunner

from airflow_agentrft import CustomizationHook, StopOrphanedJobsOperator, errors
from airflow_agentrft.cli import build_app
from airflow_agentrft.cli.jobs import sweep_by_database
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.owner import DETACHED_TAG, INSTALLATION_TAG, Owner
from airflow_agentrft.jobs.requests.step_args import OWN_TAGS, tag_value
from airflow_agentrft.jobs.submission import orphans
from airflow_agentrft.jobs.submission.orphans import TaskStatus, reason_orphaned
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.runtime import installation
from airflow_agentrft.runtime.compat import HAS_LOOPS, database, task_sdk
from tests.support.stepped_airflow import SteppedTask, pausing_clients
from tests.support.tasks import both_apis, one_task, started, trainer

pytestmark = pytest.mark.usefixtures("unpaced")
ARN = "arn:aws:sagemaker:us-west-2:123456789012:training-job/"


@pytest.fixture
def orphan(run_dag, service, monkeypatch):
    """Makes a task fail for good while its job runs on."""

    def make(technique="SFT", **changes):
        monkeypatch.setenv("AIRFLOW__AGENTRFT__OUTAGE_LIMIT", "0.1")
        service.script(Outcome(hold=True))
        faults = []
        service.after("Create*Job", lambda _: faults.append(service.inject("access_denied", "Describe*Job")), times=1)
        run = run_dag(one_task(service, technique, **changes))
        faults[0].clear()
        assert (run["train"].state, service.jobs[-1].status) == ("failed", "InProgress")
        return service.jobs[-1]

    return make


@pytest.fixture
def sweep(run_dag):
    def run(**options):
        with DAG("sweep") as dag:
            StopOrphanedJobsOperator(task_id="sweep", **options)
        return run_dag(dag)["sweep"]

    return run


def set_task_state(state):
    with create_session() as session:
        session.execute(update(TaskInstance).filter_by(dag_id="one").values(state=state))
        session.execute(update(DagRun).filter_by(dag_id="one").values(_state="running"))


def copy_of(service, job, name, tags):
    """A running job with `job`'s tags, changed by `tags`. None removes one."""
    copy = started(service, name=name)
    kept = [{"Key": key, "Value": value} for key, value in (job.tags | tags).items() if value is not None]
    service.client().add_tags(ResourceArn=copy.arn, Tags=kept)
    return copy


@both_apis
def test_an_orphan_is_reported_and_stopped_only_when_asked(orphan, sweep, technique):
    job = orphan(technique)

    report = sweep()
    assert (report.output, job.status) == ([job.arn], "InProgress")
    assert f"Job {job.name} belongs to one.train of run" in report.log

    assert (sweep(stop="true", grace=0).output, job.status) == ([job.arn], "Stopped")


def test_only_this_airflows_own_attached_jobs_are_stopped(orphan, sweep, service):
    job = orphan()
    started(service, name="untagged")
    copy_of(service, job, "foreign", {INSTALLATION_TAG: "another"})
    copy_of(service, job, "detached", {DETACHED_TAG: "true"})
    of_the_release = copy_of(service, job, "release", {INSTALLATION_TAG: None, DETACHED_TAG: None})

    result = sweep(stop=True, grace=0)

    assert result.output == [job.arn, of_the_release.arn]
    assert [each.name for each in service.jobs if each.stop_calls] == [job.name]


def test_a_copy_of_the_database_at_another_address_owns_none_of_the_jobs(orphan, sweep, monkeypatch):
    job = orphan()
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", "http://localhost:8081/staging")

    assert (sweep(stop=True, grace=0).output, job.status) == ([], "InProgress")


def test_a_job_that_its_task_did_not_wait_for_is_left_alone(run_dag, sweep, service):
    service.script(Outcome(hold=True))
    run_dag(one_task(service, wait_for_completion=False)).check()

    assert (sweep(stop=True, grace=0).output, service.jobs[0].status) == ([], "InProgress")


def test_a_job_is_marked_when_a_later_try_detaches_it(service, monkeypatch):
    service.script(Outcome(hold=True))
    task = SteppedTask(
        monkeypatch,
        pausing_clients(),
        lambda: trainer(service, aws_conn_id=None, wait_for_completion=task.try_number == 1),
    )
    for _ in range(2):
        task.trigger = None
        task.start()
        task.step()

    assert (task.state, [job.tags[DETACHED_TAG] for job in service.jobs]) == ("success", ["true"]), task.error


def test_a_run_id_that_no_tag_can_hold_is_not_taken_for_a_deleted_run(orphan, sweep, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DagRun, "generate_run_id", staticmethod(lambda **_: "try~again"))
        job = orphan()
    set_task_state("up_for_retry")
    assert sweep(stop=True, grace=0).output == []

    with create_session() as session:
        session.execute(delete(DagRun).filter_by(dag_id="one"))
    result = sweep(stop=True, grace=0)

    assert (result.output, job.status) == ([job.arn], "Stopped")
    assert "of run try~again, but that task no longer exists" in result.log


@pytest.mark.parametrize(("cleared", "status"), [(False, "Stopped"), (True, "InProgress")])
def test_a_task_cleared_during_the_grace_keeps_its_job(orphan, service, monkeypatch, cleared, status):
    job, waits = orphan(), []
    service.clock_skew = 601

    def sleep(seconds):
        waits.append(seconds)
        set_task_state(None if cleared else "failed")

    monkeypatch.setattr(orphans, "time", type("Clock", (), {"sleep": staticmethod(sleep)}))
    sweep = sweep_by_database(CustomizationHook(None).aws)
    left = sweep.stop(sweep.find(), grace=600)

    assert (waits, job.status, len(left)) == ([600], status, not cleared)


def test_a_job_younger_than_the_grace_is_only_reported(orphan, sweep):
    job = orphan()

    result = sweep(stop=True)

    assert (result.output, job.status) == ([job.arn], "InProgress")
    assert f"Job {job.name} is younger than the grace of 600 s" in result.log


def test_tags_that_cannot_be_read_are_no_proof_that_all_is_well(sweep, service):
    started(service)
    service.inject("access_denied", "ListTags")

    error = sweep().error

    assert isinstance(error, errors.InvalidInputError)
    assert "sagemaker:ListTags" in str(error)


def test_the_command_lists_and_stops(orphan):
    job = orphan()

    def run(*flags):
        result = CliRunner().invoke(build_app(), ["jobs", "orphans", "--json", *flags], catch_exceptions=False)
        return [(each["arn"], each["task_id"], each["stopped"]) for each in json.loads(result.stdout)]

    assert (run(), job.status) == ([(job.arn, "train", False)], "InProgress")
    assert (run("--stop", "--grace", "0"), job.status) == ([(job.arn, "train", True)], "Stopped")
    assert run() == []


def test_an_airflow_keeps_its_name(run_dag, service):
    for _ in range(2):
        run_dag(one_task(service)).check()

    with create_session() as session:
        keys = [each.key for each in session.query(Variable)]
    assert {job.tags[INSTALLATION_TAG] for job in service.jobs} == set(installation.names_from(keys))
    assert len(installation.names_from(keys)) == 1


@pytest.mark.parametrize(
    ("task", "is_orphan"),
    [
        (None, True),
        *((TaskStatus(state, "running"), True) for state in ("failed", "success", "skipped", "removed")),
        *((TaskStatus(state, "running"), False) for state in (None, "up_for_retry", "scheduled", "restarting")),
        (TaskStatus(None, "queued"), False),
        (TaskStatus("up_for_retry", "failed"), True),
        (TaskStatus("running", "running"), False),
        (TaskStatus("deferred", "running", ARN + "ours"), False),
        (TaskStatus("deferred", "running", ARN + "newer"), True),
        (TaskStatus("deferred", "running", "s3://a-custom-xcom-backend/reference"), False),
    ],
)
def test_what_makes_an_orphan(task, is_orphan):
    assert bool(reason_orphaned(Job("ours", "TrainingJob", ARN + "ours", "InProgress"), task)) is is_orphan


@pytest.mark.parametrize(
    ("run_id", "users_tags", "certain"),
    [("plain", 44, True), ("a~b", 0, True), ("plain", 46, False), ("~" * 250, 0, False)],
    ids=["just room", "odd id", "no room", "id too long"],
)
def test_the_tags_name_an_airflow_only_if_they_name_the_task_exactly(run_id, users_tags, certain):
    owner = Owner(TaskInstanceId("dag", run_id, "task", 3), installation="ours")

    tags = {key: tag_value(value) for key, value in owner.tags(beside=list(map(str, range(users_tags)))).items()}

    assert (Owner.from_tags(tags) == owner) is certain
    assert (tags.keys() == set(OWN_TAGS)) is not certain


@pytest.mark.skipif(not HAS_LOOPS, reason="Task loops came with Airflow 3.4.")
@pytest.mark.parametrize("is_mapped", [False, True])
def test_only_the_job_of_an_iteration_that_has_ended_is_an_orphan(run_dag, local_sagemaker, is_mapped):
    service, hook, found = local_sagemaker, CustomizationHook(None), []

    @python_task
    def start(name, *, loop, ti=None):
        """Leaves its job running, and then sweeps while it is still at work itself."""
        service.script(Outcome(hold=True))
        tags = Owner(task_sdk.identify(ti), installation.name_for_new_jobs()).tags()
        request = service.sample_request("SFT", f"{name}-{loop.index}")
        request["Tags"] = [{"Key": key, "Value": tag_value(value)} for key, value in tags.items()]
        hook.client("sagemaker").create_training_job(**request)
        found.append(StopOrphanedJobsOperator(task_id="sweep", aws_conn_id=None).execute({"ti": ti}))

    @task_group
    def rounds():
        _ = start.expand(name=["job"]) if is_mapped else start("job")

    with DAG("rounds") as dag:
        rounds.loop(max_iterations=2)

    run = run_dag(dag).check()

    assert found == [[], [service.jobs[0].arn]]
    assert [job.tags["airflow:iteration"] for job in service.jobs] == ["1", "2"]
    # The command reads the database.
    tasks = [Owner.from_tags(job.tags).task for job in service.jobs]
    assert [database.read_status(each).state for each in tasks] == ["success", "success"]
    assert database.read_status(replace(tasks[1], trajectory=2)) is None
    assert [each.run_id for each in tasks] == [run.run_id] * 2
