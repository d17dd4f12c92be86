import json

import pytest
from airflow.models import DagRun, TaskInstance
from airflow.sdk import DAG, literal, task, task_group
from airflow.sdk.log import mask_secret
from airflow.utils.session import create_session
from sqlalchemy import select, update

from airflow_agentrft import (
    CustomizationHook,
    ModelEvaluationOperator,
    PrepareDatasetOperator,
    PromoteModelOperator,
    SFTOperator,
)
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.service import Outcome
from tests.datasets.chats import ASK, numbered


@pytest.fixture
def service(local_sagemaker):
    return local_sagemaker


def preparing(service, **changes):
    given = {"sources": "s3://raw/chats/*.jsonl", "technique": "SFT", "destination": f"{service.output_path}/prepared"}
    return PrepareDatasetOperator(task_id="data", **given | changes)


def test_daily_files_become_a_trained_and_scored_model(service, run_in_memory, monkeypatch):
    monkeypatch.setattr("airflow_agentrft.operators.prepare.PROGRESS_SECONDS", 0)
    service.put("s3://raw/chats/mon.jsonl", [*numbered(range(60)), {"messages": [ASK]}])
    service.put("s3://raw/chats/tue.jsonl", [*numbered(range(50, 120)), *numbered([7], "x" * 20_000)])
    shared = {"role": service.role_arn, "s3_output_path": service.output_path, "poll_interval": 0.05}
    with DAG("retrain", default_args=shared | {"kms_key_id": "alias/ml"}) as dag:
        data = preparing(
            service, split="{{ {'train': 0.9, 'test': 0.1} }}", max_bad_share="{{ 0.01 }}", model=service.model
        )
        sft = SFTOperator(
            task_id="sft",
            model=service.model,
            training_dataset=data.output["train"],
            model_package_group=service.create_group("support"),
            hyperparameters={"max_epochs": 1},
        )
        ModelEvaluationOperator(task_id="score", model=sft.output, evaluator="prime_math", dataset=data.output["test"])
    run = run_in_memory(dag).check()
    done = run["data"]

    report = done.xcom["report"]
    assert done.output == {name: done.xcom[name] for name in ("train", "test")}
    assert [job.request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] for job in service.jobs] == [
        done.output["train"],
        done.output["test"],
    ]
    assert (report["rows_in"], report["rows_out"], report["dropped"]["duplicates"]) == (132, 121, 10)
    assert json.loads(service.read(report["bad_rows_uri"]))["line"] == 61
    assert ("longer than the recipe's 4,096 tokens" in done.log, "(100%), 132 rows" in done.log) == (True, True)
    (trained_on,) = CustomizationHook(None).lineage(run["sft"].output)["job"]["data"]
    assert [source["uri"] for source in trained_on["sources"]] == [
        "s3://raw/chats/mon.jsonl",
        "s3://raw/chats/tue.jsonl",
    ]
    s3 = service.client("s3")
    for uri in (done.output["train"], report["manifest_uri"], report["bad_rows_uri"]):
        assert s3.head_object(Bucket=service.bucket, Key=uri.split("/", 3)[3])["SSEKMSKeyId"] == "alias/ml"


def test_too_many_bad_rows_fail_once_and_publish_nothing(service, run_in_memory):
    service.put("s3://raw/chats/mon.jsonl", [*numbered(range(9)), {"messages": [ASK]}])
    with DAG("retrain") as dag:
        preparing(service, retries=2, destination="s3://raw/prepared")
    failed = run_in_memory(dag)["data"]
    assert (failed.tries, isinstance(failed.error, InvalidInputError), failed.xcom["report"]["ok"]) == (1, True, False)
    assert service.client("s3").list_objects_v2(Bucket="raw")["KeyCount"] == 1


def test_a_package_gives_the_form_of_its_base_model(service, run_in_memory):
    package = service.add_package(model="nova-textgeneration-lite-v2")
    source = service.put("s3://raw/chats/mon.jsonl", numbered([1]))
    with DAG("retrain") as dag:
        preparing(service, model=package, sources=f"{{{{ [{source!r}] }}}}")
    assert "schemaVersion" in json.loads(service.read(run_in_memory(dag).check()["data"].output["train"]))


