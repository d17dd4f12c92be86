"""AWS's `json` and `rest-json` protocols from the server's side, driven by botocore's model of each service."""

import base64
import json
import re
import uuid
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import parse_qs, unquote

from botocore.utils import parse_timestamp

from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.validation import check, service_model
from airflow_agentrft.local.service.http.wire import Json, Request, Response

AWS_JSON = "application/x-amz-json-1.1"

_FROM_TEXT: dict[str, Any] = {
    "integer": int,
    "long": int,
    "float": float,
    "double": float,
    "boolean": lambda text: text == "true",
    "timestamp": lambda text: parse_timestamp(text).timestamp(),
}


def find_operation(service: str, request: Request) -> str | None:
    """The name of the operation that `request` calls, if it is addressed to `service`."""
    model = service_model(service)
    if model.protocol != "rest-json":
        prefix, _, name = request.headers.get("x-amz-target", "").rpartition(".")
        return name if prefix == model.metadata["targetPrefix"] else None
    if request.service != model.signing_name:
        return None
    line, query = f"{request.method} {request.path}", parse_qs(request.query, keep_blank_values=True)
    return next((name for name, path, keys in _routes(model) if path.fullmatch(line) and keys <= query.keys()), None)


def read_params(service: str, name: str, request: Request) -> Json:
    """The call's arguments as its caller gave them to boto3, but with times in seconds. They are not checked."""
    operation = service_model(service).operation_model(name)
    shape = operation.input_shape
    payload = shape and shape.serialization.get("payload")
    try:
        if payload and shape.members[payload].type_name == "blob":
            params: Any = {payload: request.body}
        else:
            body = json.loads(request.body or b"{}")
            params = _decode_blobs(shape, {payload: body} if payload else body)
        if shape and operation.metadata["protocol"] == "rest-json":
            params |= dict(_outside_body(operation, request))
    except (ValueError, TypeError, RecursionError):
        params = None
    if not isinstance(params, dict):
        raise ApiError("SerializationException", "The request is not JSON of the operation's shape.")
    return params


def check_params(service: str, name: str, params: Json) -> None:
    if shape := service_model(service).operation_model(name).input_shape:
        check(shape, params)


def write_reply(service: str, name: str, result: Json) -> Response:
    """`result` is what boto3 should return, with times in seconds."""
    operation = service_model(service).operation_model(name)
    shape, body = operation.output_shape, dict(result)
    status = operation.http.get("responseCode", 200)
    headers = {"Content-Type": AWS_JSON, "x-amzn-RequestId": str(uuid.uuid4())}
    if shape and operation.metadata["protocol"] == "rest-json":
        for field in result.keys() & shape.members.keys():
            place = shape.members[field].serialization
            if place.get("location") == "header":
                headers[place["name"]] = str(body.pop(field))
            elif place.get("location") == "statusCode":
                status = body.pop(field)
    payload = shape and shape.serialization.get("payload")
    content = body.get(payload, b"") if payload else body
    if not isinstance(content, bytes):
        content = json.dumps(content, default=lambda blob: base64.b64encode(blob).decode()).encode()
    return Response(status, b"" if status == 204 else content, headers)


@cache
def _routes(model: Any) -> list[tuple[str, re.Pattern[str], set[str]]]:
    """Each operation's path and fixed query keys. The longest comes first: `/layers?find=...` before `/layers`."""
    https = {name: model.operation_model(name).http for name in model.operation_names}
    routes = []
    for name, http in sorted(https.items(), key=lambda item: -len(re.sub(r"\{.*?\}", "", item[1]["requestUri"]))):
        fixed = parse_qs(http["requestUri"].partition("?")[2], keep_blank_values=True)
        routes.append((name, _route(http["method"], http["requestUri"]), set(fixed)))
    return routes


@cache
def _route(method: str, template: str) -> re.Pattern[str]:
    path = re.sub(
        r"\{(\w+)(\+?)\}",
        lambda label: f"(?P<{label[1]}>{'.+' if label[2] else '[^/]+'})",
        template.partition("?")[0].rstrip("/"),
    )
    return re.compile(f"{method} {path}/?")


def _outside_body(operation: Any, request: Request) -> Iterator[tuple[str, Any]]:
    route = _route(request.method, operation.http["requestUri"]).fullmatch(f"{request.method} {request.path}")
    assert route
    places = {
        "uri": {label: [unquote(text)] for label, text in route.groupdict().items()},
        "querystring": parse_qs(request.query, keep_blank_values=True),
        "header": {header: [text] for header, text in request.headers.items()},
    }
    for field, member in operation.input_shape.members.items():
        location, key = member.serialization.get("location"), member.serialization.get("name", field)
        if texts := places.get(location, {}).get(key.lower() if location == "header" else key):
            yield field, texts if member.type_name == "list" else _FROM_TEXT.get(member.type_name, str)(texts[0])


def _decode_blobs(shape: Any, value: Any) -> Any:
    kind = shape and shape.type_name
    if kind == "blob" and isinstance(value, str):
        return base64.b64decode(value)
    if kind == "structure" and isinstance(value, dict):
        return {field: _decode_blobs(shape.members.get(field), member) for field, member in value.items()}
    if kind == "list" and isinstance(value, list):
        return [_decode_blobs(shape.member, item) for item in value]
    return value
