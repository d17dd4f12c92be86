"""Each kind of evaluation leaves its rows, and records what a gate needs to know of them."""

import io
import statistics
import zipfile

import boto3
import pytest
from airflow.sdk import DAG, task

from airflow_agentrft import (
    AgentEvaluationOperator,
    ModelEvaluationOperator,
    QualityGateOperator,
    RegisterEvaluatorOperator,
    SFTOperator,
)
from airflow_agentrft.jobs.results import scores
from airflow_agentrft.jobs.results.evaluation_rows import rows_in_folder
from airflow_agentrft.jobs.results.rows import read_rows
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.registry.evaluation import SETUP_KEY, EvaluationSetup

JUDGE = {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"]}
ORDERS = [{"query": f"Order {n}?", "response": f"Parcel {n} left.", "language": ["en", "fr"][n % 2]} for n in range(20)]


@pytest.fixture
def service(local_sagemaker):
    return local_sagemaker


@pytest.fixture
def shared(service):
    return {"role": service.role_arn, "s3_output_path": service.output_path, "poll_interval": 0.05}


def rows_of(result):
    return list(read_rows(result.xcom["rows_uri"], boto3.client("s3")))


def mean(rows, metric):
    return statistics.fmean(row.scores[metric] for row in rows if row.scores[metric] is not None)


def resolved(row, answer):
    return row["ground_truth"] in answer


def test_a_better_model_fixes_rows_of_a_benchmark_and_breaks_a_few(task_in_memory, service):
    before, after = (
        task_in_memory(ModelEvaluationOperator, model=service.add_package(quality=quality), benchmark="mmlu")["task"]
        for quality in (0.6, 0.65)
    )
    old, new = ({row.id: row.scores["accuracy"] for row in rows_of(each)} for each in (before, after))

    changes = [new[key] - old[key] for key in old]
    assert (mean(rows_of(after), "mmlu_accuracy"), after.output["accuracy"]) == (0.65, 0.65)
    assert 0 < changes.count(-1) < changes.count(1) / 4
    assert rows_of(after)[0].fields == {"subtask": "abstract_algebra"}


def test_a_scorers_rows_have_its_metrics_and_the_datasets_fields(run_in_memory, service, shared):
    with DAG("score", default_args=shared) as dag:
        scorer = RegisterEvaluatorOperator(
            task_id="scorer", name="r", reward_function=resolved, lambda_role=service.role_arn
        )
        data, model = service.put("s3://acme/test.jsonl", ORDERS), service.add_package(quality=0.75)
        ModelEvaluationOperator(task_id="after", model=model, evaluator=scorer.output, dataset=data)

    after = run_in_memory(dag).check()["after"]

    rows = rows_of(after)
    assert mean(rows, "reward") == after.output["reward"] == 0.75
    assert [(row.messages, row.ground_truth, row.fields) for row in rows] == [
        ([{"role": "user", "content": row["query"]}], row["response"], {"language": row["language"]}) for row in ORDERS
    ]
    assert all(row.scores["reward"] == (row.answer == row.ground_truth) for row in rows)
    assert rows_in_folder(f"{service.output_path}/{after.xcom['job']['name']}", boto3.client("s3")) == rows


def test_a_judges_rows_keep_its_reasons_and_those_that_it_did_not_score(task_in_memory, service):
    model = service.add_package(answers=lambda row: row["response"] if row["language"] == "en" else "")
    data = service.put("s3://acme/test.jsonl", [row | {"system": "Be brief."} for row in ORDERS])

    rows = rows_of(task_in_memory(ModelEvaluationOperator, model=model, dataset=data, **JUDGE).check()["task"])

    assert len(rows) == 20
    assert {(row.fields["language"], row.scores["Correctness"]) for row in rows} == {("en", 1), ("fr", None)}
    assert all(row.reasons["Correctness"] and row.messages[0]["role"] == "system" for row in rows)


def test_an_agents_rollouts_of_one_prompt_are_one_cluster(task_in_memory, local_sagemaker_with_mlflow):
    service = local_sagemaker_with_mlflow
    data = service.put("s3://acme/tasks.jsonl", [{"prompt": f"Ticket {n}", "team": n % 2} for n in range(4)])
    model, settings = service.add_package(quality=0.5), {"eval_group_size": 3}

    run = task_in_memory(AgentEvaluationOperator, model=model, dataset=data, hyperparameters=settings).check()

    rows = rows_of(run["task"])
    assert (len({row.id for row in rows}), len({row.cluster for row in rows})) == (12, 4)
    assert mean(rows, "eval/reward/mean") == run["task"].output["eval/reward/mean"] == 0.5
    assert all(row.fields == {"team": int(row.messages[0]["content"][-1]) % 2} for row in rows)


def test_a_reused_evaluation_writes_its_rows_under_the_tasks_own_output_path(task_in_memory, service):
    arguments = {"evaluator": "prime_math", "dataset": service.put("s3://acme/test.jsonl", ORDERS), "reuse": True}
    first = task_in_memory(ModelEvaluationOperator, **arguments)["task"]
    second = task_in_memory(ModelEvaluationOperator, s3_output_path="s3://acme/next-week", **arguments)["task"]

    assert (len(service.jobs), rows_of(second)) == (1, rows_of(first))
    assert second.xcom["rows_uri"].startswith("s3://acme/next-week/")


def test_scores_without_rows_are_still_returned(task_in_memory, service):
    service.script(Outcome(scores=(totals := {"accuracy": 0.5, "accuracy_stderr": 0.1})))
    result = task_in_memory(ModelEvaluationOperator, benchmark="gpqa").check()["task"]
    assert (result.output, "rows_uri" in result.xcom) == (totals, False)


@pytest.mark.parametrize("method", [{"benchmark": "gpqa"}, {"evaluator": "prime_math"}, JUDGE])
def test_each_row_of_a_scripted_evaluation_scores_the_total(task_in_memory, service, method):
    service.default_outcome = Outcome(scores={"f1": 0.8})
    data = {} if "benchmark" in method else {"dataset": service.put("s3://acme/test.jsonl", ORDERS)}
    rows = rows_of(task_in_memory(ModelEvaluationOperator, **method, **data).check()["task"])
    assert (len(rows), {row.scores["f1"] for row in rows}) == (20 if data else 1000, {0.8})


def test_an_outage_while_writing_the_rows_costs_a_retry_but_no_job(task_in_memory, service, monkeypatch):
    from botocore.exceptions import EndpointConnectionError

    from airflow_agentrft.datasets import storage

    def fail_once(*arguments):
        monkeypatch.undo()
        raise EndpointConnectionError(endpoint_url="s3")

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(scores, "RETRY_SECONDS", 0)
        monkeypatch.setattr(storage, "store", fail_once)
        result = task_in_memory(ModelEvaluationOperator, benchmark="gpqa", retries=1).check()["task"]

    assert (len(result.errors), len(service.jobs), len(rows_of(result))) == (1, 1, 1000)


def test_rows_that_a_models_parent_was_trained_on_are_marked(run_in_memory, service, shared):
    def chats(numbers):
        return [{"prompt": f"Order {n}?", "completion": f"Parcel {n} left."} for n in numbers]

    with DAG("retrain", default_args=shared | {"model_package_group": service.group_arn}) as dag:
        old, new = (
            service.put("s3://acme/1.jsonl", chats(range(15, 95))),
            service.put("s3://acme/2.jsonl", chats(range(100, 180))),
        )
        first = SFTOperator(task_id="first", model=service.model, training_dataset=old)
        second = SFTOperator(task_id="second", model=first.output, training_dataset=new)
        data = service.put("s3://acme/test.jsonl", ORDERS)
        after = ModelEvaluationOperator(task_id="after", model=second.output, evaluator="prime_math", dataset=data)
        QualityGateOperator(task_id="gate", scores=after.output, floors={"em": 0})

    rows = rows_of(run_in_memory(dag).check()["after"])

    assert [row.trained_on for row in rows] == [False] * 15 + [True] * 5


def zipped(reward):
    source = (
        "import json\ndef handle(event, context):\n"
        f"    results = [{{'id': each['id'], 'aggregate_reward_score': {reward}}} for each in event]\n"
        "    return {'statusCode': 200, 'body': json.dumps(results)}\n"
    )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("main.py", source)
    return buffer.getvalue()


def test_an_edit_to_the_users_own_lambda_shows_as_a_difference_and_is_not_reused(run_in_memory, service, shared):
    functions = boto3.client("lambda")
    arn = functions.create_function(
        FunctionName="mine",
        Runtime="python3.12",
        Role=service.role_arn,
        Handler="main.handle",
        Code={"ZipFile": zipped(0)},
    )["FunctionArn"]
    scoring = {"evaluator": service.add_evaluator("mine", arn), "dataset": service.put("s3://acme/t.jsonl", ORDERS)}

    @task
    def edit():
        functions.update_function_code(FunctionName="mine", ZipFile=zipped(1))

    with DAG("retrain", default_args=shared) as dag:
        before = ModelEvaluationOperator(task_id="before", model=service.model, **scoring)
        after = ModelEvaluationOperator(task_id="after", model=service.model, reuse=True, **scoring)
        before >> edit() >> after
        QualityGateOperator(
            task_id="gate", scores=after.output, baseline=before.output, min_gain={"aggregate_reward_score": 0.1}
        )

    run = run_in_memory(dag)

    baseline, candidate = (EvaluationSetup.from_json(run[name].xcom[SETUP_KEY]) for name in ("before", "after"))
    (difference,) = candidate.differences(baseline)
    assert ("scorer's code" in difference, len(service.jobs)) == (True, 2)
    assert candidate.rows_uri == run["after"].xcom["rows_uri"]


@pytest.mark.parametrize("model", ["nova-textgeneration-lite-v2", None], ids=["nova", "open_weights"])
def test_untidy_chats_are_scored_against_their_last_assistant_text(run_in_memory, service, shared, model):
    call = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    said, calls = (
        {"role": "assistant", "content": "It left."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    )
    endings = {"plain": [said], "thanks": [said, {"role": "user", "content": "Thanks!"}], "call": [calls]}
    chats = [{"messages": [{"role": "user", "content": name}, *end], "kind": name} for name, end in endings.items()]
    with DAG("score", default_args=shared) as dag:
        scorer = RegisterEvaluatorOperator(
            task_id="scorer", name="r", reward_function=resolved, lambda_role=service.role_arn
        )
        data = service.put("s3://acme/test.jsonl", chats)
        ModelEvaluationOperator(
            task_id="after", model=model or service.model, evaluator=scorer.output, dataset=data, accept_eula=True
        )

    rows = rows_of(run_in_memory(dag).check()["after"])

    assert [(row.fields, row.ground_truth, len(row.messages), "reward" in row.scores) for row in rows] == [
        ({"kind": kind}, "It left.", 1, True) for kind in ("plain", "thanks")
    ]


def test_a_nova_job_that_ignored_its_scorer_is_an_error(task_in_memory, service):
    service.script(Outcome(scores={"em": 0.5, "rouge1": 0.7}))
    scoring = {
        "evaluator": service.add_evaluator("mine", service.lambda_arn),
        "dataset": service.put("s3://acme/t.jsonl", ORDERS),
    }
    run = task_in_memory(ModelEvaluationOperator, model="nova-textgeneration-lite-v2", accept_eula=True, **scoring)
    assert "did not use the scorer" in str(run["task"].error)
