"""`plan_only` holds back every operator, and checks the account for the tasks that it skips."""

import json
import re

import pytest
from airflow.sdk import DAG

import airflow_agentrft as rft


def test_a_plan_stops_plays_and_changes_nothing(run_in_memory, service):
    with DAG("plan", default_args={"plan_only": "{{ params.plan }}"}, params={"plan": True}) as dag:
        rft.StopJobOperator(task_id="stop", job="some-job")
        rft.StopOrphanedJobsOperator(task_id="orphans", stop=True)
        rft.SandboxRolloutOperator(task_id="play", env_type="wordle", model_name="a-model")
        rft.DeleteEndpointOperator(task_id="endpoint", endpoint_name="support")
        rft.DeleteBedrockOperator(task_id="bedrock", name="support")
        rft.PromoteModelOperator(task_id="promote", model=service.add_package())
        rft.ReviewModelOperator(task_id="review", model=service.add_package())
        rft.RollbackModelOperator(task_id="rollback", model_package_group=service.group)
    service.calls.clear()

    assert set(run_in_memory(dag).states.values()) == {"skipped"}
    assert service.calls == []


def exact(row, answer):
    return answer == row["ground_truth"]


def retraining(service, **options):
    rows = [{"prompt": f"What is {n} + 1?", "completion": f"{n + 1}"} for n in range(400)]
    raw, rows_as_json = service.put("s3://raw/sums.jsonl", rows), service.put("s3://raw/sums.json", json.dumps(rows))
    shared = {"role": service.role_arn, "lambda_role": service.role_arn, "s3_output_path": service.output_path}
    shared |= {"model_package_group": service.group, "destination": service.output_path, "max_run_cost": 200}
    with DAG("retrain", default_args=shared | options) as dag:
        data = rft.PrepareDatasetOperator(
            task_id="data", sources=raw, technique="SFT", split={"train": 0.8, "test": 0.2}
        )
        train = rft.ValidateDatasetOperator(task_id="check", dataset=data.output["train"], technique="SFT").output
        scorer = rft.RegisterEvaluatorOperator(
            task_id="scorer", name="exact", reward_function=exact, dataset=data.output["test"]
        )
        scoring = {"evaluator": scorer.output, "dataset": data.output["test"]}
        sft = rft.SFTOperator(task_id="sft", model=service.model, training_dataset=train)
        before = rft.ModelEvaluationOperator(task_id="before", model=service.model, **scoring)
        after = rft.ModelEvaluationOperator(task_id="after", model=sft.output, **scoring)
        rft.QualityGateOperator(task_id="gate", scores=after.output, baseline=before.output, min_gain={"reward": 0.01})
        copy = rft.ValidateDatasetOperator(task_id="copy", dataset=rows_as_json, technique="SFT")
        rft.SFTOperator(task_id="on_copy", model=service.model, training_dataset=copy.output)
    return dag


def test_a_plan_writes_no_data_and_estimates_as_if_it_had(run_dag, service):
    def stored():
        return service.client("s3").list_objects_v2(Bucket=service.bucket)["KeyCount"]

    before = stored()
    plan = run_dag(retraining(service, plan_only=True)).check()
    assert stored() == before

    dag = retraining(service, plan_only=True)
    for name in ("data", "check", "copy"):
        dag.get_task(name).plan_only = False
    written = run_dag(dag).check()

    assert (stored() > before, plan["data"].output) == (True, written["data"].output)
    for name in ("sft", "before", "on_copy"):
        assert (
            plan[name].xcom["step_args"]["request"]["InputDataConfig"]
            == (written[name].xcom["step_args"]["request"]["InputDataConfig"])
        )
        high = [run[name].xcom["cost"]["estimate"]["high"] for run in (plan, written)]
        assert high[0] == pytest.approx(high[1], rel=0.01)


def test_a_plan_shows_that_the_cap_would_refuse_the_evaluation(run_in_memory, service):
    shared = {"role": service.role_arn, "s3_output_path": service.output_path, "model_package_group": service.group}
    with DAG("plan", default_args=shared | {"plan_only": True, "max_run_cost": 20}) as dag:
        sft = rft.SFTOperator(task_id="sft", model=service.model, training_dataset=service.datasets["SFT"])
        rft.ModelEvaluationOperator(task_id="score", model=sft.output, benchmark="mmlu")

    assert "would refuse the job of task score" in str(run_in_memory(dag)["sft"].error)


def plan(service, **deployment):
    shared = {"role": service.role_arn, "s3_output_path": service.output_path, "model_package_group": service.group}
    with DAG("plan", default_args=shared | {"plan_only": True}) as dag:
        sft = rft.SFTOperator(task_id="sft", model=service.model, training_dataset=service.datasets["SFT"])
        rft.DeployEndpointOperator(task_id="deploy", model=sft.output, endpoint_name="support", **deployment)
    return dag


def test_a_plan_fails_for_what_a_skipped_task_will_lack(run_in_memory, service):
    assert run_in_memory(plan(service)).states["sft"] == "skipped"
    service.quotas["endpoint instances"] = 0

    run = run_in_memory(plan(service, role=f"{service.role_arn}-gone"))

    assert run.states["sft"] == "failed"
    assert re.search(r"(?s)Task deploy would fail.*-gone does not exist.*quota-increase", str(run["sft"].error))


def test_a_check_that_is_denied_fails_no_plan(run_in_memory, service, caplog):
    service.inject("access_denied", service="iam")

    assert run_in_memory(plan(service, role=f"{service.role_arn}-gone")).states["sft"] == "skipped"
    assert "unchecked: role local-sagemaker-gone" in caplog.text


def test_each_task_with_a_plan_checks_its_own_role(run_in_memory, service):
    gone = f"{service.role_arn}-gone"
    shared = {"role": gone, "lambda_role": gone, "s3_output_path": service.output_path, "plan_only": True}
    with DAG("plan", default_args=shared | {"model_package_group": service.group}) as dag:
        rft.SFTOperator(task_id="sft", model=service.model, training_dataset=service.datasets["SFT"])
        rft.DeployEndpointOperator(task_id="deploy", model=service.add_package(), endpoint_name="support")
        rft.RegisterEvaluatorOperator(task_id="scorer", name="resolved", reward_function=resolved)

    run = run_in_memory(dag)

    assert [task for task in dag.task_ids if f"{gone} does not exist" not in str(run[task].error)] == []


def resolved(row, answer):
    return row["ground_truth"] in answer
