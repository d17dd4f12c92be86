import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_agentrft.jobs.results.metrics import format_table, headline
from airflow_agentrft.stopping import Point

AGENT = [
    "rollout/reward/mean",
    "val/reward/mean",
    "rollout/turns/mean",
    "training/total_tokens",
    "training/num_trajectories",
]


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["timing_s/step", "rollout/reward/std", "training/epoch"], AGENT),
        (["learning_rate"], ["total_loss"]),
        (["rewards/rejected"], ["loss", "eval_loss", "rewards/margins"]),
        (["actor/entropy", "val-core/b/acc/mean_at_1"], ["critic/rewards/mean", "val-core/a/acc", "actor/pg_loss"]),
        (["lr"], ["reduced_train_loss"]),
        ([], []),
    ],
)
def test_headline(others, expected):
    assert headline(others + expected[::-1]) == expected


def test_a_table_leaves_gaps_where_a_metric_was_not_logged():
    histories = {"loss": [Point(2, math.nan), Point(1, 0.123456)], "tokens": [Point(2, 1234567)], "never": []}
    assert format_table(histories).splitlines() == [
        "step    loss     tokens",
        "1     0.1235",
        "2        nan  1,234,567",
    ]
    assert format_table({"never": []}) == ""


@given(st.integers(1, 3000), st.integers(1, 400))
def test_a_long_run_keeps_its_ends_and_its_rare_metric_in_twenty_rows(steps, every):
    rare = [Point(step, 777) for step in range(every, steps + 1, every)]
    rows = format_table({"loss": [Point(step, 1) for step in range(1, steps + 1)], "val": rare}).splitlines()[1:]
    assert len(rows) == min(steps, 20)
    assert (rows[0].split()[0], rows[-1].split()[0]) == ("1", str(steps))
    assert sum(row.endswith("777") for row in rows) >= min(len(rare), 9)
