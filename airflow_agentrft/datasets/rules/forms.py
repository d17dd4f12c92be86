"""Datasets whose rows are in several forms. A trainer may pick one reader for the whole file."""

from airflow_agentrft.datasets.chat import CONVERSE, LISTS, MESSAGES, TEXT, WHOLE_CHATS
from airflow_agentrft.datasets.layouts import sagemaker
from airflow_agentrft.datasets.read.parsing import encode_row, parse_line
from airflow_agentrft.datasets.schema import Schema
from airflow_agentrft.datasets.write import open_weights

#: For each row rule, the forms that can be written as chats.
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
    chat = sagemaker.read(row, schema, nova=False)
    if chat.form in (MESSAGES, WHOLE_CHATS) or (chat.form == LISTS and schema.is_rewarded):
        return line.rstrip() + b"\n"
    chat.form = LISTS
    return encode_row(open_weights.write(chat, schema)[0], strict) + b"\n"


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
