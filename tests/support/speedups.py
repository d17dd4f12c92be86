"""Removes costs that tests would pay again and again inside botocore and Airflow. Our own code runs unchanged.

Tests that start a real scheduler get none of the patches, so they show that the provider needs none.
"""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from zlib import crc32

import botocore.session
import pytest
from botocore.hooks import EventAliaser

from airflow_agentrft.local.airflow.database import copy_database

CACHE = Path(__file__).parents[2] / "build" / "test-cache"
REAL_SCHEDULER = {"stack", "examples", "chaos", "ui", "train"}

# Airflow, moto and botocore keep millions of objects alive, and by default the collector walks them again and again.
gc.set_threshold(200_000, 20, 100)

_create_loader = cache(botocore.session.create_loader)
_aliaser, _alias = EventAliaser(None), EventAliaser._alias_event_name


def pytest_sessionfinish():
    """Spares pytest and the interpreter their last walks over the whole heap."""
    gc.collect(1)
    gc.freeze()


@pytest.fixture(scope="session")
def airflow_template_database():
    """A migrated database for tests that start a real Airflow. It is kept in build/ for each set of versions."""
    packages = sorted(f"{d.name}=={d.version}" for d in distributions() if (d.name or "").startswith("apache-airflow"))
    template = CACHE / f"airflow-v1-{crc32(' '.join(packages).encode()):08x}.db"
    if template.exists():
        return template
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        command = [sys.executable, "-m", "airflow", "db", "migrate"]
        done = subprocess.run(command, env=env | {"AIRFLOW_HOME": home}, cwd=home, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        copy_database(Path(home, "airflow.db"), Path(home, "whole.db"))
        shutil.move(Path(home, "whole.db"), template)  # Atomic, so processes that race each see a whole file.
    return template


@pytest.fixture(autouse=True)
def _speedups(request):
    with pytest.MonkeyPatch.context() as patch:
        if not any(mark.name in REAL_SCHEDULER for mark in request.node.iter_markers()):
            share_work_between_boto3_sessions(patch)
            if "run_in_memory" in request.fixturenames:
                build_each_validator_once(patch)
        yield


@pytest.fixture
def run_dag(run_dag, unpaced):
    """One task at a time never nears AWS's request rates, so it need not wait between calls."""
    return run_dag


def share_work_between_boto3_sessions(patch):
    """Each session would parse SageMaker's model and work out the same event names: nine tenths of a client's cost."""
    patch.setattr(botocore.session, "create_loader", _create_loader)
    patch.setattr(EventAliaser, "_alias_event_name", lambda _, name: _alias(_aliaser, name))


def build_each_validator_once(patch):
    """The task runner builds the same validator for each template field, and a trainer has about thirty."""
    from airflow.sdk.execution_time import task_runner

    patch.setattr(task_runner, "TypeAdapter", cache(task_runner.TypeAdapter))
