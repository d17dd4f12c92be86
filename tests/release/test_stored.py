"""What a release stored opens in every later one. Never edit a sample in `stored/`: add one for the new format."""

import json
import shutil
from pathlib import Path

import pytest

from airflow_agentrft import AgentRFTOperator, MaxSteps, StopFile, Timeout, errors
from airflow_agentrft.runtime.xcom_values import JobStatus
from airflow_agentrft.triggers.job import JobTrigger
from airflow_agentrft.triggers.sandbox import SandboxTrigger
from tests.agents.test_prompt_search import Stars, search
from tests.jobs.requests.verl.test_operator import one_task as verl_dag
from tests.support.stepped_airflow import SteppedTask, pausing_clients
from tests.support.tasks import arguments, started

STORED = Path(__file__).with_name("stored")


def sample():
    return json.loads((STORED / "task-1.json").read_text())


def stepped_task(service, monkeypatch):
    stop_when = MaxSteps(2) | (Timeout(3600) & StopFile("s3://acme/stop"))
    options = arguments(service, "AgentRFT", aws_conn_id=None, stop_when=stop_when)
    return SteppedTask(monkeypatch, pausing_clients(), lambda: AgentRFTOperator(**options))


@pytest.fixture
def job(local_sagemaker):
    return started(local_sagemaker, "AgentRFT", sample()["state"]["agentrft_job"]["name"])


@pytest.fixture
def task(local_sagemaker, monkeypatch):
    """As an earlier release left it: deferred, in its first try."""
    task = stepped_task(local_sagemaker, monkeypatch)
    task.state, task.try_number = "deferred", 1
    task.store.update(sample()["state"])
    return task


def finish(task):
    while task.state not in {"success", "failed", "up_for_retry"}:
        if task.trigger:
            task.poll()
        else:
            task.start()
            task.step()
    return task.output


def test_a_stored_trigger_stops_its_job_on_its_condition(task, job):
    task.trigger = sample()["trigger"]
    job.step(2)

    assert finish(task) == job.package_arn is not None
    assert (job.status, "2" in task.xcom["job"]["stop_reason"]) == ("Stopped", True)


def test_a_stored_event_and_stop_request_are_delivered(task, job):
    task.state, task.event = "scheduled", sample()["event"]
    task.xcom.update(sample()["xcom"])

    assert finish(task) == sample()["event"]["job"]["output_model_package_arn"] is not None


def test_a_retry_adopts_the_job_of_a_stored_record(task, job, local_sagemaker):
    task.start()
    task.step()
    job.complete(package=True)

    assert [finish(task)] == [each.package_arn for each in local_sagemaker.jobs]


def test_a_format_from_a_later_release_is_refused_and_starts_nothing(task, job, local_sagemaker):
    task.store["agentrft_job"]["version"] = 999
    task.state = "up_for_retry"
    task.start()
    task.step()

    assert (task.state, local_sagemaker.running) == ("failed", [job])
    assert isinstance(task.error, errors.InvalidInputError)
    with pytest.raises(errors.InvalidInputError, match="format 999"):
        JobTrigger(**sample()["trigger"] | {"version": 999})


def test_a_verl_retry_finds_its_stored_checkpoint_folder(local_sagemaker, monkeypatch):
    stored = json.loads((STORED / "verl-1.json").read_text())
    task = SteppedTask(monkeypatch, pausing_clients(), lambda: verl_dag(local_sagemaker, aws_conn_id=None).tasks[0])
    task.store.update(stored)

    task.start()
    task.step()

    assert stored["agentrft_verl"]["workspace"] in local_sagemaker.jobs[0].request["CheckpointConfig"]["S3Uri"]


def test_a_stored_status_opens_in_the_panel():
    stored = sample()["xcom"]["agentrft_status"]

    assert JobStatus.from_json(stored).job.to_json().items() >= stored["job"].items()


def test_a_stored_sandbox_trigger_is_rebuilt():
    assert SandboxTrigger(**sample()["sandbox_trigger"]).serialize()[1].items() >= sample()["sandbox_trigger"].items()


@pytest.fixture
def saved_search(tmp_path, monkeypatch):
    """A search resumes only within its own run, and with the gepa that pickled it."""
    monkeypatch.setattr("airflow.models.DagRun.generate_run_id", lambda **_: "stored")
    monkeypatch.setattr("airflow_agentrft.agents.search.problem.version", lambda _: "0.1.4")
    return Path(shutil.copy(STORED / "search-1.state", tmp_path))


def test_a_saved_search_goes_on_where_it_stopped(run_dag, saved_search):
    adapter = Stars()

    result = run_dag(search(adapter, state_uri=str(saved_search))).check()["search"]

    assert (result.output["prompts"], adapter.asked[0]) == ({"text": "go****"}, ("go*", 3))


def test_a_search_from_a_later_release_is_not_overwritten(run_dag, saved_search):
    saved_search.write_bytes(later := saved_search.read_bytes().replace(b'"format": 1', b'"format": 999'))

    result = run_dag(search(Stars(), state_uri=str(saved_search)))["search"]

    assert ("format 999" in str(result.error), saved_search.read_bytes()) == (True, later)
