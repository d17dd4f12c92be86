"""The trigger behind the deploying operators."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime import task_states
from airflow_agentrft.runtime.compat import task_sdk
from airflow_agentrft.serving.bedrock_nova import NovaRollout
from airflow_agentrft.serving.endpoint import EndpointRollout
from airflow_agentrft.serving.procedure import DeploymentRecord, Wait
from airflow_agentrft.serving.status import STATUS_KEY, DeploymentStatus, failed_state, status_of
from airflow_agentrft.triggers.job import JobTrigger

log = logging.getLogger(__name__)

#: A cleared task goes on with its deployment, and a mark of success says to leave it as it is.
_GIVEN_UP = {"failed", "skipped", "upstream_failed", "removed"}
_ROLLOUTS: dict[str, type[EndpointRollout | NovaRollout]] = {"endpoint": EndpointRollout, "nova": NovaRollout}

#: The event loop holds its tasks only weakly.
_going_back: set[asyncio.Task[None]] = set()


def outline(wait: Wait) -> dict[str, Any]:
    return Job(wait.name, wait.kind, arn="", status="InProgress").outline()


class DeploymentTrigger(JobTrigger):
    """Waits for one resource to come to rest. `carry` also holds the `task` and its `progress`.

    No worker runs a task that is marked failed, so the way back is then taken from here.
    """

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_agentrft.triggers.deployment.DeploymentTrigger", super().serialize()[1]

    async def on_kill(self) -> None:
        # Airflow cancels this after 30 s, and AWS takes minutes.
        work = asyncio.create_task(self._go_back_if_given_up())
        _going_back.add(work)
        work.add_done_callback(_going_back.discard)
        await asyncio.shield(work)

    async def _go_back_if_given_up(self) -> None:
        assert self.carry
        task, record = TaskInstanceId.from_json(self.carry["task"]), DeploymentRecord.from_json(self.carry["progress"])
        # Airflow also cancels a trigger after a failover.
        if await asyncio.to_thread(task_states.read_state, task) not in _GIVEN_UP:
            return
        if record.kind not in _ROLLOUTS or record.release is None:
            log.warning("The task was marked while it waited for %s, which AWS cannot stop.", self.job["name"])
            return
        rollout = await asyncio.to_thread(
            lambda: _ROLLOUTS[record.kind](CustomizationHook.from_settings(self.aws).aws, record, lambda _: None)
        )
        if not record.failure:
            rollout.fail(DeploymentFailedError(f"The task was marked while it deployed to {record.name}."))
        try:
            while isinstance(
                wait := await asyncio.to_thread(retry_transient, rollout.advance, self.outage_limit), Wait
            ):
                await asyncio.to_thread(_show, task, status_of(rollout, self.aws, "going_back", wait.note))
                limits: dict[str, Any] = {"poll_interval": self.poll_interval, "outage_limit": self.outage_limit}
                await anext(JobTrigger(aws=self.aws, job=outline(wait), **limits).run())
        except Exception as error:
            note = str(error) if isinstance(error, DeploymentError) else repr(error)
            note = note if rollout.ended else f"{note}\n{rollout.unfinished}"
            log.warning("%s", note)
            await asyncio.to_thread(_show, task, status_of(rollout, self.aws, failed_state(rollout, error), note))


def _show(task: TaskInstanceId, status: DeploymentStatus) -> None:
    """Unless the task has been cleared since, and a new try writes the status."""
    try:
        if task_states.read_state(task) in _GIVEN_UP:
            task_sdk.push_xcom(task, STATUS_KEY, status.to_json())
    except Exception as error:
        log.warning("Could not update the deployment's panel: %r", error)
