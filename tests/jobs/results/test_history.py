"""What a stop condition is shown of a running job, read from a real MLflow server."""

import uuid
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import pytest

from airflow_agentrft import CustomizationHook, MaxSteps, MaxTokens, NoImprovement, ScoreThreshold, Timeout
from airflow_agentrft.jobs.job import Job, MlflowRun, TrainingProgress
from airflow_agentrft.jobs.results.history import HistoryReader
from airflow_agentrft.jobs.results.metric_follower import MAX_REPEATED_POINTS
from airflow_agentrft.jobs.results.metrics import MlflowClient
from airflow_agentrft.stopping import StopCondition

CREATED = datetime(2026, 1, 1, tzinfo=UTC)
STALLED = NoImprovement("reward", patience=3)


class Run:
    """A job and its MLflow run. Unless told otherwise, step n is logged n seconds after the job was created."""

    def __init__(self, service):
        self.aws = CustomizationHook(None).aws
        self.client = MlflowClient.of(self.aws, service.mlflow_app_arn)
        experiment = self.client.call("experiments/create", {"name": uuid.uuid4().hex})["experiment_id"]
        self.id = self.client.call("runs/create", {"experiment_id": experiment})["run"]["info"]["run_id"]
        mlflow = MlflowRun(service.mlflow_app_arn, experiment, self.id)
        self.job = Job("job", "AgentRFT", "arn", "InProgress", created_at=CREATED, mlflow=mlflow, billed_tokens=50)

    def log(self, values, seconds=None):
        points = [
            {"key": "reward", "step": n, "value": value, "timestamp": int(CREATED.timestamp() + (seconds or n)) * 1000}
            for n, value in values.items()
        ]
        self.client.call("runs/log-batch", {"run_id": self.id, "metrics": points})

    def reason(self, history, step=None, seconds=100):
        job = replace(self.job, progress=step and TrainingProgress(step))
        history.read(self.aws, job)
        return history.reason_to_stop(self.aws, job, CREATED + timedelta(seconds=seconds))


@pytest.fixture
def service(local_sagemaker_with_mlflow):
    return local_sagemaker_with_mlflow


@pytest.fixture
def run(service):
    return Run(service)


def flat(*steps):
    return dict.fromkeys(range(*steps), 0.1)


@dataclass(frozen=True)
class NothingLogged(StopCondition):
    metrics = frozenset(["reward"])

    def reason(self, history):
        return None if history.series("reward") else "nothing was logged"


def test_in_an_outage_only_what_needs_no_metric_can_stop_the_job(run, service):
    run.log(flat(1, 8))
    history = HistoryReader((STALLED & Timeout(200)) | NothingLogged() | MaxSteps(30))
    assert run.reason(history, step=7) is None
    outage = service.inject("unavailable", "*", service="mlflow")

    assert run.reason(history, step=7, seconds=300) is None
    assert "limit of 30 steps" in run.reason(history, step=30)
    assert "50 so far" in run.reason(HistoryReader(MaxTokens(50)), step=7)
    assert (len(history.headlines["reward"]), "503" in history.outage) == (7, True)
    outage.clear()
    assert "has not improved" in run.reason(history, step=7, seconds=300)
    assert history.outage is None


@pytest.mark.parametrize("every", [1, 10])
def test_a_metric_that_the_job_no_longer_writes_is_left_out(run, caplog, every):
    run.log(flat(every, 6 * every, every))
    history = HistoryReader(STALLED & MaxSteps(6 * every))
    assert run.reason(history, step=5 * every) is None

    assert run.reason(history, step=6 * every) is not None  # The next point is only just due.
    assert run.reason(history, step=6 * every + 1) is None
    assert run.reason(HistoryReader(history.condition), step=6 * every + 1) is None  # Nor after a restart.
    assert "reward has fallen behind" in caplog.text


def test_a_metric_that_always_trails_the_job_is_judged_as_it_arrives(run):
    history = HistoryReader(STALLED)
    run.log(flat(1, 4))
    assert run.reason(history, step=30) is None
    run.log(flat(4, 7))
    assert run.reason(history, step=33) is not None


def test_a_job_that_reports_no_step_is_timed(run):
    run.log(flat(100, 600, 100))
    assert run.reason(HistoryReader(STALLED), seconds=800) is not None
    assert run.reason(HistoryReader(STALLED), seconds=900) is None


def test_the_points_of_an_earlier_job_in_the_run_are_drawn_but_not_judged(run):
    run.log({1: 0.9, 2: 0.1, 3: 0.1, 4: 0.1, 9: 0.1}, seconds=-500)
    run.log({5: 0.2, 6: 0.3})
    history = HistoryReader(STALLED | ScoreThreshold("reward", 0.8) | MaxSteps(9))

    assert run.reason(history, seconds=7) is None
    assert [point.step for point in history.headlines["reward"]] == [1, 2, 3, 4, 5, 6, 9]


def test_a_poll_fetches_the_new_points_and_misses_no_late_one(run, monkeypatch):
    fetched, pages = [], MlflowClient.pages

    def counted(*arguments):
        for token, page in pages(*arguments):
            fetched.extend(page)
            yield token, page

    monkeypatch.setattr(MlflowClient, "pages", counted)
    history = HistoryReader(STALLED)
    run.log({step: step for step in range(2, 900)})
    for _ in range(2):  # The second read finds the token that later ones start from.
        history.read(run.aws, run.job)

    for start in range(900, 964, 8):
        fetched.clear()
        run.log({step: "NaN" if step % 2 else step for step in range(start, start + 8)})
        history.read(run.aws, run.job)
        assert 8 < len(fetched) <= MAX_REPEATED_POINTS + 2 * 8
    run.log({1: -1})
    run.log({500: -500}, seconds=2000)
    history.read(run.aws, run.job)

    assert repr(list(history.headlines["reward"])) == repr(run.client.history(run.id, ["reward"])["reward"])
    assert [history.headlines["reward"][at].value for at in (0, 499)] == [-1, -500]
