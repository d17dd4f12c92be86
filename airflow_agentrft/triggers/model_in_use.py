"""Starts a DAG when the model in use changes, wherever the change was made."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from airflow.triggers.base import BaseEventTrigger, TriggerEvent

from airflow_agentrft import rendered
from airflow_agentrft.aws.errors import error_message
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Stored
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.registry.packages import latest_approved


@dataclass(frozen=True)
class _Watcher(Stored):
    """The trigger's kwargs."""

    stored_name = "watcher of the model in use"

    model_package_group: str
    poll_interval: float
    aws_conn_id: str | None
    region_name: str | None
    verify: bool | str | None
    botocore_config: dict[str, Any] | None


@dataclass(frozen=True)
class _LastSeen(Stored):
    """Kept in the asset's state store."""

    stored_name = "watcher's last seen model"

    model_in_use: str | None


class ModelInUseTrigger(BaseEventTrigger):
    """For an `AssetWatcher`: fires when a group's model in use changes, whoever changed it.

    The event's payload has `model_package_group`, `model_in_use` and `previous`. The first check fires no event. The
    trigger saves what it last saw in the asset's state store, so it also reports a change made while no triggerer ran.

    `aws_conn_id`, `region_name`, `verify` and `botocore_config` work as on the operators.

    :param model_package_group: The group's name or ARN. It is not templated, since a watcher has no DAG run.
    :param poll_interval: Seconds between checks.
    """

    def __init__(
        self,
        model_package_group: str,
        *,
        poll_interval: float | timedelta = 60,
        aws_conn_id: str | None = "aws_default",
        region_name: str | None = None,
        verify: bool | str | None = None,
        botocore_config: dict[str, Any] | None = None,
        version: int = _Watcher.stored_version,
    ) -> None:
        super().__init__()
        if not isinstance(model_package_group, str) or not model_package_group or "{{" in model_package_group:
            raise InvalidInputError(
                f"model_package_group must be a group's name or ARN, not {model_package_group!r}. "
                "A watcher cannot render a template."
            )
        self.model_package_group = model_package_group
        self.poll_interval = rendered.seconds("poll_interval", poll_interval) or 60.0
        self.aws: dict[str, Any] = {
            "aws_conn_id": aws_conn_id,
            "region_name": region_name,
            "verify": verify,
            "botocore_config": botocore_config,
        }
        given = {"model_package_group": model_package_group, "poll_interval": self.poll_interval, **self.aws}
        self._kwargs = _Watcher.from_json({"version": version, **given})
        self._hook: CustomizationHook | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_agentrft.triggers.model_in_use.ModelInUseTrigger", self._kwargs.to_json()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        known = await self._recall()
        while True:
            try:
                in_use = await asyncio.to_thread(self._look)
            except Exception as error:
                self._hook = None  # The connection may have been corrected by the next look.
                self.log.warning("Could not read %s: %s", self.model_package_group, error_message(error))
            else:
                seen = _LastSeen(in_use)
                if known is not None and seen != known:
                    change = {"model_package_group": self.model_package_group, "previous": known.model_in_use}
                    yield TriggerEvent(change | {"model_in_use": in_use})
                # After the event, so that a restart in between repeats it.
                if seen != known:
                    await self._remember(known := seen)
            await asyncio.sleep(self.poll_interval)

    def _look(self) -> str | None:
        if self._hook is None:
            self._hook = CustomizationHook(**self.aws)
        return latest_approved(self._hook.client("sagemaker"), self.model_package_group)

    @property
    def _key(self) -> str:
        watched = [self.model_package_group, self.aws["aws_conn_id"], self.aws["region_name"]]
        return f"agentrft_in_use_{rendered.digest(watched)[:12]}"

    async def _recall(self) -> _LastSeen | None:
        try:
            stored = None if self.asset_state_store is None else await self.asset_state_store.aget(self._key)
        except ValueError:
            # Airflow runs equal triggers once, and gives one that serves several assets no store of its own.
            self.log.warning("Several assets share this watcher, so a change made while it is not running is missed.")
            self.asset_state_store = stored = None
        return _LastSeen.from_json(stored) if stored else None

    async def _remember(self, seen: _LastSeen) -> None:
        if self.asset_state_store is not None:
            await self.asset_state_store.aset(self._key, seen.to_json())
