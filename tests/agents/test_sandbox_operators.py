import json
import threading
from collections import Counter

import pytest
from airflow.sdk import DAG, Connection
from airflow.sdk.exceptions import AirflowSensorTimeout
from airflow.sdk.log import mask_secret

from airflow_agentrft import QualityGateOperator, SandboxDatasetOperator, SandboxRolloutOperator, SandboxSensor
from airflow_agentrft.agents.errors import EpisodeCancelledError, TooManyBrokenEpisodesError
from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.errors import ConnectionMissingError, InvalidInputError
from airflow_agentrft.hooks.sandbox import base_url
from airflow_agentrft.local.model import HINTS

CHAT = "/v1/chat/completions"
PLAY = {"env_type": "boxes", "model_name": "player", "prompts": {"system": " ".join(HINTS)}}


def rows(content):
    return [json.loads(line) for line in content.splitlines()]


@pytest.mark.parametrize(
    ("fields", "url"),
    [
        ({"host": "box", "port": 8000}, "http://box:8000"),
        ({"host": "box", "schema": "https"}, "https://box"),
        ({"host": "https://box/v1/", "port": 8443}, "https://box:8443/v1"),
        ({"host": "http://box:1", "port": 2}, "http://box:1"),
        ({"uri": "https://:token@box:8443/v1"}, "https://box:8443/v1"),
    ],
)
def test_each_way_to_write_a_connection_gives_its_address(fields, url):
    connection = Connection.from_uri(fields["uri"], "c") if "uri" in fields else Connection(conn_id="c", **fields)
    assert base_url(connection) == url


def test_the_sensor_defers_only_while_the_sandbox_is_down(run_dag, sandbox, connections):
    connections["sandbox_default"]["password"] = "s3cret-token"
    sandbox.fail("/healthz", (503, {}), "drop", (503, {}))
    with DAG("sensing") as dag:
        SandboxSensor(task_id="down", poke_interval=0.01) >> SandboxSensor(task_id="up")
    run = run_dag(dag, connections=connections).check()
    assert (len(run["down"].deferrals), len(run["up"].deferrals)) == (1, 0)
    assert [headers["Authorization"] for headers in sandbox.headers["/healthz"]] == ["Bearer s3cret-token"] * 5
    assert "s3cret" not in str(run["down"].deferrals) + run["down"].log


def test_the_sensor_times_out_with_the_reason(run_dag, sandbox, connections):
    sandbox.always["/healthz"] = (503, {"detail": "warming up"})
    with DAG("sensing") as dag:
        SandboxSensor(task_id="hard", timeout=0.05, retries=1)
        SandboxSensor(task_id="soft", timeout=0.05, soft_fail=True)
        SandboxSensor(task_id="on_worker", timeout=0.05, poke_interval=0.01, deferrable=False)
        SandboxSensor(task_id="lost", sandbox_conn_id="absent")
    run = run_dag(dag, connections=connections)
    assert run.states == {"hard": "failed", "soft": "skipped", "on_worker": "failed", "lost": "failed"}
    assert isinstance(run["hard"].error, AirflowSensorTimeout)
    assert "warming up" in str(run["hard"].error)
    assert isinstance(run["lost"].error, ConnectionMissingError)


def test_datasets_are_seeded_and_fill_a_batch_in_whole_epochs(run_dag, connections, local_sagemaker):
    root = f"s3://{local_sagemaker.bucket}"
    shared = {"env_type": "boxes", "split": "val", "min_rows": "{{ 40 }}", "env_params": {"simple": True}}
    with DAG("datasets", default_args=shared) as dag:
        for name, seed in {"a": 1, "b": 1, "c": 2}.items():
            SandboxDatasetOperator(task_id=name, destination=f"{root}/{name}.jsonl", seed=seed, prompts={"user": "Hi"})
    run = run_dag(dag, connections=connections).check()
    a, b, c = (local_sagemaker.read(run[name].output) for name in "abc")
    assert a == b != c
    tasks = [Task.from_prompt(row["prompt"]) for row in rows(a)]
    assert Counter(task.task_id for task in tasks) == {f"val-{number}": 3 for number in range(16)}
    assert (tasks[0].env_type, tasks[0].params, tasks[0].prompts) == ("boxes", {"simple": True}, {"user": "Hi"})


def test_a_planned_dataset_is_not_written(run_dag, connections, tmp_path):
    with DAG("plan", default_args={"plan_only": True}) as dag:
        SandboxDatasetOperator(task_id="data", env_type="boxes", destination=str(tmp_path / "rows.jsonl"), min_rows=50)

    ((uri, size),) = run_dag(dag, connections=connections).check()["data"].xcom["planned_data"]

    assert uri == str(tmp_path / "rows.jsonl")
    assert size["rows"] >= 50
    assert not (tmp_path / "rows.jsonl").exists()


