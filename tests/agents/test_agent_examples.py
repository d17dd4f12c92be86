import json
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from airflow_agentrft.agents.sandbox import SandboxClient
from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.local.rollouts.backend import bridged

DAGS = Path(__file__).parents[2] / "dags"


@pytest.fixture
def service(local_sagemaker_with_mlflow):
    return local_sagemaker_with_mlflow


@pytest.fixture
def free_urls():
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        return [f"http://127.0.0.1:{one.getsockname()[1]}" for one in sockets]


@pytest.fixture
def run_example(run_dag, service):
    def run(name, sandbox_url, model_url="", **variables):
        settings = {
            "role_arn": service.role_arn,
            "s3_root": f"s3://{service.bucket}",
            "model": service.model,
            "model_package_group": service.group,
            "checkpoint_package_group": service.checkpoint_group,
            "mlflow_arn": service.mlflow_app_arn,
            "agent_env": service.agent_arn,
        }
        hosts = {"agentrft_sandbox": sandbox_url, "agentrft_model_endpoint": f"{model_url}/v1"}
        return run_dag(
            DAGS / f"{name}.py",
            variables={f"agentrft_{key}": value for key, value in (settings | variables).items()},
            connections={conn_id: {"conn_type": "http", "host": host} for conn_id, host in hosts.items()},
        )

    return run


def is_down(url):
    return "refused" in str(SandboxClient(url).health_problem())


def test_sandbox_to_model_trains_on_real_rollouts_and_leaves_a_running_sandbox(run_example, service, sandbox):
    with bridged(service, sandbox.url, max_rollouts=16):
        run = run_example("sandbox_to_model", sandbox.url).check()
    assert run["gate"].output["passed"]
    assert len(sandbox.requests["/evaluate"]) == 16 * (10 + 2)
    assert (run["start_sandbox"].output, run["stop_sandbox"].output) == (False, False)
    assert (sandbox.instances, is_down(sandbox.url)) == ({}, False)


def test_a_sandbox_that_the_run_started_is_stopped_after_a_failure(run_example, free_urls):
    run = run_example("sandbox_to_model", free_urls[0], model="no-such-model")
    assert (run.state, run["train_tasks"].state, run["rft"].state) == ("failed", "success", "failed")
    assert (run["start_sandbox"].output, run["stop_sandbox"].output) == (True, True)
    assert is_down(free_urls[0])


def test_prompt_search_starts_and_stops_both_servers(run_example, free_urls):
    run = run_example("prompt_search", *free_urls).check()
    assert run["gate"].output["passed"]
    assert run["play_best"].output["eval/reward/mean"] == run["search"].output["score"] == 1
    assert max(run["play_first"].output["eval/reward/mean"], run["search"].output["starting_score"]) < 1
    assert "Could not log" not in run["search"].log
    assert all(map(is_down, free_urls))


def start_job(service, prompt):
    service.put(service.datasets["AgentRFT"], [{"prompt": prompt}] * 129)  # More than a batch, as AWS requires.
    request = service.sample_request("AgentRFT", "agent")
    document = json.loads(request["JobConfigDocument"])
    document["TrainingConfig"]["HyperParameters"] = {"max_steps": "1"}
    service.client().create_job(**request | {"JobConfigDocument": json.dumps(document)})
    return service.job("agent")


def test_a_jobs_reward_is_what_the_sandbox_gave(local_sagemaker, sandbox):
    sandbox.always["/evaluate"] = (200, {"success": True, "data": 0.125})
    with bridged(local_sagemaker, sandbox.url, max_rollouts=8):
        job = start_job(local_sagemaker, Task("boxes", "train-0").to_prompt())
        job.wait()
    assert (job.status, job.metrics["rollout/reward/mean"]) == ("Completed", [(1, 0.125)])


def test_a_job_whose_rollouts_break_fails_with_the_agents_reason(local_sagemaker, sandbox):
    with bridged(local_sagemaker, sandbox.url, max_rollouts=8):
        start_job(local_sagemaker, "What is 2+2?").wait()
    described = local_sagemaker.client().describe_job(JobName="agent", JobCategory="AgentRFT")
    assert "The prompt must be a task reference" in described["FailureReason"]
