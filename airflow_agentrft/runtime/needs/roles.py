"""Checks of a role that AWS acts in: that it exists, whom it trusts, and what it may do."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from airflow_agentrft.aws import roles
from airflow_agentrft.aws.arns import check_arn, parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code
from airflow_agentrft.aws.permissions import Grant, Names
from airflow_agentrft.aws.s3 import split_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests import lookups
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.runtime.needs.findings import Verdict

_KEY_ACTIONS = ("kms:Decrypt", "kms:Encrypt", "kms:GenerateDataKey")
_BEDROCK = "bedrock.amazonaws.com"


class Role:
    """:param argument: The option or argument that names the role."""

    def __init__(self, aws: AwsClients, argument: str, arn: str | None) -> None:
        self._aws, self._argument, self.arn = aws, argument, arn or ""
        self.name = self.arn.rpartition("/")[2]

    def trusts(self, needed: Mapping[str, Sequence[str]]) -> Verdict:
        """`needed` holds each service's STS actions."""
        if missing := self._missing_trust(needed):
            return "fail", missing
        return "ok", f"It trusts {' and '.join(needed)}."

    def may(self, grants: Iterable[Grant], names: Names) -> Verdict:
        """Only a warning: AWS documents these permissions for all uses, and a narrower role may do for one."""
        needs = [(action, grant.arns(names)) for grant in grants for action in grant.actions]
        refused = set(roles.not_allowed(self._statements, [(action, arn) for action, arns in needs for arn in arns]))
        # Of a statement's resources, only some apply to each action.
        missing = [
            (action, arn) for action, arns in needs if refused >= {(action, arn) for arn in arns} for arn in arns
        ]
        if missing:
            return "warn", f"It lacks some of what AWS documents for this work. {self._to_allow(missing)}"
        return "ok", "Its policies allow what AWS documents for this work."

    def may_use(self, action: str, uri: str) -> Verdict:
        """`uri` is an object or a folder."""
        bucket, key = split_s3_uri(uri)
        path = f"arn:{self._partition}:s3:::{bucket}/{key}".rstrip("/")
        either = [(action, path), (action, f"{path}/*")]
        if roles.not_allowed(self._statements, either) != either:
            return "ok", f"Its policies allow {action}."
        missing = self._to_allow([(action, f"{path}*")])
        try:
            granted = self._aws.client("s3").get_bucket_policy(Bucket=bucket)["Policy"]
        except Exception as error:
            if error_code(error) not in {"NoSuchBucketPolicy", "NoSuchBucket"}:
                return "warn", f"The bucket's policy could not be read. If it does not grant this: {missing}"
            granted = ""
        if self.arn in granted:
            return "unchecked", f"The bucket's policy names the role, and is not evaluated. If a job fails: {missing}"
        return "fail", missing

    def may_use_key(self, kms_key_id: str | None) -> Verdict:
        arguments = Arguments({"kms_key_id": kms_key_id}, self._aws.region)
        key = parse_arn(lookups.resolve_kms_arn(self._aws, arguments))
        arguments.problems.raise_any()
        if key is None or key.path[0] != "key":
            return "unchecked", "Policies name a key by its ARN. Pass that, or its id, and not an alias."
        if missing := self._missing_permissions([(action, str(key)) for action in _KEY_ACTIONS]):
            return "warn", f"Unless the key's policy names the role, a job cannot use the key. {missing}"
        return "ok", f"The role's policies allow {', '.join(_KEY_ACTIONS)}. The key's own policy was not read."

    def may_run_a_judge(self) -> Verdict:
        """Only a warning: an AWS workshop and the SDK disagree on whether the trust is needed."""
        profiles = f"arn:{self._partition}:bedrock:{self._aws.region}:{self._aws.account}:inference-profile/*"
        needs = [("bedrock:CreateEvaluationJob", profiles), ("iam:PassRole", self.arn)]
        missing = [self._missing_permissions(needs), self._missing_trust({_BEDROCK: ["sts:AssumeRole"]})]
        if any(missing):
            return "warn", " ".join(["A judge may fail after the answers are paid for.", *filter(None, missing)])
        return "ok", f"The role trusts {_BEDROCK}, may pass itself on, and may start Bedrock evaluations."

    def may_read_alarms(self) -> Verdict:
        if missing := self._missing_permissions([("cloudwatch:DescribeAlarms", "*")]):
            return "warn", f"A deployment with alarms needs the serving role to read them. {missing}"
        return "ok", "The role may read the alarms that guard an update."

    @cached_property
    def described(self) -> dict[str, Any]:
        """IAM's description. Raises `InvalidInputError` if there is no such role."""
        if not (arn := self.arn):
            raise InvalidInputError(f"This is a check of the jobs' role. Pass {self._argument}.")
        check_arn(self._argument, arn, self._aws.region, "role")
        if arn.split(":")[4] != self._aws.account:
            raise InvalidInputError(f"{arn} is not in account {self._aws.account}. Use a role of this account.")
        try:
            role = self._aws.client("iam").get_role(RoleName=self.name)["Role"]
        except Exception as error:
            if error_code(error) != "NoSuchEntity":
                raise
            raise InvalidInputError(
                f"{arn} does not exist. Check the ARN, or create the role with the template that "
                "`agentrft init --bucket BUCKET --group GROUP` prints."
            ) from error
        if role["Arn"] != arn:
            raise InvalidInputError(f"The role's ARN is {role['Arn']}. Use that.")
        return dict(role)

    @property
    def _partition(self) -> str:
        return str(self.described["Arn"].split(":")[1])

    @cached_property
    def _statements(self) -> list[roles.Statement]:
        return roles.statements_of(self._aws.client("iam"), self.described["RoleName"])

    def _missing_permissions(self, needs: list[tuple[str, str]]) -> str | None:
        return self._to_allow(missing) if (missing := roles.not_allowed(self._statements, needs)) else None

    def _to_allow(self, missing: list[tuple[str, str]]) -> str:
        statements = [
            {"Effect": "Allow", "Action": [action for action, on in missing if on == resource], "Resource": resource}
            for resource in dict.fromkeys(resource for _, resource in missing)
        ]
        return self._fix("add to the role's permissions", statements)

    def _missing_trust(self, needed: Mapping[str, Sequence[str]]) -> str | None:
        statements = [
            {"Effect": "Allow", "Principal": {"Service": service}, "Action": actions}
            for service, actions in needed.items()
            if not all(roles.trusts(self.described, service, action) for action in actions)
        ]
        return self._fix("add to the role's trust policy, and let nothing deny it", statements) if statements else None

    def _fix(self, what: str, statements: list[dict[str, Any]]) -> str:
        page = f"https://console.aws.amazon.com/iam/home#/roles/details/{self.name}"
        return f"At {page} {what}: {json.dumps(statements)[1:-1]}"
