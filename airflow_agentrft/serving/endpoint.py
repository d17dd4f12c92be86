"""Moves a SageMaker endpoint that serves one model to a release, or deletes an endpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError, InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.serving import ledger, names
from airflow_agentrft.serving.calls import SageMakerCalls
from airflow_agentrft.serving.container_log import container_log
from airflow_agentrft.serving.endpoint_changes import EndpointChanges
from airflow_agentrft.serving.endpoint_settings import as_request
from airflow_agentrft.serving.endpoint_state import (
    LiveEndpoint,
    TrialEndpoint,
    base_of,
    look_at_endpoint,
    models_by_instance,
    served_release,
    users_tags,
)
from airflow_agentrft.serving.ledger import Release
from airflow_agentrft.serving.live import Change
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord, Hosting, LookAgain, failure_from_aws
from airflow_agentrft.serving.rollout import RELEASES_KEPT, Rollout

log = logging.getLogger(__name__)

#: What holds no instance, in the order of deletion: boto3's noun, and the API's.
_DEFINITIONS = {"endpoint_config": "EndpointConfig", "model": "Model"}


class EndpointRollout(Rollout[LiveEndpoint]):
    """The trial is a second adapter if the endpoint runs the adapter's base, and otherwise a private endpoint.

    :param plan: Plans the same deployment again from what the endpoint is now. The way back needs none.
    """

    def __init__(
        self,
        aws: AwsClients,
        record: DeploymentRecord,
        save: Callable[[DeploymentRecord], None],
        smoke_test: Callable[[Json], None] | None = None,
        alarms: Sequence[str] = (),
        plan: Callable[[], DeploymentRecord] | None = None,
    ) -> None:
        super().__init__(record, save, smoke_test)
        self._aws, self._calls, self._alarms, self._plan = aws, SageMakerCalls(aws), alarms, plan
        self._component = names.component(self.name)
        self._trial = names.trial(self.name, record.adapter)

    @property
    def unfinished(self) -> str:
        return (
            f"The endpoint {self.name} or its trial {self._trial} may be half-made, and bills while it exists. Clear "
            "this task to go on, or remove both with DeleteEndpointOperator."
        )

    @property
    def _hosting(self) -> Hosting:
        return self.record.hosting or Hosting()

    @property
    def _hosted(self) -> Release | None:
        """The release that names the endpoint's config and models."""
        return self.record.release

    # Reading.

    def look(self) -> LiveEndpoint:
        release = self.record.release
        live = look_at_endpoint(self._calls, self.name, release.components if release else ())
        self.arn = live.resources[0].arn if live.resources else None
        return live

    def holds(self, live: LiveEndpoint, goal: Release) -> bool:
        if goal.components:
            return live.holds(goal)
        served = self.as_served(live)
        return served is not None and served.models == goal.models

    def as_served(self, live: LiveEndpoint) -> Release | None:
        return served_release(self._calls, live, self._component)

    def result(self, release: Release) -> Json:
        component = self._component if release.components else None
        return {"model_package_arn": release.package, "endpoint_name": self.name, "inference_component_name": component}

    def trial_address(self, live: LiveEndpoint, goal: Release) -> Json:
        if not isinstance(live.trial, TrialEndpoint):
            return self.result(goal) | {"inference_component_name": self._trial}
        component = names.component(self._trial) if goal.components else None
        return self.result(goal) | {"endpoint_name": self._trial, "inference_component_name": component}

    def explain(self, live: LiveEndpoint, change: Change) -> DeploymentError:
        place, resources = live, live.resources
        if change.name in {self._trial, *(self._hosting.trial.components if self._hosting.trial else ())}:
            resources = live.trial.resources if live.trial else ()
            place = live.trial.endpoint if isinstance(live.trial, TrialEndpoint) else live
        # What failed may be the endpoint under the component, or the base under the adapter.
        failed = (each for each in resources if each.status == "Failed")
        named = (each for each in resources if (each.kind, each.name) == (change.kind, change.name))
        if (state := next(failed, None) or next(named, None)) is None:
            return DeploymentFailedError(
                f"{change.name} was deleted while this task deployed to it, by a later run or by a person."
            )
        what = f"{state.name} is {state.secondary_status}"
        if change.verb in {"Updating", "Scaling"} and state.status == "Completed":
            what = f"AWS rolled the update of {state.name} back"
        elif change.key in self.record.requested and change.verb == "Deleting":
            what = f"{change.name} could not be deleted"
        hosts = [place.host.state.name] if place.host else []
        return failure_from_aws(what, state.failure_reason, container_log(self._aws, place.resources[0].name, hosts))

    # Keeping the plan current.

    def go_forward(self, seen: LiveEndpoint) -> Busy | Json:
        if self._plan and (hosted := self._hosted) and not seen.busy and self._is_outdated(seen, hosted):
            self._plan_again()
        return super().go_forward(seen)

    def _is_outdated(self, live: LiveEndpoint, goal: Release) -> bool:
        """Whether the endpoint is neither as the plan found it nor as the plan will leave it."""
        if (hosting := self.record.hosting) is None:  # Release 0.2 made the plan, with no trial.
            return not live.runs(goal)
        if live.resources and live.config not in {hosting.found_config, goal.config}:
            return True
        return any(
            each.specifications != hosting.found_components.get(name) and not each.matches(goal.components[name])
            for name, each in live.components.items()
            if name in goal.components
        )

    def _plan_again(self) -> NoReturn:
        assert self._plan
        try:
            fresh = self._plan()
        except InvalidInputError as error:
            raise DeploymentFailedError(str(error)) from error
        record, old = self.record, self._hosting
        assert fresh.release
        assert fresh.hosting
        assert record.release
        if fresh.release.model_id != record.release.model_id:
            record.passed, record.requested = False, []
        if edited := old.found_config not in {None, fresh.hosting.found_config}:
            log.info("The settings of %s have changed, so the deployment starts from the new ones.", self.name)
            record.requested = [key for key in record.requested if key != f"set Endpoint {self.name}"]
        own_change = self._hosted is not None and fresh.hosting.found_config == self._hosted.config
        fresh.hosting.edited = old.edited or (edited and not own_change)
        record.release, record.requests, record.hosting = fresh.release, fresh.requests, fresh.hosting
        self.save()
        raise LookAgain

    # Changing.

    def tag(self, live: LiveEndpoint, tags: Mapping[str, str]) -> None:
        self._add_tags(live.resources[0].arn, tags)

    def tag_trial(self, live: LiveEndpoint, tags: Mapping[str, str]) -> None:
        assert live.trial
        self._add_tags(live.trial.resources[0].arn, tags)

    def _add_tags(self, arn: str, tags: Mapping[str, str]) -> None:
        self._calls("add_tags", ResourceArn=arn, Tags=self._calls.tag_list(tags))

    def prepare(self) -> None:
        for name in self._hosted.models if self._hosted else ():
            # The stored record has no request for a model, since its environment may hold secrets.
            if not self._define("model", name):
                self._plan_again()

    def _define(self, noun: str, name: str) -> bool:
        """Creates a model or a config, unless it exists. False if there is neither it nor its request."""
        from botocore.exceptions import ClientError

        key = {f"{_DEFINITIONS[noun]}Name": name}
        if self._calls.if_exists(f"describe_{noun}", **key):
            return True
        for request in self.record.requests.get(f"create_{noun}", ()):
            if key.items() <= request.items():
                try:
                    self._calls(f"create_{noun}", **request)
                except ClientError:
                    # Another run may have got in first. The name is a digest, so what it made is the same.
                    if not self._calls.if_exists(f"describe_{noun}", **key):
                        raise
                return True
        return False

    def _ensure_config(self, name: str) -> None:
        self._define("endpoint_config", name)

    def _changes(self) -> EndpointChanges:
        """The way back has no alarms: one that the new model set off would undo it."""
        hosting, forward = self._hosting, not self.record.failure
        tags = hosting.tags | ledger.owner_tags(self.name)
        return EndpointChanges(
            self._aws,
            self.name,
            self._ensure_config,
            endpoint_tags=tags | self.first_claim,
            component_tags=hosting.kept_tags | tags,
            alarms=self._alarms if forward else (),
            copies=hosting.copies if forward else None,
            first_copies=hosting.first_copies,
        )

    def next_change(self, live: LiveEndpoint, goal: Release | None) -> Change | None:
        changes = self._changes()
        if goal is None:
            return changes.removal(live)
        if self.record.failure:
            return changes.towards(live, self._with_edits_kept(live, goal), undoing=True)
        return changes.towards(live, goal) or changes.add_tags(live.resources[0].arn, live.tags, self._hosting.tags)

    def _with_edits_kept(self, live: LiveEndpoint, earlier: Release) -> Release:
        """The way back restores the earlier config, unless a person has changed the config since."""
        edited = self._hosting.edited or not names.is_derived(self.name, str(live.config))
        if live.config in {None, earlier.config} or not edited:
            return earlier
        if earlier.components:
            return replace(earlier, config=live.config)
        now, then = (
            as_request(self._calls("describe_endpoint_config", EndpointConfigName=name))
            for name in (live.config, earlier.config)
        )
        (variant, *others), old = now["ProductionVariants"], then["ProductionVariants"][0]
        if models_by_instance(live, variant) == models_by_instance(live, old):
            return replace(earlier, config=live.config)
        placement = ("ModelName", "InstanceType", "InstancePools")
        variant = {key: value for key, value in variant.items() if key not in placement}
        variant |= {key: old[key] for key in placement if key in old}
        request = now | {"ProductionVariants": [variant, *others]}
        name = names.derived(self.name, request)
        request |= {"EndpointConfigName": name, "Tags": self._calls.tag_list(ledger.owner_tags(self.name))}
        self.record.requests["create_endpoint_config"], self._hosting.edited = [request], True
        return replace(earlier, config=name)

    def next_trial_change(self, live: LiveEndpoint, goal: Release | None) -> Change | None:
        tags = users_tags(live.tags) | self._hosting.tags | ledger.owner_tags(self.name)
        if isinstance(live.trial, TrialEndpoint) or not (live.trial or self._runs_base_of(live, goal)):
            private = live.trial.endpoint if isinstance(live.trial, TrialEndpoint) else LiveEndpoint()
            changes = EndpointChanges(
                self._aws, self._trial, self._ensure_config, tags | self.trial_claim, tags, scaled=False
            )
            if goal is None:
                return changes.removal(private)
            assert self._hosting.trial
            # A config that someone has edited since does not change the model's answers.
            return changes.towards(
                private, replace(self._hosting.trial, config=private.config or self._hosting.trial.config)
            )
        changes = replace(self._changes(), component_tags=tags | self.trial_claim)
        if live.trial and (goal is None or live.trial.resources[0].status == "Failed"):
            return changes.delete_components([self._trial])
        if live.trial or goal is None:
            return None
        return changes.create_component(self._trial, goal.components[self._component])

    def _runs_base_of(self, live: LiveEndpoint, goal: Release | None) -> bool:
        if goal is None or not (base := base_of(goal.components.get(self._component, []))):
            return False
        return live.holds(replace(goal, components={base: goal.components[base]}))

    def prune(self) -> None:
        # Listed before the look, so that what a later run creates after its claim is never among them.
        candidates = [
            (noun, field, summary)
            for noun, field in _DEFINITIONS.items()
            for summary in self._calls.listing(f"list_{noun}s", f"{field}s", NameContains=names.stem(self.name))
            if names.is_derived(self.name, summary[f"{field}Name"])
        ]
        live = self.look()
        if live.trial or (live.resources and (live.busy or not live.ledger or not live.ledger.settled)):
            return
        passed = live.ledger.passed if live.ledger else ()
        kept = [*passed[:RELEASES_KEPT], *filter(None, [self.as_served(live)])]
        needed = {live.config, *(name for release in kept for name in (release.config, *release.models))}
        needed |= {spec.get("ModelName") for each in live.components.values() for spec in each.specifications}
        if stale := ledger.tags_of_releases(passed[RELEASES_KEPT:]):
            self._calls("delete_tags", ResourceArn=self.arn, TagKeys=stale)
        for noun, field, summary in candidates:
            name = summary[f"{field}Name"]
            if name not in needed and ledger.is_ours(self._calls.tags_of(summary[f"{field}Arn"]), self.name):
                log.info("Deleting the %s %s.", noun.replace("_", " "), name)
                self._calls.if_exists(f"delete_{noun}", **{f"{field}Name": name})
