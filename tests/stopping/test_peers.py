import math
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from airflow.sdk import DAG
from hypothesis import given
from hypothesis import strategies as st

from airflow_agentrft import BestModelOperator, History, MaxSteps, SFTOperator, Timeout, WorseThanPeers, stopping
from airflow_agentrft.errors import InvalidInputError, JobStoppedError, MissingScoresError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.runtime.xcom_values import AwsSettings, JobStatus
from airflow_agentrft.stopping import Point
from airflow_agentrft.triggers.peers import read_peers
from tests.support.tasks import arguments, trainer

REWARD = "reward"


def curve(values, every=1):
    return [Point(every * at, value) for at, value in enumerate(values, 1)]


def reason(own, *peers, after_steps=4):
    named = {f"peer {at}": {REWARD: peer} for at, peer in enumerate(peers)}
    return WorseThanPeers(REWARD, after_steps).reason(History(0, {REWARD: own}, peers=named))


@pytest.mark.parametrize(
    ("own", "peer", "stops"),
    [
        pytest.param([1, 1, 1, 1], [2, 2, 2, 2, 9], True, id="behind"),
        pytest.param([1, 1, 1], [2, 2, 2, 2], False, id="too early"),
        pytest.param([1, 1, 1, 1, 1], [2, 2, 2, 2], False, id="the peer is not that far"),
        pytest.param([1, 2, 3, 4], [1, 2, 3, 4, 9], False, id="level at the same step"),
        pytest.param([1, 3, 5, 7], [12, 12, 12, 12], False, id="catching up"),
        pytest.param([1, 3, 1, 1], [3, 1, 3, 3], False, id="within the noise"),
        pytest.param([1, 1, 1, 1], [2, 2, 2, 2, 0], False, id="the peer collapsed later"),
        pytest.param([3, 3, 3, math.nan], [2, 2, 2, 2], True, id="diverged"),
    ],
)
def test_a_trial_stops_only_when_it_is_clearly_behind(own, peer, stops):
    assert bool(reason(curve(own), curve(peer))) == stops


def test_a_peer_that_is_measured_at_other_steps_is_compared_between_them():
    assert reason(curve(range(9)), curve([13, 17, 21], every=4)) == "reward is 8 at step 9, behind 18 of peer 0"


@given(st.lists(st.lists(st.floats(-9, 9), min_size=6, max_size=6), min_size=2, max_size=5), st.integers(1, 6))
def test_the_leader_at_a_step_is_never_stopped(trials, step):
    leader = max(trials, key=lambda values: values[step - 1])
    assert reason(curve(leader[:step]), *map(curve, trials), after_steps=1) is None


def test_it_travels_to_the_triggerer_and_checks_its_arguments():
    condition = WorseThanPeers("loss", after_steps="5") | Timeout(9)
    assert stopping.from_json(stopping.to_json(condition)) == condition
    assert len(WorseThanPeers("kittens", after_steps=0).problems("evaluation")) == 3


def test_only_peers_that_may_give_a_model_are_evidence(monkeypatch):
    job = Job("job", "AgentRFT", "arn", "InProgress")
    good = JobStatus(AwsSettings(None, "us-west-2"), datetime.now(UTC), job, {REWARD: [(1, 0.5)]})
    peers = [
        ("deferred", good),
        ("success", replace(good, job=replace(job, status="Completed"))),
        ("deferred", good),  # The one that asks.
        ("deferred", replace(good, stop_reason="behind")),
        ("deferred", replace(good, curves_stale=True)),
        ("deferred", replace(good, not_finite={REWARD: [2]})),
        ("running", replace(good, job=replace(job, status="Failed"))),
        ("deferred", replace(good, job=None)),
        ("running", None),
        *((state, good) for state in (None, "scheduled", "failed", "skipped", "up_for_retry")),
    ]
    states = {("t", index): state for index, (state, _) in enumerate(peers)}
    monkeypatch.setattr("airflow_agentrft.runtime.compat.task_sdk.latest_states", lambda *_: states)
    monkeypatch.setattr(TaskXComs, "status", lambda xcoms: peers[xcoms.task.map_index][1])
    asking = TaskXComs(TaskInstanceId("dag", "run", "t", 2))

    assert [name for name, curves in read_peers(asking).items() if curves] == ["t[0]", "t[1]"]
    states["t", 99] = "success"  # Reading it raises.
    assert read_peers(asking) == {}


def test_a_sweep_under_a_quota_of_one_skips_its_loser_and_ranks_its_trainers(run_dag, local_sagemaker_with_mlflow):
    service = local_sagemaker_with_mlflow
    service.quotas = {"customization": 1}
    first = Outcome(metrics={"total_loss": [2.0] * 6})
    loser = Outcome(metrics={"total_loss": [3.0]}, steps=6, hold=True)
    service.script(first, loser, replace(first, metrics={"total_loss": [1.0] * 6}, step_seconds=0.1))
    service.after("CreateTrainingJob", lambda _: service.jobs[-1].outcome.hold and service.jobs[-1].step(3))
    options = arguments(service, "SFT", stop_when=WorseThanPeers("total_loss", after_steps=2), on_stop="skip")
    with DAG("sweep") as dag:
        trials = SFTOperator.partial(**options).expand(hyperparameters=[{"seed": seed} for seed in range(3)])
        BestModelOperator(task_id="best", trials=trials, metric="total_loss")
        BestModelOperator(task_id="typo", trials=trials.output, metric="totl_loss")
        BestModelOperator(task_id="unclear", trials=trials.output, metric="kittens")
        trainer(service, task_id="alone", stop_when=WorseThanPeers("total_loss", after_steps=2))

    run = run_dag(dag)

    assert run["best"].output == service.jobs[2].package_arn
    rows = sorted((row["score"], row["state"], row["usd"]) for row in run["best"].xcom["trials"])
    assert rows == [(1, "success", 0.0096), (2, "success", 0.0096), (3, "skipped", 0.0048)]
    assert isinstance(run["typo"].error, MissingScoresError)
    assert all(isinstance(run[name].error, InvalidInputError) for name in ("unclear", "alone"))


def test_only_a_stop_that_the_task_asked_for_is_a_skip(run_dag, service):
    service.script(*[Outcome(steps=1000, step_seconds=0.05)] * 2, name="limit")
    service.script(Outcome(hold=True), name="outside")
    service.after("CreateTrainingJob", lambda call: "outside" in call.job_name and service.jobs[-1].stop())
    with DAG("stops") as dag:
        for name, on_stop in {"limit_skips": "skip", "limit_fails": "fail", "outside": "skip"}.items():
            trainer(service, task_id=name, stop_when=MaxSteps(2), on_stop=on_stop)

    run = run_dag(dag)

    assert run.states == {"limit_skips": "skipped", "limit_fails": "failed", "outside": "failed"}
    assert isinstance(run["limit_fails"].error, JobStoppedError)
    assert "run longer" not in str(run["limit_fails"].error)
    assert run["limit_skips"].xcom["cost"]["usd"] > 0
