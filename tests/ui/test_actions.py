"""The stop button and the MLflow link."""

import html
import logging
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from airflow import settings
from airflow.models import Log
from airflow.sdk import DAG
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_agentrft import AgentRFTOperator, JobSensor
from airflow_agentrft.testing import Outcome


def audit_log():
    with create_session() as session:
        return list(session.scalars(select(Log.event).where(Log.event.startswith("agentrft")).order_by(Log.id)))


def test_a_stopped_task_succeeds_with_the_checkpoint(client, run_dag, local_sagemaker, arguments, task_at):
    local_sagemaker.script(Outcome(hold=True, steps=10))
    with DAG("panel") as dag:
        AgentRFTOperator(task_id="train", **arguments("AgentRFT"))

    def press_stop(browser):
        job = local_sagemaker.wait_for_job(timeout=300)
        task = task_at("panel", job.tags["airflow:run-id"], "train", job=job)
        task.stop_once_deferred(browser)
        return task

    with ThreadPoolExecutor() as pool:
        pressed = pool.submit(press_stop, client())
        run = run_dag(dag)
    task = pressed.result()
    assert task.job.status == "Stopped"
    assert run.check()["train"].output == task.job.package_arn
    assert run["train"].xcom["job"]["stop_reason"] == "alice stopped it from the Airflow UI"
    assert "alice stopped it from the Airflow UI" in client().get(task.url()).text


def test_the_stop_is_noted_before_it_is_sent_and_is_audited(client, waiting_task, local_sagemaker):
    task, notes = waiting_task(), []
    local_sagemaker.before("StopJob", lambda call: notes.append(task.xcom("agentrft_stop")))
    assert task.stop(client()).status_code == 204
    reason = "alice stopped it from the Airflow UI"
    assert notes == [{"version": 1, "job_arn": task.job.arn, "reason": reason, "accepted": False}]
    assert task.xcom()["job"]["status"] == "InProgress"  # Nothing has polled since.
    assert f"Stopping {reason}" in task.text(client())
    assert not re.search("not confirmed|Send the stop|In progress", task.text(client()) + task.text(client(), "run"))
    with create_session() as session:
        entry = session.scalars(select(Log).filter_by(event="agentrft_stop_job")).one()
        assert (entry.owner, entry.dag_id, entry.task_id, entry.run_id) == ("alice", "panel", "train", task.run_id)


def test_the_tasks_connection_is_used(client, waiting_task, local_sagemaker):
    team = {"conn_type": "aws", "login": "TEAMKEY", "password": "team-secret"}
    task = waiting_task(aws_conn_id="team", connections={"team": team})
    assert task.stop(client()).status_code == 204
    assert [call.access_key for call in local_sagemaker.calls_to("StopJob")] == ["TEAMKEY"]


def test_a_missing_connection_never_means_another_identity(client, waiting_task):
    task = waiting_task()
    status = task.xcom()
    task.set_xcom(status | {"aws": status["aws"] | {"aws_conn_id": "aws_default"}})
    reply = task.stop(client())
    assert reply.status_code == 409
    assert "same connections" in reply.json()["detail"]
    assert not task.job.stop_calls


