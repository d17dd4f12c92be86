"""The gate behind real evaluations: what it reads, what it refuses, and what it leaves on a package."""

import json
import re

import pytest
from airflow.sdk import DAG, task, task_group

import airflow_agentrft as rft
from airflow_agentrft.errors import InvalidInputError, MissingScoresError
from airflow_agentrft.jobs.results.rows import ScoredRow
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.verdict import GATE_KEY, Verdict
from airflow_agentrft.runtime.compat import HAS_LOOPS
from airflow_agentrft.testing import Outcome
from tests.support.registry import answering, defaults

GAIN = {"em": 0.01}
#: With this, a mistake gets as far as the gate.
NOT_CHECKED_AHEAD = {"pre_execute": lambda context: None}


def knowing(service, orders, wrong="No idea.", **options):
    def answer(row):
        return "It has left." if int(re.search(r"Order (\d+)", str(row))[1]) in orders else wrong

    return service.add_package(answers=answer, **options)


@pytest.fixture
def score(service):
    rows = [
        {"query": f"Order {n}?", "response": "It has left.", "language": "nl" if n < 10 else "en"} for n in range(100)
    ]
    data = service.put("s3://acme/test.jsonl", rows)

    def evaluation(task_id, model, **options):
        return rft.ModelEvaluationOperator(
            task_id=task_id, model=model, evaluator="prime_math", dataset=data, **options
        )

    return evaluation


def verdict_of(result):
    return Verdict.from_json(result.xcom[GATE_KEY])


def test_noise_is_turned_down_and_noted_on_the_package_until_a_gate_passes_it(run_in_memory, service, score):
    in_use, candidate = knowing(service, range(50), approval="Approved"), knowing(service, range(6, 58))

    def run(**options):
        with DAG("noise", default_args=defaults(service)) as dag:
            before, after = score("before", in_use).output, score("after", candidate).output
            gate = rft.QualityGateOperator(task_id="gate", scores=after, baseline=before, min_gain=GAIN, **options)
            gate >> rft.PromoteModelOperator(task_id="promote", model=candidate, scores=[after, {"em": 0.1, "tone": 1}])
        return run_in_memory(dag).check(), rft.CustomizationHook(None).lineage(candidate)

    rejected, package = run()

    [failure] = rejected["gate"].output["failures"]
    assert failure.startswith("Too few rows to tell: em went from 0.5 to 0.52, a gain of 0.02 (8 better and 6 worse")
    assert (rejected["promote"].state, package["approval_status"]) == ("skipped", None)
    assert next(iter(package["scores"].items())) == ("em", 0.52)
    assert package["gate_rejection"].startswith("Too few rows to tell: em went from 0.5 to 0.52")
    assert "_" not in package["gate_rejection"]
    assert "Order" not in json.dumps(rejected["gate"].xcom)
    files = verdict_of(rejected["gate"]).row_files["em"]
    assert (files.baseline, files.candidate) == tuple(rejected[name].xcom["rows_uri"] for name in ("before", "after"))

    _, package = run(confidence=False)

    assert (package["approval_status"], package["gate_rejection"]) == ("Approved", None)
    assert [package["scores"][name] for name in ("em", "2/em", "tone")] == [0.52, 0.1, 1]


def test_each_way_to_wire_a_gate(run_in_memory, service, score):
    """The candidate fixes 40 English rows and breaks all 10 Dutch ones."""
    with DAG("wired", default_args=defaults(service)) as dag:
        before = score("before", knowing(service, range(50))).output
        after = score("after", knowing(service, range(10, 90))).output
        halve = task(lambda scores: {"em": scores["em"] / 2})
        gates = {
            "plain": {},
            "sliced": {"slices": ["language"]},
            "renamed": {
                "scores": {"score": after["em"]},
                "baseline": {"score": before["em"]},
                "min_gain": {"score": 0},
            },
            "own_numbers": {
                "scores": halve.override(task_id="a")(after),
                "baseline": halve.override(task_id="b")(before),
            },
            "same_twice": {"baseline": after},
            "warmer": {"baseline": score("warm", service.model, hyperparameters={"temperature": 0.7}).output},
        }
        for name, options in gates.items():
            sides = {"scores": after, "baseline": before, "min_gain": GAIN}
            rft.QualityGateOperator(task_id=name, **sides | options, **NOT_CHECKED_AHEAD)

    run = run_in_memory(dag)

    for name in ("plain", "renamed"):
        assert run[name].output["passed"]
        assert str(verdict_of(run[name]).rows[0].counts) == "40 better and 10 worse, of 100 rows"
    assert "worse where language is 'nl': em went from 1 to 0" in run["sliced"].output["failures"][0]
    assert run["own_numbers"].output["passed"]
    assert "not tested against noise" in verdict_of(run["own_numbers"]).warnings[0]
    for name, mistake in {"same_twice": "both come from after", "warmer": "0.7 for the baseline"}.items():
        assert (type(run[name].error), run[name].output) == (InvalidInputError, None)
        assert mistake in str(run[name].error)


