"""Serves a model package from Bedrock."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from airflow_agentrft import rendered
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.operators.deployment import DeployOperator
from airflow_agentrft.serving import names
from airflow_agentrft.serving.bedrock_import import Import
from airflow_agentrft.serving.bedrock_nova import NovaRollout
from airflow_agentrft.serving.bedrock_plan import plan_import, plan_nova
from airflow_agentrft.serving.calls import Json
from airflow_agentrft.serving.packages import TrainedModel
from airflow_agentrft.serving.procedure import DeploymentRecord, Procedure

#: Each Nova model that is kept takes two of its deployment's 50 tags.
MAX_KEEP = 10


class DeployBedrockOperator(DeployOperator):
    """Serve a package from Bedrock: import its open weights, or deploy it if it is a Nova model.

    Returns `model_package_arn` and `model_id`, the ARN to invoke. A Nova deployment keeps its ARN, and each imported
    model has its own.

    :param name: Names the Nova deployment, and starts the name of each model.
    :param keep: How many models to keep under this name, counting the one that serves.
    """

    template_fields: Sequence[str] = (*DeployOperator.template_fields, "name", "keep")

    def __init__(self, *, name: Any, keep: int | str = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.keep = keep

    def _arguments(self) -> Json:
        return self._checked(name=lambda: names.bedrock_name(self.name), keep=self._keep)

    def _plan(self, arguments: Json) -> DeploymentRecord:
        name, model = arguments["name"], TrainedModel.read(self.hook.aws, arguments["model"])
        release, requests = (plan_nova if model.nova else plan_import)(name, model, arguments["role"])
        return DeploymentRecord("nova" if model.nova else "import", name, release, requests)

    def _procedure(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> Procedure[Any]:
        kind = NovaRollout if record.kind == "nova" else Import
        return kind(self.hook.aws, record, save, self._smoke_test(), self._keep())

    def _keep(self) -> int:
        keep = rendered.literal(self.keep)
        if type(keep) is not int or not 1 <= keep <= MAX_KEEP:
            raise InvalidInputError(f"keep must be a whole number from 1 to {MAX_KEEP}, not {self.keep!r}.")
        return keep
