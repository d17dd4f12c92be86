import numpy as np
import pytest
from scipy import stats

from airflow_agentrft.registry import noise
from airflow_agentrft.registry.rules import Rules

TRIALS = 4000
#: Three standard errors of the simulation itself.
SLACK = 3 * (0.05 * 0.95 / TRIALS) ** 0.5
MEAN, PASS_AT_1 = "eval/reward/mean", "eval/reward/pass_at_1"


def benchmark(rng, skill, questions):
    accuracy = rng.binomial(questions, skill) / questions
    return {"accuracy": accuracy, "accuracy_stderr": (accuracy * (1 - accuracy) / (questions - 1)) ** 0.5}


def agent(rng, skill, prompts, rollouts):
    """Prompts differ a lot in difficulty, so the rollouts of one are alike."""
    rewards = rng.random((prompts, rollouts)) < rng.beta(skill, 1 - skill, (prompts, 1))
    mean = rewards.mean()
    return {MEAN: mean, PASS_AT_1: mean, "eval/reward/std": rewards.std(), noise.PROMPT_COUNT: prompts}


def share_passing(metric, score, skill, gain=0.0, confidence=0.95):
    rng, rules = np.random.default_rng(0), Rules(min_gain={metric: 0}, confidence=confidence)
    return np.mean([rules.judge(score(rng, skill + gain), score(rng, skill)).passed for _ in range(TRIALS)])


@pytest.mark.parametrize(
    ("metric", "score", "skill"),
    [
        ("accuracy", lambda rng, skill: benchmark(rng, skill, 1000), 0.5),
        ("accuracy", lambda rng, skill: benchmark(rng, skill, 200), 0.9),
        (MEAN, lambda rng, skill: agent(rng, skill, 32, 1), 0.5),
        (MEAN, lambda rng, skill: agent(rng, skill, 32, 4), 0.7),
        (PASS_AT_1, lambda rng, skill: agent(rng, skill, 8, 2), 0.5),
    ],
)
def test_a_model_that_is_no_better_passes_about_one_time_in_twenty_at_most(metric, score, skill):
    assert share_passing(metric, score, skill) <= 0.05 + SLACK


def test_without_confidence_it_passes_half_the_time_and_with_it_a_real_gain_still_passes():
    score = lambda rng, skill: benchmark(rng, skill, 1000)  # noqa: E731
    assert share_passing("accuracy", score, 0.5, confidence=None) > 0.45
    assert share_passing("accuracy", score, 0.5, gain=0.08) > 0.95


@pytest.mark.parametrize("prompts", [5, 8, 32, 1000])
@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.99])
def test_the_margin_is_students(prompts, confidence):
    scores = {"acc_stderr": 1, noise.PROMPT_COUNT: prompts}
    assert noise.margin("acc", (scores,), confidence) == pytest.approx(stats.t.ppf(confidence, prompts - 1), rel=0.005)


@pytest.mark.parametrize(
    ("scores", "baseline", "limit", "failure"),
    [
        ({"acc": 0.9}, {"acc": 0.1, "acc_stderr": 0.01}, 0, "needs acc_stderr in the scores"),
        ({"acc": 0.9, "acc_stderr": 0.01}, {"acc": 0.1}, 0, "needs acc_stderr in the baseline"),
        ({"acc": 1, "acc_stderr": 0, noise.PROMPT_COUNT: 2}, {"acc": 0, "acc_stderr": 0}, 0, "at least 5 prompts"),
        ({"acc": 0, "acc_stderr": 0}, {"acc": 0, "acc_stderr": 0}, 0, "could be noise"),
        ({"acc": 0.5, "acc_stderr": 0.01}, {"acc": 0.5, "acc_stderr": 0.01}, -0.02, "could be noise"),
        ({"acc": 0.5, "acc_stderr": 0.01}, {"acc": 0.5, "acc_stderr": 0.01}, -0.03, None),
        ({"acc": 0.5}, None, 0, None),
    ],
)
def test_what_confidence_asks_for(scores, baseline, limit, failure):
    verdict = Rules(min_gain={"acc": limit}, confidence="0.95").judge(scores, baseline)
    assert [failure in sentence for sentence in verdict.failures] == ([True] if failure else [])


@pytest.mark.parametrize("confidence", [95, 1, 0.05, "high"])
def test_confidence_is_a_probability(confidence):
    assert "between 0.5 and 1" in Rules(min_gain={"acc": 0}, confidence=confidence).problems()[0]