@pytest.mark.parametrize("lost", ["rows", "scores"])
def test_evaluations_that_lost_their_rows_do_not_pass_untested(run_in_memory, service, score, monkeypatch, lost):
    def collect_rows(aws, job):
        if lost == "rows":
            raise MissingScoresError("There is no file.")
        return [ScoredRow(id="1", messages=[], answer="", scores={})]

    monkeypatch.setattr("airflow_agentrft.jobs.results.evaluation_rows.collect_rows", collect_rows)
    service.script(Outcome(scores={"em": 0.5}), Outcome(scores={"em": 0.52}))
    with DAG("lost", default_args=defaults(service)) as dag:
        before, after = score("before", service.model), score("after", service.add_package())
        before >> after
        for name, confidence in {"tested": None, "measured": False}.items():
            sides = {"scores": after.output, "baseline": before.output}
            rft.QualityGateOperator(task_id=name, **sides, min_gain=GAIN, confidence=confidence)

    run = run_in_memory(dag)

    assert "cannot be told from noise" in str(run["tested"].error)
    assert run["measured"].output["passed"]


def test_a_gate_behind_sensors_compares_rows(run_in_memory, service, score):
    in_use = knowing(service, range(50), approval="Approved")
    models = {"before": in_use, "lucky": knowing(service, range(6, 58)), "better": knowing(service, range(70))}
    with DAG("sensors", default_args=defaults(service)) as dag:
        waits = {
            name: rft.JobSensor(
                task_id=f"wait_{name}",
                job=score(name, model, wait_for_completion=False).output["job_arn"],
                poke_interval=0.05,
            ).output
            for name, model in models.items()
        }
        for name, scores in {"lucky": waits["lucky"], "better": {"em": waits["better"]["em"]}}.items():
            rft.QualityGateOperator(task_id=f"gate_{name}", scores=scores, baseline=waits["before"], min_gain=GAIN)

    run = run_in_memory(dag).check()

    assert "(8 better and 6 worse, of 100 rows), which could be noise" in run["gate_lucky"].output["failures"][0]
    verdict = verdict_of(run["gate_better"])
    assert (verdict.passed, verdict.rows[0].counts.better) == (True, 20)
    assert verdict.candidates == {"better": models["better"]}
    assert [each.package for each in verdict.expected_in_use] == [in_use]


