"""Gates, promotions and rollbacks in whole DAG runs, with the clears that people really make."""

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, task, task_group

from airflow_agentrft import (
    LatestModelOperator,
    ModelEvaluationOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RollbackModelOperator,
)
from airflow_agentrft.errors import InvalidInputError, QualityGateError
from airflow_agentrft.registry.packages import latest_approved
from tests.registry import runs
from tests.support.registry import decide, defaults, statuses
from tests.support.tasks import started

GAIN = {"accuracy": 0.01}


def in_use(service):
    return latest_approved(service.client(), service.group)


def gated(service, candidate, wiring, meanwhile=lambda: None, name="gated"):
    """`wiring` makes the baseline from the lookup. `meanwhile` happens between the gate and the promotion."""
    with DAG(name, default_args=defaults(service)) as dag:
        lookup = LatestModelOperator(task_id="in_use", fallback=service.model)
        gate = QualityGateOperator(task_id="gate", scores={"accuracy": 0.6}, baseline=wiring(lookup), min_gain=GAIN)
        gate.set_upstream([each for each in dag.tasks if each is not gate])
        gate >> task(meanwhile, task_id="meanwhile")() >> PromoteModelOperator(task_id="promote", model=candidate)
    return dag


def scored(model, **options):
    return ModelEvaluationOperator(task_id="before", model=model, benchmark="mmlu", **options).output


def through_templates(lookup):
    lookup >> scored("{{ ti.xcom_pull('in_use') }}")
    return "{{ ti.xcom_pull(task_ids='before') }}"


def by_own_code(lookup):
    return task(lambda model: {"accuracy": 0.5}, task_id="before")(lookup.output)


def test_a_stale_baseline_is_refused_until_it_is_scored_again(run_dag, service):
    old = service.add_package(approval="Approved", quality=0.5)
    better, candidate = service.add_package(quality=0.9), service.add_package(quality=0.6)
    overtake = lambda: decide(service, better, "Approved")  # noqa: E731

    run = run_dag(gated(service, candidate, lambda lookup: scored(lookup.output), overtake))

    error = run["promote"].error
    assert isinstance(error, QualityGateError)
    assert f"with {old}, but {better} is in use now. Clear in_use and" in str(error)
    # A fresh lookup does not make the old scores fresh.
    assert f"with {old}" in str(run.clear("in_use", "gate", "meanwhile", "promote")["promote"].error)
    assert run.clear("in_use", "before", "gate", "meanwhile", "promote")["promote"].state == "skipped"
    assert in_use(service) == better


@pytest.mark.parametrize("wiring", [through_templates, by_own_code])
def test_a_first_run_is_over_once_anything_is_in_use(run_in_memory, service, wiring):
    first, candidate = service.add_package(quality=0.9), service.add_package()
    run = run_in_memory(gated(service, candidate, wiring, lambda: decide(service, first, "Approved")))
    assert "as a first model" in str(run["promote"].error)
    assert in_use(service) == first


@pytest.mark.parametrize("baseline", ["base model", "numbers"])
def test_a_baseline_that_is_something_else_on_purpose_is_not_checked(run_in_memory, service, baseline):
    service.add_package(approval="Approved", quality=0.9)
    other, candidate = service.add_package(), service.add_package()

    def wiring(lookup):
        return {"accuracy": 0.1} if baseline == "numbers" else lookup >> scored(service.model)

    run_in_memory(gated(service, candidate, wiring, lambda: decide(service, other, "Approved"))).check()
    assert in_use(service) == candidate


@pytest.mark.parametrize(
    ("wiring", "failing", "message"),
    [
        (lambda lookup: scored(lookup.output, wait_for_completion=False), "gate", "Clear before and"),
        (lambda lookup: "{{ ti.xcom_pull('befor') }}", "gate", "names no task"),
        (lambda lookup: None, "promote", "Give the gate that model's scores"),
    ],
)
def test_a_lost_baseline_is_no_first_run(run_in_memory, service, wiring, failing, message):
    current = service.add_package(approval="Approved", quality=0.9)
    run = run_in_memory(gated(service, service.add_package(), wiring))
    assert message in str(run[failing].error)
    assert in_use(service) == current


def test_a_verdict_on_one_model_does_not_promote_the_next(run_dag, service):
    made = [service.add_package(quality=0.1), service.add_package(quality=0.9)]
    with DAG("retrained", default_args=defaults(service)) as dag:
        model = task(lambda: made.pop(), task_id="train")()
        after = ModelEvaluationOperator(task_id="after", model=model, benchmark="mmlu")
        gate = QualityGateOperator(task_id="gate", scores=after.output, floors={"accuracy": 0.8})
        gate >> PromoteModelOperator(task_id="promote", model=model)
    run = run_dag(dag).check()

    assert "Clear after and" in str(run.clear("train", "promote")["promote"].error)
    assert statuses(service) == [None, "Approved"]


