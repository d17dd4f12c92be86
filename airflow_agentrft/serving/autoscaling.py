"""The scaling targets that people register in Application Auto Scaling. AWS refuses some changes while they exist."""

from __future__ import annotations

import logging

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import is_denied
from airflow_agentrft.formats import Json
from airflow_agentrft.serving.calls import Calls

log = logging.getLogger(__name__)


def of_component(name: str) -> str:
    return f"inference-component/{name}"


def of_variant(endpoint: str, variant: str) -> str:
    return f"endpoint/{endpoint}/variant/{variant}"


def targets(aws: AwsClients, resource: str) -> list[Json]:
    """Empty if Airflow's role may not look, since AWS then refuses the change itself."""
    request = {"ServiceNamespace": "sagemaker", "ResourceIds": [resource]}
    try:
        return list(Calls(aws, "application-autoscaling")("describe_scalable_targets", **request)["ScalableTargets"])
    except Exception as error:
        if not is_denied(error):
            raise
        log.warning("Allow application-autoscaling:DescribeScalableTargets, to see whether %s is scaled.", resource)
        return []


def deregister(aws: AwsClients, resource: str) -> None:
    for target in targets(aws, resource):
        log.info("Deregistering %s from autoscaling, with its policies.", resource)
        key = {field: target[field] for field in ("ServiceNamespace", "ResourceId", "ScalableDimension")}
        Calls(aws, "application-autoscaling")("deregister_scalable_target", **key)
