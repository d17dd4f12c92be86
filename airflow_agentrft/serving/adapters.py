"""Moves one named adapter to a release. The endpoint and its base component are shared with the other adapters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from airflow_agentrft.errors import DeploymentFailedError
from airflow_agentrft.formats import Json
from airflow_agentrft.serving import ledger, names
from airflow_agentrft.serving.endpoint import EndpointRollout
from airflow_agentrft.serving.endpoint_changes import EndpointChanges
from airflow_agentrft.serving.endpoint_state import ADAPTER_TAG, SHARED_BASE_TAG, LiveEndpoint, look_at_adapter
from airflow_agentrft.serving.ledger import Ledger, Release
from airflow_agentrft.serving.live import SHARED_TRIES, Change
from airflow_agentrft.serving.procedure import Busy
from airflow_agentrft.serving.rollout import RELEASES_KEPT

#: On a shared endpoint once a model has passed on it. From then on no failed deployment deletes it.
_IN_USE = {"agentrft:in-use": "true"}


class AdapterRollout(EndpointRollout):
    """Any task creates the endpoint and the base if they are missing, and the tasks beside it wait for the same ones.

    A release with no components is the base model itself, for a customer who has no adapter yet.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adapter = str(self.record.adapter)
        self._component = names.adapter(self.name, self._adapter)

    @property
    def unfinished(self) -> str:
        return (
            f"{self.record.address} or its trial may be half-made, and the endpoint bills while it exists. Clear this "
            "task to go on, or remove the adapter with DeleteEndpointOperator."
        )

    @property
    def _hosted(self) -> Release | None:
        return self._hosting.base

    @property
    def _base(self) -> str:
        assert self._hosted
        return next(iter(self._hosted.components))

    def look(self) -> LiveEndpoint:
        live = look_at_adapter(self._calls, self.name, self._adapter)
        self.arn = live.resources[0].arn if live.resources else None
        return live

    def holds(self, live: LiveEndpoint, goal: Release) -> bool:
        return live.holds(goal) and self._prepare_base(live) is None

    def result(self, release: Release) -> Json:
        return super().result(release) | {"inference_component_name": next(iter(release.components), self._base)}

    def nothing_serves(self, live: LiveEndpoint) -> str:
        if not live.resources:
            return super().nothing_serves(live)
        return (
            f"{self.record.address} served nothing before, and is gone. The endpoint stays for the others, and bills."
        )

    def go_forward(self, seen: LiveEndpoint) -> Busy | Json:
        whole = Ledger.read(seen.tags) if seen.tags else Ledger()
        if self.record.release and whole.target == ledger.NOTHING and whole.since > self.record.started_at:
            raise DeploymentFailedError(f"A later run ({whole.run}) is deleting {self.name}.")
        if self.record.release and seen.tags and seen.shared != self._base:
            self._plan_again()  # Another task created the endpoint first. Planning again raises the error that says so.
        return super().go_forward(seen)

    def tag(self, live: LiveEndpoint, tags: Mapping[str, str]) -> None:
        self._add_tags(live.components[self._component].state.arn, tags)

    def next_change(self, live: LiveEndpoint, goal: Release | None) -> Change | None:
        own = live.components.get(self._component)
        tags = self._hosting.tags | ledger.owner_tags(self.name) | {ADAPTER_TAG: self._adapter} | self.first_claim
        changes = replace(self._changes(), component_tags=tags)
        if goal and not self.record.failure and (change := self._prepare_base(live) or self._mark_in_use(live)):
            return change
        if own and (goal is None or own.failed):
            return changes.delete_components([self._component])
        if goal is None:
            return self._remove_unused_endpoint(live) if self.record.failure else None
        if (change := changes.set_components(live, goal)) or own is None or self.record.failure:
            return change
        return changes.add_tags(own.state.arn, own.tags, self._hosting.tags)

    def next_trial_change(self, live: LiveEndpoint, goal: Release | None) -> Change | None:
        if goal and ((change := self._prepare_base(live)) or not goal.components):
            return change
        return super().next_trial_change(live, goal)

    def _runs_base_of(self, live: LiveEndpoint, goal: Release | None) -> bool:
        return True

    def _base_changes(self) -> EndpointChanges:
        tags = self._hosting.tags | ledger.owner_tags(self.name)
        return replace(self._changes(), endpoint_tags=tags | {SHARED_BASE_TAG: self._base}, component_tags=tags)

    def _prepare_base(self, live: LiveEndpoint) -> Change | None:
        assert self._hosted
        base = live.components.get(self._base)
        if base and base.failed and _IN_USE.items() <= live.tags.items():
            raise DeploymentFailedError(
                f"The base {self._base} has failed: {base.state.failure_reason} Other adapters are loaded on it, so it "
                "is left alone. Repair it, or delete the endpoint and deploy them again."
            )
        # A base that exists is never updated, since every other adapter would change with it.
        goal = replace(self._hosted, components={self._base: base.specifications}) if base else self._hosted
        change = self._base_changes().towards(replace(live, components={self._base: base} if base else {}), goal)
        # A task that fails deletes an endpoint that is not in use yet, and the others then create it again.
        return replace(change, tries=SHARED_TRIES) if change and change.verb != "Updating" else change

    def _mark_in_use(self, live: LiveEndpoint) -> Change | None:
        return self._changes().add_tags(live.resources[0].arn, live.tags, _IN_USE)

    def _remove_unused_endpoint(self, live: LiveEndpoint) -> Change | None:
        if live.shared != self._base or _IN_USE.items() <= live.tags.items():
            return None
        # One page is enough to tell whether there is anything besides the base.
        page = self._calls("list_inference_components", EndpointNameEquals=self.name, MaxResults=2)
        if any(each["InferenceComponentName"] != self._base for each in page["InferenceComponents"]):
            return None
        change = self._base_changes().removal(live)
        return change and replace(change, tries=SHARED_TRIES)

    def prune(self) -> None:
        """An adapter has no model or config of its own."""
        if not (live := self.look()).resources:
            super().prune()
        elif live.ledger and (stale := ledger.tags_of_releases(live.ledger.passed[RELEASES_KEPT:])):
            self._calls("delete_tags", ResourceArn=live.components[self._component].state.arn, TagKeys=stale)
