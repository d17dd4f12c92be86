"""Reads SageMaker's data capture, which holds an endpoint's request and reply as text or in base64."""

from base64 import b64decode
from typing import Any

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.layouts.fields import reach
from airflow_agentrft.datasets.layouts.logs.calls import read_call, vendor_labels
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import LeftOut, Row, RowError, Schema

NAME = "SageMaker's data capture"


def has_fields(names: frozenset[str]) -> bool:
    return "captureData" in names


def claims(row: Row) -> bool:
    return row["captureData"] is not None


def read(row: Row, schema: Schema) -> Chat:
    capture = parse_if_json(row["captureData"])
    request, reply = (_body(reach(capture, name), name) for name in ("endpointInput", "endpointOutput"))
    if request is None or reply is None:
        raise LeftOut("incomplete")
    if reach(request, "messages") is None:
        raise LeftOut("not_a_chat")
    return read_call(NAME, row, schema, request, reply, vendor_labels({}))


def _body(side: Any, name: str) -> Any:
    data = reach(side, "data")
    if type(data) is str and str(side.get("encoding")).upper() == "BASE64":
        try:
            data = b64decode(data, validate=True).decode()
        except ValueError:
            raise RowError(f"captureData.{name}.data", "is not UTF-8 text in base64") from None
    return parse_if_json(data)
