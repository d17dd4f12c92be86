"""A sweep's card names the winner, and draws what chose it."""

import copy
import re
from types import SimpleNamespace

from airflow.sdk import DAG

from airflow_agentrft import BestModelOperator, ModelEvaluationOperator, SFTOperator
from airflow_agentrft.runtime import xcom_values
from airflow_agentrft.testing import Outcome
from airflow_agentrft.ui import sweep_view
from tests.support.registry import defaults
from tests.ui.test_pages import places_in


def card_of(text):
    return text[text.index("Winner:") : text.index("Task State Job")]


def test_the_chart_draws_the_metric_that_chose_and_always_the_winner(
    client, run_dag, local_sagemaker_with_mlflow, arguments, task_at, monkeypatch
):
    service = local_sagemaker_with_mlflow
    # The loss favours the first trial, and no job's status holds a curve of `drift`.
    for name, loss, drift in [("a", 0.1, 7.0), ("b", 0.2, 6.0), ("c", 0.9, 3.0)]:
        service.script(Outcome(metrics={"total_loss": [1, loss], "drift": [8, drift]}), name=f"panel-{name}")
    with DAG("panel") as dag:
        trials = [
            SFTOperator(task_id=name, **arguments("SFT", hyperparameters={"seed": seed}))
            for seed, name in enumerate("abc", 1)
        ]
        BestModelOperator(task_id="best", trials=trials, metric="drift", mode="min")
    run, browser = run_dag(dag).check(), client()
    best, winner = (task_at("panel", run.run_id, name) for name in ("best", "c"))
    monkeypatch.setattr(sweep_view, "MAX_CHARTED_TRIALS", 2)

    text, model = best.text(browser, "run"), run["c"].output.partition("model-package/")[2]
    card = card_of(text)
    assert f"Winner: seed 3 {model} best chose c out of 3, for the lowest drift at its last step: 3." in card
    assert "seed 3 3 Winner seed 2 6 And 1 more" in card
    assert "total_loss" not in card
    assert re.findall(r"(\w) SFT (seed \d)( Winner)?", text).count(("c", "seed 3", " Winner")) == 1
    assert "a SFT seed 1 Success" in text

    winner.clear()
    assert "Trials have been cleared since" in card_of(best.text(browser, "run"))
    assert "c 3 Winner cleared since" in card_of(best.text(browser, "run"))

    stored = best.xcom(xcom_values.Choice.key)
    stored["trials"] = stored["trials"][:1]
    for number, path in enumerate(places_in(stored)):
        edited = place = [copy.deepcopy(stored)]
        *parents, last = (0, *path)
        for step in parents:
            place = place[step]
        place[last] = [None, "", 10**400, []][number % 4]
        best.set_xcom(edited[0], xcom_values.Choice.key)
        assert browser.get(best.url("run")).status_code == 200

    best.set_xcom(stored, xcom_values.Choice.key)
    best.clear()
    assert "Winner" not in best.text(browser, "run")


def test_a_small_lead_is_drawn_small():
    trials = [sweep_view.Trial("", None, xcom_values.RankedTrial("", None, None, each, [])) for each in (0.563, 0.559)]
    axis = sweep_view.Sweep(SimpleNamespace(choice=None), trials).score_axis
    assert 0 < axis.percent(0.563) - axis.percent(0.559) < 10


def test_evaluators_scores_come_before_the_training_curves(
    client, run_dag, local_sagemaker_with_mlflow, arguments, task_at
):
    service = local_sagemaker_with_mlflow
    for name, loss, quality in [("a", 0.1, 0.6), ("b", 0.9, 0.8)]:
        service.script(Outcome(metrics={"total_loss": [1, loss]}, quality=quality), name=f"panel-{name}")
    with DAG("panel", default_args=defaults(service)) as dag:
        scorers = [
            ModelEvaluationOperator(
                task_id=f"score_{name}",
                model=SFTOperator(task_id=name, **arguments("SFT", hyperparameters={"seed": seed})).output,
                benchmark="mmlu",
            )
            for seed, name in enumerate("ab", 1)
        ]
        BestModelOperator(task_id="best", trials=scorers, metric="accuracy")
    best = task_at("panel", run_dag(dag).check().run_id, "best")

    scores, _, curves = card_of(best.text(client(), "run")).partition("Training curves (not used for the choice)")
    assert "for the highest accuracy in its evaluation: 0.8. seed 2 Winner 0.8 seed 1 0.6" in scores
    assert "total_loss" not in scores
    assert "seed 2 0.9 Winner seed 1 0.1" in curves
