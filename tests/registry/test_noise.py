"""Seeded simulations through the gate's rules. `benchmarks/gate.py` runs more of them, on more rows."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from airflow_agentrft.registry import noise
from airflow_agentrft.registry.pairs import PairedRows
from airflow_agentrft.registry.rules import Rules
from benchmarks.gate import RULES, clustered, continuous, lopsided, scored, share_passing, zero_or_one

TRIALS = 500
#: 5%, plus two standard errors of the simulation itself.
AT_MOST = 0.05 + 2 * (0.05 * 0.95 / TRIALS) ** 0.5
MEAN = "eval/reward/mean"


def judged(before, after, limit=0.0, turns=1, slice_count=1, **rules):
    rows = PairedRows(scored(before, turns, slice_count), scored(after, turns, slice_count))
    gate = Rules(min_gain={"reward": limit}, **rules)
    pairs = rows.on("reward", lower_is_better=gate.mode("reward") == "min")
    before, after = pairs.means
    return gate.judge({"reward": after}, {"reward": before}, {"reward": pairs})


def changed(better, worse, same=0):
    return [0] * better + [1] * worse + [1] * same, [1] * better + [0] * worse + [1] * same


@pytest.mark.parametrize(
    ("scenario", "rows", "options"),
    [
        (zero_or_one, 10, {}),
        (zero_or_one, 300, {}),
        (continuous, 30, {}),
        (lopsided, 10, {}),
        (lopsided, 20, {}),
        (clustered, 200, {"turns": 5}),
        (partial(zero_or_one, fixes=0, breaks=0.05), 40, {"rules": Rules(min_gain={"reward": -0.05})}),
        (zero_or_one, 100, {"rules": replace(RULES, tries=3)}),
    ],
    ids=["few_rows", "many_rows", "continuous", "rare_10", "rare_20", "clustered", "at_the_margin", "three_tries"],
)
def test_a_model_that_is_no_better_passes_one_time_in_twenty_at_most(scenario, rows, options):
    assert share_passing(scenario, rows, TRIALS, **options) <= AT_MOST


def test_clustered_rows_that_counted_as_independent_would_pass_too_often():
    assert share_passing(clustered, 200, 200, turns=1) > 2 * AT_MOST


def test_a_gain_of_five_points_on_300_rows_passes_seven_times_in_ten():
    assert share_passing(partial(zero_or_one, breaks=0.05), 300, 1500) >= 0.70


def test_twenty_unchanged_slices_seldom_reject():
    rules = Rules(min_gain={"reward": 0}, confidence=False, slices=["topic"])
    lifted = lambda rng, rows: continuous(rng, rows) + np.eye(1, rows) * [[0], [100]]  # noqa: E731
    assert share_passing(lifted, 600, 100, rules, slices=20) >= 0.9


@pytest.mark.parametrize(
    ("rows", "options", "failure"),
    [
        (changed(1, 0), {}, "No gain can pass on fewer than 5 independent rows, and there are 1."),
        (changed(4, 0), {}, "fewer than 5"),
        (changed(5, 0), {}, None),
        (changed(6, 0), {"tries": 5}, "fewer than 7"),
        (changed(7, 0), {"tries": 5}, None),
        (changed(20, 0), {"turns": 5}, "and there are 4."),
        (changed(9, 0, 91), {"limit": 0.01}, None),
        (
            changed(8, 6, 86),
            {"limit": 0.01},
            "a gain of about 0.094, and a gain of 0.02 needs about 2,200 rows",
        ),
        (changed(8, 6, 86), {"limit": 0.01, "confidence": False}, None),
        (changed(1, 12, 87), {}, "The candidate is worse: reward went from 0.99 to 0.88"),
        (changed(1, 12, 87), {"modes": {"reward": "min"}}, None),
        (changed(9, 0, 91), {"limit": 0.2}, "The candidate gains too little"),
        (changed(0, 0, 100), {}, "The candidate is no better"),
        (changed(0, 0, 100), {"confidence": False}, None),
        (
            changed(0, 0, 100),
            {"limit": -0.02},
            "within about 0.038, and a margin of 0.02 needs about 190",
        ),
        (changed(0, 0, 200), {"limit": -0.02}, None),
        (changed(0, 30, 170), {"limit": -0.02}, "The candidate is worse by more than 0.02"),
        (([0.5] * 6, [0.51, 0.52, 0.53, 0.54, 0.55, 0.56]), {}, "a gain this small needs 29"),
        (([0] * 30, [1, 0, 0, 0, 0] * 6), {"turns": 5}, None),
        (([0.5] * 29, [0.51] * 29), {}, None),
        (([0.3] * 6, [0.81, 0.82, 0.83, 0.84, 0.85, 0.86]), {}, None),
        (([0.5] * 6, [0.51, 0.52, 0.53, 0.54, 0.55, 0.44]), {}, "Too few rows to tell"),
        (([0.3] * 9, [0.1 + 0.2] * 9), {}, "The candidate is no better"),
        (([0] * 28 + [None] * 95, [1] * 123), {}, "only 28 of 123 rows, and a pass needs 62"),
        (([0] * 100 + [None] * 23, [None] * 23 + [1] * 100), {}, None),
    ],
)
def test_the_verdict_on_rows(rows, options, failure):
    verdict = judged(*rows, **options)
    assert verdict.passed is (failure is None)
    assert failure is None or failure in verdict.failures[0], verdict.failures


def test_only_rows_that_both_sides_scored_count():
    """The judge left out the candidate's bad answers, so its own mean is 1."""
    verdict = judged([1] * 70 + [0] * 30, [1] * 70 + [None] * 30, confidence=False, limit=0.01)
    assert not verdict.passed
    assert str(verdict.rows[0].counts) == "0 better and 0 worse, of 70 rows that both sides scored, out of 100"