def test_a_floor_is_not_met_on_the_few_rows_that_a_judge_scored(run_in_memory, service, score):
    judge = {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"]}
    with DAG("floor", default_args=defaults(service)) as dag:
        for name, answered in {"silent": 10, "talkative": 60}.items():
            model = knowing(service, range(answered), wrong="")
            scores = rft.ModelEvaluationOperator(task_id=name, model=model, dataset="s3://acme/test.jsonl", **judge)
            rft.QualityGateOperator(task_id=f"gate_{name}", scores=scores.output, floors={"Correctness": 0.9})

    run = run_in_memory(dag).check()

    assert "has Correctness for only 10 of 100 rows" in run["gate_silent"].output["failures"][0]
    assert run["gate_talkative"].output["passed"]


def test_swapped_sides_fail_and_leave_the_model_in_use_alone(run_in_memory, service, score):
    in_use = service.add_package(approval="Approved")
    with DAG("swapped", default_args=defaults(service)) as dag:
        sft = rft.SFTOperator(task_id="sft", model=service.model, training_dataset=service.datasets["SFT"])
        before, after = score("before", rft.LatestModelOperator(task_id="in_use").output), score("after", sft.output)
        rft.QualityGateOperator(
            task_id="gate", scores=before.output, baseline=after.output, min_gain=GAIN, **NOT_CHECKED_AHEAD
        )

    assert "Swap them" in str(run_in_memory(dag)["gate"].error)
    assert packages.scores_of(packages.describe_package(service.client(), in_use)) == {}


def test_the_best_of_a_sweep_divides_the_risk_only_if_it_was_picked_on_the_same_rows(run_in_memory, service, score):
    """Five fixes and no loss pass one try, but not four."""
    models = [knowing(service, range(50 + fixes), quality=fixes / 5) for fixes in (1, 2, 3, 5)]
    with DAG("sweep", default_args=defaults(service)) as dag:
        before = score("before", knowing(service, range(50))).output
        trials = [score(f"trial_{n}", model) for n, model in enumerate(models)]
        best = rft.BestModelOperator(task_id="best", trials=trials, metric="em", trigger_rule="all_success")
        elsewhere = [
            rft.ModelEvaluationOperator(task_id=f"mmlu_{n}", model=models[n], benchmark="gpqa") for n in (3, 0)
        ]
        other = rft.BestModelOperator(task_id="other", trials=elsewhere, metric="accuracy", trigger_rule="all_success")
        for name, winner in {"same": best, "fresh": other}.items():
            after = score(f"after_{name}", winner.output).output
            rft.QualityGateOperator(task_id=name, scores=after, baseline=before, min_gain=GAIN)

    run = run_in_memory(dag).check()

    assert run["best"].output == run["other"].output == models[3]
    assert (run["same"].output["passed"], run["fresh"].output["passed"]) == (False, True)
    assert verdict_of(run["same"]).rows[0].rule == "gain 0.01 at confidence 0.95 over 4 tries"


@pytest.mark.parametrize(
    "shape", [pytest.param("loop", marks=pytest.mark.skipif(not HAS_LOOPS, reason="3.4")), "mapped"]
)
def test_rounds_and_mapped_candidates_are_tries(run_dag, service, score, shape):
    candidate = knowing(service, range(54))

    @task_group
    def g(model=candidate):
        rft.QualityGateOperator(task_id="gate", scores=score("after", model).output, baseline=before, min_gain=GAIN)

    with DAG("tries", default_args=defaults(service)) as dag:
        before = score("before", knowing(service, range(50))).output
        if shape == "loop":
            g.loop(max_iterations=2, until=lambda loop: True)
        else:
            g.expand(model=[candidate, candidate])

    run = run_dag(dag).check()

    verdict = verdict_of((run.iterations if shape == "loop" else run.mapped)("g.gate")[0])
    assert (verdict.passed, verdict.rows[0].rule) == (False, "gain 0.01 at confidence 0.95 over 2 tries")


def test_the_reviewer_reads_the_worse_answers_as_text(run_dag, service, score, monkeypatch):
    questions, wrong = answering(monkeypatch, "Approve"), "<b>`Pay`</b>\n\n# at http://example.com"
    with DAG("reviewed", default_args=defaults(service)) as dag:
        before, candidate = score("before", knowing(service, range(50))), knowing(service, range(4, 80), wrong)
        gate = rft.QualityGateOperator(
            task_id="gate", scores=score("after", candidate).output, baseline=before.output, min_gain=GAIN
        )
        review = gate >> rft.ReviewModelOperator(task_id="review", model=candidate)
        review >> task(lambda **context: rft.run_summary(context), task_id="tell")()

    summary = run_dag(dag).check()["tell"].output

    counts = "Rows for em: 30 better and 4 worse, of 100 rows."
    assert counts in questions[0]
    assert counts in summary["markdown"]
    assert questions[0].count("  - Candidate, scored 0: `` <b>`Pay`</b> # at http://example.com ``") == 3
    assert summary["gates"]["gate"]["rows"][0]["counts"] == {"better": 30, "worse": 4, "compared": 100, "total": 100}
