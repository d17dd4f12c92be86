"""Each iteration of a loop is a task instance of its own in both tabs, the links and the stop button."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.sdk import DAG, task_group

from airflow_agentrft import AgentRFTOperator, SFTOperator
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.runtime.compat import HAS_LOOPS
from airflow_agentrft.testing import Outcome
from tests.ui.reading import text_of, until

pytestmark = pytest.mark.skipif(not HAS_LOOPS, reason="Loops came with Airflow 3.4.")


def looped(iterations, options):
    @task_group(group_id="round")
    def body():
        AgentRFTOperator(task_id="train", **options)

    with DAG("panel") as dag:
        body.loop(max_iterations=iterations)
    return dag


def region_of(task):
    """How Airflow's UI and REST API name an iteration."""
    with task.row() as (ti, _):
        return {"region_id": str(ti.region_id), "region_index": ti.region_index}


def links_of(task, browser):
    path = f"/api/v2/dags/{task.dag_id}/dagRuns/{task.run_id}/taskInstances/{task.task_id}/links"
    return browser.get(path, params=region_of(task)).raise_for_status().json()["extra_links"]


def test_stopping_the_second_iteration(client, run_dag, local_sagemaker, arguments, task_at):
    service, browser = local_sagemaker, client()
    service.script(Outcome(steps=2), Outcome(hold=True, steps=10), Outcome(steps=2))
    dag = looped(3, arguments("AgentRFT"))

    def iteration(number):
        job = service.jobs[number - 1]
        return task_at("panel", job.tags["airflow:run-id"], "round.train", job=job, iteration=number)

    def press_stop():
        until(lambda: len(service.jobs) == 2)
        iteration(2).stop_once_deferred(browser)

    with ThreadPoolExecutor() as pool:
        pressed = pool.submit(press_stop)
        run = run_dag(dag)
    pressed.result()
    results, tasks = run.check().iterations("round.train"), [iteration(number) for number in (1, 2, 3)]
    assert [job.status for job in service.jobs] == ["Completed", "Stopped", "Completed"]
    assert [each.output for each in results] == [job.package_arn for job in service.jobs]

    def jobs_on(reply):
        return [job for job in service.jobs if job.name in text_of(reply.raise_for_status())]

    without_iteration = task_at("panel", run.run_id, "round.train").url()
    for task in tasks:
        assert jobs_on(browser.get(task.url())) == [task.job]
        region = "&region_id={region_id}&region_index={region_index}".format(**region_of(task))
        assert jobs_on(browser.get(without_iteration + region)) == [task.job]
        assert ("alice stopped it" in task.text(browser)) == (task.iteration == 2)
        links = links_of(task, browser)
        assert links["CloudWatch logs"].endswith(task.job.name)
        assert task.job.mlflow_run.id in browser.get("/" + links["MLflow run"]).headers["location"]
    assert jobs_on(browser.get(without_iteration)) == [tasks[-1].job]
    assert "Iteration 1 2 3" in tasks[0].text(browser)
    assert browser.get(without_iteration + "&iteration=4").status_code == 404

    story = tasks[0].text(browser, "run")
    assert f"Cost {dollars(sum(each.xcom['cost']['usd'] for each in results))} Jobs ended 3 of 3" in story
    assert "round.train#2 AgentRFT Success Stopped" in story


def test_an_iteration_cannot_stop_another_ones_job(client, run_dag, local_sagemaker, arguments, task_at):
    local_sagemaker.default_outcome = Outcome(hold=True, steps=10)
    run_id = run_dag(looped(2, arguments("AgentRFT", wait_for_completion=False))).check().run_id
    first, second = (task_at("panel", run_id, "round.train", iteration=number) for number in (1, 2))
    second.set_state("deferred")
    second.set_xcom(first.xcom())

    assert second.stop(client(), local_sagemaker.jobs[0].arn).status_code == 403
    assert not local_sagemaker.calls_to("Stop*")


def test_a_sweep_in_a_loop_and_the_cost_of_discarded_iterations(client, run_dag, local_sagemaker, arguments, task_at):
    @task_group
    def sweep():
        SFTOperator.partial(task_id="sft", **arguments("SFT")).expand(hyperparameters=[{"seed": 7}])

    with DAG("panel") as dag:
        sweep.loop(max_iterations=2)
    run, browser = run_dag(dag).check(), client()
    tasks = [task_at("panel", run.run_id, "sweep.sft", 0, job, n) for n, job in enumerate(local_sagemaker.jobs, 1)]
    assert len(tasks) == 2
    for task in tasks:
        assert [each for each in tasks if each.job.name in task.text(browser)] == [task]
        assert links_of(task, browser)["SageMaker job"].endswith(task.job.name)
        assert f"sweep.sft#{task.iteration} [0]" in task.text(browser, "run")

    # Clearing the first gate replaces the second iteration. Its job was paid for all the same.
    run.iteration(1).clear("sweep.__loop_gate").check()
    assert "Jobs ended 3 of 3" in tasks[0].text(browser, "run")
    assert "Airflow has removed this task instance" in tasks[1].text(browser)
    assert local_sagemaker.jobs[2].name in text_of(browser.get(tasks[1].url().replace("&trajectory=1", "")))
