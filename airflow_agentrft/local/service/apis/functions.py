"""Lambda: functions that are uploaded as a zip, and really run."""

import base64
import hashlib
import io
import json
import zipfile
from dataclasses import dataclass
from datetime import UTC, datetime

from airflow_agentrft.local.lambda_process import Invocation, LambdaProcesses
from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.wire import Json

_MAX_ZIP_BYTES = 50 * 2**20
_MAX_UNZIPPED_BYTES = 250 * 2**20
_MAX_PAYLOAD_BYTES = 6 * 2**20
_MAX_TIMEOUT = 900
_LOG_TAIL_BYTES = 4096


@dataclass
class _Function:
    configuration: Json
    code: bytes
    processes: LambdaProcesses | None = None
    #: The highest version published from it. A deleted version's number is not used again.
    last_version: int = 0


class Functions(Api):
    def __init__(self, account: Account) -> None:
        super().__init__(account)
        #: By name and version, such as `reward:$LATEST` and `reward:1`.
        self._functions: dict[str, _Function] = {}
        self._ever_created: set[str] = set()
        self._started: list[LambdaProcesses] = []

    def was_created(self, arn: str) -> bool:
        """False for an ARN that a test only made up, as for a stub evaluator."""
        return _key({"FunctionName": arn}).partition(":")[0] in self._ever_created

    def run(self, arn: str, event: object) -> Invocation:
        """Call a function from inside the service, as a job does."""
        cloud = self.account.cloud
        with cloud.changed:
            function = self._find({"FunctionName": arn})
            settings = function.configuration
            if settings["State"] == "Pending":
                raise ApiError("ResourceConflictException", "The function is currently in the state Pending.", 409)
            if function.processes is None:
                variables = self._environment(settings)
                function.processes = LambdaProcesses(function.code, settings["Handler"], settings["Timeout"], variables)
                self._started.append(function.processes)
            processes = function.processes  # An update may replace them once the lock is released.
        invocation = processes.invoke(event, settings["FunctionArn"])
        if invocation.output:
            group = f"/aws/lambda/{settings['FunctionName']}"
            cloud.storage.append_log(self.account.region, group, "local", invocation.output[-100_000:])
        return invocation

    def close(self) -> None:
        self._functions.clear()
        for processes in self._started:
            processes.close()

    @operation("lambda", needs_keys=True)
    def create_function(self, params: Json) -> Json:
        name = (key := _key(params)).partition(":")[0]
        if key in self._functions:
            raise ApiError("ResourceConflictException", f"Function already exist: {name}", 409)
        if not self.account.cloud.storage.role_trusts(params["Role"], "lambda.amazonaws.com"):
            raise _bad_value("The role defined for the function cannot be assumed by Lambda.")
        if not params.get("Runtime", "").startswith("python3") or "." not in params.get("Handler", ""):
            raise _bad_value("The local service needs a Python runtime, and a handler such as module.function.")
        if len(name) > 64 or params.get("Timeout", 0) > _MAX_TIMEOUT:
            raise _bad_value(f"A function's name has at most 64 characters, and its timeout {_MAX_TIMEOUT} seconds.")
        code = _checked_zip(params["Code"])
        kept = ("Runtime", "Role", "Handler", "Description", "Timeout", "MemorySize", "Environment")
        settings = {"Description": "", "Timeout": 3, "MemorySize": 128} | {
            one: params[one] for one in kept if one in params
        }
        settings |= {"FunctionName": name, "FunctionArn": self.account.arn(f"function:{name}", "lambda")}
        settings |= {"Version": "$LATEST", "State": "Pending", "LastUpdateStatus": "Successful", **self._measures(code)}
        self._functions[key] = _Function(settings, code)
        self._ever_created.add(name)
        reply = dict(settings)
        self.after(self.account.cloud.phase_seconds, lambda: settings.update(State="Active"))
        return self.publish_version(params) if params.get("Publish") else reply

    @operation("lambda", needs_keys=True)
    def update_function_code(self, params: Json) -> Json:
        function, code = self._find(params), _checked_zip(params)
        function.code, function.processes = code, None
        function.configuration.update(self._measures(code))
        return self.publish_version(params) if params.get("Publish") else function.configuration

    @operation("lambda", needs_keys=True)
    def publish_version(self, params: Json) -> Json:
        latest = self._find(params)
        name, arn = latest.configuration["FunctionName"], latest.configuration["FunctionArn"]
        if (last := self._functions.get(f"{name}:{latest.last_version}")) and last.code == latest.code:
            return last.configuration
        latest.last_version += 1
        version = str(latest.last_version)
        settings = latest.configuration | {"Version": version, "FunctionArn": f"{arn}:{version}", "State": "Active"}
        self._functions[f"{name}:{version}"] = _Function(settings, latest.code)
        return settings

    @operation("lambda", needs_keys=True)
    def get_function_configuration(self, params: Json) -> Json:
        return self._find(params).configuration

    @operation("lambda", needs_keys=True)
    def get_function(self, params: Json) -> Json:
        return {"Configuration": self._find(params).configuration}

    @operation("lambda", needs_keys=True)
    def list_functions(self, params: Json) -> Json:
        return {"Functions": [one.configuration for key, one in self._functions.items() if key.endswith(":$LATEST")]}

    @operation("lambda", needs_keys=True)
    def delete_function(self, params: Json) -> Json:
        settings = self._find(params).configuration
        if settings["Version"] == "$LATEST":
            every_version = f"{settings['FunctionName']}:"
            self._functions = {key: one for key, one in self._functions.items() if not key.startswith(every_version)}
        else:
            del self._functions[_key(params)]
        return {}

    @operation("lambda", locked=False, needs_keys=True)
    def invoke(self, params: Json) -> Json:
        if params.get("InvocationType", "RequestResponse") != "RequestResponse":
            raise _bad_value("The local service takes only the invocation type RequestResponse.")
        too_large = f"The payload must be at most {_MAX_PAYLOAD_BYTES} bytes."
        if len(params.get("Payload", b"")) > _MAX_PAYLOAD_BYTES:
            raise ApiError("RequestEntityTooLargeException", too_large, 413)
        try:
            event = json.loads(params.get("Payload") or b"{}")
        except ValueError as error:
            raise ApiError("InvalidRequestContentException", "Could not parse request body into json") from error
        invocation = self.run(_key(params), event)
        if len(invocation.payload) > _MAX_PAYLOAD_BYTES:
            failure = {"errorType": "Function.ResponseSizeTooLarge", "errorMessage": too_large}
            invocation = Invocation(json.dumps(failure).encode(), True, invocation.output)
        reply = {"StatusCode": 200, "Payload": invocation.payload}
        if params.get("LogType") == "Tail":
            reply["LogResult"] = base64.b64encode(invocation.output.encode()[-_LOG_TAIL_BYTES:]).decode()
        return reply | {"FunctionError": "Unhandled"} if invocation.failed else reply

    def _measures(self, code: bytes) -> Json:
        now = datetime.fromtimestamp(self.account.now(), UTC)
        return {
            "CodeSize": len(code),
            "CodeSha256": base64.b64encode(hashlib.sha256(code).digest()).decode(),
            "LastModified": now.isoformat(timespec="milliseconds").replace("+00:00", "+0000"),
        }

    def _find(self, params: Json) -> _Function:
        if (function := self._functions.get(_key(params))) is None:
            raise ApiError("ResourceNotFoundException", f"Function not found: {params['FunctionName']}", 404)
        return function

    def _environment(self, settings: Json) -> dict[str, str]:
        """A function's own calls to AWS come back to this service, under keys that cannot deploy more code."""
        return {
            "AWS_LAMBDA_FUNCTION_NAME": settings["FunctionName"],
            "AWS_ENDPOINT_URL": self.account.cloud.url,
            "RFT_RUNTIME_ENDPOINT": self.account.cloud.url,
            **dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), self.account.region),
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "lambda"),
            **settings.get("Environment", {}).get("Variables", {}),
        }


def _key(params: Json) -> str:
    name, _, version = params["FunctionName"].rpartition("function:")[2].partition(":")
    return f"{name}:{params.get('Qualifier') or version or '$LATEST'}"


def _bad_value(message: str) -> ApiError:
    return ApiError("InvalidParameterValueException", message)


def _checked_zip(fields: Json) -> bytes:
    if "ZipFile" not in fields:
        # Any caller may write to the local S3, so code from there could be anyone's.
        raise _bad_value("The local service takes code only as a ZipFile.")
    code: bytes = fields["ZipFile"]
    if len(code) > _MAX_ZIP_BYTES:
        raise ApiError("RequestEntityTooLargeException", f"The zip must be at most {_MAX_ZIP_BYTES} bytes.", 413)
    try:
        unzipped = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(code)).infolist())
    except zipfile.BadZipFile as error:
        raise _bad_value("Could not unzip uploaded file. Please check your file, then try to upload again.") from error
    if unzipped > _MAX_UNZIPPED_BYTES:
        raise _bad_value(f"Unzipped size must be smaller than {_MAX_UNZIPPED_BYTES} bytes")
    return code
