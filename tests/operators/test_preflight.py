"""No job is paid for when a later task is bound to refuse its result, and none is refused on a guess."""

import json

import pytest
from airflow.sdk import DAG, task

from airflow_agentrft import (
    DPOOperator,
    LatestModelOperator,
    ModelEvaluationOperator,
    QualityGateOperator,
    RegisterEvaluatorOperator,
    SFTOperator,
)
from airflow_agentrft.registry.known_metrics import KnownMetrics
from airflow_agentrft.registry.rules import Rules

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


@pytest.mark.parametrize(
    ("name", "instructions", "message"),
    [
        ("tone", "Is {{prediction}} polite?", "reports no 'Tone'"),
        ("Tone", "Is {{response}} polite?", "Put {{prediction}}"),
    ],
)
def test_a_mistake_in_a_judges_own_metric_costs_no_job(run_in_memory, service, dag, sft, name, instructions, message):
    scale = {"ratingScale": [{"definition": "Yes", "value": {"floatValue": 1}}]}
    metrics = json.dumps([{"customMetricDefinition": {"name": name, "instructions": instructions, **scale}}])
    files = {"dataset": service.put(TEST, orders(9)), "custom_metrics": service.put("s3://acme/m.json", metrics)}
    after = ModelEvaluationOperator(task_id="after", model=sft.output, **files, **JUDGE)
    QualityGateOperator(task_id="gate", scores=after.output, floors={"Tone": 0.5})

    assert (message in str(run_in_memory(dag)["sft"].error), service.jobs) == (True, [])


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


def compare(sft, baseline, before=None, **rules):
    scoring = {"evaluator": "prime_math", "dataset": TEST}
    old = ModelEvaluationOperator(task_id="before", model=baseline, **scoring | (before or {}))
    new = ModelEvaluationOperator(task_id="after", model=sft.output, **scoring)
    rules = {"min_gain": {"em": 0.01}} | rules
    QualityGateOperator(task_id="gate", scores=new.output, baseline=old.output, **rules)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (orders(4), {}, "4 of the 5 independent rows"),
        (orders(2) * 5, {}, "2 of the 5 independent rows"),
        (orders(6), {"confidence": 0.99}, "6 of the 7 independent rows"),
        (orders(9), {"slices": ["lang"]}, "'lang', which no row"),
        ([row | {"language": ""} for row in orders(9)], {"slices": ["language"]}, "has a value for"),
        (orders(9), {"before": {"hyperparameters": {"temperature": 1}}}, "temperature is 0 for after, but 1"),
        (orders(9), {"min_gain": {"f1_scor_quasi": 0}}, "after reports no 'f1_scor_quasi'"),
        (orders(9), {"min_gain": {"em": 2}}, "No model can meet min_gain['em'] = 2"),
        (orders(9), {"min_gain": {"em": "much"}}, "must be a finite number"),
        (orders(9), {"before": {"evaluator": "prime_code"}}, "evaluator is prime_math for after, but prime_code"),
        (orders(9), {"before": {"dataset": "s3://acme/other.jsonl"}}, "but s3://acme/other.jsonl for before"),
    ],
)
def test_nothing_starts_before_a_gate_that_could_not_pass(run_in_memory, service, dag, sft, rows, options, message):
    service.put(TEST, rows)
    service.put("s3://acme/other.jsonl", orders(8))
    compare(sft, service.model, **options)

    run = run_in_memory(dag)

    assert ([message in str(run[name].error) for name in ("before", "sft")], service.jobs) == ([True, True], [])


def test_training_does_not_start_for_a_metric_that_the_scorer_spells_otherwise(run_in_memory, service, dag, sft):
    def resolved(row, answer):
        return row["ground_truth"] in answer

    data = service.put(TEST, orders(9))
    scorer = RegisterEvaluatorOperator(
        task_id="scorer", name="resolved", reward_function=resolved, lambda_role=service.role_arn, dataset=data
    )
    after = ModelEvaluationOperator(task_id="after", model=sft.output, evaluator=scorer.output, dataset=data)
    QualityGateOperator(task_id="gate", scores=after.output, floors={"rewrd": 0.5})
    scorer >> sft

    assert ("no 'rewrd'. Its metrics include reward," in str(run_in_memory(dag)["sft"].error), service.jobs) == (
        True,
        [],
    )


def test_training_does_not_start_for_a_metric_that_the_baseline_lacks(run_in_memory, service, dag, sft):
    service.put(TEST, orders(9))
    compare(sft, service.model, min_gain={"accuracy": 0})
    dag.get_task("before") >> sft

    run = run_in_memory(dag)

    assert run["before"].error is None
    assert "accuracy is missing from the baseline" in str(run["sft"].error)
    assert len(service.jobs) == 1


