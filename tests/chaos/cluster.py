"""An Airflow stack on PostgreSQL, which can have several triggerers, Celery workers, and an older release."""

import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_agentrft.local.airflow.stack import AirflowStack
from tests.chaos import servers


@dataclass(eq=False, kw_only=True)
class Cluster(AirflowStack):
    """Its further components are `triggerer-2`... and, with Celery, `worker-1`..."""

    #: For each component's name, variables that only it has.
    component_env: Mapping = field(default_factory=dict, repr=False)
    triggerers: int = 1
    #: Each runs with a home and a copy of the DAGs of its own.
    celery_workers: int = 0
    #: The interpreter whose Airflow runs.
    python: str = sys.executable

    @property
    def _workers(self):
        return [f"worker-{n + 1}" for n in range(self.celery_workers)]

    def components(self):
        return [*super().components(), *(f"triggerer-{n + 1}" for n in range(1, self.triggerers)), *self._workers]

    def is_healthy(self):
        return super().is_healthy() and all(" ready." in self.processes.log(name) for name in self._workers)

    def _start_servers(self, undo):
        settings = {"database.sql_alchemy_conn": undo.enter_context(servers.postgres())}
        if self.celery_workers:
            settings["core.executor"] = "CeleryExecutor"
            settings["celery.broker_url"] = settings["celery.result_backend"] = undo.enter_context(servers.redis())
            settings["celery.sync_parallelism"] = 1
            settings["celery.operation_timeout"] = 60
            settings["celery.worker_concurrency"] = max(1, self.parallelism // self.celery_workers)
        return settings

    def _command(self, name):
        worker = ["celery", "worker", "--skip-serve-logs", "--without-mingle", "--without-gossip", "-H", name]
        arguments = ["-m", "airflow", *worker] if name in self._workers else super()._command(name)[1:]
        return [self.python, *arguments]

    def _own_environment(self, name):
        env = dict(self.component_env.get(name, {}))
        if name in self._workers:
            home = self.processes.directory / name
            dags = shutil.copytree(self.dags, home / "dags", dirs_exist_ok=True)
            env |= {"AIRFLOW_HOME": str(home), "TMPDIR": str(home), "AIRFLOW__CORE__DAGS_FOLDER": str(dags)}
        return env
