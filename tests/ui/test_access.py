"""Who may see and do what."""

from airflow.api_fastapi.app import get_auth_manager

from airflow_agentrft.ui.app import app


def every_route(task):
    query = task.url().partition("?")[2]
    for path, methods in app.openapi()["paths"].items():
        for method in methods:
            yield method, f"/agentrft{path.format(dag_id=task.dag_id)}?{query}"


def send(client, method, url, task):
    return client.request(method, url, json={"job_arn": task.job.arn}, headers={"X-Requested-With": "test"})


def test_only_an_editor_on_our_own_page_can_act(client, waiting_task, local_sagemaker):
    """One DAG run serves all of these, since none may change anything."""
    task = waiting_task()
    local_sagemaker.calls.clear()
    check_that_every_route_needs_a_login(client, task)
    check_that_a_viewer_can_only_look(client, task)
    check_that_a_stop_from_another_site_is_refused(client, task)
    check_that_pages_are_not_cached_or_framed_elsewhere(client, task)
    assert not local_sagemaker.calls
    assert task.job.status == "InProgress"
    assert task.xcom("agentrft_stop") is None


def check_that_every_route_needs_a_login(client, task):
    replies = [send(client(None), *route, task) for route in every_route(task)]
    assert [reply.status_code for reply in replies] == [401] * 5
    assert not any(task.job.name in reply.text for reply in replies)


def check_that_a_viewer_can_only_look(client, task):
    viewer = client("viewer")
    page = viewer.get(task.url())
    assert task.job.name in page.text
    assert "Stopping needs permission" in page.text
    assert "Stopping needs permission" not in client("user").get(task.url()).text
    assert task.stop(viewer).status_code == 403
    refusal = viewer.get(task.url("mlflow"))
    assert refusal.status_code == 403
    assert "permission to edit" in refusal.text


def check_that_a_stop_from_another_site_is_refused(client, task):
    assert task.stop(client(), headers={}).status_code == 403
    for site in ("cross-site", "same-site"):
        assert task.stop(client(), headers={"X-Requested-With": "x", "Sec-Fetch-Site": site}).status_code == 403
    assert client().get(task.url("stop")).status_code == 405


def check_that_pages_are_not_cached_or_framed_elsewhere(client, task):
    headers = client().get(task.url()).headers
    assert headers["cache-control"] == "no-store"
    assert "frame-ancestors 'self'" in headers["content-security-policy"]


def test_every_route_about_a_dag_needs_that_dags_permission(client, waiting_task, monkeypatch):
    mine, theirs = waiting_task(dag_id="mine"), waiting_task(dag_id="theirs")
    monkeypatch.setattr(get_auth_manager(), "is_authorized_dag", lambda details, **_: details.id == "mine")

    def statuses(task):
        return [send(client(), method, url, task).status_code for method, url in every_route(task)]

    assert statuses(theirs) == [403] * 5
    assert statuses(mine) == [200, 200, 404, 204, 303], "A trainer has no rows to compare."
    assert not theirs.job.stop_calls
    assert client().get(theirs.url().replace("/theirs/", "/mine/") + "&dag_id=theirs").status_code == 404
