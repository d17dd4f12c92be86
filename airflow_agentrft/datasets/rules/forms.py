"""Datasets whose rows are in several forms. A trainer may pick one reader for the whole file."""

from airflow_agentrft.datasets.convert.families import as_chat
from airflow_agentrft.datasets.read.parsing import encode_row, parse_line
from airflow_agentrft.datasets.rules.rows import CONVERSE, LISTS, MESSAGES, TEXT, WHOLE_CHATS
from airflow_agentrft.datasets.schema import Schema

#: For each row rule, the forms that `as_chat` takes.
_CAN_BE_CHATS = {
    "demonstration": {TEXT, LISTS, MESSAGES},
    "preference": {TEXT, LISTS, WHOLE_CHATS},
    "judged": {TEXT, LISTS},
    "verifiable": {TEXT, LISTS},
}


def needs_one_form(forms: set[str], schema: Schema) -> bool:
    """Whether the forms differ, and `in_one_form` can even them out."""
    return len(forms) > 1 and forms <= _CAN_BE_CHATS.get(schema.rule, set())


def in_one_form(line: bytes, schema: Schema) -> bytes:
    row, strict = parse_line(line)
    return encode_row(as_chat(row, schema), strict) + b"\n"


def mixes_families(forms: set[str], schema: Schema) -> bool:
    if schema.rule in ("judged", "verifiable"):
        return MESSAGES in forms and len(forms) > 1
    return schema.rule in _CAN_BE_CHATS and len({form.startswith(CONVERSE) for form in forms}) > 1


def mixed_forms_warning(subject: str, forms: set[str]) -> list[str]:
    if len(forms) < 2:
        return []
    if all(form.startswith(CONVERSE) for form in forms):
        risk = "AWS's validator for Nova wants each of those parts in every row or in none"
    else:
        risk = "SageMaker may read every row as it reads the first"
    return [f"{subject} has rows in several forms: {'; '.join(sorted(forms))}. {risk}."]
