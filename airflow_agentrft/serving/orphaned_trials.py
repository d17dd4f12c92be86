"""Finds and deletes the trial endpoints that a DAG run left behind, as when a task's last try died.

Only these need a sweep. A trial adapter and a trial deployment in Bedrock hold no instance.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import is_denied
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.serving import names
from airflow_agentrft.serving.calls import SageMakerCalls
from airflow_agentrft.serving.endpoint import EndpointRollout
from airflow_agentrft.serving.ledger import OWNER_TAG, Ledger
from airflow_agentrft.serving.procedure import DeploymentRecord

log = logging.getLogger(__name__)

POLL_SECONDS = 5.0
#: How long to wait for one deletion. The next sweep continues an unfinished one.
DELETION_SECONDS = 900.0
_RETRY_SECONDS = 120.0


@dataclass(frozen=True)
class OrphanedTrial:
    name: str
    arn: str
    #: The endpoint for which it tested a model.
    endpoint_name: str
    claim: Ledger

    def __str__(self) -> str:
        return f"The trial endpoint {self.name} still bills, although its DAG run {self.claim.run} has ended."


def find(aws: AwsClients, installations: Collection[str], is_active: Callable[[str, str], bool]) -> list[OrphanedTrial]:
    """:param installations: The names of this Airflow. Another Airflow's trials are left alone.
    :param is_active: Takes a DAG's id and a run's id, and says whether that run is queued or running.
    """
    try:
        trials = retry_transient(lambda: list(_trials(SageMakerCalls(aws))), _RETRY_SECONDS)
    except Exception as error:
        if not is_denied(error):
            raise
        log.info("Not looking for trial endpoints, which needs sagemaker:ListEndpoints and sagemaker:ListTags.")
        return []
    ours = [trial for trial in trials if trial.claim.installation in installations]
    return [trial for trial in ours if not is_active(*trial.claim.run.split("/", 1))]


def delete(aws: AwsClients, trial: OrphanedTrial) -> bool:
    """Returns whether the trial is gone. One that a later task has claimed since `find` is left to that task."""
    record = DeploymentRecord("endpoint", trial.endpoint_name, release=None, started_at=trial.claim.since)
    rollout, deadline = EndpointRollout(aws, record, save=lambda _: None), time.monotonic() + DELETION_SECONDS
    live = retry_transient(rollout.look, _RETRY_SECONDS)
    if live.trial and live.trial.busy:
        log.warning("AWS is still changing %s, so it cannot be deleted until a later sweep.", trial.name)
        return False
    while retry_transient(lambda: rollout.end_trial(rollout.look()), _RETRY_SECONDS) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return retry_transient(rollout.look, _RETRY_SECONDS).trial is None


def _trials(calls: SageMakerCalls) -> Iterator[OrphanedTrial]:
    for summary in calls.listing("list_endpoints", "Endpoints", NameContains="-trial-"):
        name, arn = summary["EndpointName"], summary["EndpointArn"]
        tags = calls.tags_of(arn) or {}
        if (owner := tags.get(OWNER_TAG)) and name == names.trial(owner):
            yield OrphanedTrial(name, arn, owner, Ledger.read(tags))
