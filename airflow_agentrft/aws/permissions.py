"""What each role needs for each feature. The data is in permissions.toml."""

import re
import tomllib
from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec


@dataclass(frozen=True, kw_only=True)
class Names:
    """The resources that a policy is limited to. `endpoint` and `agent` are the starts of names."""

    partition: str = "*"
    region: str = "*"
    account: str = "*"
    bucket: str = "*"
    group: str = "*"
    endpoint: str = "*"
    agent: str = "*"
    # The rest are ARNs.
    job_role: str = "*"
    reward_role: str = "*"
    serving_role: str = "*"
    mlflow: str = "*"
    key: str = "*"

    def fill(self, resource: str) -> list[str]:
        fields = asdict(self) | {"here": f"{self.region}:{self.account}"}
        # SageMaker has been seen to write a group's name in lower case in its ARNs.
        groups = [form for name in (self.group, self.group.lower()) for form in (name, f"{name}-*")]
        filled = [resource.format_map(fields | {"group": group}) for group in (["*"] if self.group == "*" else groups)]
        return [re.sub(r"\*+", "*", arn) for arn in filled]


class Grant(msgspec.Struct, forbid_unknown_fields=True):
    """One statement. It goes to each of `roles` that uses any of `features`."""

    roles: list[str]
    features: list[str]
    actions: list[str]
    resources: list[str]
    condition: dict[str, dict[str, list[str]]] = {}

    def arns(self, names: Names) -> list[str]:
        return list(dict.fromkeys(arn for resource in self.resources for arn in names.fill(resource)))


class Permissions(msgspec.Struct, forbid_unknown_fields=True):
    #: By statement id.
    allow: dict[str, Grant]
    #: Role, feature, service, and the actions with which that service assumes the role.
    trust: dict[str, dict[str, dict[str, list[str]]]]


@cache
def permissions() -> Permissions:
    text = files("airflow_agentrft.aws").joinpath("permissions.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), Permissions)


def grants(role: str, features: Collection[str]) -> dict[str, Grant]:
    return {
        sid: grant
        for sid, grant in permissions().allow.items()
        if role in grant.roles and any(feature in features for feature in grant.features)
    }


def needs(role: str, features: Collection[str], names: Names) -> list[tuple[str, str]]:
    """Each action that the role needs, with each resource of its statement."""
    found = grants(role, features).values()
    return list(dict.fromkeys((action, arn) for each in found for action in each.actions for arn in each.arns(names)))


def policy(role: str, features: Collection[str], names: Names) -> dict[str, Any]:
    statements = [
        {"Sid": sid, "Effect": "Allow", "Action": list(grant.actions), "Resource": grant.arns(names)}
        | ({"Condition": grant.condition} if grant.condition else {})
        for sid, grant in grants(role, features).items()
    ]
    return {"Version": "2012-10-17", "Statement": statements}


def trust(role: str, features: Collection[str]) -> dict[str, list[str]]:
    """The services that must be able to assume the role, each with the actions that it needs to do so."""
    return {
        service: list(actions)
        for feature, services in permissions().trust[role].items()
        if feature in features
        for service, actions in services.items()
    }
