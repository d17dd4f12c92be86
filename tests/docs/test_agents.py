"""The snippets of the guides to sandboxes, prompt search and rehearsal."""

from runpy import run_path

import pytest

from airflow_agentrft.agents.sandbox import SandboxClient
from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.local.model import SimulatedModelServer
from airflow_agentrft.local.sandbox import SandboxServer
from tests.docs.pages import SNIPPETS

pytestmark = pytest.mark.examples


@pytest.mark.parametrize(("answer", "reward"), [("8", 1), ("9", 0)])
def test_your_own_environment_is_served(answer, reward):
    doubling = run_path(SNIPPETS / "own_sandbox.py")["Doubling"]
    with SandboxServer({"doubling": doubling}) as server, SandboxClient(server.url) as client:
        [task_id] = client.task_ids("doubling", "val")
        with client.instance(Task("doubling", task_id)) as episode:
            step = client.step(episode.id, {"role": "assistant", "content": answer})
            assert (step.done, client.evaluate(episode.id)) == (bool(reward), reward)


def test_a_search_with_your_own_adapter_keeps_the_better_prompt(run_snippet):
    better = "Mind brevity, sources and tone."
    with SimulatedModelServer() as server:
        server.models["my-larger-model"] = lambda _: f"```\n{better}\n```"
        connection = {"conn_type": "http", "host": f"{server.url}/v1"}
        found = run_snippet("own_adapter.py", connections={"model_default": connection}).check()["search"].output

    assert (found["prompts"], found["starting_score"], found["score"]) == ({"style": better}, 0, 1)


def test_the_rehearsal_takes_the_services_jobs(local_sagemaker, monkeypatch):
    """With a job that it refuses, so that no model, agent or judge is needed. tests/train does the training."""
    monkeypatch.setattr("airflow_agentrft.local.rehearsal.backend.fetch_model", str)
    service = local_sagemaker
    request = service.sample_request("Evaluation", "benchmark")
    request["ServerlessJobConfig"]["EvaluationType"] = "BenchmarkEvaluation"
    request["HyperParameters"] = {"task": "mmlu", "strategy": "zs_cot"}

    with run_path(SNIPPETS / "rehearsal.py")["rehearsal"](service):
        service.client().create_training_job(**request)
        service.job("benchmark").wait()

    described = service.client().describe_training_job(TrainingJobName="benchmark")
    assert "A rehearsal has no benchmark data" in described["FailureReason"]