@pytest.mark.parametrize("fail_on_reject", [False, True])
def test_a_clear_further_down_does_not_pass_a_gate(run_dag, service, fail_on_reject):
    with DAG("past") as dag:
        gate = QualityGateOperator(task_id="gate", scores={"acc": 0}, floors={"acc": 1}, fail_on_reject=fail_on_reject)
        between = gate >> task(lambda: None, task_id="between", trigger_rule="all_done")()
        between >> PromoteModelOperator(task_id="promote", model=service.add_package(), trigger_rule="none_failed")

    run = run_dag(dag).clear("between", "promote")

    assert run["promote"].state == "skipped"
    assert "gate did not pass the model: acc is 0" in run["promote"].log


@pytest.mark.parametrize("waiting", ["gate", "review"])
def test_a_promotion_does_not_overtake_a_gate_or_review_that_was_cleared(service, waiting):
    run = runs.Run(runs.retraining(service), "run", service, None)
    run.states = dict.fromkeys(run.states, "success") | {waiting: "scheduled", "write": None}
    run.xcoms["sft"].set("return_value", service.add_package())

    run.step()

    assert (run.states["write"], statuses(service)) == ("skipped", [None])
    assert str(run.error).startswith(waiting)


def test_each_mapped_promotion_heeds_its_own_gate(run_dag, service):
    @task_group
    def each(model):
        after = ModelEvaluationOperator(task_id="after", model=model, benchmark="mmlu")
        gate = QualityGateOperator(task_id="gate", scores=after.output, floors={"accuracy": 0.5})
        gate >> PromoteModelOperator(task_id="promote", model=model)

    with DAG("mapped", default_args=defaults(service)) as dag:
        each.expand(model=[service.add_package(quality=quality) for quality in (0.9, 0.1)])
    run_dag(dag).check()
    assert statuses(service) == ["Approved", None]


def test_a_clear_leaves_a_persons_rejection_alone(run_task, service):
    package = service.add_package()
    run = run_task(PromoteModelOperator, model=package, outlets=[Asset("model")]).check()
    decide(service, package, "Rejected")

    again = run.clear("task")["task"]

    assert (again.state, len(again.asset_events), statuses(service)) == ("skipped", 1, ["Rejected"])


@pytest.mark.parametrize("technique", ["SFT", "AgentRFT"])
def test_what_a_failed_job_left_behind_is_refused(task_in_memory, service, technique):
    started(service, technique).fail("AlgorithmError: out of memory", package=True)
    result = task_in_memory(PromoteModelOperator, model=service.packages()[-1].arn, retries=1)["task"]
    assert (isinstance(result.error, InvalidInputError), result.tries) == (True, 1)
    assert "left behind by job outside, which failed (AlgorithmError: out of memory)" in str(result.error)
    assert in_use(service) is None


def test_approving_an_older_version_says_what_stays_in_use(run_task, service):
    older, newer = service.add_package(), service.add_package(approval="Approved")
    result = run_task(PromoteModelOperator, model=older, outlets=[Asset("model")]).check()["task"]
    assert result.asset_events[0]["model_in_use"] == newer
    assert f"{newer} stays in use" in result.log


def test_a_clear_in_an_old_run_skips_and_deploys_nothing(run_dag, service):
    older = service.add_package()
    with DAG("old", default_args=defaults(service)) as dag:
        promote = PromoteModelOperator(task_id="promote", model=older, outlets=[Asset("model")])
        promote >> EmptyOperator(task_id="deploy")
    run = run_dag(dag).check()
    newer = service.add_package(approval="Approved")

    again = run.clear("promote", "deploy")

    assert (again.states, len(again["promote"].asset_events)) == ({"promote": "skipped", "deploy": "skipped"}, 1)
    assert f"the later {newer} stays in use" in again["promote"].xcom["agentrft_skip"]["reason"]


def test_rejecting_the_latest_goes_back_once_however_often_it_is_cleared(run_dag, service):
    _, second, _ = (service.add_package(approval="Approved") for _ in range(3))
    with DAG("roll_back", default_args=defaults(service)) as dag:
        newest = LatestModelOperator(task_id="newest")
        PromoteModelOperator(task_id="reject", model=newest.output, approval_status="Rejected", outlets=[Asset("m")])

    run = run_dag(dag).clear("newest", "reject").check()

    assert statuses(service) == ["Approved", "Approved", "Rejected"]
    assert [event["model_in_use"] for event in run["reject"].asset_events] == [second, second]


def test_a_cleared_rollback_to_a_version_spares_a_model_promoted_since(run_task, service):
    for _ in range(2):
        service.add_package(approval="Approved")
    run = run_task(RollbackModelOperator, to="1").check()
    service.add_package(approval="Approved")

    run.clear("task").check()

    assert statuses(service) == ["Approved", "Rejected", "Approved"]


def test_a_rollback_can_be_cleared_and_names_the_model_in_use(run_task, service):
    _, second, third = (service.add_package(approval="Approved") for _ in range(3))
    run = run_task(RollbackModelOperator, outlets=[Asset("model")]).clear("task").check()
    event = {"model_package_arn": second, "approval_status": "Approved", "scores": {}, "model_in_use": second}
    assert run["task"].asset_events == [event | {"rolled_back": [third]}] * 2
    assert run["task"].output == second
