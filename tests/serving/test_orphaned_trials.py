"""The sweep deletes a trial endpoint that its DAG run has left behind, and no other."""

import json
import sys

import pytest
from airflow.models import DagRun
from airflow.sdk import DAG
from airflow.utils.session import create_session
from sqlalchemy import update
from typer.testing import CliRunner

from airflow_agentrft import DeployEndpointOperator, StopOrphanedJobsOperator
from airflow_agentrft.cli import build_app
from airflow_agentrft.serving import names, orphaned_trials
from tests.serving.tasks import trials

pytestmark = pytest.mark.usefixtures("unpaced")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(orphaned_trials, "POLL_SECONDS", 0.02)


@pytest.fixture
def this_airflow(monkeypatch):
    monkeypatch.setattr("airflow_agentrft.runtime.installation.name_for_new_jobs", lambda: "this")


def abandon_trial(tasks):
    task = tasks.endpoint(tasks.service.add_package())
    return task.until(f"Creating {names.component(names.trial('support'))}")


def find(hook, installation="this"):
    return orphaned_trials.find(hook.aws, [installation], lambda dag_id, run_id: False)


def set_run_state(state):
    with create_session() as session:
        session.execute(update(DagRun).filter_by(dag_id="dies").values(_state=state))


@pytest.mark.parametrize("by", ["operator", "command"])
def test_the_trial_of_a_task_whose_last_try_died_is_deleted_once_its_run_has_ended(service, tasks, run_dag, by):
    serving = tasks.serving()
    with DAG("dies") as dies:
        DeployEndpointOperator(
            task_id="deploy",
            model=service.add_package(),
            endpoint_name="support",
            role=service.role_arn,
            smoke_test=lambda chat: sys.exit(1),
            deferrable=False,
            poll_interval=0.02,
        )
    with DAG("sweep") as sweep:
        StopOrphanedJobsOperator(task_id="sweep", stop="{{ params.stop }}")
    assert run_dag(dies)["deploy"].state == "failed"
    trial = service.endpoints[names.trial("support")].arn

    def swept(stop):
        if by == "command":
            flags = ["--stop", "--yes"] if stop else []
            result = CliRunner().invoke(build_app(), ["jobs", "orphans", "--json", *flags], catch_exceptions=False)
            found = json.loads(result.stdout)
            assert all(each["stopped"] is stop for each in found)
            return [each["arn"] for each in found], bool(trials(service))
        return run_dag(sweep, conf={"stop": stop}).check()["sweep"].xcom["trial_endpoints"], bool(trials(service))

    set_run_state("running")
    assert swept(stop=True) == ([], True)
    set_run_state("failed")
    assert swept(stop=False) == ([trial], True)
    assert swept(stop=True) == ([trial], False)
    assert service.endpoints["support"].serves == [serving]


def test_a_trial_is_left_alone_unless_its_run_can_be_looked_up(tasks, hook, this_airflow):
    abandon_trial(tasks)
    assert (len(find(hook)), find(hook, "another")) == (1, [])

    later = tasks.endpoint(tasks.service.add_package())
    later.run_id = "an~id that no tag holds"
    later.step()

    assert trials(tasks.service)
    assert find(hook) == []


def test_a_trial_that_a_later_task_has_claimed_is_left_to_it(service, tasks, hook, this_airflow):
    first = abandon_trial(tasks)
    (orphan,) = find(hook)
    later = tasks.endpoint(service.add_package()).until(f"Creating {names.trial('support')}")

    assert not orphaned_trials.delete(hook.aws, orphan)
    assert later.run()["model_package_arn"] != first.arguments["model"]


def test_a_role_that_may_not_list_endpoints_finds_none(service, tasks, hook, this_airflow):
    abandon_trial(tasks)
    service.inject("access_denied", "ListEndpoints")

    assert find(hook) == []
