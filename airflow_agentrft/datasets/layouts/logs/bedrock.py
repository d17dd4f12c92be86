"""Reads Bedrock's model invocation logs. The bodies are Converse's, or with InvokeModel the vendor's own."""

from collections.abc import Callable
from contextlib import suppress

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.layouts.fields import reach
from airflow_agentrft.datasets.layouts.logs.calls import read_call, vendor_labels
from airflow_agentrft.datasets.read.parsing import encode_row, parse_if_json, parse_line
from airflow_agentrft.datasets.schema import LeftOut, Row, RowError, Schema

NAME = "Bedrock's invocation logs"


def with_bodies(line: bytes, fetch: Callable[[str], bytes | None]) -> bytes:
    """A record with the bodies that Bedrock stored apart from it. The same object if there are none to add.

    :param fetch: gives the body at an S3 URI, or None.
    """
    try:
        row, strict = parse_line(line)
    except (RowError, ValueError):
        return line
    found = {}
    for side in ("input", "output") if "schemaType" in row and claims(row) else ():
        uri = reach(parse_if_json(row.get(side)), f"{side}BodyS3Path")
        if type(uri) is str and (body := fetch(uri)):
            with suppress(RowError, ValueError):
                found[side], is_strict = parse_line(b'{"%bBodyJson":%b}' % (side.encode(), body))
                strict &= is_strict
    return encode_row(row | found, strict) if found else line


def has_fields(names: frozenset[str]) -> bool:
    return "schemaType" in names


def claims(row: Row) -> bool:
    return bool(row["schemaType"] == "ModelInvocationLog")


def read(row: Row, schema: Schema) -> Chat:
    if row.get("errorCode"):
        raise LeftOut("failed")
    request = reach(parse_if_json(row.get("input")), "inputBodyJson")
    output = parse_if_json(row.get("output"))
    # A body over 100 KB is stored apart, and was not found.
    if request is None or reach(output, "outputBodyS3Path"):
        raise LeftOut("incomplete")
    if type(request) is dict and "messages" not in request:
        raise LeftOut("not_a_chat")
    labels = vendor_labels({"session_id": reach(parse_if_json(row.get("requestMetadata")), "session_id")})
    return read_call(NAME, row, schema, request, reach(output, "outputBodyJson"), labels, row.get("modelId"))
