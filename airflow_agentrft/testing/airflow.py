"""The `run_dag` fixture: `dag.test()` on a throwaway Airflow home and database."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from airflow_agentrft.testing.dag_runner import DagRunner


def pytest_configure(config: pytest.Config) -> None:
    """Move Airflow's home before test modules import Airflow, which reads it once."""
    if "airflow" in sys.modules:
        return
    home = tempfile.TemporaryDirectory(prefix="agentrft-airflow-", ignore_cleanup_errors=True)
    patch = pytest.MonkeyPatch()
    patch.setenv("AIRFLOW_HOME", home.name)
    patch.delenv("AIRFLOW_CONFIG", raising=False)
    config.add_cleanup(home.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture(scope="session")
def airflow_template_database(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A migrated SQLite file, kept in pytest's cache between runs."""
    from airflow_agentrft.local.airflow.database import migrated_database

    cache = getattr(request.config, "cache", None)
    return migrated_database(cache.mkdir("agentrft") if cache else tmp_path_factory.mktemp("airflow-template"))


@pytest.fixture(scope="session")
def _airflow_database(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """Point this process's Airflow at a database of its own, whatever it was configured with."""
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    bundle = {
        "name": "dags-folder",
        "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
        "kwargs": {"path": str(home / "dags")},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home / 'airflow.db'}",
            "DATABASE__SQL_ALCHEMY_CONN_ASYNC": f"sqlite+aiosqlite:///{home / 'airflow.db'}",
            "DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps([bundle]),
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL": "0",
            "SECRETS__BACKEND": "",
            "WORKERS__SECRETS_BACKEND": "",
        }.items():
            patch.setenv(f"AIRFLOW__{name}", value)
        from airflow_agentrft.runtime.compat.dag_test import configured_database

        with configured_database():
            yield home / "airflow.db"


@pytest.fixture
def run_dag(request: pytest.FixtureRequest, _airflow_database: Path, airflow_template_database: Path) -> "DagRunner":
    """Run a DAG to its end in this process. Each test starts with an empty database."""
    from airflow_agentrft.local.airflow.database import copy_database
    from airflow_agentrft.testing.dag_runner import DagRunner

    copy_database(airflow_template_database, _airflow_database)
    runner = DagRunner()
    if "local_sagemaker" in request.fixturenames:
        runner._service = request.getfixturevalue("local_sagemaker")
    return runner
