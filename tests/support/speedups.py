"""Removes costs that tests would pay again and again inside botocore and Airflow. Our own code runs unchanged.

Tests that start a real scheduler get none of the patches, so they show that the provider needs none.
"""

import contextvars
import gc
import threading
from functools import cache
from pathlib import Path

import botocore.session
import pytest
from botocore.hooks import EventAliaser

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
    """Kept in build/, so that a run without pytest's cache does not migrate either."""
    from airflow_agentrft.local.airflow.database import migrated_database

    return migrated_database(CACHE)


@pytest.fixture(autouse=True)
def _speedups(request):
    with pytest.MonkeyPatch.context() as patch:
        if not any(mark.name in REAL_SCHEDULER for mark in request.node.iter_markers()):
            share_work_between_boto3_sessions(patch)
            if "run_in_memory" in request.fixturenames:
                build_each_validator_once(patch)
            if "run_dag" in request.fixturenames:
                answer_without_a_thread_pool(patch)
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


def answer_without_a_thread_pool(patch):
    """`dag.test()`'s server answers one request at a time, yet hands each to a pool thread and back many times."""
    from anyio import to_thread

    in_a_thread = to_thread.run_sync

    async def run_sync(function, *arguments, **options):
        if threading.current_thread().name == "InProcessExecutionAPI-loop":
            return contextvars.copy_context().run(function, *arguments)
        return await in_a_thread(function, *arguments, **options)

    patch.setattr(to_thread, "run_sync", run_sync)
