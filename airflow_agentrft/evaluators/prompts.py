"""Reads, checks and stores a judge's prompt."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import SandboxedEnvironment

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code
from airflow_agentrft.aws.s3 import encrypted_with, is_s3_uri, split_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.evaluators.handler import question, text_of
from airflow_agentrft.evaluators.protocol import WRONG_ANSWER, right_answer
from airflow_agentrft.evaluators.samples import PlacedRow

# AWS documents the first two. Guess: the third, after the field that RLAIF's rows must have for the judge.
VARIABLES = ("prompt", "response", "ground_truth")
_FILE_NAME = re.compile(r"[^\n{}]+\.(jinja2?|j2|txt|md|prompt|tmpl)|[^\s{}]+", re.IGNORECASE)


def read_prompt(given: object, folder: Path, aws: AwsClients) -> str:
    """`given` is the prompt itself, a file's path from `folder`, or an S3 URI."""
    if not isinstance(given, str | Path):
        raise InvalidInputError(f"judge_prompt must be text or a file's path, not a {type(given).__name__}.")
    if isinstance(given, Path) or is_s3_uri(given) or _FILE_NAME.fullmatch(given.strip()):
        content = _read(str(given).strip(), folder, aws)
        try:
            given = content.decode(json.detect_encoding(content))
        except UnicodeError as error:
            raise InvalidInputError(f"The judge prompt {given} is not Unicode text. Save it as UTF-8.") from error
    return given.replace("\r\n", "\n").strip() + "\n"


def check_prompt(prompt: str, rows: Sequence[PlacedRow]) -> list[str]:
    """Returns warnings. Without `rows`, it is rendered for a made-up one."""
    environment = SandboxedEnvironment(undefined=StrictUndefined)
    used = _variables(environment, prompt)
    problems = [
        f"judge_prompt uses {{{{ {name} }}}}, but the judge is given only {', '.join(VARIABLES)}. Airflow does not"
        " render this text."
        for name in sorted(used - set(VARIABLES))
    ]
    if "response" not in used:
        problems.append("judge_prompt never shows the judge the answer to score. Add {{ response }}.")
    if problems:
        raise InvalidInputError(problems)
    template = environment.from_string(prompt)
    for place, row in rows or [("a made-up row", {"prompt": "A question", "completion": "An answer"})]:
        asked = "\n".join(text_of([message]) for message in question(row))
        try:
            template.render(prompt=asked, response=WRONG_ANSWER, ground_truth=right_answer(row) or "")
        except Exception as error:
            raise InvalidInputError(f"judge_prompt cannot be rendered for {place}: {error!r}") from error
    warnings = []
    if "score" not in prompt.lower():
        warnings.append('judge_prompt asks for no score. AWS\'s own prompts ask for JSON such as {"score": 0.5}.')
    if "ground_truth" in used and (lacking := [place for place, row in rows if right_answer(row) is None]):
        warnings.append(f"judge_prompt uses {{{{ ground_truth }}}}, and {lacking[0]} has none.")
    return warnings


def store_prompt(aws: AwsClients, prompt: str, folder_uri: str, kms_key_id: str | None) -> str:
    """Its URI. The key follows the text, so what a running job reads is never overwritten with other text."""
    content = prompt.encode()
    uri = f"{folder_uri}/{hashlib.sha256(content).hexdigest()[:16]}.jinja"
    if _read_s3(aws, uri) != content:
        bucket, key = split_s3_uri(uri)
        encryption = encrypted_with(kms_key_id)
        aws.client("s3").put_object(Bucket=bucket, Key=key, Body=content, **encryption)
    return uri


def _variables(environment: Environment, prompt: str) -> set[str]:
    try:
        return meta.find_undeclared_variables(environment.parse(prompt))
    except TemplateSyntaxError as error:
        raise InvalidInputError(
            f"Line {error.lineno} of judge_prompt is not valid Jinja: {error.message} Put literal double braces"
            " between {% raw %} and {% endraw %}."
        ) from error


def _read(place: str, folder: Path, aws: AwsClients) -> bytes:
    if is_s3_uri(place):
        if (content := _read_s3(aws, place)) is None:
            raise InvalidInputError(f"The judge prompt {place} does not exist.")
        return content
    try:
        return (folder / place).read_bytes()
    except OSError as error:
        raise InvalidInputError(f"The judge prompt {folder / place} cannot be read: {error.strerror}.") from error


def _read_s3(aws: AwsClients, uri: str) -> bytes | None:
    bucket, key = split_s3_uri(uri)
    try:
        return bytes(aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())
    except Exception as error:
        if error_code(error) == "NoSuchBucket":
            raise InvalidInputError(f"The bucket of {uri} does not exist.") from error
        if error_code(error) == "NoSuchKey":
            return None
        raise
