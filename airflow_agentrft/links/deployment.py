"""The buttons on a deploying task."""

from __future__ import annotations

import re
from abc import abstractmethod
from typing import TYPE_CHECKING

from airflow.sdk import BaseOperatorLink

from airflow_agentrft.aws.arns import Arn, parse_arn
from airflow_agentrft.links.console import DOMAINS, console_url, log_group_url
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.serving.container_log import log_group
from airflow_agentrft.serving.status import STATUS_KEY, DeploymentStatus

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator
    from airflow.sdk.types import TaskInstanceKey


class _DeploymentLink(BaseOperatorLink):
    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        """Empty, which hides the button, while there is nothing to show."""
        if not (stored := TaskXComs.of(ti_key).pull_quietly(STATUS_KEY)):
            return ""
        status = DeploymentStatus.from_json(stored)
        # The package shares the deployment's region, and is known before the deployment exists.
        arn = parse_arn(status.arn or status.model_package_arn)
        return self.url(status, arn) if arn and arn.region and arn.partition in DOMAINS else ""

    @abstractmethod
    def url(self, status: DeploymentStatus, arn: Arn) -> str: ...


class DeploymentLink(_DeploymentLink):
    name = "Deployment"

    def url(self, status: DeploymentStatus, arn: Arn) -> str:
        if status.kind == "endpoint":
            return console_url(arn, "sagemaker", f"/endpoints/{status.name}")
        # Guess: AWS documents no address for these pages.
        page = "custom-model-on-demand" if arn.path[0] == "custom-model-deployment" else "import-models"
        return console_url(arn, "bedrock", f"/{page}") if arn.service == "bedrock" else ""


class ContainerLogLink(_DeploymentLink):
    name = "Container log"

    def url(self, status: DeploymentStatus, arn: Arn) -> str:
        if status.kind != "endpoint" or not status.model_package_arn:
            return ""
        # An adapter has no log of its own, and writes to its base's.
        host = min(status.components, key=lambda name: not re.search(r"-base-[0-9a-f]{8}$", name), default=None)
        return log_group_url(arn, log_group(status.name, host))


DEPLOYMENT_LINKS = (DeploymentLink(), ContainerLogLink())
