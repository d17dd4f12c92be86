"""A real MLflow server in a subprocess. Each of SageMaker's MLflow resources is one of its workspaces."""

import base64
import json
import math
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlencode

import urllib3

from airflow_agentrft.errors import MissingExtraError
from airflow_agentrft.local.service.errors import LocalServiceError
from airflow_agentrft.local.service.http.wire import Json, Request, Response

if TYPE_CHECKING:
    from airflow_agentrft.local.airflow.processes import ProcessGroup

APP = "mlflow-app/app-LOCAL0000001"
OTHER_APP = "mlflow-app/app-LOCAL0000002"
TRACKING_SERVER = "mlflow-tracking-server/local"
WORKSPACES = {APP: "default", OTHER_APP: "other-app", TRACKING_SERVER: "tracking-server"}

_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


@dataclass(frozen=True, slots=True)
class Run:
    """`stored` is false for a run that only has ids, because MLflow was off when its job began."""

    workspace: str
    experiment_name: str
    name: str
    experiment_id: str
    id: str
    stored: bool


class MlflowServer:
    """While `enabled` is false, jobs log nothing and the signed endpoint answers 503, even if the process is up."""

    def __init__(self) -> None:
        self.url = ""
        self.enabled = False
        self._processes: ProcessGroup | None = None
        self._http = urllib3.PoolManager(maxsize=16, timeout=120, retries=urllib3.Retry(1, allowed_methods=None))
        self._used: set[str] = set()
        self._creating = threading.Lock()
        self._traces: dict[str, list[str]] = {}

    def start(self) -> None:
        """Start the server if it is not up, and wait until it answers."""
        self.launch()
        assert self._processes
        try:
            self._processes.wait_for(self._answers, "the MLflow server", every=0.1)
        except BaseException:
            self.stop()
            raise
        existing = {found["name"] for found in self._call("default", "GET", "workspaces", version=3)["workspaces"]}
        for name in set(WORKSPACES.values()) - existing:
            self._call("default", "POST", "workspaces", {"name": name}, version=3)
        self.enabled = True

    def launch(self) -> None:
        """Begin to start the server, without waiting."""
        if self._processes:
            return
        if find_spec("mlflow") is None:
            raise MissingExtraError.of("local", "The local MLflow server")
        from airflow_agentrft.local.airflow.processes import ProcessGroup, free_port

        self._processes = ProcessGroup("agentrft-mlflow-")
        folder, port = self._processes.directory, free_port()
        command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
        command += [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "AWS_"))}
        environment = inherited | _SETTINGS | {"TMPDIR": str(folder)}
        self._processes.start("mlflow", [*command, "--enable-workspaces"], environment)
        self.url = f"http://127.0.0.1:{port}"

    def stop(self) -> None:
        self.enabled, self.url = False, ""
        if self._processes:
            self._processes.close()
        self._processes = None
        self._used.clear()
        self._http.clear()

    def reset(self) -> None:
        """Delete every experiment. Each is renamed first, because MLflow keeps a deleted one's name taken."""
        self._traces.clear()
        while self._used:
            workspace = self._used.pop()
            listed = self._call(workspace, "POST", "experiments/search", {"max_results": 1000})
            for found in listed.get("experiments", []):
                if found["name"] != "Default":
                    which = {"experiment_id": found["experiment_id"]}
                    self._call(workspace, "POST", "experiments/update", which | {"new_name": uuid.uuid4().hex})
                    self._call(workspace, "POST", "experiments/delete", which)

    def forward(self, workspace: str, request: Request, path: str) -> Response:
        self._used.add(workspace)
        headers = {
            "Content-Type": request.headers.get("content-type", "application/json"),
            "X-MLFLOW-WORKSPACE": workspace,
        }
        reply = self._http.request(
            request.method, f"{self.url}{path}?{request.query}", body=request.body, headers=headers
        )
        body = reply.data
        if reply.status == 200 and path.endswith("/3.0/mlflow/traces/search"):
            body = self._page_of_traces(json.loads(request.body)) or body
        return Response(reply.status, body, {"Content-Type": reply.headers.get("Content-Type", "text/plain")})

    def add_traces(self, run: Run, folders: list[str]) -> None:
        """A search for the run's traces finds these S3 folders. MLflow would take a request to store each one."""
        self._traces[run.id] = folders

    def _page_of_traces(self, search: Json) -> bytes | None:
        """For a search that MLflow has accepted. Its page tokens are the offset as JSON, in base64."""
        run = re.fullmatch(r"attribute\.run_id = '(\w+)'", search.get("filter", ""))
        if not run or (folders := self._traces.get(run[1])) is None:
            return None
        start = json.loads(base64.b64decode(search["page_token"]))["offset"] if search.get("page_token") else 0
        end = start + search.get("max_results", 100)
        traces = [
            {"trace_id": each.split("/")[-2], "tags": {"mlflow.artifactLocation": each}} for each in folders[start:end]
        ]
        token = base64.b64encode(json.dumps({"offset": end}).encode()).decode()
        return json.dumps({"traces": traces} | ({"next_page_token": token} if end < len(folders) else {})).encode()

    def open_run(self, workspace: str, experiment: str, name: str, tags: Mapping[str, str]) -> Run:
        if not self.enabled:
            return Run(workspace, experiment, name, "1", uuid.uuid4().hex, stored=False)
        self._used.add(workspace)
        with self._creating:
            found = self._call(
                workspace, "GET", f"experiments/get-by-name?{urlencode({'experiment_name': experiment})}"
            )
            known = found.get("experiment") or self._call(workspace, "POST", "experiments/create", {"name": experiment})
        run = {"experiment_id": known["experiment_id"], "run_name": name, "start_time": _now()}
        created = self._call(workspace, "POST", "runs/create", run | {"tags": _pairs(tags)})
        return Run(workspace, experiment, name, known["experiment_id"], created["run"]["info"]["run_id"], stored=True)

    def join_run(self, workspace: str, run_id: str, tags: Mapping[str, str]) -> Run | None:
        """A run that someone else created, if it exists."""
        found = self._call(workspace, "GET", f"runs/get?{urlencode({'run_id': run_id})}") if self.enabled else {}
        if not found:
            return None
        self._call(workspace, "POST", "runs/log-batch", {"run_id": run_id, "tags": _pairs(tags)})
        info = found["run"]["info"]
        return Run(workspace, "", info.get("run_name", ""), info["experiment_id"], run_id, stored=True)

    def log(self, run: Run, metrics: Mapping[str, float], step: int) -> None:
        if run.stored and self.enabled and metrics:
            points = [
                {
                    "key": key,
                    "value": value if math.isfinite(value) else json.dumps(value),
                    "step": step,
                    "timestamp": _now(),
                }
                for key, value in metrics.items()
            ]
            self._call(run.workspace, "POST", "runs/log-batch", {"run_id": run.id, "metrics": points})

    def close_run(self, run: Run, job_status: str) -> None:
        if run.stored and self.enabled:
            status = {"Completed": "FINISHED", "Stopped": "KILLED"}.get(job_status, "FAILED")
            self._call(run.workspace, "POST", "runs/update", {"run_id": run.id, "status": status, "end_time": _now()})

    def _answers(self) -> bool:
        try:
            return self._http.request("GET", f"{self.url}/health", retries=False, timeout=5).status == 200
        except urllib3.exceptions.HTTPError:
            return False

    def _call(self, workspace: str, method: str, route: str, body: Json | None = None, version: int = 2) -> Json:
        url = f"{self.url}/api/{version}.0/mlflow/{route}"
        reply = self._http.request(method, url, json=body, headers={"X-MLFLOW-WORKSPACE": workspace})
        if reply.status == 404 and method == "GET":
            return {}
        if reply.status >= 300:
            raise LocalServiceError(f"MLflow answered {route} with {reply.status}: {reply.data[:500]!r}")
        return dict(reply.json())


def _now() -> int:
    return int(time.time() * 1000)


def _pairs(mapping: Mapping[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in mapping.items()]
