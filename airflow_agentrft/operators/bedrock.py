"""Serves a model package from Bedrock, and deletes what serves there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from airflow_agentrft import rendered
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.lookups import resolve_kms_arn
from airflow_agentrft.operators.aws import SkipsInPlan
from airflow_agentrft.operators.deploy import DeployOperator, own_tags, vpc_config
from airflow_agentrft.operators.deployment import DeploymentOperator
from airflow_agentrft.serving import names
from airflow_agentrft.serving.bedrock_deletion import BedrockDeletion
from airflow_agentrft.serving.bedrock_import import Import
from airflow_agentrft.serving.bedrock_nova import NovaRollout
from airflow_agentrft.serving.bedrock_plan import IMPORT_REGIONS, BedrockSettings, plan_bedrock
from airflow_agentrft.serving.procedure import DeploymentRecord, Procedure

if TYPE_CHECKING:
    from airflow.sdk import Context

#: Each Nova model that is kept takes two of its deployment's 50 tags.
MAX_KEEP = 10

_TRIALS = {
    "import": "The model is tested before its ARN is returned. That needs room for one more imported model, and "
    "bills its units for at least five minutes.",
    "nova": "The model is tested behind a second, private deployment. That needs room for one more deployment, and "
    "bills only the test's tokens.",
}


class DeployBedrockOperator(DeployOperator):
    """Serve a package from Bedrock: import its open weights, or deploy it on demand if it is a Nova model.

    Returns `model_package_arn` and `model_id`, the ARN to invoke. Each key is also an XCom, and goes into the outlets'
    events. A Nova deployment keeps its ARN, but each imported model has a new one.

    :param name: The name of the Nova deployment, and the prefix of each model's name.
    :param keep: How many models to keep under this name, counting the one that serves. From 1 to 10.
    :param kms_key_id: The key that encrypts the model. The default is that of the model that serves now.
    :param networking: `{"security_group_ids": [...], "subnets": [...]}` for the import job. The default is that of the
        model that serves now. It does not apply to Nova.
    :param tags: Up to 20 tags for the model, and for a Nova deployment. The default is those of the model that serves.
    """

    template_fields: Sequence[str] = (
        *DeployOperator.template_fields,
        "name",
        "keep",
        "kms_key_id",
        "networking",
        "tags",
    )

    def __init__(
        self,
        *,
        name: Any,
        keep: int | str = 2,
        kms_key_id: Any = None,
        networking: Any = None,
        tags: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.keep = keep
        self.kms_key_id = kms_key_id
        self.networking = networking
        self.tags = tags

    def _arguments(self) -> Json:
        optional: dict[str, Callable[[], Any]] = {
            "kms_key_id": self._key_arn,
            "networking": lambda: vpc_config(self.networking, self.hook.aws.region),
            "tags": lambda: own_tags(self.tags),
        }
        return self._checked_arguments(optional, name=lambda: names.bedrock_name(self.name), keep=self._keep)

    def _plan(self, arguments: Json) -> DeploymentRecord:
        settings = BedrockSettings(**{name: value for name, value in arguments.items() if name != "keep"})
        record = plan_bedrock(self.hook.aws, settings)
        if record.kind == "nova" and settings.networking:
            self.log.warning("Bedrock has no network setting for a Nova model, so networking does not apply.")
        self.log.info("%s", self._trial(record))
        return record

    def _shown_plan(self, record: DeploymentRecord) -> Json:
        return {**record.requests, "trial": self._trial(record)}

    def _procedure(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> Procedure[Any]:
        kind = NovaRollout if record.kind == "nova" else Import
        return kind(self.hook.aws, record, save, self._smoke_test(), self._keep(), own_tags(self.tags))

    def _trial(self, record: DeploymentRecord) -> str:
        return _TRIALS[record.kind] if self._smoke_test() else "There is no smoke_test, so there is no trial."

    def _keep(self) -> int:
        keep = rendered.literal(self.keep)
        if type(keep) is not int or not 1 <= keep <= MAX_KEEP:
            raise InvalidInputError(f"keep must be a whole number from 1 to {MAX_KEEP}, not {self.keep!r}.")
        return keep

    def _key_arn(self) -> str | None:
        arguments = Arguments({"kms_key_id": self.kms_key_id}, self.hook.aws.region)
        arn = resolve_kms_arn(self.hook.aws, arguments)
        arguments.problems.raise_any()
        return arn


class DeleteBedrockOperator(DeploymentOperator, SkipsInPlan):
    """Delete every model and deployment that `DeployBedrockOperator` created under a name. Returns nothing.

    The task waits for a running import, since AWS cannot stop one. It succeeds if there is nothing to delete.

    :param name: The `name` that the deploying task was given.
    """

    template_fields: Sequence[str] = (*DeploymentOperator.template_fields, "name")

    def __init__(self, *, name: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = name

    def _arguments(self) -> Json:
        return {"name": names.bedrock_name(self.name)}

    def _plan(self, arguments: Json) -> DeploymentRecord:
        if (region := self.hook.aws.region) not in IMPORT_REGIONS:
            raise InvalidInputError(
                f"Bedrock holds no such models in {region}. Set region_name to one of {', '.join(IMPORT_REGIONS)}."
            )
        return DeploymentRecord("nova", arguments["name"], release=None)

    def _procedure(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> Procedure[Any]:
        return BedrockDeletion(self.hook.aws, record, save)

    def _deliver(self, context: Context, procedure: Procedure[Any], result: Json) -> None:
        note = f"Everything that was deployed to Bedrock as {procedure.record.name} is gone."
        self.log.info("%s", note)
        self._show(context, procedure, "deleted", note)
