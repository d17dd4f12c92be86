"""The run's tab tells what was planned, what went wrong, and what became of the model."""

import copy
import json
import re
from datetime import UTC, datetime

import pytest
from airflow.sdk import DAG

from airflow_agentrft import (
    AgentRFTOperator,
    CustomizationHook,
    DeployEndpointOperator,
    LatestModelOperator,
    ModelEvaluationOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RollbackModelOperator,
    SFTOperator,
)
from airflow_agentrft.jobs import variables
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.serving.status import STATUS_VARIABLES
from airflow_agentrft.testing import Outcome
from tests.support.registry import defaults
from tests.ui.test_pages import places_in


@pytest.fixture
def retrain(run_dag, local_sagemaker, arguments, task_at):
    """Runs a DAG from training to an endpoint, against a model in use that scores 0.5."""

    def run(accuracy):
        local_sagemaker.add_package(approval="Approved")
        with DAG("panel", default_args=defaults(local_sagemaker)) as dag:
            sft = SFTOperator(task_id="sft", **arguments("SFT", hyperparameters={"max_epochs": 1}))
            scores = {"scores": {"accuracy": accuracy}, "baseline": {"accuracy": 0.5}}
            gate = QualityGateOperator(task_id="gate", min_gain={"accuracy": 0.01}, **scores)
            promote = PromoteModelOperator(task_id="promote", model=sft.output)
            sft >> gate >> promote
            DeployEndpointOperator(task_id="deploy", model=promote.output, endpoint_name="support")
        run_id = run_dag(dag).run_id
        return lambda task_id: task_at("panel", run_id, task_id)

    return run


def test_the_gate_the_decision_and_what_serves(client, retrain, local_sagemaker):
    from airflow.models import Variable

    task, browser, new = retrain(0.75), client(), f"{local_sagemaker.group}/2"
    story = task("sft").text(browser, "run")
    for task_id, words in [
        ("gate", "Gate Passed Metric Baseline Candidate Gain Rule Result accuracy 0.5 0.75 +0.25"),
        ("promote", f"Promotion: promote Approved {new} Serving In use now: {new} Endpoint support serves {new}"),
        ("deploy", f"Deployment: deploy Serving Endpoint support Serves now {new}"),
    ]:
        assert words in story
        assert words in task(task_id).text(browser)

    status = task("deploy").xcom("agentrft_deployment")
    task("deploy").set_xcom(status | {"state": "deploying", "serving_package_arn": None}, "agentrft_deployment")
    assert "Left unfinished" in task("deploy").text(browser)

    # On Airflow 3.4 the trigger of a marked task goes on to report in a Variable.
    later = status | {"state": "failed", "note": "It went back.", "updated_at": datetime.now(UTC).isoformat()}
    key = variables.key_without_date(STATUS_VARIABLES, task("deploy").id, "support") + variables.today()
    Variable.set(key, json.dumps(later))
    assert "It went back." in task("deploy").text(browser)
    assert "Left unfinished" not in task("deploy").text(browser)

    # A clear leaves a task's XComs until it runs again, and a gate that now rejects sees to it that it never does.
    task("promote").set_state("skipped")
    assert f"Approved {new} Serving An earlier try did this." in task("promote").text(browser, "run")
    assert "This is from an earlier try" in task("promote").text(browser)


def test_no_edit_of_an_outcome_breaks_the_page(client, retrain):
    task, browser = retrain(0.75), client()
    edits = {"gate": "agentrft_gate", "promote": "agentrft_decision", "deploy": "agentrft_deployment", "sft": "cost"}
    for task_id, key in edits.items():
        stored = task(task_id).xcom(key)
        assert len(stored) > 1
        for number, path in enumerate(places_in(stored)):
            edited = place = [copy.deepcopy(stored)]
            *parents, last = (0, *path)
            for step in parents:
                place = place[step]
            place[last] = [None, "", 10**400, {}][number % 4]
            task(task_id).set_xcom(edited[0], key)
            assert browser.get(task(task_id).url()).status_code == 200


def test_a_rejection_is_explained_and_decides_nothing(client, retrain):
    story = retrain(0.25)("gate").text(client(), "run")
    assert "Gate Rejected" in story
    assert "accuracy 0.5 0.25 -0.25" in story
    assert "Promotion" not in story


