"""A training sandbox, and the model endpoints that play in it, from Airflow connections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_agentrft import rendered
from airflow_agentrft.errors import ConnectionMissingError, InvalidInputError

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from airflow_agentrft.agents.chat import ChatEndpoint
    from airflow_agentrft.agents.sandbox import SandboxClient


class SandboxHook(BaseHook):
    """Connect to a server that speaks AgentScope's training-sandbox protocol.

    :param sandbox_conn_id: An HTTP connection. Its password, if any, is sent as a bearer token, and `timeout` in its
        extra is the number of seconds to wait for each reply.
    """

    def __init__(self, sandbox_conn_id: str = "sandbox_default") -> None:
        super().__init__()
        self.sandbox_conn_id = sandbox_conn_id

    def get_conn(self) -> SandboxClient:
        """Return a new `SandboxClient`. Use it in a `with` block, so that its instances are released at the end."""
        from airflow_agentrft.agents.sandbox import SandboxClient

        return SandboxClient(**_server(self.sandbox_conn_id))


def chat_endpoint(conn_id: str, model_name: str, sampling: Mapping[str, Any] | None = None) -> ChatEndpoint:
    """A client for the model at this HTTP connection. Its token and timeout are read as for a sandbox."""
    from airflow_agentrft.agents.chat import ChatEndpoint

    return ChatEndpoint(model=model_name, sampling=sampling, **_server(conn_id))


def base_url(connection: Connection) -> str:
    host, schema = (connection.host or "").strip(), (connection.schema or "").strip("/")
    # The HTTP provider keeps the protocol in `schema`, while a connection given as a URI has its path there.
    scheme, path = (schema, "") if schema in ("http", "https") else (connection.conn_type, schema)
    try:
        parts = urlsplit(host if "://" in host else f"{'https' if scheme == 'https' else 'http'}://{host}")
        port = f":{connection.port}" if connection.port and not parts.port else ""
    except ValueError:
        parts = None
    if not parts or not parts.hostname:
        raise InvalidInputError(f"Give the connection {connection.conn_id!r} a host, such as http://10.0.0.5:8000.")
    return parts._replace(netloc=parts.netloc + port, path=f"{parts.path.rstrip('/')}/{path}".rstrip("/")).geturl()


def _server(conn_id: str) -> dict[str, Any]:
    try:
        connection = BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        raise ConnectionMissingError(
            f"The Airflow connection {conn_id!r} was not found. Create it as an HTTP connection, or name another."
        ) from None
    timeout = rendered.seconds(f"The timeout in the extra of {conn_id!r}", connection.extra_dejson.get("timeout"))
    return {"url": base_url(connection), "token": connection.password} | ({"timeout": timeout} if timeout else {})
