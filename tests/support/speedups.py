"""Removes costs that every test would pay inside third-party code. The provider's own code runs unchanged."""

import contextvars
import gc
import threading
from functools import cache, lru_cache
from pathlib import Path

import pytest
from botocore.hooks import EventAliaser

CACHE = Path(__file__).parents[2] / "build" / "test-cache"

# Airflow, moto and botocore keep millions of objects alive, and by default the collector walks them again and again.
gc.set_threshold(200_000, 20, 100)

# Each boto3 session works out the same table of event names, which costs more than a test's calls do.
_aliaser, _alias = EventAliaser(None), EventAliaser._alias_event_name
EventAliaser._alias_event_name = lambda _, name: _alias(_aliaser, name)


def pytest_sessionfinish():
    """Spares pytest and the interpreter their last walks over the whole heap."""
    gc.collect(1)
    gc.freeze()


@pytest.fixture
def run_dag(run_dag, unpaced):
    """One task at a time never nears AWS's request rates, so it need not wait between calls."""
    return run_dag


@pytest.fixture(scope="session")
def airflow_template_database():
    """Kept in build/, so that a run without pytest's cache does not migrate either."""
    from airflow_agentrft.local.airflow.database import migrated_database

    return migrated_database(CACHE)


@pytest.fixture(scope="session")
def _airflow_database(_airflow_database):
    """Also trims the task runner and the in-process API server that `dag.test()` uses."""
    from airflow.sdk.execution_time import task_runner

    with pytest.MonkeyPatch.context() as patch:
        # The runner builds the same validator for each template field, and a trainer has about thirty.
        patch.setattr(task_runner, "TypeAdapter", cache(task_runner.TypeAdapter))
        serve_one_version(patch)
        analyse_dependencies_once(patch)
        answer_without_a_thread_pool(patch)
        yield _airflow_database


def serve_one_version(patch):
    """The server builds its routes once for each API version, and the task runner speaks only the newest."""
    from airflow.api_fastapi.execution_api import routes, versions
    from cadwyn import HeadVersion, Version, VersionBundle
    from cadwyn.route_generation import _DELETED_ROUTE_TAG

    every = versions.bundle
    newest = VersionBundle(HeadVersion(), Version(every.versions[0].value), api_version_var=every.api_version_var)
    patch.setattr(versions, "bundle", newest)
    for router in (routes.execution_api_router, routes.dag_runs.router):
        current = [route for route in router.routes if _DELETED_ROUTE_TAG not in getattr(route, "tags", ())]
        patch.setattr(router, "routes", current)


def analyse_dependencies_once(patch):
    """The server overrides dependencies, and then FastAPI reads each one's signature again in every request."""
    from fastapi.dependencies import utils

    analyse = utils.get_dependant

    @lru_cache(1024)
    def analysed(own, parent, **arguments):
        return analyse(own_oauth_scopes=list(own), parent_oauth_scopes=list(parent), **arguments)

    def get_dependant(*, own_oauth_scopes=None, parent_oauth_scopes=None, **arguments):
        return analysed(tuple(own_oauth_scopes or ()), tuple(parent_oauth_scopes or ()), **arguments)

    patch.setattr(utils, "get_dependant", get_dependant)


def answer_without_a_thread_pool(patch):
    """The server answers one request at a time, yet hands each to a pool thread and back several times."""
    from anyio import to_thread

    in_a_thread = to_thread.run_sync

    async def run_sync(function, *arguments, **options):
        if threading.current_thread().name == "InProcessExecutionAPI-loop":
            return contextvars.copy_context().run(function, *arguments)
        return await in_a_thread(function, *arguments, **options)

    patch.setattr(to_thread, "run_sync", run_sync)
