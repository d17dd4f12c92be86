import math

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task, task_group

from airflow_agentrft import QualityGateOperator
from airflow_agentrft.errors import InvalidInputError, QualityGateError


def step(task_id, **kwargs):
    return task(lambda: None, task_id=task_id, **kwargs)()


@pytest.fixture
def gate(run_in_memory):
    def run(**arguments):
        with DAG("gate", default_args={"retries": 1}) as dag:
            QualityGateOperator(task_id="gate", **arguments) >> step("promote")
        return run_in_memory(dag)

    return run


@pytest.mark.parametrize(
    ("arguments", "failure"),
    [
        ({"scores": {"acc": 0.5}, "floors": {"acc": 0.5}, "ceilings": {"acc": "{{ 1 / 2 }}"}}, None),
        ({"scores": {"acc": 0.49}, "floors": {"acc": 0.5}}, "acc is 0.49 and must be at least 0.5"),
        ({"scores": {"turns": 9}, "ceilings": {"turns": 8}}, "turns is 9 and must be at most 8"),
        ({"scores": {"acc": 0.82}, "baseline": {"acc": 0.8}, "min_gain": {"acc": 0.02}}, None),
        ({"scores": {"acc": 0.81}, "baseline": {"acc": 0.8}, "min_gain": {"acc": 0.02}}, "a gain of 0.01"),
        ({"scores": {"loss": 1}, "baseline": {"loss": 2}, "min_gain": {"loss": 1}}, None),
        ({"scores": {"n": 3}, "baseline": {"n": 2}, "min_gain": {"n": 0}, "modes": {"n": "min"}}, "a gain of -1"),
        ({"scores": {"acc": 0.1}, "min_gain": {"acc": 0.5}}, None),
        ({"scores": "{{ dict(acc=0.1) }}", "baseline": "{{ None }}", "min_gain": {"acc": 0.5}}, None),
        ({"scores": {"acc": 0}, "min_gain": {"acc": 0.01}}, "must score above 0"),
        ({"scores": {"reward": -1}, "min_gain": {"reward": 0.01}, "floors": {"reward": -2}}, None),
        ({"scores": {"loss": 0}, "min_gain": {"loss": 0.01}}, None),
        ({"scores": {"acc": 0.5}, "baseline": {"acc": 0.5}, "min_gain": {"acc": 0}}, None),
        ({"scores": {"loss": "nan"}, "ceilings": {"loss": 1}}, "not a finite number"),
        ({"scores": {"acc": None}, "ceilings": {"acc": 1}}, "not a finite number"),
    ],
)
def test_the_verdict_decides_what_runs(gate, arguments, failure):
    run = gate(**arguments)
    assert run.states == {"gate": "success", "promote": "skipped" if failure else "success"}
    verdict = run["gate"].output
    assert verdict["passed"] is (failure is None)
    assert [failure in sentence for sentence in verdict["failures"]] == ([True] if failure else [])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, True])
@pytest.mark.parametrize("rule", ["floors", "ceilings", "min_gain"])
def test_only_a_finite_number_can_pass(value, rule):
    operator = QualityGateOperator(task_id="gate", scores={"acc": value}, **{rule: {"acc": 1}}, fail_on_reject=True)
    ti = type("Task", (), {"xcom_push": lambda *_: None})()
    with pytest.raises(QualityGateError, match="not a finite number"):
        operator.execute({"ti": ti})


def test_failing_keeps_the_verdict_logs_the_table_and_is_not_retried(gate):
    run = gate(scores={"acc": 0.5, "f1": 0.7}, baseline={"acc": 0.75}, min_gain={"acc": 0}, fail_on_reject=True)
    assert run.states == {"gate": "failed", "promote": "upstream_failed"}
    assert isinstance(run["gate"].error, QualityGateError)
    assert (run["gate"].tries, run["gate"].output["passed"]) == (1, False)
    rows = [" ".join(line.split()) for line in run["gate"].log.splitlines()]
    assert {"acc 0.75 0.5 -0.25 gain 0 FAIL", "f1 - 0.7"} <= set(rows)


def test_a_rejection_overrides_lenient_trigger_rules_but_not_teardowns(run_dag):
    with DAG("lenient") as dag:
        gate = QualityGateOperator(task_id="gate", scores={"acc": 0}, floors={"acc": 1})
        gate >> EmptyOperator(task_id="review") >> step("promote", trigger_rule="none_failed")
        gate >> step("clean_up").as_teardown()
    assert run_dag(dag).states == {"gate": "success", "review": "skipped", "promote": "skipped", "clean_up": "success"}


def test_mapped_gates_decide_for_their_own_branch(run_dag):
    @task_group
    def each(scores):
        QualityGateOperator(task_id="gate", scores=scores, floors={"acc": 0.5}) >> step("promote")

    with DAG("mapped_gates") as dag:
        each.expand(scores=[{"acc": 0.1}, {"acc": 0.9}])
    assert [each.state for each in run_dag(dag).mapped("each.promote")] == ["skipped", "success"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": {"acc": 1}}, "no rule"),
        ({"scores": None, "floors": {"acc": 1}}, "scores must be a dict"),
        ({"scores": {"acc": 1}, "baseline": "score_baseline", "min_gain": {"acc": 0}}, "pass its .output"),
        ({"scores": {"acc": 1}, "min_gain": 0.01}, "min_gain must be a dict"),
        ({"scores": {"acc": 1}, "floors": {"acc": "high"}}, "finite number"),
        ({"scores": {"turns": 1}, "min_gain": {"turns": 0}}, "which way"),
        ({"scores": {"f1": 1}, "min_gain": {"acc": 0}}, "acc is missing from the scores (present: f1)"),
        ({"scores": {"acc": 1}, "baseline": {}, "min_gain": {"acc": 0}}, "missing from the baseline"),
        ({"scores": {"acc": 1}, "baseline": {"acc": 0}, "min_gain": {"acc": 0}, "confidence": 0.9}, "acc_stderr"),
        ({"scores": {"acc": 1}, "baseline": {"acc": 0}, "min_gain": {"acc": 0}, "slices": "x"}, "scored rows"),
        ({"scores": {"acc": 1}, "floors": {"acc": 0}, "slices": ["x"]}, "slices applies to the metrics in min_gain"),
    ],
)
def test_a_gate_that_cannot_work_fails_once(gate, arguments, message):
    result = gate(**arguments)["gate"]
    assert isinstance(result.error, InvalidInputError)
    assert message in str(result.error)
    assert result.tries == 1


def test_clearing_a_skipped_task_does_not_get_it_past_the_gate(run_dag):
    with DAG("cleared") as dag:
        QualityGateOperator(task_id="gate", scores={"acc": 0.1}, floors={"acc": 0.5}) >> step("promote")
    run = run_dag(dag)

    assert run.clear("promote").states["promote"] == "skipped"


def test_a_mapped_gate_holds_back_a_lenient_task(run_dag):
    @task_group
    def candidate(scores):
        gate = QualityGateOperator(task_id="gate", scores=scores, floors={"acc": 0.5})
        gate >> step("promote", trigger_rule="none_failed")

    with DAG("mapped") as dag:
        candidate.expand(scores=[{"acc": 0.1}, {"acc": 0.9}])

    assert [each.state for each in run_dag(dag).mapped("candidate.promote")] == ["upstream_failed", "success"]
