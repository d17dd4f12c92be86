import pytest
from airflow.sdk import DAG, task

import airflow_agentrft as rft
from airflow_agentrft.registry.markdown import escaped
from airflow_agentrft.registry.review import QUESTION_KEY
from airflow_agentrft.runtime.compat import HAS_LOOPS
from tests.support.registry import answering, decide, defaults, statuses
from tests.ui.conftest import Task


def reviewed(service, candidates):
    with DAG("reviewed", default_args=defaults(service)) as dag:
        model = task(lambda: candidates.pop(0), task_id="train")()
        in_use = rft.LatestModelOperator(task_id="in_use")
        before = rft.ModelEvaluationOperator(task_id="before", model=in_use.output, benchmark="mmlu")
        after = rft.ModelEvaluationOperator(task_id="after", model=model, benchmark="mmlu")
        rule = {"min_gain": {"mmlu_accuracy": 0.01}}
        gate = rft.QualityGateOperator(task_id="gate", scores=after.output, baseline=before.output, **rule)
        review = gate >> rft.ReviewModelOperator(task_id="review", model=model, body="Week {{ 1 + 1 }}.")
        promote = review >> rft.PromoteModelOperator(task_id="promote", model=model)
        promote >> task(lambda **context: rft.run_summary(context), task_id="tell")().as_teardown()
    return dag


def test_a_rejection_is_recorded_and_the_reviewer_can_think_again(run_dag, service, monkeypatch):
    service.add_package(approval="Approved", quality=0.5)
    candidate, questions = service.add_package(quality=0.75), answering(monkeypatch, "Reject", "Approve")
    review_of = lambda: rft.CustomizationHook(None).lineage(candidate)["review"]  # noqa: E731

    run = run_dag(reviewed(service, [candidate])).check()

    lines, group = questions[0].splitlines(), service.group
    assert lines[:2] == [f"Use {group}/2?", f"**mmlu_accuracy: 0.5 → 0.75 (+0.25)** from {group}/1 to {group}/2."]
    assert "Week 2." in lines
    table = [line for line in lines if line.startswith("|")]
    assert table[0] == f"| Metric | In use ({group}/1) | Candidate ({group}/2) | Gain | Rule | Result |"
    assert table[2] == "| mmlu_accuracy | 0.5 | 0.75 | +0.25 | gain 0.01 at confidence 0.95 | pass |"
    assert f"promote approves {group}/2, which becomes the model in use in place of {group}/1" in questions[0]
    assert (run["promote"].state, statuses(service)) == ("skipped", ["Approved", "Rejected"])
    assert (review_of()["reviewer"], review_of()["decision"]) == ("reviewer", "Rejected")
    assert run["tell"].output["outcome"] == "rejected"

    run = run.clear("review", "promote", "tell").check()

    assert (statuses(service), review_of()["decision"]) == (["Approved", "Approved"], "Approved")
    assert (questions[1] != questions[0]) is HAS_LOOPS, "Only Airflow 3.4 renews a question, as the operator assumes."
    assert run["review"].output["chosen_options"] == ["Approve"]
    summary = run["tell"].output
    assert (summary["outcome"], summary["scores"]["after"]["accuracy"]) == ("promoted", 0.75)
    assert f"- reviewer approved {group}/2\n- In use: {group}/2" in summary["markdown"]
    assert set(summary["links"]) == {"Run", "before", "after"}


def test_nobody_approves_on_numbers_that_are_out_of_date(run_dag, service, monkeypatch):
    service.add_package(approval="Approved", quality=0.5)
    rival, candidate = service.add_package(quality=0.625), service.add_package(quality=0.75)
    questions = answering(monkeypatch, lambda: decide(service, rival, "Approved") or "Approve", "Approve")

    run = run_dag(reviewed(service, [candidate]))

    assert f"{rival} is in use now. Clear in_use and what is downstream" in str(run["review"].error)
    assert rft.CustomizationHook(None).lineage(candidate)["review"] is None
    assert run["review"].xcom[QUESTION_KEY]["out_of_date"]
    assert "Clear in_use" in str(run.clear("review", "promote")["review"].error)
    assert (len(questions), statuses(service)[2]) == (1, None)

    run = run.clear("in_use", "before", "gate", "review", "promote")

    assert run["review"].xcom[QUESTION_KEY]["verdicts"][0]["rows"][0]["baseline"] == 0.625
    if HAS_LOOPS:
        assert "0.625 → 0.75" in questions[1]
    else:
        assert (len(questions), "mark this task as a success" in str(run["review"].error)) == (1, True)
        Task("reviewed", run.run_id, "review").set_state("success")
        run = run.clear("promote")
    assert (run["promote"].state, statuses(service)[2]) == ("success", "Approved")


def test_an_approval_does_not_carry_over_to_other_scores(run_dag, service, monkeypatch):
    candidate, scores = service.add_package(), [0.9, 0.6]
    questions = answering(monkeypatch, "Approve")
    with DAG("rescored", default_args=defaults(service)) as dag:
        score = task(lambda: {"accuracy": scores.pop(0)}, task_id="score")()
        gate = rft.QualityGateOperator(task_id="gate", scores=score, floors={"accuracy": 0.5})
        review = gate >> rft.ReviewModelOperator(task_id="review", model=candidate)
        promote = review >> rft.PromoteModelOperator(task_id="promote", model=candidate)
        rft.DeployEndpointOperator(task_id="deploy", model=promote.output, endpoint_name="support", plan_only=True)

    run = run_dag(dag).clear("score", "gate").clear("promote")

    assert "A deployment follows, in the task deploy." in questions[0]
    assert f"gate has given other scores since {candidate} was approved" in str(run["promote"].error)


def test_a_reviewer_is_never_shown_one_model_and_asked_about_another(run_dag, service, monkeypatch):
    first, second = made = [service.add_package(), service.add_package()]
    questions = answering(monkeypatch, "Approve", "Approve")
    with DAG("again") as dag:
        model = task(lambda: made.pop(0), task_id="train")()
        rft.ReviewModelOperator(task_id="review", model=model) >> rft.PromoteModelOperator(
            task_id="promote", model=model
        )
    run = run_dag(dag).check()

    assert f"review was about {first}" in str(run.clear("train", "promote")["promote"].error)
    again = run.clear("review", "promote")["review"]
    if HAS_LOOPS:
        assert (second in questions[1], statuses(service)) == (True, ["Approved", "Approved"])
    else:
        assert f"The new one, for {second}, is in" in str(again.error)
        assert (len(questions), statuses(service)) == (1, ["Approved", None])


@pytest.mark.parametrize(
    ("text", "shown"),
    [("pass_at_1", "pass_at_1"), ("a|b\n# c", r"a\|b # c"), ("[x](y) <b>_z_", r"\[x\](y) \<b\>\_z\_")],
)
def test_names_stay_text(text, shown):
    assert escaped(text) == shown
