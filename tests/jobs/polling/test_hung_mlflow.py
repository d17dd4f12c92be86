import socket

from airflow_agentrft import NoImprovement, Timeout, stopping
from airflow_agentrft.jobs.results import metrics
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from tests.jobs.polling.triggers import in_a_loop, until, waiting


@in_a_loop
async def test_stops_that_need_no_metric_are_made_while_every_read_hangs(service, unpaced, monkeypatch):
    monkeypatch.setattr(TaskXComs, "_write", lambda *_: None)
    monkeypatch.setattr(TaskXComs, "stop_reason", lambda *_: None)
    monkeypatch.setattr(metrics, "TIMEOUT", (600, 600))
    metrics._connections.cache_clear()
    service.default_outcome, service.quotas["AgentRFT"] = Outcome(hold=True), 9
    for number in range(7):
        service.client().create_job(**service.sample_request("AgentRFT", f"agent-{number}"))
    with_mlflow, *others = [service.wait_for_job(number=number + 1) for number in range(7)]
    [without_mlflow] = service.add_jobs(1, age=3600)
    task = {"dag_id": "dag", "run_id": "run", "task_id": "train", "map_index": -1}
    overdue = stopping.to_json(NoImprovement("reward") | Timeout(0.001))

    with socket.create_server(("127.0.0.1", 0), backlog=64) as silent:
        monkeypatch.setenv("SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        async with waiting(others, task=task):
            await until(lambda: len({call.job_name for call in service.calls_to("DescribeJob")}) == len(others))
            async with waiting([with_mlflow, without_mlflow], task=task, stop_when=overdue) as events:
                assert [(await event)["job"]["status"] for event in events.values()] == ["Stopped", "Stopped"]
    metrics._connections.cache_clear()

    assert {job.status for job in others} == {"InProgress"}
