"""HTTP on loopback: requests, replies and a keep-alive server with one thread a connection."""

import contextlib
import json
import re
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

_CREDENTIAL = re.compile(r"AWS4-HMAC-SHA256 Credential=([^/]+)/\d{8}/([^/]+)/([^/]+)/aws4_request,.*Signature=\w")


@dataclass(slots=True)
class Request:
    """Header names are lower case. The last three fields come from the SigV4 header, and are empty without one."""

    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes
    access_key: str = ""
    region: str = ""
    service: str = ""


@dataclass(slots=True)
class Response:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def json(cls, payload: object, status: int = 200, content_type: str = "application/json") -> "Response":
        return cls(status, json.dumps(payload).encode(), {"Content-Type": content_type})


def present(fields: Json) -> Json:
    """AWS leaves a field out where we would hold None."""
    return {key: value for key, value in fields.items() if value is not None}


class Server(ThreadingHTTPServer):
    """`answer` returns None to drop the connection without a reply."""

    request_queue_size = 1024

    def __init__(self, port: int, answer: Callable[[Request], Response | None]) -> None:
        self.answer = answer
        self.connections: set[socket.socket] = set()
        super().__init__(("127.0.0.1", port), _Handler)
        threading.Thread(target=self.serve_forever, args=(0.05,), name="local-service", daemon=True).start()

    def server_bind(self) -> None:
        # The base class also looks the host's name up, which can take seconds.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def _serve(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        path, _, query = self.path.partition("?")
        try:
            body = self._read_body(headers)
        except ValueError:
            self.send_error(400, "The length of the body is not a number")
            return
        signed = _CREDENTIAL.match(headers.get("authorization", ""))
        response = self.server.answer(
            Request(self.command, path, query, headers, body, *signed.groups() if signed else ())
        )
        if response is None:
            self.close_connection = True
        else:
            self._write(response)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _read_body(self, headers: Mapping[str, str]) -> bytes:
        if "chunked" not in headers.get("transfer-encoding", ""):
            return self.rfile.read(max(0, int(headers.get("content-length", 0))))
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def _write(self, response: Response) -> None:
        headers = {name: value for name, value in response.headers.items() if name.lower() != "content-length"}
        # A HEAD reply states the length of the body that it leaves out.
        headers = response.headers if self.command == "HEAD" else headers | {"Content-Length": str(len(response.body))}
        phrase = self.responses.get(response.status, ("",))[0]
        head = f"HTTP/1.1 {response.status} {phrase}\r\n" + "".join(f"{k}: {v}\r\n" for k, v in headers.items())
        self.wfile.write(
            f"{head}\r\n".encode("latin-1", "replace") + (b"" if self.command == "HEAD" else response.body)
        )

    def log_message(self, format: str, *args: Any) -> None:
        """`LocalService.calls` is the access log."""
