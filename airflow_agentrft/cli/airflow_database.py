"""Reads task states from Airflow's database, as the `airflow` command does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from airflow.models import TaskInstance, Variable
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.owner import Owner
from airflow_agentrft.jobs.submission.orphans import TaskStatus
from airflow_agentrft.runtime import installation


def installation_names() -> list[str]:
    with _session() as session:
        return installation.names_from(session.scalars(select(Variable.key)))


def status_of(owner: Owner) -> TaskStatus | None:
    ids = {"dag_id": owner.dag_id, "run_id": owner.run_id, "task_id": owner.task_id, "map_index": owner.map_index}
    with _session() as session:
        if (task := session.scalar(select(TaskInstance).filter_by(**ids))) is None:
            return None
        job_arn = session.scalar(select(XComModel.value).filter_by(key="job_arn", **ids))
        return TaskStatus(task.state, task.dag_run.state, job_arn)


@contextmanager
def _session() -> Iterator[Session]:
    try:
        with create_session() as session:
            yield session
    except SQLAlchemyError as error:
        raise InvalidInputError(
            f"Airflow's database cannot be read ({type(error).__name__}), so no task's state is known. Run this where "
            "`airflow dags list` shows your DAGs, or use StopOrphanedJobsOperator."
        ) from error
