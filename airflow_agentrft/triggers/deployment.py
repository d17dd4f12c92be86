"""The trigger behind the deploying operators."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from airflow.sdk import Variable
from airflow.sdk.exceptions import AirflowRuntimeError

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError
from airflow_agentrft.formats import Json
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs import variables
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.events import TryState, Wait
from airflow_agentrft.jobs.task_instance import ENDED_STATES, TaskInstanceId
from airflow_agentrft.runtime import task_states
from airflow_agentrft.runtime.compat.task_sdk import push_xcom
from airflow_agentrft.serving.bedrock_import import Import
from airflow_agentrft.serving.bedrock_nova import NovaRollout
from airflow_agentrft.serving.endpoint_deployment import rollout_of
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord, Procedure
from airflow_agentrft.serving.rollout import Rollout
from airflow_agentrft.serving.status import STATUS_KEY, STATUS_VARIABLES, DeploymentStatus, failed_state, status_of
from airflow_agentrft.triggers.job import JobTrigger, outlast_cancellation

log = logging.getLogger(__name__)

#: A cleared task goes on with its deployment, and a mark of success says to leave what serves as it is.
_GIVEN_UP = ENDED_STATES - {"success"}
_PROCEDURES: dict[str, Callable[..., Procedure[Any]]] = {"endpoint": rollout_of, "nova": NovaRollout, "import": Import}


@dataclass(kw_only=True)
class DeploymentTry(TryState):
    """Also holds what the trigger needs in order to go back without a worker."""

    #: From `TaskInstanceId.to_json()`.
    task: Json
    #: From `DeploymentRecord.to_json()`.
    progress: Json


@dataclass(frozen=True, kw_only=True)
class DeploymentWait(Wait):
    carry: DeploymentTry


def outline(wait: Busy) -> dict[str, Any]:
    return Job(wait.name, wait.kind, arn="", status="InProgress").outline()


class DeploymentTrigger(JobTrigger):
    """Waits for one resource to come to rest.

    No worker runs a task that is marked failed, so the way back is then taken from here.
    """

    wait_type = DeploymentWait
    wait: DeploymentWait

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_agentrft.triggers.deployment.DeploymentTrigger", super().serialize()[1]

    async def on_kill(self) -> None:
        await outlast_cancellation(self._go_back_if_given_up())

    async def _go_back_if_given_up(self) -> None:
        task = TaskInstanceId.from_json(self.wait.carry.task)
        record = DeploymentRecord.from_json(self.wait.carry.progress)
        # Airflow also cancels a trigger after a failover.
        if (state := await asyncio.to_thread(task_states.read_state, task)) not in ENDED_STATES:
            return
        if record.release is None:
            log.warning("The task was marked while it waited for %s, which AWS cannot stop.", self.wait.job["name"])
            return
        rollout = await asyncio.to_thread(
            lambda: _PROCEDURES[record.kind](CustomizationHook.from_settings(self.wait.aws).aws, record, lambda _: None)
        )
        if state not in _GIVEN_UP:
            if isinstance(rollout, Rollout):
                await self._end_trial(rollout)
            return
        if not record.failure:
            rollout.fail(DeploymentFailedError(f"The task was marked while it deployed to {record.name}."))
        try:
            while isinstance(
                wait := await asyncio.to_thread(retry_transient, rollout.advance, self.wait.outage_limit), Busy
            ):
                await asyncio.to_thread(_show, task, status_of(rollout, self.wait.aws, "going_back", wait.note))
                await self._wait_for(wait)
        except Exception as error:
            note = str(error) if isinstance(error, DeploymentError) else repr(error)
            note = note if rollout.ended else f"{note}\n{rollout.unfinished}"
            log.warning("%s", note)
            await asyncio.to_thread(_show, task, status_of(rollout, self.wait.aws, failed_state(rollout, error), note))

    async def _end_trial(self, rollout: Rollout[Any]) -> None:
        def step() -> Busy | None:
            return retry_transient(lambda: rollout.end_trial(rollout.look()), self.wait.outage_limit)

        try:
            while wait := await asyncio.to_thread(step):
                await self._wait_for(wait)
        except Exception as error:
            log.warning("Could not delete the trial (%r). %s", error, rollout.unfinished)

    async def _wait_for(self, wait: Busy) -> None:
        limits: dict[str, Any] = {"poll_interval": self.wait.poll_interval, "outage_limit": self.wait.outage_limit}
        await anext(JobTrigger(aws=self.wait.aws, job=outline(wait), **limits).run())


def _show(task: TaskInstanceId, status: DeploymentStatus) -> None:
    """Unless the task has been cleared since, and a new try writes the status."""
    try:
        if task_states.read_state(task) in _GIVEN_UP:
            _store(task, status)
    except Exception as error:
        log.warning("Could not update the deployment's panel: %r", error)


def _store(task: TaskInstanceId, status: DeploymentStatus) -> None:
    try:
        push_xcom(task, STATUS_KEY, status.to_json())
    except AirflowRuntimeError:
        key = variables.key_without_date(STATUS_VARIABLES, task, status.name) + variables.today()
        Variable.set(key, json.dumps(status.to_json()), f"Tells the panel what became of the deployment of {task}.")
        variables.delete_expired(Variable, STATUS_VARIABLES)