def test_a_slice_that_got_worse_rejects_a_better_model():
    before = [int(row % 4 == 0) for row in range(80)]
    assert judged(before, [1 - score for score in before], slice_count=4).passed
    verdict = judged(before, [1 - score for score in before], slice_count=4, slices=["topic"])
    assert verdict.failures == [
        "The candidate is worse where topic is 't0': reward went from 1 to 0 (0 better and 20 worse, of 20 rows)."
    ]


def test_slices_that_are_too_small_are_named_and_reject_nothing():
    verdict = judged(*changed(20, 1), slice_count=7, slices=["topic"])
    assert verdict.passed
    assert verdict.warnings == [
        "Too few rows to judge these slices: topic=t0, topic=t1, topic=t2, topic=t3, topic=t4 and 2 more."
    ]


def test_rows_that_a_model_was_trained_on_are_left_out_and_counted():
    before, after = map(scored, changed(9, 0, 11))
    for row in after[:9]:
        row.trained_on = True
    verdict = RULES.judge({"reward": 1}, {"reward": 0.55}, {"reward": PairedRows(before, after).on("reward")})
    assert (verdict.passed, verdict.rows[0].gain) == (False, 0)
    assert "9 of the test rows are left out" in verdict.warnings[0]


def test_two_means_with_errors_pass_a_model_that_is_no_better_one_time_in_twenty_at_most():
    rng, rules = np.random.default_rng(0), Rules(min_gain={MEAN: 0})

    def agent():
        rewards = rng.random((32, 4)) < rng.beta(0.7, 0.3, (32, 1))
        return {MEAN: rewards.mean(), "eval/reward/std": rewards.std(), noise.PROMPT_COUNT: 32}

    assert np.mean([rules.judge(agent(), agent()).passed for _ in range(TRIALS)]) <= AT_MOST


@pytest.mark.parametrize(
    ("scores", "baseline", "limit", "failure"),
    [
        ({"acc": 0.9}, {"acc": 0.89, "acc_stderr": 0.1}, 0, None),
        ({"acc": 0.9, "acc_stderr": 0.1}, {"acc": 0.89, "acc_stderr": 0.1}, 0, "times the rows"),
        ({"acc": 0.9, "acc_stderr": 0.01}, {"acc": 0.8, "acc_stderr": 0.01}, 0, None),
        ({"acc": 0.8, "acc_stderr": 0.01}, {"acc": 0.9, "acc_stderr": 0.01}, 0, "is worse"),
        ({"acc": 1, "acc_stderr": 0, noise.PROMPT_COUNT: 2}, {"acc": 0, "acc_stderr": 0}, 0, "fewer than 5"),
        ({"acc": 0, "acc_stderr": 0}, {"acc": 0, "acc_stderr": 0}, 0, "no better"),
        ({"acc": 0.5, "acc_stderr": 0.01}, {"acc": 0.5, "acc_stderr": 0.01}, -0.02, "could be noise"),
        ({"acc": 0.5, "acc_stderr": 0.01}, {"acc": 0.5, "acc_stderr": 0.01}, -0.03, None),
    ],
)
def test_the_verdict_on_two_means(scores, baseline, limit, failure):
    verdict = Rules(min_gain={"acc": limit}).judge(scores, baseline)
    assert [failure in sentence for sentence in verdict.failures] == ([True] if failure else [])


@pytest.mark.parametrize("confidence", [95, 1, 0, True, 0.05, "high"])
def test_confidence_is_a_probability(confidence):
    assert "between 0.5 and 1" in Rules(min_gain={"acc": 0}, confidence=confidence).problems()[0]
