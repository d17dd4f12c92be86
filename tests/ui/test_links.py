"""The buttons on a job task, as Airflow's API serves them."""

from urllib.parse import parse_qs, urlsplit

import pytest
from airflow.sdk import DAG, task
from airflow.sdk.api.client import XComOperations

from airflow_agentrft import (
    AgentRFTOperator,
    JobSensor,
    ModelEvaluationOperator,
    PromoteModelOperator,
    QualityGateOperator,
    SFTOperator,
    Timeout,
)
from airflow_agentrft.runtime.compat import HAS_LOOPS
from airflow_agentrft.testing import Outcome
from tests.support.registry import defaults

CONSOLE = "https://us-west-2.console.aws.amazon.com"


@pytest.fixture
def links(client):
    def of(run, task_id, map_index=-1, **query):
        path = f"/api/v2/dags/links/dagRuns/{run.run_id}/taskInstances/{task_id}/links"
        return (
            client("viewer")
            .get(path, params={"map_index": map_index, **query})
            .raise_for_status()
            .json()["extra_links"]
        )

    return of


def target(link):
    return parse_qs(urlsplit(link).query)["arn"][0]


def test_a_training_job_and_its_sensor(run_dag, local_sagemaker, arguments, links, client):
    with DAG("links") as dag:
        sft = SFTOperator(task_id="sft", **arguments("SFT"))
        JobSensor(task_id="wait", job=sft.output["job_arn"])
    run = run_dag(dag).check()
    name = local_sagemaker.jobs[0].name
    for task_id in ("sft", "wait"):
        found = links(run, task_id)
        assert found["SageMaker job"] == f"{CONSOLE}/sagemaker/home?region=us-west-2#/jobs/{name}"
        assert found["CloudWatch logs"] == (
            f"{CONSOLE}/cloudwatch/home?region=us-west-2#logsV2:log-groups/log-group/"
            f"$252Faws$252Fsagemaker$252FTrainingJobs$3FlogStreamNameFilter$3D{name}"
        )
        assert target(found["Output model"]) == run["sft"].output
        assert "authToken" in client().get("/" + found["MLflow run"]).headers["location"]


def test_a_failed_job_keeps_its_links_but_its_package_is_not_one(run_dag, local_sagemaker, arguments, links, client):
    local_sagemaker.script(Outcome(failure="AlgorithmError: diverged", at_step=1, steps=3))
    with DAG("links") as dag:
        AgentRFTOperator(task_id="rft", **arguments("AgentRFT"))
    run = run_dag(dag)
    assert run["rft"].state == "failed"
    found = links(run, "rft")
    assert target(found["SageMaker job"]) == local_sagemaker.jobs[0].arn
    assert "$252FJob$252FAgentRFT" in found["CloudWatch logs"]
    assert target(found["Output model"]) == local_sagemaker.group_arn
    assert client().get("/" + found["MLflow run"]).status_code == 303


def test_each_mapped_task_links_to_its_own_job(run_dag, arguments, links, monkeypatch):
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", "http://127.0.0.1:8080/team/")
    with DAG("links") as dag:
        SFTOperator.partial(task_id="sweep", **arguments("SFT")).expand(hyperparameters=[{"seed": 1}, {"seed": 2}])
    run = run_dag(dag).check()
    for index in (0, 1):
        trial, found = run["sweep", index], links(run, "sweep", index)
        assert found["SageMaker job"].endswith(trial.xcom["job"]["name"])
        assert found["MLflow run"].startswith("http://127.0.0.1:8080/team/agentrft/dags/links/mlflow?")
        assert found["MLflow run"].endswith(f"map_index={index}&job_name={trial.xcom['job']['name']}")


def test_no_job_no_links(run_dag, arguments, links):
    with DAG("links") as dag:
        SFTOperator(task_id="sft", **arguments("SFT", plan_only=True))
    assert list(links(run_dag(dag), "sft").values()) == [None] * 4


def test_each_try_links_to_its_own_job(run_dag, local_sagemaker, arguments, links, client):
    local_sagemaker.script(Outcome(failure=Outcome.INTERNAL, at_step=1), Outcome(steps=2))
    with DAG("links") as dag:
        SFTOperator(task_id="sft", retries=1, **arguments("SFT"))
    run = run_dag(dag).check()
    assert len(local_sagemaker.jobs) == 2
    for number, job in enumerate(local_sagemaker.jobs, 1):
        found = links(run, "sft", try_number=number)
        assert found["SageMaker job"].endswith(job.name)
        assert found["CloudWatch logs"].endswith(job.name)
        assert job.mlflow_run.id in client().get("/" + found["MLflow run"]).headers["location"]
    # The failed job left no package. Airflow 3.4 keeps the link to the group that its worker stored.
    first = links(run, "sft", try_number=1)["Output model"]
    assert (first and target(first)) == (local_sagemaker.group_arn if HAS_LOOPS else None)
    assert target(links(run, "sft", try_number=2)["Output model"]) == run["sft"].output


def test_a_healthy_task_asks_for_no_absent_xcom(run_dag, local_sagemaker, arguments, monkeypatch):
    """Airflow logs an error for each."""
    absent, get = [], XComOperations.get

    def noting(self, dag_id, run_id, task_id, key, *args, **kwargs):
        reply = get(self, dag_id, run_id, task_id, key, *args, **kwargs)
        absent.extend([(task_id, key)] if reply.value is None else [])
        return reply

    monkeypatch.setattr(XComOperations, "get", noting)
    with DAG("links", default_args=defaults(local_sagemaker)) as dag:
        SFTOperator(task_id="planned", **arguments("SFT", plan_only=True))
        trials = AgentRFTOperator.partial(task_id="rft", **arguments("AgentRFT", stop_when=Timeout(3600)))
        trials.expand(hyperparameters=[{"max_steps": 2}])
        sft = SFTOperator(task_id="sft", **arguments("SFT"))
        score = ModelEvaluationOperator(task_id="score", model=sft.output, benchmark="mmlu")
        gate = QualityGateOperator(task_id="gate", scores=score.output, floors={"accuracy": 0})
        gate >> PromoteModelOperator(task_id="promote", model=sft.output)
        task(lambda ti: ti.xcom_pull(key="absent", map_indexes=-1), task_id="control")()
    run_dag(dag).check()
    assert absent == [("control", "absent")]
