"""Who may see and do what."""

import pytest
from airflow.api_fastapi.app import get_auth_manager

from airflow_agentrft.ui.app import app


def every_route(task):
    query = task.url().partition("?")[2]
    for route in app.routes:
        for method in route.methods:
            yield method, f"/agentrft{route.path.format(dag_id=task.dag_id)}?{query}"


def send(client, method, url, task):
    return client.request(method, url, json={"job_arn": task.job.arn}, headers={"X-Requested-With": "test"})


def test_every_route_needs_a_login(client, waiting_task):
    task = waiting_task()
    replies = [send(client(None), *route, task) for route in every_route(task)]
    assert [reply.status_code for reply in replies] == [401] * 4
    assert not any(task.job.name in reply.text for reply in replies)
    assert task.job.status == "InProgress"


def test_every_route_about_a_dag_needs_that_dags_permission(client, waiting_task, monkeypatch):
    mine, theirs = waiting_task(dag_id="mine"), waiting_task(dag_id="theirs")
    monkeypatch.setattr(get_auth_manager(), "is_authorized_dag", lambda details, **_: details.id == "mine")

    def statuses(task):
        return [send(client(), method, url, task).status_code for method, url in every_route(task) if "/dags/" in url]

    assert statuses(theirs) == [403] * 4
    assert statuses(mine) == [200, 200, 204, 303]
    assert not theirs.job.stop_calls
    assert client().get(theirs.url().replace("/theirs/", "/mine/") + "&dag_id=theirs").status_code == 404


def test_a_viewer_can_look_but_neither_stop_nor_presign(client, waiting_task, local_sagemaker):
    task, viewer = waiting_task(), client("viewer")
    local_sagemaker.calls.clear()
    page = viewer.get(task.url())
    assert task.job.name in page.text
    assert "Stopping needs permission" in page.text
    assert "Stopping needs permission" not in client("user").get(task.url()).text
    assert task.stop(viewer).status_code == 403
    refusal = viewer.get(task.url("mlflow"))
    assert refusal.status_code == 403
    assert "permission to edit" in refusal.text
    assert not local_sagemaker.calls


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"X-Requested-With": "x", "Sec-Fetch-Site": "cross-site"},
        {"X-Requested-With": "x", "Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_stop_from_another_site_is_refused(client, waiting_task, headers):
    task = waiting_task()
    assert task.stop(client(), headers=headers).status_code == 403
    assert client().get(task.url("stop")).status_code == 405
    assert not task.job.stop_calls
    assert task.xcom("agentrft_stop") is None


def test_pages_are_not_cached_or_framed_elsewhere(client, waiting_task):
    headers = client().get(waiting_task().url()).headers
    assert headers["cache-control"] == "no-store"
    assert "frame-ancestors 'self'" in headers["content-security-policy"]
