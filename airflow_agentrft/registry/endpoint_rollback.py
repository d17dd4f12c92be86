"""Rolls a group back and then its endpoint, outside any DAG. A repeat finishes the work, and goes back no further."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import DeploymentFailedError, InvalidInputError, SmokeTestError
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.registry import deployments, packages
from airflow_agentrft.registry.packages import PASSED_ON, is_in, version_of
from airflow_agentrft.registry.rollback import Rollback, follows_a_rollback, plan_rollback, rejection
from airflow_agentrft.rendered import digest
from airflow_agentrft.serving import inventory, names
from airflow_agentrft.serving.calls import Calls
from airflow_agentrft.serving.endpoint_deployment import plan_deployment, rollout_of
from airflow_agentrft.serving.endpoint_settings import EndpointSettings
from airflow_agentrft.serving.inventory import Deployment
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord, Procedure
from airflow_agentrft.serving.smoke_test import prompts_check, run_smoke_test

log = logging.getLogger(__name__)

#: The DAG's own smoke test is not available here, so a package that is new to the endpoint must answer this.
PROMPT = "Hello?"
POLL_SECONDS = 5.0
_RETRY_SECONDS = 120.0


@dataclass(frozen=True)
class Move:
    """The endpoint's part of a rollback."""

    deployment: Deployment
    settings: EndpointSettings
    record: DeploymentRecord
    #: The package has never served there, so it gets a private trial first.
    needs_trial: bool


@dataclass(frozen=True)
class GroupRollback:
    """A rollback that has been checked. Nothing changes until `carry_out`."""

    aws: AwsClients
    group: str
    registry: Rollback
    #: None if no endpoint was named, or it serves the target already.
    move: Move | None

    @classmethod
    def plan(
        cls,
        aws: AwsClients,
        group: str,
        to: str | None = None,
        endpoint: str | None = None,
        adapter_name: str | None = None,
    ) -> GroupRollback:
        """:param adapter_name: By default, the endpoint's one adapter that serves this group."""
        sagemaker, started_at = aws.client("sagemaker"), time.time()
        group = packages.group_arn(sagemaker, group)
        if endpoint is None:
            return cls(aws, group, _registry_part(sagemaker, group, to, None), None)
        live = _serving(aws, group, names.endpoint_name(endpoint), adapter_name)
        place = deployments.place("endpoint", live.address)
        served = live.package if is_in(group, live.package) else None
        registry = _registry_part(sagemaker, group, to, served, place)
        if (served, live.state) == (registry.target, "serving") and not live.pending_run:
            return cls(aws, group, registry, None)
        settings = EndpointSettings(live.name, registry.target, adapter_name=live.adapter_name)
        record = replace(plan_deployment(aws, settings), started_at=started_at)
        passed_on = packages.places(packages.describe_package(sagemaker, registry.target), PASSED_ON)
        has_served = registry.target in live.passed or place in passed_on
        return cls(aws, group, registry, Move(live, settings, record, needs_trial=not has_served))

    @property
    def fingerprint(self) -> str:
        """Equal for plans that make the same changes, so that a confirmed plan can be compared with a fresh one."""
        move = self.move and (self.move.deployment.address, self.move.deployment.package, self.move.needs_trial)
        return digest([self.registry.target, self.registry.reject, move])

    def carry_out(self, by: str, report: Callable[[str], None] = log.info) -> None:
        """Blocks until the endpoint serves the target.

        :param by: Who asked, for the packages' metadata and the endpoint's tags.
        :param report: Is told each step.
        """
        self.reject_packages(by, report)
        self.move_endpoint(by, report)

    def reject_packages(self, by: str, report: Callable[[str], None] = log.info) -> None:
        for arn in self.registry.reject:
            packages.update_package(self.aws.client("sagemaker"), arn, partial(rejection, by=by))
            report(f"Rejected {arn}.")

    def move_endpoint(self, by: str, report: Callable[[str], None] = log.info) -> None:
        sagemaker, target = self.aws.client("sagemaker"), self.registry.target
        if (move := self.move) is None:
            return
        check = prompts_check([PROMPT]) if move.needs_trial else None
        smoke_test = partial(run_smoke_test, self.aws, check) if check else None
        record, where = replace(move.record, run=by), deployments.place("endpoint", move.deployment.address)
        rollout = rollout_of(self.aws, record, lambda _: None, smoke_test, settings=move.settings)
        rollout.check_wanted = self._check_in_use
        try:
            _run_to_end(self.aws, rollout, report)
        except BaseException as error:
            if isinstance(error, SmokeTestError):
                deployments.record_failure(sagemaker, target, where, rollout.serving)
            if not rollout.ended:
                report(f"{move.deployment.address} may be half-way, with a trial that bills. Repeat the rollback.")
            raise
        deployments.record_pass(sagemaker, target, where)
        self._check_in_use()  # Only reported, since going back would bring back the model that was rolled back.

    def _check_in_use(self) -> None:
        if (in_use := packages.model_in_use(self.aws.client("sagemaker"), self.group)) != self.registry.target:
            raise DeploymentFailedError(f"The model in use changed to {in_use or 'nothing'} during the rollback.")


def _registry_part(
    sagemaker: Any, group: str, to: str | None, served: str | None, place: str | None = None
) -> Rollback:
    in_use = packages.model_in_use(sagemaker, group)
    if to or in_use is None:
        return plan_rollback(sagemaker, group, to)
    # The registry has gone back already, by an earlier rollback or by someone's rejection of what serves.
    if (served and version_of(served) > version_of(in_use)) or follows_a_rollback(sagemaker, group, in_use):
        return plan_rollback(sagemaker, group, in_use)
    rollback = plan_rollback(sagemaker, group, None, place)
    if served and version_of(served) < version_of(rollback.target):  # A rollback never moves an endpoint forward.
        return plan_rollback(sagemaker, group, served)
    return rollback


def _serving(aws: AwsClients, group: str, endpoint: str, adapter_name: str | None) -> Deployment:
    """The address on the endpoint that serves this group."""
    found = [each for each in inventory.on_endpoint(aws, endpoint, adapter_name) if each.state != "trial"]
    if not found:
        raise InvalidInputError(f"There is no endpoint {endpoint} in {aws.region}. See `agentrft endpoints list`.")
    matches = [
        each
        for each in found
        if adapter_name in (None, each.adapter_name) and is_in(group, next(iter(each.passed), each.package))
    ]
    if not matches:
        where = (
            f"{endpoint} has no adapter {adapter_name} that serves" if adapter_name else f"{endpoint} does not serve"
        )
        raise InvalidInputError(f"{where} {group}. See `agentrft endpoints show {endpoint}`.")
    if len(matches) > 1:
        adapters = ", ".join(str(each.adapter_name) for each in matches)
        raise InvalidInputError(f"Several adapters of {endpoint} serve {group}: {adapters}. Choose one with --adapter.")
    return matches[0]


def _run_to_end(aws: AwsClients, procedure: Procedure[Any], report: Callable[[str], None]) -> None:
    while isinstance(step := retry_transient(procedure.advance, _RETRY_SECONDS), Busy):
        report(step.note)
        api = api_of(step.kind)
        describe = partial(api.describe, Calls(aws, api.service), step.name)
        while not retry_transient(describe, _RETRY_SECONDS).finished:
            time.sleep(POLL_SECONDS)
