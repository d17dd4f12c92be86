"""Scores and their errors, from the values that real evaluation jobs reported."""

import json
import random
import statistics

import boto3
import pytest

from airflow_agentrft import Job
from airflow_agentrft.agents.scores import reward_statistics
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import MissingScoresError
from airflow_agentrft.jobs.results.scores import read_scores, standard_error

#: MATH on a base model, from AWS's serverless customization workshop: exact match and its error.
MATH = {
    "algebra": (0.683235, 0.013509),
    "counting_and_probability": (0.341772, 0.021809),
    "geometry": (0.340292, 0.021671),
    "intermediate_algebra": (0.198228, 0.013274),
    "number_theory": (0.368519, 0.020779),
    "prealgebra": (0.647532, 0.016197),
    "precalculus": (0.265568, 0.018918),
}


@pytest.fixture
def scores_of(local_sagemaker):
    def read(task, results):
        output = local_sagemaker.output_path
        local_sagemaker.put(f"{output}/job/output/output/results_1.json", json.dumps({"results": results}))
        fields = {"technique": "Evaluation", "output_path": output, "hyperparameters": {"task": task}}
        return read_scores(AwsClients(boto3.Session()), Job("job", "TrainingJob", "", "Completed", **fields))

    return read


def test_the_error_of_a_benchmarks_total_is_pooled_from_its_subtasks(scores_of):
    names = ("math_exact_match", "math_exact_match_stderr")
    results = {f"custom|math_zs_cot:{part}|0": dict(zip(names, pair, strict=True)) for part, pair in MATH.items()}
    total = {name: statistics.fmean(entry[name] for entry in results.values()) for name in names}

    scores = scores_of("math", results | {"custom|math_zs_cot:_average|0": total, "all": total})

    assert scores["math_exact_match_stderr"] == pytest.approx(0.01802, abs=1e-5)
    assert standard_error(scores, "math_exact_match") == pytest.approx(0.00693, abs=1e-5)
    assert "accuracy" not in scores


def test_a_benchmarks_accuracy_also_has_the_name_that_the_guide_gives_it(scores_of):
    scores = scores_of("mmlu_pro", {"all": {"mmlu_pro_accuracy": 0.5, "mmlu_pro_accuracy_stderr": 0.01}})
    assert (scores["mmlu_pro_accuracy"], scores["accuracy"], standard_error(scores, "accuracy")) == (0.5, 0.5, 0.01)


@pytest.mark.parametrize("failures", [1, 3572])
def test_a_scorer_that_failed_on_any_row_gives_no_scores(scores_of, failures):
    with pytest.raises(MissingScoresError, match=f"failed on {failures} rows"):
        scores_of("gen_qa", {"custom|gen_qa_gen_qa|0": {"bleu": 6.6928, "byoc_failure_count": float(failures)}})


def test_a_scorer_that_never_failed_passes(scores_of):
    assert scores_of("gen_qa", {"custom|gen_qa_gen_qa|0": {"resolved": 1, "byoc_failure_count": 0}})["resolved"] == 1


def test_our_statistics_equal_those_of_a_recorded_agent_evaluation():
    """32 prompts with two rollouts each, arranged to give the rewards that the job's metrics imply."""
    ours = reward_statistics([[1, 1]] * 11 + [[1, 0.75]] * 14 + [[1, 0]] + [[0.75, 0.75]] * 6, success_threshold=1)
    recorded = {
        "mean": 0.8828125,
        "std": 0.16517480087395292,
        "pass_at_1": 0.578125,
        "pass_at_2": 0.8125,
        "pass_power_2": 0.34375,
        "min_within_groups": 0.8125,
        "max_within_groups": 0.953125,
        "std_within_groups": 0.0703125,
        "zero_frac": 0.015625,
        "succeeded_rollouts": 37,
        "failed_rollouts": 27,
    }
    assert {name: ours[name] for name in recorded} == pytest.approx(recorded)


@pytest.mark.parametrize("metric", ["mean", "pass_at_1", "pass_at_4"])
def test_an_agents_error_covers_the_spread_of_repeated_evaluations(metric):
    chance = random.Random(0)

    def evaluate():
        skills = [chance.betavariate(0.3, 0.3) for _ in range(40)]
        figures = reward_statistics([[float(chance.random() < skill) for _ in range(4)] for skill in skills], 1)
        return {f"eval/reward/{name}": value for name, value in figures.items()}

    name, runs = f"eval/reward/{metric}", [evaluate() for _ in range(100)]
    claimed = statistics.fmean(standard_error(run, name) for run in runs)
    assert 0.9 < claimed / statistics.stdev(run[name] for run in runs) < 1.5


@pytest.mark.parametrize(
    "scores",
    [
        {},
        {"eval/reward/std": 0.1},
        {"eval/reward/std": 0.1, "eval/reward/num_prompts": 1},
        {"eval/reward/mean_stderr": -1},
    ],
)
def test_an_error_that_cannot_be_told_is_none(scores):
    assert standard_error({"eval/reward/mean": 0.5} | scores, "eval/reward/mean") is None
