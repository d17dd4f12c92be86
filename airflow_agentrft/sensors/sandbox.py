"""Waits for a training sandbox."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowSensorTimeout

from airflow_agentrft.hooks.sandbox import SandboxHook
from airflow_agentrft.runtime.provider_operator import ProviderOperator


class SandboxSensor(ProviderOperator, BaseSensorOperator):
    """Wait until the sandbox's `/healthz` answers with HTTP 200.

    :param sandbox_conn_id: The sandbox's HTTP connection.
    :param deferrable: Wait in the triggerer. If the sandbox is healthy already, the task does not defer.
    :param poke_interval: Seconds between checks.
    :param timeout: Fail after this many seconds.
    """

    template_fields: Sequence[str] = ("sandbox_conn_id",)

    def __init__(
        self,
        *,
        sandbox_conn_id: str = "sandbox_default",
        deferrable: bool = True,
        poke_interval: float | timedelta = 5,
        timeout: float | timedelta = 600,
        **kwargs: Any,
    ) -> None:
        super().__init__(poke_interval=poke_interval, timeout=timeout, **kwargs)
        self.sandbox_conn_id = sandbox_conn_id
        self.deferrable = deferrable

    def poke(self, context: Context) -> bool:
        with SandboxHook(self.sandbox_conn_id).get_conn() as client:
            problem = client.health_problem()
        self.log.info("The sandbox at %s is %s", client.url, f"not ready: {problem}" if problem else "healthy.")
        return problem is None

    def execute(self, context: Context) -> None:
        if not self.deferrable:
            super().execute(context)
        elif not self.poke(context):
            from airflow_agentrft.triggers.sandbox import SandboxTrigger

            # Airflow does not apply execution_timeout to a deferred task.
            seconds = min(self.timeout, (self.execution_timeout or timedelta.max).total_seconds())
            trigger = SandboxTrigger(self.sandbox_conn_id, self.poke_interval, time.time() + seconds)
            self.defer(trigger=trigger, method_name="execute_complete")

    def execute_complete(self, context: Context, event: dict[str, Any]) -> None:
        if event["problem"]:
            raise AirflowSensorTimeout(
                f"The sandbox of connection {self.sandbox_conn_id!r} did not become healthy in time: {event['problem']}"
            )
        self.log.info("The sandbox is healthy.")