def test_rollouts_feed_the_gate_within_their_concurrency(run_dag, connections, sandbox, model_server, tmp_path):
    held, first_four = [], threading.Barrier(4, timeout=120)
    model_server.fail(CHAT, *[lambda _: first_four.wait() and None] * 4)
    model_server.always[CHAT] = lambda _: held.append(len(sandbox.instances))
    with DAG("rollouts") as dag:
        play = SandboxRolloutOperator(
            task_id="play",
            group_size=2,
            concurrency=4,
            transcripts=f"{tmp_path}/t.jsonl",
            sampling={"top_p": 0.5},
            **PLAY,
        )
        QualityGateOperator(task_id="gate", scores=play.output, floors={"eval/reward/pass_at_2": 1})
    run = run_dag(dag, connections=connections).check()
    assert run["gate"].output["passed"]
    assert run["play"].output.items() >= {"eval/reward/mean": 1, "eval/turns/mean": 2}.items()
    assert "32 of 32 episodes, 0 broken, mean reward 1.000" in run["play"].log
    assert (max(held), sandbox.instances) == (4, {})
    assert model_server.requests[CHAT][0]["top_p"] == 0.5
    transcripts = rows((tmp_path / "t.jsonl").read_text())
    assert len(transcripts) == 32
    assert all(one["messages"][-1]["content"].startswith("You got") for one in transcripts)


def test_broken_episodes_are_counted_apart_from_low_scores(run_dag, connections, sandbox):
    sandbox.fail("/step", "drop")
    with DAG("rollouts") as dag:
        SandboxRolloutOperator(task_id="play", max_turns=1, max_tasks=10, **PLAY)
    scores = run_dag(dag, connections=connections).check()["play"].output
    assert scores["eval/reward/mean"] == 0.5
    assert [scores[f"eval/reward/{name}_rollouts"] for name in ("succeeded", "failed", "broken")] == [0, 9, 1]


def test_too_many_broken_episodes_fail_early_and_keep_their_transcripts(run_dag, connections, sandbox, tmp_path):
    sandbox.always["/evaluate"] = (
        200,
        {"success": True, "data": {"valid": False, "error": "grader crashed on k3y-of-grader"}},
    )
    mask_secret("k3y-of-grader")
    with DAG("rollouts") as dag:
        SandboxRolloutOperator(task_id="play", split="train", concurrency=2, transcripts=f"{tmp_path}/t.jsonl", **PLAY)
    error = run_dag(dag, connections=connections)["play"].error
    assert isinstance(error, TooManyBrokenEpisodesError)
    assert "7 of 64 episodes broke" in str(error)
    assert len(sandbox.requests["/create"]) < 64
    assert sandbox.instances == {}
    assert {"grader crashed on ***" in one["error"] for one in rows((tmp_path / "t.jsonl").read_text())} == {True}


def test_a_kill_releases_instances_while_the_model_still_hangs(run_dag, connections, sandbox, model_server, until):
    running = []

    def kill():
        until(lambda: len(model_server.requests[CHAT]) == 3)
        running[0].on_kill()
        until(lambda: not sandbox.instances)
        model_server.ending.set()

    model_server.always[CHAT] = "hang"
    with DAG("rollouts") as dag:
        SandboxRolloutOperator(
            task_id="play", concurrency=3, pre_execute=lambda context: running.append(context["ti"].task), **PLAY
        )
    threading.Thread(target=kill, daemon=True).start()
    assert isinstance(run_dag(dag, connections=connections)["play"].error, EpisodeCancelledError)
    assert len(sandbox.requests["/create"]) == 3


def test_bad_arguments_fail_without_retries_or_episodes(run_dag, connections, sandbox):
    bad = {
        "concurrency": 0,
        "max_turns": "many",
        "group_size": 1.5,
        "prompts": {"sytem": "x"},
        "max_broken_share": 1,
        "transcripts": "relative.jsonl",
        "episode_timeout": -1,
    }
    with DAG("rollouts", default_args={"retries": 2}) as dag:
        for name, value in bad.items():
            SandboxRolloutOperator(task_id=name, **PLAY | {name: value})
    run = run_dag(dag, connections=connections)
    for name in bad:
        assert isinstance(run[name].error, InvalidInputError)
        assert name.removesuffix("s") in str(run[name].error)
        assert run[name].tries == 1
    assert not sandbox.requests["/create"]
