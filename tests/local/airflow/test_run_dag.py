import logging
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.sdk import DAG, Asset, BaseHook, Variable, task, task_group

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.runtime.compat import HAS_LOOPS
from tests.support.asking_operator import AsksItsTrigger

DAG_FILE = """
from airflow.sdk import DAG, Variable, task

for name in ("one", "two"):
    with DAG(name):
        task(lambda word: word, task_id="say")(f"{name} {Variable.get('word')}")
"""


def test_passes_settings_in_and_xcoms_out(run_dag):
    with DAG("example") as dag:

        @task
        def read(dag_run, ds):
            sizes = Variable.get("sizes", deserialize_json=True)
            return [dag_run.conf["n"], sizes, BaseHook.get_connection("db").host, ds]

        @task
        def echo(value):
            return value

        echo.expand(value=read())

    result = run_dag(
        dag,
        conf={"n": 1},
        variables={"sizes": {"a": 2}},
        connections={"db": {"conn_type": "generic", "host": "h"}},
        logical_date=datetime(2026, 1, 2, tzinfo=UTC),
    ).check()
    assert [each.output for each in result.mapped("echo")] == [1, {"a": 2}, "h", "2026-01-02"]
    assert result["echo", 2].output == "h"
    assert "AIRFLOW_VAR_SIZES" not in os.environ


def test_keeps_each_tasks_errors_and_log_and_retries_at_once(run_dag):
    with DAG("example") as dag:

        @task(retries=1, retry_delay=timedelta(hours=1))
        def broken(ti):
            logging.getLogger("mine").info("plain %s", ti.try_number)
            ti.task.log.info("structured %s", ti.try_number)
            raise ValueError(ti.try_number)

        broken() >> task(lambda: None, task_id="after")()

    result = run_dag(dag)
    assert result.states == {"broken": "failed", "after": "upstream_failed"}
    assert [error.args for error in result["broken"].errors] == [(1,), (2,)]
    assert result["broken"].tries == 2
    assert [result["broken"].log.count(line) for line in ("plain 1", "structured 2")] == [1, 1]
    assert result["after"].log == ""
    with pytest.raises(ValueError, match="2"):
        result.check()


def test_clear_treats_the_state_store_as_the_ui_does(run_dag):
    with DAG("example") as dag:

        @task
        def count(task_state_store):
            task_state_store.set("runs", (task_state_store.get("runs") or 0) + 1)

        count()

    again = run_dag(dag).clear("count", keep_task_state=True).check()
    assert (again["count"].store, again["count"].tries) == ({"runs": 2}, 2)
    assert again.clear("count")["count"].store == {"runs": 1 if HAS_LOOPS else 3}
    assert run_dag(dag)["count"].store == {"runs": 1}


def test_records_deferrals(run_dag):
    with DAG("example") as dag:
        DateTimeSensorAsync(task_id="wait", target_time="2020-01-01T00:00:00Z")

    (deferral,) = run_dag(dag).check()["wait"].deferrals
    assert deferral["classpath"].endswith("DateTimeTrigger")


def test_records_asset_events(run_dag):
    with DAG("example") as dag:

        @task(outlets=[Asset("model")])
        def publish(outlet_events):
            outlet_events[Asset("model")].extra = {"version": 3}

        publish()

    assert run_dag(dag).check()["publish"].asset_events == [{"version": 3}]


def test_runs_a_file(run_dag, tmp_path):
    path = tmp_path / "dags.py"
    path.write_text(DAG_FILE)
    assert run_dag(path, dag_id="two", variables={"word": "w"})["say"].output == "two w"
    with pytest.raises(InvalidInputError, match=r"Set dag_id .*'one', 'two'"):
        run_dag(path, variables={"word": "w"})
    with pytest.raises(InvalidInputError, match="does not import"):
        run_dag(path)
    with pytest.raises(InvalidInputError, match="no DAG file"):
        run_dag(tmp_path / "absent.py")


def test_the_plugin_imports_nothing_heavy():
    code = "import sys, airflow_agentrft.testing.airflow; print({'airflow', 'boto3', 'mlflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_one_runs_conf_does_not_reach_the_next(run_dag):
    with DAG("example", params={"of_dag": 1}) as dag:

        @task(params={"of_task": 2})
        def read(params):
            return [params["of_dag"], params["of_task"]]

        @task(params={"of_mapped": 3})
        def each(item, params):
            return params["of_mapped"]

        read()
        each.expand(item=[0])

    runs = [run_dag(dag, conf=conf).check() for conf in ({"of_dag": 7, "of_task": 8, "of_mapped": 9}, None)]

    assert [[*run["read"].output, run["each", 0].output] for run in runs] == [[7, 8, 9], [1, 2, 3]]


def test_ctrl_c_ends_the_run_and_is_no_failure_to_retry(run_dag):
    tries = []
    with DAG("example") as dag:

        @task(retries=1)
        def interrupted():
            tries.append(1)
            raise KeyboardInterrupt

        interrupted()

    with pytest.raises(KeyboardInterrupt):
        run_dag(dag)
    assert tries == [1]


def test_a_task_is_deferred_while_its_trigger_runs(run_dag):
    with DAG("waits") as dag:
        AsksItsTrigger(task_id="ask")

    assert run_dag(dag).check()["ask"].output == {"state": "deferred", "note": "ask"}


@pytest.mark.skipif(not HAS_LOOPS, reason="Task loops came with Airflow 3.4.")
def test_each_iteration_of_a_loop_has_its_own_results(run_dag):
    @task_group
    def rounds():
        AsksItsTrigger.partial(task_id="each").expand(params=[{}, {}]) >> AsksItsTrigger(task_id="ask")

    with DAG("loops") as dag:
        rounds.loop(max_iterations=2)

    run = run_dag(dag).check()

    assert [each.output["note"] for each in run.iterations("rounds.ask")] == ["rounds.ask#1", "rounds.ask#2"]
    assert run["rounds.ask"].store == {"label": "rounds.ask#2"}
    assert run.iteration(1)["rounds.each", 1].xcom["from_trigger"] == "rounds.each#1[1]"
    assert run.states["rounds.each#2[0]"] == "success"

    rerun = run.iteration(1).clear("rounds.__loop_gate").check()

    assert {(each.iteration, each.trajectory) for each in rerun.tasks} == {(1, 1), (2, 2)}
    assert rerun["rounds.ask"].xcom["task"]["trajectory"] == 2