def test_a_rollback(client, run_dag, local_sagemaker, task_at):
    for _ in range(2):
        local_sagemaker.add_package(approval="Approved")
    with DAG("panel", default_args=defaults(local_sagemaker)) as dag:
        RollbackModelOperator(task_id="back") >> LatestModelOperator(task_id="in_use")
    story, group = task_at("panel", run_dag(dag).check().run_id, "back").text(client(), "run"), local_sagemaker.group
    assert f"From {group}/2 back to {group}/1 Not deployed In use now: {group}/1" in story


def test_every_problem_of_a_request_is_listed(client, run_dag, arguments, task_at):
    with DAG("panel") as dag:
        SFTOperator(task_id="train", **arguments("SFT", hyperparameters={"lerning_rate": 1, "max_epochs": "many"}))
    run = run_dag(dag)
    task = task_at("panel", run.run_id, "train")
    assert len(run["train"].error.problems) == 2
    for route in ("task", "run"):
        assert all(problem in task.text(client(), route) for problem in run["train"].error.problems)


def test_a_sweep_shares_one_chart(client, run_dag, local_sagemaker_with_mlflow, arguments, task_at):
    local_sagemaker_with_mlflow.default_outcome = Outcome(steps=3)
    trials = [{"learning_rate": rate, "max_steps": 3} for rate in (2e-5, 1e-5)]
    with DAG("panel") as dag:
        AgentRFTOperator.partial(task_id="trial", **arguments("AgentRFT")).expand(hyperparameters=trials)
    loser = task_at("panel", run_dag(dag).check().run_id, "trial", 1)
    status = loser.xcom()
    loser.set_xcom(status | {"job": status["job"] | {"status": "Stopped", "output_model_package_arn": None}})
    loser.set_state("skipped")

    page = client().get(loser.url("run")).text
    legend = page.partition('<ul class="legend">')[2].partition("</ul>")[0].split("<li")[1:]
    assert page.count('class="plot"') == 1
    assert [("learning_rate 2e-05<" in each, "pruned" in each) for each in legend] == [(True, False), (False, True)]
    assert "learning_rate at its default" in legend[1]
    assert "max_steps" not in "".join(legend)


def test_both_jobs_of_a_judge_count_and_a_reused_job_does_not(client, run_dag, local_sagemaker, arguments, task_at):
    service = local_sagemaker
    with DAG("earlier") as earlier:
        SFTOperator(task_id="sft", **arguments("SFT", reuse=True))
    run_dag(earlier).check()
    with DAG("panel", default_args=defaults(service) | {"max_run_cost": 500}) as dag:
        sft = SFTOperator(task_id="sft", **arguments("SFT", reuse=True))
        judging = {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"]}
        ModelEvaluationOperator(task_id="judge", model=sft.output, dataset=service.datasets["Evaluation"], **judging)
    run = run_dag(dag).check()
    story = task_at("panel", run.run_id, "judge").text(client(), "run")
    _, *judge_jobs = (CustomizationHook(None).get_job(job.arn) for job in service.jobs)
    assert len(judge_jobs) == len(run["judge"].xcom["cost"]["jobs"]) == 2
    assert f"Cost {dollars(run['judge'].xcom['cost']['usd'])} of a cap of $500.00 Jobs ended 3 of 3, 1 reused" in story
    assert "None, reused" in story
    assert f"Billed tokens {sum(job.billed_tokens or 0 for job in judge_jobs):,}" in story


def test_a_running_jobs_cost_is_a_lower_bound_and_a_missing_one_is_unknown(client, waiting_task):
    task = waiting_task()
    assert "Cost Not yet billed" in task.text(client(), "run")
    status = task.xcom()
    task.set_xcom(status | {"job": status["job"] | {"billed_token_counts": {"train": 10**6}}})
    price = task.xcom("cost")["jobs"][0]["price"]["usd_per"]["million_train_tokens"]
    assert f"Cost at least {dollars(price)}" in task.text(client(), "run")

    task.set_xcom({"version": 1}, "cost")
    assert "Cost Unknown" in task.text(client(), "run")


def test_a_long_table_has_pages(client, run_dag, arguments, task_at, monkeypatch):
    monkeypatch.setattr("airflow_agentrft.ui.run_view.ROWS_PER_PAGE", 2)
    with DAG("panel") as dag:
        for task_id in "abc":
            SFTOperator(task_id=task_id, **arguments("SFT"))
    run_id = run_dag(dag, mark_success="b|c").run_id
    url, browser = task_at("panel", run_id, "a").url("run"), client()
    pages = [re.findall(r'<tr id="row/(\w)', browser.get(f"{url}&page={page}").text) for page in (1, 2, 9)]
    assert pages == [["a", "b"], ["c"], ["c"]]