@pytest.mark.parametrize(
    ("known", "refused", "allowed"),
    [
        (KnownMetrics.of_benchmark("mmlu"), ["acuracy", "Accuracy", "mmlu-accuracy"], ["accuracy_stderr", "f1"]),
        (KnownMetrics.of_scorer(["score_en", "helpful"]), ["helpfull"], ["score_es", "unhelpful", "rouge3"]),
        (KnownMetrics.of_judge(["correctness"], []), ["Helpfulness"], ["Correctness"]),
        (KnownMetrics.of_judge(["correctness"], ["tone"]), ["Tone", "Style"], ["Correctness", "tone"]),
        (KnownMetrics.of_judge(["Correctness"], None), ["Corectness"], ["Tone"]),
        (KnownMetrics.of_agent(), ["reward", "eval/rewrd/mean"], ["eval/reward/pass_at_4", "eval/turns/max"]),
    ],
)
def test_only_a_name_that_cannot_be_right_is_refused(known, refused, allowed):
    def problems(name):
        return list(known.problems(Rules(floors={name: 0.5}), "after", has_baseline=False))

    assert [name for name in (*refused, *allowed) if problems(name)] == refused


def test_limits_that_no_score_can_meet_are_refused():
    def problems(known, **rules):
        return Rules(**rules).problems() or list(known.problems(Rules(**rules), "after", has_baseline=True))

    assert "Write 2% as 0.02" in problems(KnownMetrics.of_benchmark("math"), floors={"math_exact_match": 80})[0]
    assert "at least 0.9 and at most 0.1" in problems(KnownMetrics(), floors={"em": 0.9}, ceilings={"em": 0.1})[0]
    assert not problems(KnownMetrics.of_scorer(["f1"]), floors={"f1": 80, "bleu": 30})


def test_a_setting_that_one_side_names_may_equal_the_default(run_in_memory, service, dag, sft):
    service.put(TEST, orders(30))
    compare(sft, service.model, before={"hyperparameters": {"temperature": 0.0}})

    assert run_in_memory(dag).check()["gate"].state == "success"


@pytest.mark.parametrize(
    ("scores", "baseline", "subtasks", "message"),
    [
        ("before", "after", None, "Swap them"),
        ("after", "after", None, "both come from after"),
        ("after", "before", ["anatomy"], "subtasks is anatomy for after, but not set"),
    ],
)
def test_nothing_starts_before_a_gate_with_the_wrong_sides(
    run_in_memory, service, dag, sft, scores, baseline, subtasks, message
):
    in_use = LatestModelOperator(task_id="in_use", fallback=service.model)
    sides = {
        "before": ModelEvaluationOperator(task_id="before", model=in_use.output, benchmark="mmlu"),
        "after": ModelEvaluationOperator(task_id="after", model=sft.output, benchmark="mmlu", subtasks=subtasks),
    }
    gate = QualityGateOperator(
        task_id="gate", scores=sides[scores].output, baseline=sides[baseline].output, min_gain={"accuracy": 0}
    )
    sides["before"] >> gate

    assert (message in str(run_in_memory(dag)["sft"].error), service.jobs) == (True, [])


@pytest.mark.parametrize(("taught", "jobs"), [(46, 0), (45, 3)])
def test_enough_test_rows_must_be_new_to_the_model(run_in_memory, service, dag, taught, jobs):
    chats = [{"prompt": f"Order {n % taught}?", "completion": f"See ticket {n}."} for n in range(200)]
    sft = SFTOperator(task_id="sft", model=service.model, training_dataset=service.put("s3://acme/sft.jsonl", chats))
    service.put(TEST, orders(50))
    compare(sft, service.model)

    run = run_in_memory(dag)

    assert ("leaves 4 of the 5 independent rows" in str(run["sft"].error), len(service.jobs)) == (not jobs, jobs)


def test_training_does_not_start_once_the_scorer_has_failed(run_dag, service, dag):
    scorer = task(lambda: 1 / 0, task_id="scorer")()
    sft = SFTOperator(
        task_id="sft", model=service.model, training_dataset=service.datasets["SFT"], trigger_rule="all_done"
    )
    scorer >> sft
    ModelEvaluationOperator(task_id="after", model=sft.output, evaluator=scorer, dataset=service.put(TEST, orders(9)))

    assert ("scorer, which has failed" in str(run_dag(dag)["sft"].error), service.jobs) == (True, [])


def test_a_small_test_set_is_fine_without_the_test_for_noise(run_in_memory, service, dag, sft):
    service.put(TEST, orders(4))
    compare(sft, service.model, confidence=False, min_gain={"em": 0})

    assert run_in_memory(dag).check()["gate"].output["passed"]


def test_a_small_test_set_is_fine_on_a_first_run_with_no_baseline(run_dag, service, dag, sft):
    service.put(TEST, orders(4))
    in_use = LatestModelOperator(task_id="in_use")
    compare(sft, in_use.output, floors={"em": 0.2}, trigger_rule="none_failed_min_one_success")

    assert run_dag(dag).check()["gate"].output["passed"]
