"""Training in rounds, in Airflow's task loops."""

import pytest
from airflow.sdk import DAG, task, task_group

import airflow_agentrft as rft
from airflow_agentrft.errors import CostCapError, InvalidInputError, QualityGateError
from airflow_agentrft.runtime.compat import HAS_LOOPS
from airflow_agentrft.testing import Outcome
from tests.support.registry import answering, defaults, statuses

pytestmark = pytest.mark.skipif(not HAS_LOOPS, reason="Loops came with Airflow 3.4.")

FLOOR = {"accuracy": 0.7}


def passed(loop):
    return loop.result["passed"]


def promoted(loop):
    return loop.result is not None


def tell():
    return task(lambda **context: rft.run_summary(context), task_id="tell")().as_teardown()


def own_round(service, accuracies, **options):
    """The user's own tasks make and score a package, which starts no job. Returns the model and the gate."""
    scored = {service.add_package(): accuracy for accuracy in accuracies}
    model = task(lambda *, loop: list(scored)[loop.index - 1], task_id="train")()
    scores = task(lambda model: {"accuracy": scored[model]}, task_id="score")(model)
    return model, rft.QualityGateOperator(task_id="gate", scores=scores, floors=FLOOR, **options)


def own_loop(service, accuracies, until=passed, then=lambda model, gate: None, **options):
    @task_group
    def g():
        then(*own_round(service, accuracies, **options))

    return g.loop(max_iterations=len(accuracies), until=until)


def trained_loop(service, qualities, until):
    service.script(*(Outcome(steps=1, quality=quality) for quality in qualities), kind="SFT")

    @task_group
    def g():
        sft = rft.SFTOperator(task_id="sft", model=service.model, training_dataset=service.datasets["SFT"])
        after = rft.ModelEvaluationOperator(task_id="after", model=sft.output, benchmark="mmlu")
        rft.QualityGateOperator(task_id="gate", scores=after.output, floors=FLOOR)

    return g.loop(max_iterations=len(qualities), until=until)


def promote_it(model, gate):
    gate >> rft.PromoteModelOperator(task_id="promote", model=model)


def test_a_promotion_in_the_loop_waits_for_the_round_that_passes(run_dag, service):
    with DAG("inside") as dag:
        own_loop(service, [0.5, 0.8, 0.9], promoted, promote_it) >> task(lambda: None, task_id="next")() >> tell()

    run = run_dag(dag).check()

    assert [each.state for each in run.iterations("g.promote")] == ["skipped", "success"]
    assert (statuses(service), run["next"].state) == ([None, "Approved", None], "success")
    assert rft.CustomizationHook(None).lineage(service.packages()[1].arn)["promotion"]["iteration"] == 2
    summary = run["tell"].output
    assert summary["outcome"] == "promoted"
    assert {name: gate["passed"] for name, gate in summary["gates"].items()} == {"g.gate#1": False, "g.gate#2": True}

    assert run.iteration(1).clear("g.promote").iteration(1)["g.promote"].state == "skipped"
    assert statuses(service) == [None, "Approved", None]


@pytest.mark.parametrize("fail_on_reject", [False, True])
def test_the_last_rounds_rejection_ends_the_run_as_it_would_outside_a_loop(run_dag, service, fail_on_reject):
    with DAG("out_of_rounds") as dag:
        rounds = own_loop(service, [0.5, 0.6], fail_on_reject=fail_on_reject)
        rounds >> task(lambda: None, task_id="deploy", trigger_rule="none_failed")() >> tell()

    run = run_dag(dag)

    assert [each.state for each in run.iterations("g.gate")] == ["success", "failed" if fail_on_reject else "success"]
    assert run["deploy"].state == ("upstream_failed" if fail_on_reject else "skipped")
    assert (run["tell"].output["outcome"], run["tell"].output["failed_tasks"]) == ("rejected", [])
    assert isinstance(run["g.gate"].error, QualityGateError) is fail_on_reject


