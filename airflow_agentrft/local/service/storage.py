"""S3, IAM, STS and CloudWatch Logs, kept by moto: over HTTP for clients, and directly for the service itself."""

import io
import json
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from airflow_agentrft.errors import InvalidInputError, MissingExtraError
from airflow_agentrft.local.service.http.wire import Request, Response

ACCOUNT = "123456789012"

# moto's state belongs to the process, and its S3 and Logs are not safe across threads.
_LOCK = threading.RLock()
# Where Docker is installed, these parts of moto run the caller's code in it.
_RUN_CODE = ("awslambda", "lambda", "batch", "cloudformation")


def bucket_and_key(uri: str) -> tuple[str, str]:
    if not uri.startswith("s3://"):
        raise InvalidInputError(f"{uri!r} is not an S3 URI. Write it as s3://bucket/key.")
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _trusts(policy: dict[str, Any], service: str, action: str) -> bool:
    """Conditions are not evaluated: an Allow always counts, and a Deny only if it has none."""

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    allowed = False
    for statement in listed(policy.get("Statement", [])):
        principal = statement.get("Principal", {})
        if principal != "*" and service not in listed(principal.get("Service")):
            continue
        patterns = listed(statement.get("Action", statement.get("NotAction", [])))
        if any(fnmatchcase(action.lower(), pattern.lower()) for pattern in patterns) != ("Action" in statement):
            continue
        if statement["Effect"] == "Allow":
            allowed = True
        elif "Condition" not in statement:
            return False
    return allowed


def _guarded(name: str, app: Any) -> Any:
    def check_first(environ: dict[str, Any], start_response: Any) -> Any:
        environ["agentrft.require_keys"]()
        return app(environ, start_response)

    return check_first if name.startswith(_RUN_CODE) else app


class Storage:
    def __init__(self, region: str) -> None:
        try:
            from moto.backends import get_backend
            from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
        except ImportError as error:
            raise MissingExtraError.of("local", "The local service") from error
        self._region = region
        self._backends: dict[str, Any] = {name: get_backend(name) for name in ("s3", "iam", "logs")}
        self._app = DomainDispatcherApplication(lambda name: _guarded(str(name), create_backend_app(name)))

    def answer(self, request: Request, require_keys: Callable[[], None]) -> Response:
        from werkzeug.test import run_wsgi_app

        headers = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in request.headers.items()}
        for framing in ("HTTP_TRANSFER_ENCODING", "HTTP_CONTENT_LENGTH"):
            headers.pop(framing, None)
        environ = {
            "REQUEST_METHOD": request.method,
            "SCRIPT_NAME": "",
            "PATH_INFO": unquote(request.path, "latin-1"),
            "RAW_URI": f"{request.path}?{request.query}" if request.query else request.path,
            "QUERY_STRING": request.query,
            "CONTENT_TYPE": headers.pop("HTTP_CONTENT_TYPE", ""),
            "CONTENT_LENGTH": str(len(request.body)),
            "SERVER_NAME": "127.0.0.1",
            "SERVER_PORT": "80",
            "SERVER_PROTOCOL": "HTTP/1.1",
            "wsgi.url_scheme": "http",
            "wsgi.input": io.BytesIO(request.body),
            "wsgi.errors": sys.stderr,
            "agentrft.require_keys": require_keys,
            **headers,
        }
        with _LOCK if request.service in ("s3", "logs", "") else nullcontext():
            chunks, status, reply_headers = run_wsgi_app(self._app, environ, buffered=True)
            return Response(int(status[:3]), b"".join(chunks), dict(reply_headers))

    def reset(self) -> None:
        from moto.core.base_backend import BackendDict
        from moto.core.model_instances import reset_model_data

        with _LOCK:
            for bucket in self._s3.buckets.values():
                for _, versions in bucket.keys.iterlists():
                    for version in versions:
                        getattr(version, "dispose", lambda: None)()
            BackendDict.reset()
            reset_model_data()
            self._backends["s3"].bucket_accounts.clear()

    @property
    def _s3(self) -> Any:
        return self._backends["s3"][ACCOUNT]["aws"]

    def has_bucket(self, uri: str) -> bool:
        return uri.startswith("s3://") and bucket_and_key(uri)[0] in self._s3.buckets

    def put(self, uri: str, content: bytes) -> None:
        """Write an object, and its bucket if there is none."""
        bucket, key = bucket_and_key(uri)
        if not 3 <= len(bucket) <= 63:
            raise InvalidInputError(f"A bucket's name has 3 to 63 characters. Choose another than {bucket!r}.")
        with _LOCK:
            if bucket not in self._s3.buckets:
                self._s3.create_bucket(bucket, self._region)
            if key:
                self._s3.put_object(bucket, key, content, disable_notification=True)

    def get(self, uri: str) -> bytes | None:
        with _LOCK:
            found = self._s3.get_object(*bucket_and_key(uri)) if self.has_bucket(uri) else None
            return None if found is None else bytes(found.value)

    def under(self, prefix: str) -> list[str]:
        """The URIs of the objects that start with `prefix`, leaving out folder markers."""
        if not self.has_bucket(prefix):
            return []
        bucket, start = bucket_and_key(prefix)
        with _LOCK:
            keys = [key for key in self._s3.buckets[bucket].keys if key.startswith(start) and not key.endswith("/")]
            return sorted(f"s3://{bucket}/{key}" for key in keys if self._s3.get_object(bucket, key) is not None)

    def append_log(self, region: str, group: str, stream: str, line: str) -> None:
        with _LOCK:
            logs = self._backends["logs"][ACCOUNT][region]
            if group not in logs.groups:
                logs.create_log_group(group, {})
            if stream not in logs.groups[group].streams:
                logs.create_log_stream(group, stream)
            logs.put_log_events(group, stream, [{"timestamp": int(time.time() * 1000), "message": line}])

    def create_role(self, name: str, principals: list[str], allows: str = "s3:*") -> str:
        """The service enforces no permissions. `allows` is for the checks that read a role's policies."""
        statement = {
            "Effect": "Allow",
            "Principal": {"Service": principals},
            "Action": ["sts:AssumeRole", "sts:TagSession"],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        arn = f"arn:aws:iam::{ACCOUNT}:role/{name}"
        path, _, bare_name = f"/{name}".rpartition("/")
        if self._role(arn) is None:
            iam, grant = self._backends["iam"][ACCOUNT]["aws"], {"Effect": "Allow", "Action": allows, "Resource": "*"}
            iam.create_role(bare_name, policy, f"{path}/", None, "", [], "3600")
            iam.put_role_policy(bare_name, "local", json.dumps({"Version": "2012-10-17", "Statement": [grant]}))
        return arn

    def role_trusts(self, arn: str, principal: str, action: str = "sts:AssumeRole") -> bool:
        role = self._role(arn)
        policy = json.loads(role.assume_role_policy_document) if role else {}
        return _trusts(policy, principal, action)

    def _role(self, arn: str) -> Any:
        return next(
            (role for role in list(self._backends["iam"][ACCOUNT]["aws"].roles.values()) if role.arn == arn), None
        )
