"""Reads task states from Airflow's database, as the `airflow` command does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy.exc import SQLAlchemyError

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.submission.orphans import TaskStatus
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime import installation
from airflow_agentrft.runtime.compat import database


def installation_names() -> list[str]:
    with _explaining_errors():
        return installation.names_from(database.variable_keys())


def status_of(task: TaskInstanceId) -> TaskStatus | None:
    with _explaining_errors():
        if (found := database.read_status(task)) is None:
            return None
    state, run_state, xcoms = found
    return TaskStatus(state, run_state, xcoms.get("job_arn"))


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except SQLAlchemyError as error:
        raise InvalidInputError(
            f"Airflow's database cannot be read ({type(error).__name__}), so no task's state is known. Run this where "
            "`airflow dags list` shows your DAGs, or use StopOrphanedJobsOperator."
        ) from error
