import gzip
import json
import subprocess
import sys

import pytest
from airflow.sdk import DAG

from airflow_agentrft import ModelEvaluationOperator, ValidateDatasetOperator
from airflow_agentrft.datasets import check_dataset
from airflow_agentrft.errors import InvalidInputError
from tests.support.tasks import one_task

ROW = '{"prompt": "Où?", "completion": "Ici"}\n'


def validate(*arguments):
    command = [sys.executable, "-m", "airflow_agentrft.cli", "validate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_command_reports_on_a_local_file(tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text(ROW + '{"prompt": "a"}\n', encoding="cp850")
    result = validate(path, "--technique", "sft", "--batch-size", 8, "--encoding", "cp850")
    assert result.returncode == 1
    assert f"error: {path}, line 2: 'completion' is missing" in result.stdout
    assert "fewer than one batch of 8" in result.stdout


def test_the_command_reads_s3_and_prints_json(local_sagemaker):
    result = validate(local_sagemaker.datasets["DPO"], "--technique", "DPO", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["version"], report["rows"] > 0) == (0, True, 1, True)


def test_the_command_does_not_pass_what_it_could_not_read(local_sagemaker):
    local_sagemaker.inject("access_denied", "*", service="s3")
    assert validate(local_sagemaker.datasets["DPO"], "--technique", "DPO").returncode == 2


@pytest.mark.parametrize(
    "kind", ["SFT", "DPO", "RLVR", "RLAIF", "AgentRFT", "Evaluation", "NovaSFT", "NovaDPO", "NovaRLVR"]
)
def test_the_local_services_samples_are_clean(local_sagemaker, kind):
    report = check_dataset(local_sagemaker.datasets[kind], kind.removeprefix("Nova"), nova=kind.startswith("Nova"))
    assert (report.errors, report.warnings, report.complete) == ([], [], True)


def test_the_operator_returns_the_clean_copy(local_sagemaker, run_in_memory):
    source = f"s3://{local_sagemaker.bucket}/excel.jsonl"
    local_sagemaker.put(source, ROW.encode("cp1252"))
    with DAG("validate") as dag:
        ValidateDatasetOperator(
            task_id="check",
            dataset="{{ dag_run.conf.data }}",
            technique="sft",
            destination=local_sagemaker.output_path,
            validation_dataset="{{ none }}",
            batch_size="{{ 1 }}",
            encoding="{{ 'Windows-1252' }}",
        )
    task = run_in_memory(dag, conf={"data": source}).check()["check"]
    assert local_sagemaker.read(task.output) == ROW.encode()
    assert (task.xcom["report"]["rows"], "is CP1252" in task.log, task.output in task.log) == (1, True, True)


def test_the_operator_fails_once_with_every_problem(local_sagemaker, run_in_memory):
    with DAG("validate") as dag:
        ValidateDatasetOperator(
            task_id="check",
            dataset=local_sagemaker.datasets["SFT"],
            technique="SFT",
            retries=2,
            batch_size=10**6,
            validation_dataset=f"s3://{local_sagemaker.bucket}/absent",
        )
    task = run_in_memory(dag)["check"]
    assert (task.state, task.tries, task.xcom["report"]["ok"]) == ("failed", 1, False)
    assert isinstance(task.error, InvalidInputError)
    assert len(task.error.problems) == 2


def test_the_operator_reads_a_registered_dataset_and_hands_on_its_arn(local_sagemaker, run_in_memory):
    arn = local_sagemaker.add_dataset("sums", local_sagemaker.put(f"s3://{local_sagemaker.bucket}/one.jsonl", ROW))
    with DAG("validate") as dag:
        ValidateDatasetOperator(task_id="check", dataset=arn, technique="SFT")
    task = run_in_memory(dag).check()["check"]
    assert (task.output, task.xcom["report"]["rows"]) == (arn, 1)


def test_the_operator_fails_if_it_may_not_read_the_rows(local_sagemaker, run_in_memory):
    local_sagemaker.inject("access_denied", "GetObject", service="s3")
    with DAG("validate") as dag:
        ValidateDatasetOperator(task_id="check", dataset=local_sagemaker.datasets["SFT"], technique="SFT")
    assert "sft.jsonl, so it was not checked" in str(run_in_memory(dag)["check"].error)


def test_a_trainers_clean_copy_is_encrypted_with_its_key(local_sagemaker, run_in_memory):
    service = local_sagemaker
    saved = service.put(f"s3://{service.bucket}/t.jsonl", gzip.compress(service.read(service.datasets["SFT"])))
    run_in_memory(one_task(service, training_dataset=saved, kms_key_id="alias/ml", wait_for_completion=False)).check()
    copy = service.jobs[0].request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"]
    stored = service.client("s3").head_object(Bucket=service.bucket, Key=copy.split("/", 3)[3])
    assert (copy.startswith(service.output_path), stored["SSEKMSKeyId"]) == (True, "alias/ml")


def test_data_that_cannot_be_listed_is_never_taken_for_unchanged(local_sagemaker, run_in_memory):
    local_sagemaker.inject("access_denied", "ListObjectsV2")
    first, second = (run_in_memory(one_task(local_sagemaker, reuse=True)).check()["train"] for _ in range(2))
    assert first.output != second.output
    assert "was denied, so reuse=True" in second.log


def test_a_trainer_converts_nothing_and_says_what_does(local_sagemaker, run_in_memory):
    rows = [{"instruction": f"Add {n}.", "output": "Done"} for n in range(100)]
    task = run_in_memory(one_task(local_sagemaker, training_dataset=local_sagemaker.put("s3://raw/a.jsonl", rows)))[
        "train"
    ]
    assert (local_sagemaker.jobs, "Alpaca layout: PrepareDatasetOperator" in str(task.error)) == ([], True)


def test_a_trainer_warns_of_its_recipes_split_and_length(local_sagemaker, run_in_memory):
    rows = [{"prompt": f"Add {n}.", "completion": "x" * (20_000 if n == 3 else 1)} for n in range(20)]
    given = {
        "training_dataset": local_sagemaker.put("s3://raw/a.jsonl", rows),
        "hyperparameters": {"global_batch_size": 8},
    }
    log = run_in_memory(one_task(local_sagemaker, plan_only=True, **given))["train"].log
    assert ("18 rows to train on and 2" in log, "1 row likely to be longer than the recipe's 4,096" in log) == (
        True,
        True,
    )


def test_a_scorer_without_ground_truth_starts_no_job(local_sagemaker, run_in_memory):
    service = local_sagemaker
    dataset = service.put("s3://raw/a.jsonl", [{"query": f"{n} + 1?", "solution": str(n + 1)} for n in range(3)])
    shared = {"model": service.model, "role": service.role_arn, "s3_output_path": service.output_path}
    with DAG("score") as dag:
        ModelEvaluationOperator(task_id="score", evaluator="prime_math", dataset=dataset, **shared)
    assert ("holds no ground truth" in str(run_in_memory(dag)["score"].error), service.jobs) == (True, [])