def test_until_passed_skips_what_follows_once_it_is_out_of_rounds(run_dag, service):
    @rft.until_passed(max_rounds=2)
    def g(accuracies):
        return own_round(service, accuracies)

    with DAG("until_passed") as dag:
        rft.PromoteModelOperator(task_id="promote", model=g([0.5, 0.6, 0.9])["train"].output)

    run = run_dag(dag).check()

    assert [each.output["passed"] for each in run.iterations("g.gate")] == [False, False]
    assert (run["promote"].state, statuses(service)) == ("skipped", [None] * 3)


def test_until_passed_refuses_a_round_that_does_not_end_in_a_gate():
    @rft.until_passed(max_rounds=2)
    def g():
        promote_it("model", rft.QualityGateOperator(task_id="gate", scores={}, floors=FLOOR))

    with DAG("no_gate"), pytest.raises(InvalidInputError, match="g must end in one QualityGateOperator"):
        g()


def test_a_round_does_not_start_over_if_the_one_before_left_no_model(run_dag, service):
    @task_group
    def g():
        data = {"model": service.model, "training_dataset": service.datasets["SFT"]}
        rft.SFTOperator(task_id="sft", from_previous_round=True, wait_for_completion=False, **data)

    service.script(Outcome(hold=True), kind="SFT")
    with DAG("unwaited", default_args=defaults(service)) as dag:
        g.loop(max_iterations=2)

    first, second = run_dag(dag).iterations("g.sft")

    assert (first.state, "g.sft left no model in round 1" in str(second.error)) == ("success", True)


def test_after_the_loop_each_model_is_judged_by_its_own_round(run_dag, service):
    with DAG("after") as dag:
        rounds = own_loop(service, [0.8, 0.5, 0.9, 0.6], until=None)
        for index, package in enumerate(service.packages()[:3]):
            rounds >> rft.PromoteModelOperator(task_id=f"promote_{index}", model=package.arn)
        last = rft.PromoteModelOperator(task_id="promote_last", model=rounds["train"].output)

    run = run_dag(dag).check()

    assert statuses(service) == ["Approved", None, "Approved", None]
    assert "accuracy is 0.5" in run["promote_1"].log
    assert "accuracy is 0.6" in run[last.task_id].log


def test_a_reviewers_rejection_leads_to_the_next_round(run_dag, service, monkeypatch):
    questions = answering(monkeypatch, "Reject", "Approve")

    def review_it(model, gate):
        promote_it(model, gate >> rft.ReviewModelOperator(task_id="review", model=model))

    with DAG("reviewed") as dag:
        own_loop(service, [0.8, 0.9, 0.9], promoted, review_it)
    run_dag(dag).check()

    assert [text.splitlines()[0] for text in questions] == [f"Use {service.group}/{n}?" for n in (1, 2)]
    assert statuses(service) == ["Rejected", "Approved", None]


def test_a_round_in_which_every_mapped_gate_rejects_leads_to_the_next(run_dag):
    @task_group
    def each(accuracy):
        scores = task(lambda value, *, loop: {"accuracy": value * loop.index}, task_id="score")(accuracy)
        gate = rft.QualityGateOperator(task_id="gate", scores=scores, floors=FLOOR)
        gate >> task(lambda value: value, task_id="keep")(accuracy)

    @task_group
    def g():
        each.expand(accuracy=[0.1, 0.4])

    with DAG("mapped") as dag:
        g.loop(max_iterations=3, until=lambda loop: len(loop.result) > 0)

    run = run_dag(dag).check()

    kept = [(each.iteration, each.map_index) for each, result in run.tasks.items() if result.output == 0.4]
    assert (kept, max(each.iteration for each in run.tasks)) == ([(2, 1)], 2)