def test_only_data_that_a_successful_run_had_is_skipped(tmp_path, run_dag):
    source = tmp_path / "chats.jsonl"

    @task
    def train(uri, params=None):
        assert not params["fails"]

    @task(trigger_rule="all_done")
    def tell(params=None):
        assert not params["fails"] or params["hidden"]

    usual = {"fails": False, "hidden": False, "force": False}
    with DAG("retrain", params=usual) as dag:
        data = PrepareDatasetOperator(
            task_id="data",
            sources=source,
            technique="SFT",
            destination=tmp_path / "out",
            skip_if_unchanged="{{ not params.force }}",
        )
        train(data.output["train"]) >> tell()

    def week(numbers, **conf):
        source.write_text("".join(json.dumps(row) + "\n" for row in numbered(numbers)))
        # Within one process, Airflow keeps a run's conf in the DAG's params.
        return run_dag(dag, conf=usual | conf)

    assert week([1, 2], fails=True).state == "failed"
    hidden = week([1, 2], fails=True, hidden=True)
    assert (hidden["data"].state, hidden.state) == ("success", "success")
    assert week([1, 2])["data"].state == "success"
    unchanged = week([2, 1, 2])
    assert (unchanged["data"].state, unchanged["train"].state) == ("skipped", "skipped")
    forced = week([1, 2, 3], force=True)
    assert week([1, 2, 3])["data"].state == "skipped"
    assert forced.clear("data")["data"].state == "success"


@pytest.mark.parametrize("mapped", [False, True])
def test_a_run_that_only_planned_its_job_has_not_used_the_data(service, run_dag, mapped):
    service.put("s3://raw/chats/mon.jsonl", numbered(range(80)))
    with DAG("retrain") as dag:
        given = {
            "task_id": "sft",
            "model": service.model,
            "training_dataset": preparing(service, skip_if_unchanged=True).output["train"],
            "role": service.role_arn,
            "s3_output_path": service.output_path,
            "model_package_group": service.create_group("support"),
            "plan_only": "{{ dag_run.conf['plan'] }}",
            "wait_for_completion": False,
        }
        SFTOperator.partial(**given).expand(hyperparameters=[{"max_epochs": 1}]) if mapped else SFTOperator(**given)

    states = [run_dag(dag, conf={"plan": plan}).check()["data"].state for plan in (True, False, False)]
    assert (states, len(service.jobs)) == (["success", "success", "skipped"], 1)


def test_only_a_failure_before_the_jobs_have_ended_is_trained_again(service, run_dag):
    service.put("s3://raw/chats/mon.jsonl", numbered(range(80)))
    with DAG("retrain", default_args={"role": service.role_arn, "s3_output_path": service.output_path}) as dag:
        rows = preparing(service, skip_if_unchanged=True).output["train"]
        sft = SFTOperator(task_id="sft", model=service.model, training_dataset=rows, model_package_group=service.group)
        PromoteModelOperator(task_id="promote", model=sft.output) >> task(lambda: 1 / 0, task_id="deploy")()
    service.script(Outcome(failure="ClientError: no good"), kind="SFT")

    runs = [run_dag(dag) for _ in range(3)]

    assert [(run["sft"].state, run["deploy"].state) for run in runs] == [
        ("failed", "upstream_failed"),
        ("success", "failed"),
        ("skipped", "skipped"),
    ]


@pytest.mark.parametrize(("optional", "is_package"), [(True, True), (True, False), (False, True)])
def test_only_an_optional_later_stage_does_without_a_batch_of_rows(service, run_in_memory, optional, is_package):
    service.put("s3://raw/chats/mon.jsonl", numbered(range(3)))
    model = service.add_package() if is_package else service.model
    with DAG("retrain", default_args={"role": service.role_arn, "s3_output_path": service.output_path}) as dag:
        given = {"training_dataset": preparing(service).output["train"], "model_package_group": service.group}
        SFTOperator(task_id="sft", model=model, optional=optional, **given)

    sft = run_in_memory(dag)["sft"]

    assert service.jobs == []
    if optional and is_package:
        assert (sft.output, "has 3 rows" in sft.xcom["not_trained"]) == (model, True)
    else:
        assert (isinstance(sft.error, InvalidInputError), "has 3 rows" in str(sft.error)) == (True, True)


