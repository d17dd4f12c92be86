"""Metrics read over the signed path, from a real MLflow server."""

import math
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.jobs.results import metrics
from airflow_agentrft.jobs.results.metrics import MetricsUnavailableError, MlflowClient, presigned_url
from airflow_agentrft.local.service import Outcome


@pytest.fixture
def service(local_sagemaker_with_mlflow):
    return local_sagemaker_with_mlflow


def logged_run(reader, points):
    experiment = reader.call("experiments/create", {"name": f"curves {id(points)}"})["experiment_id"]
    run_id = reader.call("runs/create", {"experiment_id": experiment})["run"]["info"]["run_id"]
    batch = [{"key": "a b/loss", "step": step, "value": value, "timestamp": time} for step, value, time in points]
    reader.call("runs/log-batch", {"run_id": run_id, "metrics": batch})
    return run_id


def test_pages_odd_values_repeats_and_late_points(service, monkeypatch):
    monkeypatch.setattr(metrics, "PAGE_SIZE", 2)
    reader = MlflowClient(boto3.Session(), service.mlflow_app_arn)
    run_id = logged_run(reader, [(0, 0, 1), (2, 9, 2), (2, "NaN", 3), (3, "-Infinity", 4), (4, 0.5, 5), (1, 7, 6)])
    history = reader.history(run_id, ["a b/loss", "absent"])
    assert [(step, str(value)) for step, value, _ in history["a b/loss"]] == list(
        enumerate(["0.0", "7.0", "nan", str(-math.inf), "0.5"])
    )
    assert history["absent"] == []
    assert len(service.calls_to("metrics/get-history")) == 4
    assert reader.latest(run_id) == {"a b/loss": 0.5}


def test_readers_of_different_apps_do_not_cross_between_threads(service):
    server = service.client().list_mlflow_tracking_servers()["TrackingServerSummaries"][0]["TrackingServerArn"]
    apps = {"KEYA": service.mlflow_app_arn, "KEYB": service.other_mlflow_app_arn, "KEYC": server}
    readers = [MlflowClient(boto3.Session(key, "secret"), arn) for key, arn in apps.items()]
    runs = [logged_run(reader, [(1, index, 1)]) for index, reader in enumerate(readers)]
    with ThreadPoolExecutor(6) as pool:
        read = list(pool.map(lambda turn: readers[turn % 3].latest(runs[turn % 3]), range(24)))
    assert read == [{"a b/loss": turn % 3} for turn in range(24)]
    assert {(call.access_key, call.params["run_id"]) for call in service.calls_to("runs/get")} == set(
        zip(apps, runs, strict=True)
    )
    with pytest.raises(MetricsUnavailableError, match="404"):
        readers[0].latest(runs[1])
    assert "authToken=" in presigned_url(service.client(), server)


def test_the_hook_reads_a_jobs_curves_and_makes_a_fresh_link_each_time(service):
    service.script(Outcome(metrics={"rollout/reward/mean": [0.1, 0.3]}))
    arn = service.client().create_job(**service.sample_request("AgentRFT", "curves"))["JobArn"]
    hook = CustomizationHook(aws_conn_id=None)
    run = hook.wait(arn, poll_interval=0.05).mlflow
    curves = hook.get_metrics(arn)
    assert [point[:2] for point in curves["rollout/reward/mean"]] == [(1, 0.1), (2, 0.3)]
    assert {"rollout/turns/mean", "training/total_tokens", "training/num_trajectories"} <= curves.keys()
    first, second = hook.get_mlflow_url(arn), hook.get_mlflow_url(arn)
    assert first != second
    assert f"#/experiments/{run.experiment_id}/runs/{run.run_id}" in first
