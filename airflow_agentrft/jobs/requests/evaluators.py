"""Checks that an argument names a registered evaluator of the kind that the job will use."""

from __future__ import annotations

import json
import re
from typing import Literal

from airflow_agentrft.aws.arns import Arn, parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.lookups import must_exist, read_file, unless_denied

EvaluatorType = Literal["RewardFunction", "RewardPrompt"]
#: The version that RegisterEvaluatorOperator returns with `plan_only`. Registered ones count from 1.
_PLANNED = re.compile(r"0\.\d+\.\d+")
_IN_WORDS = {"RewardFunction": "a reward function", "RewardPrompt": "a judge prompt"}


def register_first(name: str, given: str, argument: str) -> str:
    return (
        f"{name} takes a registered evaluator's ARN, not {given}. Use one that is registered, or register this one "
        f"with RegisterEvaluatorOperator(name=..., {argument}) and pass that task's .output."
    )


def holds_function(arguments: Arguments, *names: str) -> bool:
    """Whether one of these arguments is Python code, which a job cannot run. If so, that is added as a mistake."""
    found = [name for name in names if callable(arguments.given.get(name))]
    how = "reward_function=..., lambda_role=..."
    arguments.problems += [register_first(name.replace("preset_", "custom_"), "a function", how) for name in found]
    return bool(found)


def resolve_evaluator(aws: AwsClients, arguments: Arguments, name: str, wanted: EvaluatorType) -> str | None:
    if wanted == "RewardFunction" and parse_arn(given := arguments.text(name), "lambda"):
        arguments.problems.append(register_first(name, "a bare Lambda", f"lambda_arn={given!r}"))
        return None
    if (arn := parse_arn(arguments.arn(name, "evaluator"))) is None:
        return None
    with arguments.problems.collect(), unless_denied(f"the check of {name}"):
        try:
            with must_exist(f"{name}: the evaluator {arn} does not exist. Check its name and version."):
                kind, reference = _content(aws, arn)
        except InvalidInputError:
            if not _PLANNED.fullmatch(arn.path[-1]):
                raise
            if arguments.flag("plan_only"):
                return str(arn)
            raise InvalidInputError(
                f"{name}: the evaluator {arn} was only planned. Register it first, in a run that is not a dry run."
            ) from None
        if kind != wanted:
            found = _IN_WORDS.get(kind, "not an evaluator")
            raise InvalidInputError(f"{name} must be {_IN_WORDS[wanted]}, but {arn} is {found}. Use another ARN.")
        if is_s3_uri(reference) and wanted == "RewardPrompt" and not read_file(aws, name, reference).strip():
            raise InvalidInputError(f"{name}: its prompt {reference} is empty. Register it again.")
    return str(arn)


def reference_of(aws: AwsClients, evaluator_arn: str) -> str | None:
    """The Lambda function or the prompt's file that a registered evaluator refers to."""
    arn = parse_arn(evaluator_arn, "evaluator")
    return _content(aws, arn)[1] if arn else None


def _content(aws: AwsClients, evaluator: Arn) -> tuple[str, str]:
    """An evaluator's type, and the Lambda function or the prompt's file that it refers to."""
    _, hub, _, name, version = evaluator.path
    reply = aws.client("sagemaker").describe_hub_content(
        HubName=hub, HubContentType="JsonDoc", HubContentName=name, HubContentVersion=version
    )
    try:
        content = json.loads(json.loads(reply["HubContentDocument"])["JsonContent"])
        return str(content["EvaluatorType"]), str(content.get("Reference"))
    except (ValueError, KeyError, TypeError):
        return "", ""
