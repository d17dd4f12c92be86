"""Real Airflow components, as separate processes on loopback, in a home that is removed afterwards."""

import json
import secrets
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Self

import httpx

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.task_instance import ENDED_STATES
from airflow_agentrft.local.airflow.client import AirflowClient, Run
from airflow_agentrft.local.airflow.database import copy_database
from airflow_agentrft.local.airflow.processes import HOST, ProcessGroup, StackError, free_port
from airflow_agentrft.local.airflow.settings import airflow_settings, as_environment, isolated_environment

#: Seconds to wait for SQLite's one write lock. The default is 5, and a scheduler that waits in vain exits.
_LOCK_WAIT = 300


@dataclass(eq=False)
class AirflowStack:
    """Use it in a `with` block, which begins once every component is healthy.

    The components are `api-server`, `scheduler`, `dag-processor` and `triggerer-1`, on SQLite.

    :param dags: a folder of DAG files, or one file.
    :param env: added to every component's environment.
    :param settings: Airflow options, as `section.key`.
    :param connections: for each connection id, the fields of Airflow's JSON form.
    :param template_database: a migrated SQLite file to start from, which saves the migration.
    """

    dags: Path
    _: KW_ONLY
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    settings: Mapping[str, object] = field(default_factory=dict)
    variables: Mapping[str, Any] = field(default_factory=dict, repr=False)
    connections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)
    template_database: Path | None = None
    parallelism: int = 4

    def __enter__(self) -> Self:
        if not self.dags.exists():
            raise InvalidInputError(f"There are no DAGs at {self.dags}.")
        with ExitStack() as undo:
            self._launch(undo)
            self.processes.wait_for(self.is_healthy, "Airflow to start")
            self.configure(self.variables, self.connections)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _launch(self, undo: ExitStack) -> None:
        port = free_port()
        settings = airflow_settings(port, self.parallelism) | self._start_servers(undo)
        self.processes = undo.enter_context(ProcessGroup("agentrft-airflow-"))
        self.url = f"http://{HOST}:{port}"
        self.home = self.processes.directory / "home"
        self.home.mkdir()
        self._settings = {"core.dags_folder": self.dags.resolve(), **settings, **self.settings}

        passwords = {user: secrets.token_urlsafe(12) for user in ("admin", "viewer")}
        (self.home / "simple_auth_manager_passwords.json.generated").write_text(json.dumps(passwords))
        self.admin, self.viewer = (AirflowClient(self.url, *login) for login in passwords.items())
        undo.callback(self.admin.close)
        undo.callback(self.viewer.close)

        if self.template_database:
            copy_database(self.template_database, self.home / "airflow.db")
        else:
            self.migrate()
        for name in self.components():
            self.start(name)

    def _start_servers(self, undo: ExitStack) -> dict[str, object]:
        """For a subclass with a database server or a broker. Returns the settings that point Airflow at them."""
        return {}

    def components(self) -> list[str]:
        return ["api-server", "dag-processor", "scheduler", "triggerer-1"]

    def migrate(self) -> None:
        self.start("migration")
        self.processes.finish("migration")

    def environment(self) -> dict[str, str]:
        """What an `airflow` command needs in order to work on this stack."""
        places = {"AIRFLOW_HOME": str(self.home), "TMPDIR": str(self.processes.directory)}
        return isolated_environment() | places | as_environment(self._settings) | dict(self.env)

    def start(self, name: str) -> None:
        """Start a component, or start it again after `processes.stop(name)`."""
        self.processes.start(name, self._command(name), self.environment() | self._own_environment(name))

    def _command(self, name: str) -> list[str]:
        program = "triggerer" if name.startswith("triggerer-") else name
        arguments = ["db", "migrate"] if name == "migration" else [program]
        options = ["--skip-serve-logs"] if program in ("scheduler", "triggerer") else []
        return [sys.executable, "-m", "airflow", *arguments, *options]

    def _own_environment(self, name: str) -> dict[str, str]:
        own: dict[str, object] = {"database.sql_alchemy_conn": f"sqlite:///{self.home}/airflow.db?timeout={_LOCK_WAIT}"}
        if name == "api-server":
            own["core.plugins_folder"] = Path(__file__).with_name("plugins")
        return as_environment(own)

    def is_healthy(self) -> bool:
        try:
            health = httpx.get(f"{self.url}/api/v2/monitor/health", trust_env=False).raise_for_status().json()
        except httpx.HTTPError:
            return False
        parts = ("metadatabase", "scheduler", "dag_processor", "triggerer")
        return all(health[part]["status"] == "healthy" for part in parts)

    def configure(
        self, variables: Mapping[str, Any] | None = None, connections: Mapping[str, Mapping[str, Any]] | None = None
    ) -> None:
        """Create or replace Variables and connections."""
        pairs = (variables or {}).items()
        self.admin.upsert("variables", [{"key": key, "value": _text(value)} for key, value in pairs])
        self.admin.upsert(
            "connections",
            [
                {**fields, "connection_id": conn_id, "extra": _text(fields.get("extra", {}))}
                for conn_id, fields in (connections or {}).items()
            ],
        )

    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None, run_id: str | None = None) -> Run:
        """Wait until a DAG is parsed, then start a run."""
        self.unpause(dag_id)
        return self.admin.trigger(dag_id, conf, run_id)

    def unpause(self, dag_id: str) -> None:
        """Wait until a DAG is parsed, then let it be scheduled."""

        def parsed() -> bool:
            if self.admin.request("GET", f"dags/{dag_id}").is_success:
                return True
            for error in self.admin.get_all("importErrors", "import_errors"):
                if self.dags.is_file() or Path(error["filename"]).stem == dag_id:
                    raise StackError(f"{error['filename']} does not import:\n{error['stack_trace']}")
            return False

        self.processes.wait_for(parsed, f"Airflow to find the DAG {dag_id} in {self.dags}", timeout=180)
        self.admin.patch(f"dags/{dag_id}", {"is_paused": False})

    def wait(self, run: Run, timeout: float = 300) -> str:
        """Wait for a run to end, and return its state."""
        return self.processes.wait_for(
            lambda: {run.state()} & ENDED_STATES, f"{run.run_id} to end", timeout, every=1
        ).pop()

    def task_log(self, run: Run, task_id: str, map_index: int = -1, iteration: int = 0) -> str:
        """What every try of a task, and its triggers, logged. Read from disk, since no log server runs."""
        folder = f"*/logs/dag_id={run.dag_id}/run_id={run.run_id}/task_id={task_id}"
        folder += f"/map_index={map_index}" if map_index >= 0 else ""
        # An iteration that a rerun of its loop replaced logs to `pass=2`, and its replacement to `pass=2.2`.
        folders = [f"{folder}/pass={iteration}{rerun}/**" for rerun in ("", ".*")] if iteration else [folder]
        files = [file for each in folders for file in self.processes.directory.glob(f"{each}/attempt=*")]
        records = [_record(line) for file in files for line in file.read_text(errors="replace").splitlines()]
        return "\n".join(text for _, text in sorted(records, key=lambda record: record[0]))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _record(line: str) -> tuple[str, str]:
    try:
        record = json.loads(line)
    except ValueError:
        return "", line
    errors = [f"{error.get('exc_type')}: {error.get('exc_value')}" for error in record.get("error_detail", [])]
    return record.get("timestamp", ""), "\n".join([str(record.get("event")), *errors])
