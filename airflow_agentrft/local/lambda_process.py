"""Runs a Lambda zip in subprocesses that see only the zip, the standard library and boto3.

It keeps the worker's packages and settings out, as Lambda would. It is no security sandbox.
"""

import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

#: What Lambda's Python runtime has installed: boto3 and its dependencies.
_LAMBDA_PACKAGES = ("boto3", "botocore", "s3transfer", "jmespath", "dateutil", "six", "urllib3")


@dataclass(frozen=True)
class Invocation:
    payload: bytes
    #: Whether `payload` describes an error, as Lambda's `FunctionError` says.
    failed: bool
    #: What the function printed.
    output: str


class LambdaProcesses:
    """A process serves one call at a time and is kept for the next, like a warm Lambda. Close it when done."""

    def __init__(self, code: bytes, handler: str, timeout: float, environment: Mapping[str, str]) -> None:
        self._handler, self._timeout = handler, timeout
        self._folder = tempfile.TemporaryDirectory(prefix="agentrft-lambda-", ignore_cleanup_errors=True)
        self._task, self._runtime = (Path(self._folder.name, name).resolve() for name in ("task", "runtime"))
        self._task.mkdir()
        self._runtime.mkdir()
        with zipfile.ZipFile(io.BytesIO(code)) as archive:
            archive.extractall(self._task)
        for spec in filter(None, map(find_spec, _LAMBDA_PACKAGES)):
            origin = Path(str(spec.origin))
            target = origin.parent if spec.submodule_search_locations else origin
            (self._runtime / target.name).symlink_to(target)
        self._environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
            "HOME": self._folder.name,
            "LAMBDA_TASK_ROOT": str(self._task),
            "AWS_EC2_METADATA_DISABLED": "true",
            **{name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            **environment,
        }
        self._idle: list[_Process] = []
        self._all: list[_Process] = []

    def invoke(self, event: object, arn: str = "") -> Invocation:
        try:
            process = self._idle.pop()
        except IndexError:
            self._all.append(process := _Process(self._handler, self._task, self._runtime, self._environment))
        name, _, version = arn.rpartition(":function:")[2].partition(":")
        context = {
            "invoked_function_arn": arn,
            "function_name": name,
            "function_version": version or "$LATEST",
            "aws_request_id": str(uuid.uuid4()),
        }
        answer = process.exchange({"event": event, "context": context, "timeout": self._timeout}, self._timeout)
        invocation = Invocation(json.dumps(next(iter(answer.values()))).encode(), "error" in answer, process.output())
        if process.alive:
            self._idle.append(process)
        return invocation

    def close(self) -> None:
        while self._all:
            self._all.pop().close()
        self._folder.cleanup()


class _Process:
    def __init__(self, handler: str, task: Path, runtime: Path, environment: Mapping[str, str]) -> None:
        self._log = task.with_name(f"{uuid.uuid4().hex}.log")
        self._read_bytes = 0
        self._timed_out = False
        script = Path(__file__).with_name("lambda_runtime.py")
        with self._log.open("ab") as log:
            # -I and -S hide this machine's packages, so that a module missing from the zip is missing here too.
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-S", "-u", "-X", "utf8", str(script), handler, str(task), str(runtime)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=task,
                env=environment,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return not self._timed_out and self._child.returncode is None

    def exchange(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """`{"reply": ...}` or `{"error": ...}`."""
        assert self._child.stdin
        assert self._child.stdout
        timer, line = threading.Timer(timeout, self._time_out), b""
        timer.daemon = True
        timer.start()
        # ValueError: the pipes were closed from another thread, because the service is being reset.
        with suppress(OSError, ValueError):
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
            self._child.stdin.flush()
            line = self._child.stdout.readline()
        timer.cancel()
        if line.endswith(b"\n"):
            return dict(json.loads(line))
        self.close()
        if self._timed_out:
            return {
                "error": {
                    "errorType": "Sandbox.Timedout",
                    "errorMessage": f"Task timed out after {timeout:.2f} seconds",
                }
            }
        return {"error": {"errorType": "Runtime.ExitError", "errorMessage": "Runtime exited without a reply"}}

    def output(self) -> str:
        """What it has printed since this was last asked."""
        with suppress(FileNotFoundError), self._log.open("rb") as log:
            log.seek(self._read_bytes)
            self._read_bytes += len(printed := log.read())
            return printed.decode(errors="replace")
        return ""

    def close(self) -> None:
        self._kill()
        self._child.wait()
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            with suppress(OSError):
                pipe.close()

    def _time_out(self) -> None:
        self._timed_out = True
        self._kill()

    def _kill(self) -> None:
        if self._child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
