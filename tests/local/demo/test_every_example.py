"""Each example, as it stands, on the stack that `agentrft demo --keep` leaves up."""

import sqlite3
import time
from contextlib import closing

import pytest

from airflow_agentrft.agents.sandbox import SandboxClient
from airflow_agentrft.local.airflow.processes import free_port
from airflow_agentrft.local.demo.examples import examples_folder
from airflow_agentrft.local.demo.stack import demo_stack
from tests.support.runs import check

pytestmark = [pytest.mark.examples, pytest.mark.timeout(1800)]

# The chain is the demo itself, and the others run below.
ELSEWHERE = {"customization_chain", "weekly_retraining", "on_new_model", "roll_back", "learning_rate_sweep"}


@pytest.fixture(scope="module")
def stack(airflow_template_database):
    with demo_stack(template_database=airflow_template_database) as (service, stack):
        yield stack
        assert service.running == []


@pytest.mark.parametrize("dag_id", sorted({path.stem for path in examples_folder().glob("*.py")} - ELSEWHERE))
def test_it_runs_when_triggered_with_nothing_filled_in(stack, dag_id):
    check(stack, stack.trigger(dag_id))


def test_the_sweep_drops_its_slowest_trial(stack):
    trials = check(stack, stack.trigger("learning_rate_sweep")).xcom("best", "trials")
    scores = {float(trial["hyperparameters"]["learning_rate"]): trial["score"] for trial in trials}
    assert (scores[1e-4] > scores[5e-5], scores[1e-5]) == (True, None)


def test_the_first_two_weekly_runs_win_and_are_served_and_the_second_is_rolled_back(stack):
    stack.unpause("on_new_model")
    served = []
    for week in range(2):
        promoted = check(stack, stack.trigger("weekly_retraining")).xcom("promote")
        [serving] = stack.processes.wait_for(lambda done=week: stack.admin.runs("on_new_model")[done:], "a deployment")

        assert check(stack, serving).xcom("deploy")["model_package_arn"] == promoted
        served.append(promoted)
    assert len(stack.admin.runs("weekly_retraining")) == 2

    check(stack, stack.trigger("roll_back"))
    [serving] = stack.processes.wait_for(lambda: stack.admin.runs("on_new_model")[2:], "a deployment")
    assert check(stack, serving).xcom("deploy")["model_package_arn"] == served[0]


def test_eight_quick_runs_and_a_locked_database_end_no_component(stack):
    runs = [stack.trigger("fine_tune_form", {"technique": "SFT"}) for _ in range(8)]
    with closing(sqlite3.connect(stack.home / "airflow.db", timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        time.sleep(20)  # By default a component gives up after 5 s, and Airflow tries some queries three times.

    assert [stack.wait(run, timeout=1200) for run in runs] == ["success"] * 8


def test_servers_that_a_setup_task_starts_outlive_it_until_the_teardown(stack):
    urls = {conn_id: f"http://127.0.0.1:{free_port()}" for conn_id in ("agentrft_sandbox", "agentrft_model_endpoint")}
    hosts = urls | {"agentrft_model_endpoint": urls["agentrft_model_endpoint"] + "/v1"}
    stack.configure(connections={conn_id: {"conn_type": "http", "host": host} for conn_id, host in hosts.items()})

    run = check(stack, stack.trigger("prompt_search"))

    assert [run.xcom(f"{verb}_{what}") for verb in ("start", "stop") for what in ("sandbox", "model")] == [True] * 4
    assert all("refused" in SandboxClient(url).health_problem() for url in urls.values())
