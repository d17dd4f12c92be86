"""The tab of a task without a job says what it did, or why it skipped or never ran."""

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

import airflow_agentrft
from airflow_agentrft import (
    DPOOperator,
    LatestModelOperator,
    PrepareDatasetOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RegisterEvaluatorOperator,
    ValidateDatasetOperator,
)
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.ui import JOB_OPERATORS
from airflow_agentrft.ui.jobless import OPERATORS, read_work
from tests.support.registry import defaults

PACKAGE = "arn:aws:sagemaker:us-west-2:123456789012:model-package/support/3"


def test_every_operator_has_a_tab():
    public = {name for name in airflow_agentrft.__all__ if name.endswith(("Operator", "Sensor"))}
    assert public == {*OPERATORS, *JOB_OPERATORS}


class OurLookup(LatestModelOperator):
    """A user's subclass, which Airflow records under its own name."""


def test_each_task_tells_what_it_did(client, run_dag, local_sagemaker, task_at, tmp_path):
    service, rows = local_sagemaker, tmp_path / "rows.csv"
    rows.write_text("prompt,completion\n" + "".join(f"Question {n % 9},Answer {n % 9}\n" for n in range(10)))
    with DAG("panel", default_args=defaults(service)) as dag:
        data = PrepareDatasetOperator(
            task_id="data", sources=str(rows), technique="SFT", destination=str(tmp_path / "out")
        )
        ValidateDatasetOperator(task_id="check", dataset=data.output["train"], technique="SFT")
        OurLookup(task_id="in_use", fallback="<b>base</b>")
        RegisterEvaluatorOperator(task_id="scorer", name="polite", judge_prompt="Rate {{ prompt }} {{ response }}")
    run, browser = run_dag(dag).check(), client()
    tab = {task_id: task_at("panel", run.run_id, task_id).text(browser) for task_id in dag.task_ids}
    story = task_at("panel", run.run_id, "data").text(browser, "run")

    for task_id, words in {
        "data": "Read 10 rows in 1 file and kept 9. Dropped: 1 duplicate, 0 bad.",
        "check": "9 SFT rows in 1 file",
        "in_use": "Found no package in use, and fell back on <b>base</b>.",
        "scorer": "Registered the evaluator polite as version",
    }.items():
        assert words in tab[task_id]
        assert words in story
    assert run["data"].output["train"] in tab["data"]

    edited = task_at("panel", run.run_id, "in_use")
    edited.set_xcom([1], "return_value")
    assert "cannot be read" in edited.text(browser)


def test_an_optional_trainer_tells_why_it_started_no_job(client, run_dag, local_sagemaker, task_at):
    rows = local_sagemaker.put("s3://acme/pairs.jsonl", [{"prompt": "Hi", "chosen": "Hello", "rejected": "No"}])
    with DAG("panel", default_args=defaults(local_sagemaker)) as dag:
        DPOOperator(task_id="dpo", model=local_sagemaker.add_package(), training_dataset=rows, optional=True)
    task, browser = task_at("panel", run_dag(dag).check().run_id, "dpo"), client()

    for text in (task.text(browser), task.text(browser, "run")):
        assert "has 1 row, and a batch needs 16. No DPO job was started" in text


def test_a_task_that_did_not_run_names_the_cause(client, run_dag, local_sagemaker, task_at):
    package = local_sagemaker.add_package()
    with DAG("panel", default_args=defaults(local_sagemaker)) as dag:
        LatestModelOperator(task_id="in_use") >> EmptyOperator(task_id="a") >> LatestModelOperator(task_id="skipped")
        broken = LatestModelOperator(task_id="broken", model_package_group="absent")
        broken >> EmptyOperator(task_id="b") >> LatestModelOperator(task_id="blocked")
        gate = QualityGateOperator(task_id="gate", scores={"f1": 0.2}, baseline={"f1": 0.5}, min_gain={"f1": 0})
        gate >> PromoteModelOperator(task_id="promote", model=package)
    run, browser = run_dag(dag), client()
    task = {task_id: task_at("panel", run.run_id, task_id) for task_id in dag.task_ids}

    reason = f"{local_sagemaker.group} has no approved package in use"
    assert f"in_use was skipped {reason}" in task["in_use"].text(browser)
    assert f"in_use was skipped {reason}" in task["in_use"].text(browser, "run")
    assert f"skipped was skipped in_use was skipped: {reason}" in task["skipped"].text(browser)
    assert "blocked did not run broken failed." in task["blocked"].text(browser)
    assert "promote was skipped gate rejected the model: " in task["promote"].text(browser)

    task["promote"].clear()
    task["gate"].set_state("running")
    assert "It waits for gate , which is running." in task["promote"].text(browser)
    # Skipped without running, so the reason of its earlier try does not hold.
    task["in_use"].clear()
    task["in_use"].set_state("skipped")
    assert reason not in task["in_use"].text(browser)


SEARCH = {
    "prompts": {"system": "Be brief."},
    "score": 0.75,
    "starting_score": 0.5,
    "stop_reason": None,
    "iterations": 4,
}
TRIALS = [
    {"task": "sft[0]", "model_package_arn": None, "score": 0.9},
    {"task": "sft[1]", "model_package_arn": PACKAGE, "score": 0.5},
]


@pytest.mark.parametrize(
    ("operator", "xcoms", "headline"),
    [
        ("BestModelOperator", {"return_value": PACKAGE, "trials": TRIALS}, "Chose sft[1] of 2 trials."),
        ("LatestModelOperator", {"return_value": PACKAGE}, "Found support/3 in use."),
        ("GEPAOperator", {"return_value": SEARCH}, "The prompts went from 0.5 to 0.75 in 4 iterations."),
        ("StopOrphanedJobsOperator", {"return_value": []}, "Found 0 running jobs without a task."),
        ("SandboxRolloutOperator", {"return_value": {"reward": 1}}, "Played the sandbox's tasks"),
    ],
)
def test_a_result_is_told_and_a_damaged_one_refused(operator, xcoms, headline):
    assert read_work(operator, "success", xcoms).headline.startswith(headline)
    with pytest.raises(InvalidInputError):
        read_work(operator, "success", xcoms | {"return_value": 7})
