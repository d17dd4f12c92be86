"""A small client for Airflow's REST API."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx

from airflow_agentrft.local.airflow.processes import StackError

_TRIES = 8
_PAGE = 100


class AirflowClient:
    """Paths are relative to `/api/v2/`; one that starts with a slash is relative to the server."""

    def __init__(self, url: str, username: str, password: str) -> None:
        self.username, self.password = username, password
        self._url = url
        self._http = httpx.Client(timeout=60, trust_env=False)
        self._token = ""

    def close(self) -> None:
        self._http.close()

    @property
    def token(self) -> str:
        """Works as a bearer token, and as a browser's `_token` cookie."""
        if not self._token:
            login = {"username": self.username, "password": self.password}
            self._token = _json(self._send("POST", "/auth/token", json=login))["access_token"]
        return self._token

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send as this user. Server errors are retried, as while a component restarts; no status raises."""
        reply = self._send(method, path, headers={"Authorization": f"Bearer {self.token}"}, **options)
        if reply.status_code == httpx.codes.UNAUTHORIZED:
            self._token = ""
            reply = self._send(method, path, headers={"Authorization": f"Bearer {self.token}"}, **options)
        return reply

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        url = self._url + (path if path.startswith("/") else f"/api/v2/{path}")
        for attempt in range(1, _TRIES + 1):
            try:
                reply = self._http.request(method, url, **options)
                if not reply.is_server_error or attempt == _TRIES:
                    break
            except httpx.TransportError as error:
                if attempt == _TRIES:
                    raise StackError(f"Airflow's API server did not answer {method} {url}: {error}") from error
            time.sleep(0.2 * attempt)
        return reply

    def get(self, path: str, **params: Any) -> Any:
        return _json(self.request("GET", path, params=params))

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        return _json(self.request("POST", path, json=body))

    def patch(self, path: str, body: Mapping[str, Any]) -> Any:
        return _json(self.request("PATCH", path, json=body))

    def get_all(self, path: str, key: str, **params: Any) -> list[dict[str, Any]]:
        """Every page of the list under `key`."""
        items: list[dict[str, Any]] = []
        while True:
            page = self.get(path, limit=_PAGE, offset=len(items), **params)[key]
            items += page
            if len(page) < _PAGE:
                return items

    def upsert(self, collection: str, entities: list[dict[str, Any]]) -> None:
        """Create or replace `variables`, `connections` or `pools`."""
        action = {"action": "create", "action_on_existence": "overwrite", "entities": entities}
        if entities and (errors := self.patch(collection, {"actions": [action]})["create"]["errors"]):
            raise StackError(f"Airflow refused some {collection}: {errors}")

    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None, run_id: str | None = None) -> "Run":
        body = {"dag_run_id": run_id or f"run_{uuid4().hex[:8]}", "logical_date": None, "conf": conf or {}}
        reply = self.request("POST", f"dags/{dag_id}/dagRuns", json=body)
        if run_id or reply.status_code != httpx.codes.CONFLICT:  # With a fresh id, the conflict is our own retry.
            _json(reply)
        return Run(self, dag_id, str(body["dag_run_id"]))

    def runs(self, dag_id: str) -> list["Run"]:
        """Oldest first."""
        listed = self.get_all(f"dags/{dag_id}/dagRuns", "dag_runs", order_by="id")
        return [Run(self, dag_id, run["dag_run_id"]) for run in listed]


def _json(reply: httpx.Response) -> Any:
    if reply.is_error:
        request = reply.request
        raise StackError(f"Airflow answered {request.method} {request.url.path} with {reply.status_code}: {reply.text}")
    return reply.json()


@dataclass(frozen=True)
class Run:
    """One DAG run. Each method asks the server anew."""

    client: AirflowClient
    dag_id: str
    run_id: str

    @property
    def path(self) -> str:
        return f"dags/{self.dag_id}/dagRuns/{quote(self.run_id, safe='')}"

    def state(self) -> str:
        return str(self.client.get(self.path)["state"])

    def tasks(self) -> list[dict[str, Any]]:
        return self.client.get_all(f"{self.path}/taskInstances", "task_instances", order_by="id")

    def task(self, task_id: str, map_index: int = -1) -> dict[str, Any]:
        suffix = f"/{map_index}" if map_index >= 0 else ""
        return dict(self.client.get(f"{self.path}/taskInstances/{task_id}{suffix}"))

    def xcom(self, task_id: str, key: str = "return_value", map_index: int = -1) -> Any:
        """The value, or None if the task has pushed none."""
        path = f"{self.path}/taskInstances/{task_id}/xcomEntries/{quote(key, safe='')}"
        reply = self.client.request("GET", path, params={"map_index": map_index, "stringify": False})
        return None if reply.status_code == httpx.codes.NOT_FOUND else _json(reply)["value"]

    def clear(self, task_id: str) -> None:
        body = {"dag_run_id": self.run_id, "task_ids": [task_id], "dry_run": False, "only_failed": False}
        self.client.post(f"dags/{self.dag_id}/clearTaskInstances", body)

    def mark(self, state: str, task_id: str | None = None) -> None:
        """Mark a task, or with no `task_id` the whole run, `failed` or `success`."""
        if task_id:
            self.client.patch(f"{self.path}/taskInstances/{task_id}", {"new_state": state})
        else:
            self.client.patch(self.path, {"state": state})
