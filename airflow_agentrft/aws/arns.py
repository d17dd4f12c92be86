"""ARNs of any partition, and which kind of resource one names."""

from __future__ import annotations

import re
from dataclasses import dataclass

from airflow_agentrft.errors import InvalidInputError

#: Service, resource pattern, and what to call it in a message.
ARN_KINDS = {
    "role": ("iam", r"role/.+", "an IAM role"),
    "job": ("sagemaker", r"(training-job|job/\w+)/[a-zA-Z0-9-]+", "a SageMaker job"),
    "package": ("sagemaker", r"model-package/[^/\s]+/\d+", "a model package"),
    "group": ("sagemaker", r"model-package-group/[^/\s]+", "a model package group"),
    "hub model": ("sagemaker", r"hub-content/[^/]+/Model/[^/]+(/[^/]+)?", "a hub model"),
    "dataset": ("sagemaker", r"hub-content/[^/]+/DataSet/[^/]+/[^/]+", "a registered dataset"),
    "evaluator": ("sagemaker", r"hub-content/[^/]+/JsonDoc/[^/]+/[^/]+", "a registered evaluator"),
    "mlflow app": ("sagemaker", r"mlflow-app/[\w-]+", "an MLflow app"),
    "mlflow server": ("sagemaker", r"mlflow-tracking-server/[\w-]+", "an MLflow tracking server"),
    "agent runtime": ("bedrock-agentcore", r"runtime/[\w-]+", "an AgentCore runtime"),
    "lambda": ("lambda", r"function:.+", "a Lambda function"),
    "kms key": ("kms", r"(key|alias)/.+", "a KMS key"),
}
# Regions end up in host names and links, so nothing but a region's own characters may pass.
_FIELDS = {"partition": r"aws[a-z-]*", "service": r"[a-z0-9-]+", "region": r"[a-z0-9-]*", "account": r"\d{12}|aws|"}


@dataclass(frozen=True, slots=True)
class Arn:
    partition: str
    service: str
    region: str
    account: str
    resource: str

    def __str__(self) -> str:
        return f"arn:{self.partition}:{self.service}:{self.region}:{self.account}:{self.resource}"

    @property
    def path(self) -> list[str]:
        """The resource's parts, such as `["model-package", "support", "3"]`."""
        return self.resource.split("/")

    def is_a(self, kind: str) -> bool:
        service, resource, _ = ARN_KINDS[kind]
        return self.service == service and bool(self.account and re.fullmatch(resource, self.resource, re.ASCII))


def parse_arn(text: object, *kinds: str) -> Arn | None:
    """None unless `text` is an ARN and, if `kinds` are given, of one of them."""
    if not isinstance(text, str) or not text.startswith("arn:"):
        return None
    from botocore.utils import ArnParser, InvalidArnException

    try:
        parts = ArnParser().parse_arn(text)
    except InvalidArnException:
        return None
    if not all(re.fullmatch(pattern, parts[name], re.ASCII) for name, pattern in _FIELDS.items()):
        return None
    arn = Arn(**parts)
    return arn if not kinds or any(map(arn.is_a, kinds)) else None


def check_arn(name: str, text: str, region: str, *kinds: str) -> str:
    """Which of `kinds` the argument `name` is. Raises if it is none of them, or lies in another region."""
    arn = parse_arn(text, *kinds)
    if arn is None:
        wanted = " or ".join(ARN_KINDS[kind][2] for kind in kinds)
        raise InvalidInputError(f"{name} must be the ARN of {wanted}, not {text!r}.")
    if arn.region not in {"", region}:
        raise InvalidInputError(
            f"{name} is in {arn.region}, but the job would run in {region}. "
            "Use a resource of this region, or set region_name."
        )
    return next(kind for kind in kinds if arn.is_a(kind))
