"""Routes each request to an `Api`, MLflow, a mounted route or moto, through the call log and the faults."""

import inspect
import json
import logging
import re
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from email.utils import formatdate
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

from botocore import xform_name
from botocore.model import OperationNotFoundError

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.service.account import Account, Api, Operation
from airflow_agentrft.local.service.apis.mlflow_apps import MlflowApps
from airflow_agentrft.local.service.cloud import Cloud
from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.faults import XML_SERVICES, Call, Fault, RateLimiter, faulty_reply
from airflow_agentrft.local.service.http.protocols import (
    AWS_JSON,
    check_params,
    find_operation,
    read_params,
    write_reply,
)
from airflow_agentrft.local.service.http.signatures import require_signature
from airflow_agentrft.local.service.http.validation import service_model
from airflow_agentrft.local.service.http.wire import Json, Request, Response

log = logging.getLogger(__name__)

Route = Callable[[Request], Response | None]

# No bucket's name starts with an underscore, so this hides none.
MLFLOW_PATH = "/_mlflow"

#: These services have no model in botocore. A call's operation is its path, such as `runs/get`.
_NAMED_BY_PATH = ("mlflow", "runtime")
#: moto answers these, and S3.
_MOTO_SERVICES = ("sts", "logs", "iam", "cloudformation")
#: The names that `_s3_operation` gives.
_S3_OPERATIONS = [
    "ListObjectsV2",
    "ListObjectVersions",
    "GetBucketPolicy",
    *(method + target for method in ("Get", "Put", "Post", "Head", "Delete") for target in ("Object", "Bucket")),
]
_ERROR_CODE = re.compile(rb'<Code>([\w.]+)</Code>|"(?:__type|error_code)": ?"([\w.#]+)"')


class Gateway:
    def __init__(self, cloud: Cloud, account_in: Callable[[str], Account]) -> None:
        self._cloud, self._account_in = cloud, account_in
        self.routes: list[Route] = []
        self._handlers: dict[tuple[str, str], tuple[type[Api], Callable[[Api, Json], Any], Operation]] = {}
        self._services: list[str] = []
        self.reset()

    def serve(self, kind: type[Api]) -> None:
        for name, method in inspect.getmembers(kind, lambda member: hasattr(member, "operation")):
            self._handlers[method.operation.service, name] = kind, method, method.operation
            if method.operation.service not in self._services:
                self._services.append(method.operation.service)

    def reset(self) -> None:
        self.calls: list[Call] = []
        self.faults: list[Fault] = []
        self.before: list[Fault] = []
        self.after: list[Fault] = []
        self.limiter: RateLimiter | None = None

    def check_pattern(self, operation: str, service: str) -> None:
        """Raise if no call could match. Otherwise a typo would let a test pass without testing anything."""
        known = [*self._services, "s3", *_MOTO_SERVICES, *_NAMED_BY_PATH]
        services = [name for name in known if fnmatchcase(name, service)]
        if not services:
            raise InvalidInputError(f"The local service has no service {service!r}. Choose from {', '.join(known)}.")
        if not any(_has_operation(name, operation) for name in services):
            raise InvalidInputError(
                f"No operation of {'any service' if service == '*' else service} matches {operation!r}. "
                "Spell it as AWS does, such as 'CreateTrainingJob', and check `service`."
            )

    def answer(self, request: Request) -> Response | None:
        call = _identify(request, self._services)
        self.calls.append(call)
        _notify(self.before, call)
        fault = next((str(fault.action) for fault in self.faults if fault.claims(call)), None)
        response = None
        try:
            is_served = fault is None or fault == "lost_reply"
            response = self._serve(request, call) if is_served else faulty_reply(fault, call)
        except ApiError as error:
            response = _error_reply(error, call)
        except Exception as error:
            log.exception("The local service failed on %s", call.operation)
            response = _error_reply(ApiError("InternalFailure", f"The local service failed: {error!r}", 500), call)
        if response is None or fault in ("lost_reply", "malformed", "unavailable"):
            call.code = fault or ""
        elif response.status < 400:
            call.code = "OK"
        else:
            found = _ERROR_CODE.search(response.body)
            call.code = (found[1] or found[2]).decode() if found else str(response.status)
        _notify(self.after, call)
        if response is None or fault == "lost_reply":
            return None
        headers = {name: value for name, value in response.headers.items() if name.lower() != "date"}
        headers["Date"] = formatdate(time.time() + self._cloud.clock_skew, usegmt=True)
        return Response(response.status, response.body, headers)

    def _serve(self, request: Request, call: Call) -> Response:
        if call.service == "mlflow":
            return self._serve_mlflow(request, call)
        if (call.service, xform_name(call.operation)) in self._handlers:
            return self._serve_api(request, call)
        for route in list(self.routes):
            if response := route(request):
                return response
        if call.service in self._services:
            raise ApiError("UnknownOperationException", f"The local service does not implement {call.operation}.")
        if call.operation == "SimulatePrincipalPolicy":
            # moto lacks it, and the SageMaker SDK carries on after a refusal.
            raise ApiError("AccessDenied", "The local service does not evaluate IAM policies.", 403)
        if request.service == "sagemaker" or (not request.service and request.path == "/"):
            raise ApiError("UnknownOperationException", f"The local service has no route {request.path}.", 404)
        return self._cloud.storage.answer(request, lambda: require_signature(request, self._cloud.secret_key))

    def _serve_api(self, request: Request, call: Call) -> Response:
        kind, method, marked = self._handlers[call.service, xform_name(call.operation)]
        if not request.access_key:
            raise ApiError("MissingAuthenticationTokenException", "The request is not signed.")
        if marked.needs_keys:
            require_signature(request, self._cloud.secret_key)
        if self.limiter and marked.rate and not self.limiter.allows(call, marked.rate):
            raise ApiError("ThrottlingException", "Rate exceeded")
        # Read afresh, so that a handler that changes its arguments leaves the call log as it was.
        params = read_params(call.service, call.operation, request)
        check_params(call.service, call.operation, params)
        api = self._account_in(request.region).api(kind)
        with self._cloud.changed if marked.locked else nullcontext():
            result = method(api, params)
            return result if isinstance(result, Response) else write_reply(call.service, call.operation, result)

    def _serve_mlflow(self, request: Request, call: Call) -> Response:
        if not self._cloud.mlflow.enabled:
            raise ApiError("TEMPORARILY_UNAVAILABLE", "MLflow is off. Start the local service with it.", 503)
        if not request.access_key:
            raise ApiError("UNAUTHENTICATED", "The request has no SigV4 signature.", 403)
        arn = call.params["arn"]
        workspace = self._account_in(request.region).api(MlflowApps).workspace(arn)
        if workspace is None:
            raise ApiError("PERMISSION_DENIED", f"There is no MLflow resource {arn!r} in {request.region}.", 403)
        if request.service != (signer := "sagemaker" if ":mlflow-app/" in arn else "sagemaker-mlflow"):
            raise ApiError("PERMISSION_DENIED", f"Requests to {arn} must be signed for the service {signer}.", 403)
        return self._cloud.mlflow.forward(workspace, request, request.path.removeprefix(MLFLOW_PATH))


