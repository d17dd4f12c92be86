import math
from datetime import timedelta

import boto3
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_agentrft.stopping import (
    History,
    MaxCandidates,
    MaxMetricCalls,
    MaxSteps,
    MaxTokens,
    NoImprovement,
    Point,
    ScoreThreshold,
    StopFile,
    Timeout,
    existing_files,
    from_json,
    to_json,
)

NAN, INF = math.nan, math.inf


def curve(metric, values):
    return History(elapsed=0, metrics={metric: [Point(step, value) for step, value in enumerate(values, 1)]})


def first_stop(condition, values):
    steps = range(len(values) + 1)
    return next((step for step in steps if condition.reason(curve(condition.metric, values[:step]))), None)


@pytest.mark.parametrize(
    ("condition", "values", "step"),
    [
        (NoImprovement("reward", patience=2), [1, 2, 2, 2, 2], 4),
        (NoImprovement("reward", patience=2), [1, 1, 2, 2, 3], None),
        (NoImprovement("loss", patience=2), [3, 2, 1, 0], None),
        (NoImprovement("loss", patience=2), [3, 2, 4, 2], 4),
        (NoImprovement("loss", patience=2, mode="max"), [3, 2, 1], 3),
        (NoImprovement("reward", patience=2, min_delta=1), [0, 0.4, 0.8, 1.2], 3),
        (NoImprovement("reward", patience=3, min_delta=1), [0, 0.4, 0.8, 1.2, 1.6, 2, 2.4], None),
        (NoImprovement("reward", patience=2), [NAN, -3, -2, -1], None),
        (NoImprovement("loss", patience=2), [1, NAN, -INF], 3),
        (NoImprovement("loss", patience=2), [NAN, NAN], 2),
        (NoImprovement("reward", patience="2", min_delta="0.5"), [1, 1.1, 1.2], 3),
        (ScoreThreshold("reward", 0.5), [NAN, 0.4, 0.5], 3),
        (ScoreThreshold("reward", 0.5), [INF], None),
        (ScoreThreshold("reward", -1), [], None),
        (ScoreThreshold("loss", "0.5"), [0.9, 0.4], 2),
        (ScoreThreshold("turns", 3, mode="min"), [5, 4], None),
    ],
)
def test_stops_at_the_right_measurement(condition, values, step):
    assert first_stop(condition, values) == step


def test_patience_counts_measurements_not_polls_or_steps():
    condition = NoImprovement("reward", patience=2)
    history = History(elapsed=9e9, step=500, metrics={"reward": [Point(10, 1), Point(20, 1), Point(20, 1)]})
    assert [condition.reason(history) for _ in range(5)] == [None] * 5


def test_a_step_logged_again_keeps_its_newer_value():
    points = [Point(1, 0.1, timestamp=9), Point(1, 0.9, timestamp=2)]
    assert ScoreThreshold("reward", 0.5).reason(History(elapsed=0, metrics={"reward": points})) is None


def test_a_threshold_crossed_between_two_polls_is_seen():
    reason = ScoreThreshold("reward", 0.5).reason(curve("reward", [0.1, 0.6, 0.2]))
    assert reason == "reward reached 0.6 at step 2 (threshold 0.5)"


def test_a_plateau_that_ended_during_warm_up_does_not_count():
    condition = NoImprovement("reward", patience=2) & MaxSteps(4)
    assert condition.reason(History(elapsed=0, step=4, metrics=curve("reward", [1, 1, 1, 2]).metrics)) is None
    assert condition.reason(History(elapsed=0, step=4, metrics=curve("reward", [1, 2, 2, 2]).metrics)) == (
        "reward has not improved on 2 (step 2) in 2 measurements and the limit of 4 steps was reached (4 so far)"
    )


@pytest.mark.parametrize(
    ("condition", "before", "after"),
    [
        (Timeout(timedelta(minutes=1)), {"elapsed": 59.9}, {"elapsed": 60}),
        (Timeout("60"), {"elapsed": 59.9}, {"elapsed": 60}),
        (MaxSteps(3), {"step": 2}, {"step": 3}),
        (MaxTokens("1e3"), {"tokens": 999}, {"tokens": 1000}),
        (MaxCandidates(3), {"candidates": 2}, {"candidates": 3}),
        (MaxMetricCalls(3), {"metric_calls": 2}, {"metric_calls": 14}),
        (StopFile("s3://b/stop"), {"files": {"s3://b/other"}}, {"files": {"s3://b/stop"}}),
        (MaxSteps(3) | Timeout(5), {"step": 2}, {"elapsed": 5}),
    ],
)
def test_limits(condition, before, after):
    assert condition.reason(History(elapsed=0)) is None
    assert condition.reason(History(**{"elapsed": 0, **before})) is None
    assert condition.reason(History(**{"elapsed": 0, **after}))


