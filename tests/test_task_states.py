"""`given_up` hides any failure of a private Airflow call, so these tests are what tells us when that call changes."""

from dataclasses import replace

from airflow.sdk import DAG, task

from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import task_sdk
from airflow_agentrft.runtime.task_states import given_up, read_state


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
