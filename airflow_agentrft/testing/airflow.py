"""The `run_dag` fixture: `dag.test()` on a throwaway Airflow home and database."""

import gc
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from airflow_agentrft.local.airflow.database import copy_database
from airflow_agentrft.testing.collector import kept_for_good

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
        with ExitStack() as stack:
            with kept_for_good():
                from airflow_agentrft.runtime.compat.dag_test import configured_database

                stack.enter_context(configured_database())
            yield home / "airflow.db"
    gc.collect()
    gc.freeze()  # Spares pytest and the interpreter several more walks over the heap as they exit.


@pytest.fixture(scope="session")
def _empty_database(_airflow_database: Path) -> Path:
    """A copy of the database from before the first test."""
    copy_database(_airflow_database, empty := _airflow_database.with_name("empty.db"))
    return empty


@pytest.fixture
def run_dag(request: pytest.FixtureRequest, _airflow_database: Path, _empty_database: Path) -> "DagRunner":
    """Run a DAG to its end in this process. Each test starts with an empty database."""
    from airflow_agentrft.testing.dag_runner import DagRunner

    copy_database(_empty_database, _airflow_database)
    runner = DagRunner()
    if "local_sagemaker" in request.fixturenames:
        runner._service = request.getfixturevalue("local_sagemaker")
    return runner
