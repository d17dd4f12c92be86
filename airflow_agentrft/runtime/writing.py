"""Who is writing, in the terms that the registry and a job's provenance keep."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.sdk import NEVER_EXPIRE

from airflow_agentrft.registry.writer import STATE_KEY, Writer
from airflow_agentrft.runtime.task_xcoms import TaskXComs

if TYPE_CHECKING:
    from airflow.sdk import Context


def dag_version(context: Context) -> str | None:
    """The bundle's version, such as a Git commit. For a plain folder, the id of the DAG version in Airflow."""
    ti = context["ti"]
    version = getattr(getattr(ti, "bundle_instance", None), "version", None) or getattr(ti, "dag_version_id", None)
    return str(version) if version else None


def writer_of(context: Context) -> Writer:
    ti, store = context["ti"], context["task_state_store"]
    return Writer(
        **TaskXComs.of(ti).to_json(),
        first_try=ti.try_number <= 1,
        load=lambda: store.get(STATE_KEY),
        # A run can be cleared long after the store's default retention has passed.
        save=lambda state: store.set(STATE_KEY, state, retention=NEVER_EXPIRE),
        dag_version=dag_version(context),
    )