def test_tokens_are_summed_from_the_steps_while_none_are_billed():
    assert MaxTokens(250).reason(curve("training/total_tokens", [100, NAN, 100])) is None
    assert "300 so far" in MaxTokens(250).reason(curve("training/total_tokens", [100, 100, 100]))


def test_a_joined_condition_asks_for_all_its_inputs():
    condition = (NoImprovement("loss") & StopFile("/a")) | ScoreThreshold("reward", 1) | StopFile("s3://b/c")
    assert (condition.metrics, condition.files) == ({"loss", "reward"}, {"/a", "s3://b/c"})


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (Timeout(0), "positive"),
        (Timeout("soon"), "'soon'"),
        (Timeout(INF), "positive"),
        (MaxSteps(1.5), "whole number"),
        (MaxSteps(True), "whole number"),
        (MaxSteps(None), "whole number"),
        (StopFile("stop.txt"), "absolute path"),
        (StopFile("s3://bucket/"), "s3://bucket/key"),
        (NoImprovement("reward", patience=0), "patience"),
        (NoImprovement("loss", min_delta=-0.1), "min_delta"),
        (NoImprovement("rollout/turns/mean"), "mode='max'"),
        (NoImprovement("loss", mode="down"), "'down'"),
        (ScoreThreshold(0.9, "reward"), "name first"),
        (Timeout(1) | ScoreThreshold("reward", NAN), "finite"),
    ],
)
def test_bad_arguments_are_named(condition, message):
    assert message in " ".join(condition.problems("agent"))


@pytest.mark.parametrize(
    ("condition", "runs"),
    [
        (Timeout(1) | StopFile("/a"), {"training", "agent", "evaluation", "verl", "prompt_search"}),
        (NoImprovement("loss"), {"training", "agent", "verl", "prompt_search"}),
        (MaxSteps(1), {"training", "agent", "prompt_search"}),
        (MaxTokens(1), {"agent"}),
        (Timeout(1) | MaxCandidates(1), {"prompt_search"}),
        (MaxMetricCalls(1), {"prompt_search"}),
    ],
)
def test_a_condition_applies_only_to_runs_that_report_its_input(condition, runs):
    every = ["training", "agent", "evaluation", "verl", "prompt_search"]
    assert {run for run in every if not condition.problems(run)} == runs


points = st.lists(st.builds(Point, st.integers(0, 8), st.floats(), st.integers(0, 2)), max_size=14)
conditions = st.recursive(
    st.builds(NoImprovement, st.just("loss"), st.integers(1, 4), st.floats(0, 1))
    | st.builds(ScoreThreshold, st.just("loss"), st.floats(-5, 5), mode=st.sampled_from(["min", "max"]))
    | st.builds(Timeout, st.timedeltas(timedelta(seconds=1), timedelta(seconds=9))),
    lambda inner: st.builds(lambda a, b, both: a & b if both else a | b, inner, inner, st.booleans()),
    max_leaves=4,
)


@given(conditions, points, st.randoms(use_true_random=False))
def test_a_restart_late_points_and_repeats_change_nothing(condition, logged, random):
    logged = [point._replace(value=point.value + 0.0) for point in logged]  # no negative zero
    again = random.sample(logged * 2, len(logged) * 2)
    restarted = from_json(to_json(condition))
    assert restarted.reason(History(5, {"loss": again})) == condition.reason(History(5, {"loss": logged}))


def test_local_stop_files_need_no_s3_client(tmp_path):
    (tmp_path / "stop").touch()
    there = {str(tmp_path / "stop"), (tmp_path / "stop").as_uri()}
    assert existing_files([*there, str(tmp_path / "no"), str(tmp_path / "stop" / "no")], pytest.fail) == there


def test_s3_stop_files(local_sagemaker, caplog):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="stops", CreateBucketConfiguration={"LocationConstraint": "us-west-2"})
    s3.put_object(Bucket="stops", Key="run 1/stop", Body=b"")
    uris = ["s3://stops/run 1/stop", "s3://stops/run 1/sto", "s3://stops/run 2/stop"]
    assert existing_files(uris, lambda: s3) == {"s3://stops/run 1/stop"}
    assert "Could not look" not in caplog.text


def test_a_stop_file_that_cannot_be_checked_only_warns(caplog):
    def no_client():
        raise RuntimeError("no credentials")

    assert existing_files(["s3://b/stop"], no_client) == frozenset()
    assert "s3://b/stop, so the job keeps running: no credentials" in caplog.text