def test_the_best_of_several_rounds_is_promoted_and_all_are_counted(run_dag, service):
    with DAG("best", default_args=defaults(service)) as dag:
        rounds = trained_loop(service, [0.8, 0.6], until=None)
        best = rft.BestModelOperator(task_id="best", trials=rounds["after"], metric="accuracy")
        rft.PromoteModelOperator(task_id="promote", model=best.output) >> tell()

    run = run_dag(dag).check()

    assert statuses(service) == ["Approved", None]
    assert [(row["task"], row["score"]) for row in run["best"].xcom["trials"]] == [("g.sft#1", 0.8), ("g.sft#2", 0.6)]
    summary = run["tell"].output
    assert summary["models"] == {f"g.sft#{n}": package.arn for n, package in enumerate(service.packages(), 1)}
    assert sorted(summary["cost"]["by_task"]) == ["g.after#1", "g.after#2", "g.sft#1", "g.sft#2"]
    assert summary["cost"]["usd"] == pytest.approx(sum(row["usd"] for row in run["best"].xcom["trials"]))
    assert summary["cost"]["usd"] > 0


def test_the_loop_fails_when_the_next_round_does_not_fit_the_cap(run_dag, service):
    def run_with(name, qualities, **cap):
        with DAG(name, default_args=defaults(service) | cap) as dag:
            rounds = trained_loop(service, qualities, passed)
            rft.PromoteModelOperator(task_id="promote", model=rounds["sft"].output) >> tell()
        return run_dag(dag)

    uncapped = run_with("uncapped", [0.5])
    one_round = uncapped["tell"].output["cost"]["usd"]
    sft, score = (result.xcom["cost"] for result in uncapped.tasks.values() if "cost" in result.xcom)
    # A job starts only if its high estimate fits. This is enough for the first round's jobs, and not for the second's.
    cap = max(sft["estimate"]["high"], sft["usd"] + score["estimate"]["high"]) + one_round / 4
    run = run_with("capped", [0.5] * 9, max_run_cost=cap)

    [error] = [result.error for result in run.tasks.values() if result.state == "failed"]
    assert isinstance(error, CostCapError)
    assert (run["promote"].state, run["tell"].output["outcome"]) == ("upstream_failed", "failed")
    assert one_round <= run["tell"].output["cost"]["usd"] < 2 * one_round
    assert "Approved" not in statuses(service)


@pytest.mark.parametrize("is_inside", [False, True])
def test_unchanged_data_skips_the_whole_loop(run_dag, service, is_inside):
    def prepare():
        sources = "{{ params.files[loop.index - 1 if loop is defined else 0] }}"
        where = {"sources": sources, "destination": f"s3://{service.bucket}/prepared"}
        return rft.PrepareDatasetOperator(task_id="data", technique="SFT", skip_if_unchanged=True, **where)

    @task_group
    def g():
        model, _ = own_round(service, [0.5, 0.8])
        (prepare() if is_inside else data) >> model

    other = f"s3://{service.bucket}/other.jsonl"
    service.put(other, [{"prompt": f"Question {n}", "completion": "Answer"} for n in range(40)])
    with DAG("weekly", params={"files": [service.datasets["SFT"], other]}) as dag:
        data = None if is_inside else prepare()
        g.loop(max_iterations=2, until=passed)

    assert [each.state for each in run_dag(dag).check().iterations("g.gate")] == ["success", "success"]
    assert [each.state for each in run_dag(dag).check().iterations("g.gate")] == ["skipped"]


def test_a_loop_that_was_only_planned_has_not_used_the_data(run_dag, service):
    @task_group
    def g():
        rft.SFTOperator(task_id="sft", model=service.model, training_dataset=data.output["train"], plan_only=True)

    where = {"sources": service.datasets["SFT"], "destination": f"s3://{service.bucket}/prepared"}
    with DAG("planned", default_args=defaults(service)) as dag:
        data = rft.PrepareDatasetOperator(task_id="data", technique="SFT", skip_if_unchanged=True, **where)
        g.loop(max_iterations=2)

    assert [run_dag(dag).check()["data"].state for _ in range(2)] == ["success", "success"]
