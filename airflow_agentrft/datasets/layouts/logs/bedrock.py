"""Reads Bedrock's model invocation logs. The bodies are Converse's, or with InvokeModel the vendor's own."""

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.layouts.fields import reach
from airflow_agentrft.datasets.layouts.logs.calls import read_call, vendor_labels
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import LeftOut, Row, Schema

NAME = "Bedrock's invocation logs"


def has_fields(names: frozenset[str]) -> bool:
    return "schemaType" in names


def claims(row: Row) -> bool:
    return bool(row["schemaType"] == "ModelInvocationLog")


def read(row: Row, schema: Schema) -> Chat:
    if row.get("errorCode"):
        raise LeftOut("failed")
    request = reach(parse_if_json(row.get("input")), "inputBodyJson")
    output = parse_if_json(row.get("output"))
    # A body over 100 KB is stored in an object of its own.
    if request is None or reach(output, "outputBodyS3Path"):
        raise LeftOut("incomplete")
    if type(request) is dict and "messages" not in request:
        raise LeftOut("not_a_chat")
    labels = vendor_labels({"session_id": reach(parse_if_json(row.get("requestMetadata")), "session_id")})
    return read_call(NAME, row, schema, request, reach(output, "outputBodyJson"), labels, row.get("modelId"))