def test_a_new_base_model_or_reward_is_new_work(service, run_dag):
    def exact(row, answer):
        return 1.0

    def lenient(row, answer):
        return 0.5

    @task
    def train(uri, base, reward, day):
        pass

    def week(reward, base):
        with DAG("retrain", params={"base": base}) as dag:
            data = preparing(service, skip_if_unchanged=True)
            train(data.output["train"], "{{ params.base }}", literal([reward]), "{{ run_id }}")
        return run_dag(dag)["data"].state

    service.put("s3://raw/chats/mon.jsonl", numbered(range(5)))
    states = [week(exact, "small"), week(exact, "small"), week(exact, "large"), week(lenient, "large")]
    assert states == ["success", "skipped", "success", "success"]


def test_each_customer_is_skipped_by_its_own_data_and_outcome(service, run_dag):
    @task
    def customers(dag_run=None):
        return [f"s3://raw/{name}/" for name in dag_run.conf["names"]]

    @task
    def train(source, uri, dag_run=None):
        assert source != f"s3://raw/{dag_run.conf['fails']}/"

    @task_group
    def customer(source):
        train(source, preparing(service, sources=source, skip_if_unchanged=True).output["train"])

    with DAG("customers") as dag:
        customer.expand(source=customers())
    for name in ("anna", "bolt", "cora"):
        service.put(f"s3://raw/{name}/1.jsonl", numbered(range(5), name))

    assert run_dag(dag, conf={"names": ["bolt", "cora"], "fails": "cora"}).state == "failed"
    run = run_dag(dag, conf={"names": ["anna", "bolt", "cora"], "fails": None})
    assert [each.state for each in run.mapped("customer.data")] == ["success", "skipped", "success"]


def test_a_day_with_no_files_skips(service, run_in_memory):
    service.put("s3://raw/chats/2026/01/04/a.jsonl", numbered([1]))
    with DAG("daily") as dag:
        preparing(service, sources="s3://raw/chats/2026/01/05/")
    assert run_in_memory(dag)["data"].state == "skipped"


def test_a_secret_in_a_transforms_error_is_stored_nowhere(service, run_in_memory):
    def enrich(row):
        mask_secret("planted\\hunter2")
        if row["prompt"] == "Question 1":
            raise OSError(f"{'x' * 188} planted\\hunter2")
        return row

    service.put("s3://raw/chats/mon.jsonl", numbered(range(5)))
    with DAG("retrain") as dag:
        preparing(service, transform=enrich, max_bad_share=0.5)
    report = run_in_memory(dag).check()["data"].xcom["report"]
    for stored in (str(report), service.read(report["bad_rows_uri"]).decode()):
        assert ("x ***" in stored, "planted" in stored) == (True, False)


def test_a_run_skips_while_another_still_works_on_the_same_data(tmp_path, run_dag):
    (source := tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in numbered([1, 2])))
    with DAG("retrain") as dag:
        given = {"sources": source, "technique": "SFT", "destination": tmp_path / "out", "skip_if_unchanged": True}
        PrepareDatasetOperator(task_id="data", **given) >> task(lambda: None, task_id="train")()
    run_dag(dag).check()
    with create_session() as session:
        first = session.scalars(select(DagRun.run_id)).one()

    def while_the_first_is(state):
        with create_session() as session:
            session.execute(update(DagRun).where(DagRun.run_id == first).values(_state=state))
            its_job = (TaskInstance.run_id == first, TaskInstance.task_id == "train")
            session.execute(update(TaskInstance).where(*its_job).values(state=state))
        return run_dag(dag)["data"].state

    assert (while_the_first_is("running"), while_the_first_is("failed")) == ("skipped", "success")
