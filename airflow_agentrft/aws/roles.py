"""Reads a role's policies.

Conditions are not evaluated: an Allow counts whatever its conditions, and a Deny only if it has none.
"""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

Statement = Mapping[str, Any]


def trusts(role: Mapping[str, Any], service: str, action: str) -> bool:
    def names_service(statement: Statement) -> bool:
        principal = statement.get("Principal", {})
        return bool(principal == "*" or service in _listed(principal.get("Service")))

    return _allowed(filter(names_service, _listed(role["AssumeRolePolicyDocument"].get("Statement"))), action)


def statements_of(iam: Any, role_name: str) -> list[Statement]:
    """Those of the role's inline and attached policies."""
    return [each for policy in _policies(iam, role_name) for each in _listed(policy.get("Statement"))]


def not_allowed(statements: list[Statement], needs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those of these actions, each on its resource, that the statements do not allow."""
    return [
        (action, resource)
        for action, resource in needs
        if not _allowed((each for each in statements if _covers(each, "Resource", resource)), action)
    ]


def _policies(iam: Any, role: str) -> Iterator[Mapping[str, Any]]:
    for name in iam.get_paginator("list_role_policies").paginate(RoleName=role).search("PolicyNames"):
        yield iam.get_role_policy(RoleName=role, PolicyName=name)["PolicyDocument"]
    attached = iam.get_paginator("list_attached_role_policies").paginate(RoleName=role)
    for arn in attached.search("AttachedPolicies[].PolicyArn"):
        version = iam.get_policy(PolicyArn=arn)["Policy"]["DefaultVersionId"]
        yield iam.get_policy_version(PolicyArn=arn, VersionId=version)["PolicyVersion"]["Document"]


def _allowed(statements: Iterable[Statement], action: str) -> bool:
    effects = {
        each["Effect"]
        for each in statements
        if _covers(each, "Action", action) and (each["Effect"] == "Allow" or "Condition" not in each)
    }
    return effects == {"Allow"}


def _covers(statement: Statement, element: str, value: str) -> bool:
    """A statement has either the element or its opposite, such as NotAction."""
    patterns = _listed(statement.get(element) or statement.get(f"Not{element}"))
    return any(fnmatchcase(value.lower(), pattern.lower()) for pattern in patterns) == (element in statement)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