def _has_operation(service: str, pattern: str) -> bool:
    if service in _NAMED_BY_PATH:
        return not re.search("[A-Z_]", pattern)
    names = _S3_OPERATIONS if service == "s3" else service_model(service).operation_names
    return any(fnmatchcase(name, pattern) for name in names)


def _notify(callbacks: list[Fault], call: Call) -> None:
    for callback in list(callbacks):
        if callable(callback.action) and callback.claims(call):
            try:
                callback.action(call)
            except Exception:
                log.exception("A callback on %s failed", call.operation)


def _identify(request: Request, served: list[str]) -> Call:
    service, operation, params = request.service, request.path.strip("/"), {}
    if request.path.startswith(f"{MLFLOW_PATH}/"):
        arn = request.headers.get("x-sm-mlflow-app-arn") or request.headers.get("x-mlflow-sm-tracking-server-arn", "")
        service, operation = "mlflow", request.path.rpartition("/mlflow/")[2]
        params = dict(parse_qsl(request.query)) | _json_object(request.body) | {"arn": arn}
    elif service == "s3":
        bucket, _, key = unquote(request.path[1:]).partition("/")
        operation, params = _s3_operation(request, key), {"Bucket": bucket, "Key": key} | dict(parse_qsl(request.query))
    elif service in ("sts", "cloudformation", "iam"):
        params = dict(parse_qsl(request.body.decode(errors="replace")))
        operation = params.pop("Action", "")
    elif found := _served_operation(request, served):
        service, operation = found
        with suppress(ApiError, OperationNotFoundError):
            params = read_params(service, operation, request)
    elif target := request.headers.get("x-amz-target"):
        operation, params = target.rpartition(".")[2], _json_object(request.body)
    elif service in ("sagemaker", ""):
        # The job runtime signs as SageMaker, but an outage of the control plane should not reach it.
        service = "runtime"
    return Call(time.time(), service, operation, request.access_key, request.region, params)


def _served_operation(request: Request, served: list[str]) -> tuple[str, str] | None:
    for service in served:
        if operation := find_operation(service, request):
            return service, operation
    return None


def _s3_operation(request: Request, key: str) -> str:
    if not key and request.method == "GET" and "list-type=2" in request.query:
        return "ListObjectsV2"
    if not key and request.method == "GET" and "versions" in request.query:
        return "ListObjectVersions"
    if not key and request.method == "GET" and request.query == "policy":
        return "GetBucketPolicy"
    return request.method.title() + ("Object" if key else "Bucket")


def _json_object(body: bytes) -> Json:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _error_reply(error: ApiError, call: Call) -> Response:
    if call.service == "mlflow":
        return Response.json({"error_code": error.code, "message": str(error)}, error.status)
    if call.service not in XML_SERVICES:
        return Response.json({"__type": error.code, "message": str(error), **error.fields}, error.status, AWS_JSON)
    body = f"<Error><Code>{error.code}</Code><Message>{escape(str(error))}</Message></Error>"
    body = body if call.service == "s3" else f"<ErrorResponse>{body}</ErrorResponse>"
    return Response(error.status, body.encode(), {"Content-Type": "text/xml"})
