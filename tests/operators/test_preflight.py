"""No job is paid for when a later task is bound to refuse its result, and none is refused on a guess."""

import pytest
from airflow.sdk import DAG, task

from airflow_agentrft import DPOOperator, ModelEvaluationOperator, SFTOperator

JUDGE = {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"]}
TEST = "s3://acme/test.jsonl"


def orders(count):
    return [{"query": f"Order {n}?", "response": f"Parcel {n} left.", "language": "en"} for n in range(count)]


@pytest.fixture
def service(local_sagemaker):
    return local_sagemaker


@pytest.fixture
def dag(service):
    shared = {"role": service.role_arn, "s3_output_path": service.output_path, "poll_interval": 0.05}
    with DAG("retrain", default_args=shared | {"model_package_group": service.group_arn}) as dag:
        yield dag


@pytest.fixture
def sft(dag, service):
    return SFTOperator(task_id="sft", model=service.model, training_dataset=service.datasets["SFT"])


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (orders(1001), {"dataset": TEST, **JUDGE}, "1,001 rows, and a judge takes at most 1,000"),
        (orders(9), {"dataset": TEST, **JUDGE, "evaluator_model": "judge"}, "evaluator_model must be one of"),
        (
            [{"query": "Order 1?"}],
            {"dataset": "s3://acme/{{ 'test' }}.jsonl", "evaluator": "prime_math"},
            "ground truth",
        ),
        (orders(9), {"dataset": "s3://acme/tset.jsonl", "evaluator": "prime_math"}, "tset.jsonl"),
        (orders(9), {"benchmark": "math", "subtasks": ["geometri"]}, "subtasks of math"),
    ],
)
def test_training_does_not_start_before_an_evaluation_that_would_refuse(
    run_in_memory, service, dag, sft, rows, arguments, message
):
    service.put(TEST, rows)
    ModelEvaluationOperator(task_id="after", model=sft.output, **arguments)

    error = str(run_in_memory(dag)["sft"].error)

    assert ("task after would fail later" in error, message in error, service.jobs) == (True, True, [])


def test_a_dataset_from_a_task_that_has_ended_is_checked(run_in_memory, service, dag, sft):
    data = task(lambda: service.put(TEST, orders(1001)), task_id="data")()
    data >> sft
    ModelEvaluationOperator(task_id="after", model=sft.output, dataset=data, **JUDGE)

    assert ("at most 1,000" in str(run_in_memory(dag)["sft"].error), service.jobs) == (True, [])


def test_a_file_that_a_later_task_rewrites_is_not_judged_ahead(run_in_memory, service, dag, sft):
    service.put(TEST, orders(1001))
    sample = task(lambda: service.put(TEST, orders(9)), task_id="sample")()
    sft >> sample >> ModelEvaluationOperator(task_id="after", model=sft.output, dataset=TEST, **JUDGE)

    assert run_in_memory(dag).check()["after"].output["Correctness"] > 0


def test_a_first_stage_does_not_start_before_a_second_with_faulty_data(run_in_memory, service, dag, sft):
    DPOOperator(task_id="dpo", model=sft.output, training_dataset=service.datasets["SFT"])

    error = str(run_in_memory(dag)["sft"].error)

    assert ("task dpo would fail later" in error, "chosen" in error, service.jobs) == (True, True, [])


def test_a_subclass_that_sets_its_own_arguments_is_not_judged_ahead(run_in_memory, dag, sft):
    class OnMath(ModelEvaluationOperator):
        def pre_execute(self, context):
            self.benchmark = "math"

    OnMath(task_id="after", model=sft.output)

    assert run_in_memory(dag).check()["after"].output["math_exact_match"] > 0


def test_a_nova_model_is_not_trained_for_a_judge(run_in_memory, service, dag):
    nova = SFTOperator(
        task_id="sft",
        model="nova-textgeneration-lite-v2",
        training_dataset=service.datasets["NovaSFT"],
        accept_eula=True,
    )
    ModelEvaluationOperator(task_id="after", model=nova.output, dataset=service.put(TEST, orders(9)), **JUDGE)

    assert ("cannot evaluate a Nova model" in str(run_in_memory(dag)["sft"].error), service.jobs) == (True, [])
