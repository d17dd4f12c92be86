"""A task's view of its own state and of the other tasks in its run, through Airflow's real API."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, get_current_context, task, task_group
from airflow.sdk.exceptions import AirflowRuntimeError, AirflowSkipException, ErrorType
from airflow.sdk.execution_time.comms import ErrorResponse

from airflow_agentrft.jobs.submission.record import Record
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import HAS_LOOPS, task_sdk
from airflow_agentrft.runtime.task_states import dropped_job, given_up, read_state
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.runtime.upstream import RunReader


def test_airflows_private_call_still_tells_each_state(run_dag):
    with DAG("states") as dag:

        @task
        def mapped(number):
            return number

        @task
        def ask(ti=None):
            me = task_sdk.identify(ti)
            tasks = {
                "itself": me,
                "mapped": replace(me, task_id="mapped", map_index=0),
                "not started": replace(me, task_id="later"),
                "deleted": replace(me, run_id="no_such_run"),
            }
            return {name: [read_state(each), given_up(each)] for name, each in tasks.items()}

        mapped.expand(number=[1]) >> ask() >> mapped.override(task_id="later")(1)

    assert run_dag(dag).check()["ask"].output == {
        "itself": ["running", False],
        "mapped": ["success", True],
        "not started": [None, True],
        "deleted": ["removed", True],
    }


def test_a_task_whose_state_cannot_be_read_is_not_given_up(caplog):
    # Outside a worker or a triggerer there is nobody to ask.
    assert not given_up(TaskInstanceId("dag", "run", "task"))
    assert "Could not read the task's state" in caplog.text


def test_a_call_that_airflow_has_moved_is_logged_as_an_error(monkeypatch, caplog):
    monkeypatch.delattr("airflow.sdk.execution_time.task_runner.RuntimeTaskInstance.get_task_states")

    assert not given_up(TaskInstanceId("dag", "run", "task"))
    assert [record.levelname for record in caplog.records if "agentrft doctor" in record.message] == ["ERROR"]


@pytest.mark.skipif(not HAS_LOOPS, reason="Task loops came with Airflow 3.4.")
def test_a_task_sees_its_own_iteration_and_a_loop_from_outside(run_dag):
    def seen(*task_ids, **options):
        context = get_current_context()
        instances = RunReader(context).instances(*map(dag.get_task, task_ids), **options)
        return {each.label: [each.state, each.pull()] for each in instances}

    @task
    def trial(number, *, loop):
        if (loop.index, number) == (1, 1):
            raise AirflowSkipException
        return 10 * loop.index + number

    @task(trigger_rule="none_failed")
    def inside(ti=None):
        previous = RunReader(get_current_context()).previous(dag.get_task("rounds.trial"), map_index=0)
        return {"seen": seen("before", "rounds.trial"), "previous": previous, "up": given_up(task_sdk.identify(ti))}

    @task
    def after():
        return [seen("rounds.trial"), seen("rounds.trial", all_iterations=True)]

    @task_group
    def rounds():
        trial.expand(number=[0, 1]) >> inside()

    with DAG("loop") as dag:
        task(lambda: "start", task_id="before")() >> rounds.loop(max_iterations=2) >> after()

    run = run_dag(dag).check()

    before = {"before": ["success", "start"]}
    first = {"rounds.trial#1[0]": ["success", 10], "rounds.trial#1[1]": ["skipped", None]}
    second = {"rounds.trial#2[0]": ["success", 20], "rounds.trial#2[1]": ["success", 21]}
    views = [
        {"seen": before | first, "previous": None, "up": False},
        {"seen": before | second, "previous": 10, "up": False},
    ]
    assert [each.output for each in run.iterations("rounds.inside")] == views
    assert run["after"].output == [second, first | second]
    # Asked for a task's state, Airflow now answers with the second iteration's.
    again = run.iteration(1).clear("rounds.inside").check().iteration(1)["rounds.inside"]
    assert (again.tries, again.output) == (2, views[0])


@pytest.mark.parametrize(
    ("state", "iteration", "status_code", "dropped"),
    [
        ("queued", 0, 403, True),
        ("queued", 0, 500, False),
        ("running", 0, 403, False),
        ("running", 2, 403, True),
        ("up_for_retry", 0, 403, False),
    ],
)
def test_a_trigger_whose_try_was_replaced_stops_its_job_unless_a_new_try_will(
    monkeypatch, state, iteration, status_code, dropped
):
    def refuse(*_):
        raise AirflowRuntimeError(ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail={"status_code": status_code}))

    monkeypatch.setattr(task_sdk, "latest_states", lambda *_: {("sft", -1): state})
    monkeypatch.setattr(task_sdk, "pull_xcom", refuse)
    xcoms = TaskXComs(TaskInstanceId("dag", "run", "sft", iteration=iteration))

    assert dropped_job(xcoms, SimpleNamespace(arn="arn"), 0) is dropped


@pytest.mark.parametrize(("recorded", "dropped"), [(None, False), ("sft-1", False), ("sft-2", True)])
def test_a_trigger_stops_its_job_if_a_run_made_again_under_the_same_id_has_another(monkeypatch, recorded, dropped):
    def refuse(*_):
        raise AirflowRuntimeError(ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail={"status_code": 403}))

    stored = recorded and Record(name=recorded, kind="TrainingJob", fingerprint="", generation=0, region="").to_json()
    monkeypatch.setattr(task_sdk, "latest_states", lambda *_: {("sft", -1): "deferred"})
    monkeypatch.setattr(task_sdk, "pull_xcom", refuse)
    monkeypatch.setattr("airflow_agentrft.runtime.task_states.latest_copy", lambda *_: stored)
    xcoms = TaskXComs(TaskInstanceId("dag", "run", "sft"))

    assert dropped_job(xcoms, SimpleNamespace(name="sft-1", arn="arn"), 0) is dropped


@pytest.mark.skipif(not HAS_LOOPS, reason="Task loops came with Airflow 3.4.")
def test_an_earlier_iterations_value_never_passes_for_the_last_ones(run_dag):
    @task
    def judge(*, loop):
        return "passed" if loop.index == 1 else None

    @task
    def after():
        return RunReader(get_current_context()).sole(dag.get_task("rounds.judge")).pull()

    @task_group
    def rounds():
        judge()

    with DAG("gap") as dag:
        rounds.loop(max_iterations=2) >> after()

    assert "Only some iterations of rounds.judge" in str(run_dag(dag)["after"].error)
