"""`reuse` returns earlier scores only if nothing that decides them has changed."""

import json

import pytest
from airflow.sdk import DAG

from airflow_agentrft import AgentEvaluationOperator, ModelEvaluationOperator, QualityGateOperator
from airflow_agentrft.local.service import Outcome
from tests.support.registry import defaults


@pytest.fixture
def score(task_in_memory):
    return lambda **given: task_in_memory(ModelEvaluationOperator, **{"reuse": True} | given).check()["task"]


def test_last_weeks_scores_are_reused_until_the_model_the_data_or_a_setting_changes(score, service):
    rows = [{"query": "1 + 1?", "response": "2"}, {"query": "1 + 2?", "response": "3"}]
    given = {
        "model": service.add_package(),
        "evaluator": "prime_math",
        "dataset": service.put("s3://acme/q.jsonl", rows),
    }
    first = score(**given, reuse=False)

    again = score(**given, s3_output_path=f"{service.output_path}/week-2", mlflow_run_name="week 2")
    assert (again.output, again.xcom["em"], len(service.jobs)) == (first.output, first.output["em"], 1)

    score(**given | {"model": service.add_package()})
    score(**given, hyperparameters={"temperature": 0.5})
    service.put(given["dataset"], rows[:1])
    score(**given)
    assert len(service.jobs) == 4


def test_a_job_that_left_no_usable_scores_is_not_reused(task_in_memory, score, service):
    service.script(Outcome(scores={}))
    assert task_in_memory(ModelEvaluationOperator, benchmark="gpqa")["task"].state == "failed"

    assert (bool(score(benchmark="gpqa").output), len(service.jobs)) == (True, 2)


def test_a_judges_two_jobs_are_reused_apart(score, service):
    def define(instructions):
        definition = {"name": "Tone", "instructions": instructions + " {{prediction}}"}
        definition |= {"ratingScale": [{"definition": "Yes", "value": {"floatValue": 1}}]}
        return service.put("s3://acme/m.json", json.dumps([{"customMetricDefinition": definition}]))

    given = {"evaluator_model": "amazon.nova-pro-v1:0", "dataset": service.datasets["Evaluation"]}
    score(**given, custom_metrics=define("Polite?"))
    score(**given, custom_metrics=define("Polite?"))
    assert len(service.jobs) == 2

    score(**given, custom_metrics=define("Curt?"))
    assert [job.request["ServerlessJobConfig"]["EvaluationType"] for job in service.jobs[2:]] == ["LLMAJEvaluation"]


def test_an_agents_scores_are_reused(task_in_memory, local_sagemaker_with_mlflow):
    service = local_sagemaker_with_mlflow
    first, again = (
        task_in_memory(AgentEvaluationOperator, dataset=service.datasets["AgentRFT"], reuse=True).check()["task"].output
        for _ in range(2)
    )
    assert (again, len(service.jobs)) == (first, 1)


@pytest.mark.parametrize(("replaced", "jobs"), [(False, "AJJ"), (True, "AJAJ")])
def test_a_judging_that_is_restarted_keeps_the_answers_only_to_the_same_data(run_in_memory, service, replaced, jobs):
    rows = [{"query": "1 + 1?", "response": "2"}, {"query": "1 + 2?", "response": "3"}]
    dataset = service.put("s3://acme/q.jsonl", rows)
    service.script(Outcome(), Outcome(failure=Outcome.CAPACITY))
    service.before(
        "CreateTrainingJob", lambda _: replaced and len(service.jobs) == 1 and service.put(dataset, rows[1:])
    )
    judge = {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"], "dataset": dataset}
    with DAG("judged", default_args=defaults(service)) as dag:
        score = ModelEvaluationOperator(task_id="score", model=service.model, retries=1, **judge)
        QualityGateOperator(task_id="gate", scores=score.output, floors={"Correctness": 0})

    result = run_in_memory(dag).check()["score"]

    answers = [job for job in service.jobs if job.request["HyperParameters"].get("task") == "inference_only"]
    assert "".join("A" if job in answers else "J" for job in service.jobs) == jobs
    assert answers[-1].name in service.jobs[-1].request["HyperParameters"]["inference_data_s3_path"]
    assert [data["uri"] for data in result.xcom["agentrft_setup"]["data"]] == [dataset]