def test_a_proxy_in_the_xcom_is_ignored(client, waiting_task, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    task = waiting_task()
    status = task.xcom()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        config = {"proxies": {"http": f"http://127.0.0.1:{deaf.getsockname()[1]}"}}
        task.set_xcom(status | {"aws": status["aws"] | {"botocore_config": config}})
        assert task.stop(client()).status_code == 204


def test_another_dags_job_can_be_neither_stopped_nor_presigned(client, waiting_task, local_sagemaker):
    mine, theirs = waiting_task(dag_id="mine"), waiting_task(dag_id="theirs")
    mine.set_xcom(theirs.xcom())
    assert mine.stop(client(), theirs.job.arn).status_code == 403
    assert client().get(mine.url("mlflow")).status_code == 403
    assert not local_sagemaker.calls_to("Stop*")
    assert not local_sagemaker.calls_to("CreatePresigned*")
    assert mine.xcom("agentrft_stop") is None
    assert audit_log() == ["agentrft_stop_job_refused", "agentrft_open_mlflow_refused"]


def test_another_runs_job_cannot_be_stopped(client, waiting_task):
    first, second = waiting_task(), waiting_task()
    second.set_xcom(first.xcom())
    assert second.stop(client(), first.job.arn).status_code == 403
    assert not first.job.stop_calls


def test_a_sensor_offers_no_stop(client, waiting_task, run_dag, task_at):
    owner = waiting_task()
    with DAG("watcher") as dag:
        JobSensor(task_id="wait", job=owner.job.arn, deferrable=False, timeout=0.01, poke_interval=0.01)
    sensor = task_at("watcher", run_dag(dag).run_id, "wait", job=owner.job)
    sensor.set_state("deferred")
    page = client().get(sensor.url()).text
    assert owner.job.name in page
    assert 'id="stop"' not in page
    assert sensor.stop(client()).status_code == 409
    assert not owner.job.stop_calls


def test_only_an_agent_task_offers_a_stop(client, waiting_task):
    task = waiting_task("SFT")
    assert 'id="stop"' not in client().get(task.url()).text
    assert "Only an AgentRFT job" in task.stop(client()).json()["detail"]
    assert not task.job.stop_calls


def test_only_the_confirmed_job_of_a_waiting_task_is_stopped(client, waiting_task):
    task = waiting_task()
    assert "another job" in task.stop(client(), task.job.arn + "-earlier").json()["detail"]
    for state in ("success", None):
        task.set_state(state)
        assert 'id="stop"' not in client().get(task.url()).text
        assert "not waiting" in task.stop(client()).json()["detail"]
    assert not task.job.stop_calls


@pytest.mark.parametrize(
    ("meanwhile", "reason"), [(lambda job: job.stop(), "already Stop"), (lambda job: job.step(10), "saving its model")]
)
def test_the_live_job_outranks_the_stored_one(client, waiting_task, local_sagemaker, meanwhile, reason):
    task = waiting_task()
    meanwhile(task.job)
    assert reason in task.stop(client()).json()["detail"]
    assert task.xcom("agentrft_stop") is None
    assert not local_sagemaker.calls_to("StopJob")
    assert audit_log() == ["agentrft_stop_job_refused"]


def test_a_refused_stop_leaves_no_note(client, waiting_task, local_sagemaker):
    task = waiting_task()
    local_sagemaker.inject("access_denied", "StopJob")
    reply = task.stop(client())
    assert reply.status_code == 502
    assert "StopJob with AccessDenied" in reply.json()["detail"]
    assert task.xcom("agentrft_stop")["job_arn"] is None
    assert "stopped it" not in task.text(client())
    assert audit_log() == ["agentrft_stop_job_refused"]


def test_a_stop_that_was_made_keeps_its_note_whatever_fails_next(client, waiting_task, local_sagemaker):
    task = waiting_task()
    local_sagemaker.after("StopJob", lambda call: local_sagemaker.inject("access_denied", "DescribeJob"))
    task.stop(client())
    assert task.job.stop_calls == 1
    assert task.xcom("agentrft_stop")["job_arn"] == task.job.arn


def test_a_stop_that_may_have_arrived_keeps_its_note_and_can_be_repeated(client, waiting_task, local_sagemaker):
    task = waiting_task()
    fault = local_sagemaker.inject("drop", "StopJob")
    assert task.stop(client()).status_code == 502
    assert "Send the stop again The stop is not confirmed" in task.text(client())
    fault.clear()
    assert task.stop(client(name="bob")).status_code == 204
    assert task.job.status != "InProgress"
    assert task.xcom("agentrft_stop")["reason"].startswith("alice")
    assert audit_log() == ["agentrft_stop_job_unconfirmed", "agentrft_stop_job"]


def test_a_click_inside_airflow_does_not_replace_it_with_mlflow(client, waiting_task, local_sagemaker):
    task, browser = waiting_task(), client()
    browser.headers["Sec-Fetch-Site"] = "same-origin"
    page = browser.get(f"{task.url('mlflow')}&job_name={task.job.name}")
    assert not local_sagemaker.calls_to("CreatePresigned*")
    link = html.unescape(re.search(r'href="([^"]+)"\s+target="_blank"', page.text)[1])
    assert link.endswith(task.job.name)
    assert "authToken" in browser.get(link).headers["location"]


def test_each_click_presigns_afresh_and_the_url_is_kept_nowhere(client, waiting_task, caplog, capfd):
    task = waiting_task()
    caplog.set_level(logging.DEBUG, "botocore")
    task.job.step(1)
    replies = [client().get(task.url("mlflow")) for _ in range(2)]
    assert {(reply.status_code, reply.headers["cache-control"]) for reply in replies} == {(303, "no-store")}
    urls = [urlsplit(reply.headers["location"]) for reply in replies]
    assert task.job.mlflow_run.id in urls[0].fragment
    tokens = {parse_qs(url.query)["authToken"][0] for url in urls}
    assert len(tokens) == 2
    database = Path(settings.engine.url.database)
    kept = b"".join(file.read_bytes() for file in database.parent.glob(f"{database.name}*"))
    assert b"agentrft_open_mlflow" in kept
    assert "Response body" in caplog.text
    kept += "".join([*capfd.readouterr(), caplog.text]).encode()
    assert not any(token.encode() in kept for token in tokens)
