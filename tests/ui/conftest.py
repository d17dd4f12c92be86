"""Airflow's real API app in this process, on `run_dag`'s database, with the plugin found as it is in production."""

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import pytest

from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import HAS_LOOPS, task_sdk
from tests.ui.reading import text_of, until


@pytest.fixture(scope="session")
def api_app(_airflow_database):
    from airflow.api_fastapi.app import create_app

    return create_app("core")


@pytest.fixture
def client(api_app, run_dag, monkeypatch):
    """`client(role)` is logged in by cookie, as a browser is. `client(None)` is anonymous."""
    from airflow.api_fastapi.app import get_auth_manager
    from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
    from fastapi.testclient import TestClient

    from airflow_agentrft.ui import readings

    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "server")
    monkeypatch.setattr(readings, "PATIENCE_SECONDS", 60)
    readings.forget()

    def login(role="admin", name="alice"):
        token = role and get_auth_manager().generate_jwt(SimpleAuthManagerUser(username=name, role=role))
        return TestClient(api_app, cookies={"_token": token} if token else None, follow_redirects=False)

    return login


@pytest.fixture
def arguments(local_sagemaker):
    """`arguments(technique)` is what its operator needs on the local service."""
    service = local_sagemaker

    def of(technique, **changes):
        agent = {"agent_env": service.agent_arn, "checkpoint_package_group": service.checkpoint_group}
        return {
            "model": service.model,
            "training_dataset": service.datasets[technique],
            "role": service.role_arn,
            "s3_output_path": service.output_path,
            "model_package_group": service.group,
            "poll_interval": 0.05,
            **(agent if technique == "AgentRFT" else {}),
            **changes,
        }

    return of


@dataclass
class Task:
    """A task instance in the database."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1
    job: Any = None
    iteration: int = 0

    @property
    def id(self):
        return TaskInstanceId(self.dag_id, self.run_id, self.task_id, self.map_index, self.iteration)

    def url(self, route="task"):
        from airflow_agentrft.links.panel import task_path

        return "/" + task_path(route, self.id)

    def text(self, client, route="task"):
        """What the task's tab says, or with `route="run"` its run's."""
        return text_of(client.get(self.url(route)).raise_for_status())

    def stop(self, client, job_arn=None, headers=(("X-Requested-With", "test"),)):
        return client.post(self.url("stop"), json={"job_arn": job_arn or self.job.arn}, headers=dict(headers))

    def stop_once_deferred(self, client):
        """For a thread beside `run_dag`. The job is held, so the task stays deferred until the stop."""
        try:
            until(lambda: self.state() == "deferred")
            self.job.step(3)
            reply = self.stop(client)
            assert reply.status_code == 204, reply.text
        except BaseException:
            self.job.fail("The test could not stop the job.")
            raise

    @contextmanager
    def row(self):
        from airflow.utils.session import create_session

        from airflow_agentrft.runtime.compat.database import find_task_instance

        with create_session() as session:
            yield find_task_instance(self.id, session), session

    def state(self):
        with self.row() as (ti, _):
            return ti.state

    def set_state(self, state, **columns):
        with self.row() as (ti, _):
            for name, value in {"state": state, **columns}.items():
                setattr(ti, name, value)

    def clear(self):
        from airflow.models.taskinstance import clear_task_instances

        with self.row() as (ti, session):
            clear_task_instances([ti], session=session)

    def xcom(self, key="agentrft_status"):
        from airflow_agentrft.runtime.compat.database import stored_xcoms

        with self.row() as (ti, session):
            return stored_xcoms(ti, session).get(key)

    def set_xcom(self, value, key="agentrft_status"):
        from airflow.models.xcom import XComModel

        with self.row() as (ti, session):
            if HAS_LOOPS:
                XComModel.set_for_attempt(
                    task_instance_id=ti.id, key=key, value=value, serialize=False, session=session
                )
            else:
                XComModel.set(key, value, serialize=False, session=session, **self.id.to_json())

    @contextmanager
    def as_its_trigger(self):
        from airflow import models, sdk

        from airflow_agentrft.runtime.task_xcoms import TaskXComs

        with (
            patch.object(task_sdk, "push_xcom", lambda _, key, value: self.set_xcom(value, key)),
            patch.object(sdk.Variable, "set", models.Variable.set),
        ):
            yield TaskXComs(self.id)

    def beat(self, *, silence=0, next_in=15, lost_contact=False):
        with self.as_its_trigger() as xcoms:
            xcoms.beat(self.job, silence=silence, next_in=next_in, lost_contact=lost_contact)


@pytest.fixture
def task_at():
    return Task


@pytest.fixture
def waiting_task(run_dag, local_sagemaker, arguments):
    """A task whose job is running. `dag.test()` cannot pause, so the task submits, ends, and is set to deferred."""
    from airflow.sdk import DAG

    from airflow_agentrft import AgentRFTOperator, SFTOperator
    from airflow_agentrft.testing import Outcome

    def start(technique="AgentRFT", dag_id="panel", connections=None, **changes):
        local_sagemaker.script(Outcome(hold=True, steps=10))
        with DAG(dag_id) as dag:
            operator = AgentRFTOperator if technique == "AgentRFT" else SFTOperator
            operator(task_id="train", **arguments(technique, wait_for_completion=False, **changes))
        run = run_dag(dag, connections=connections).check()
        task = Task(dag_id, run.run_id, "train", job=local_sagemaker.job(run["train"].xcom["job_arn"]))
        task.set_state("deferred")
        return task

    return start
