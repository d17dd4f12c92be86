"""boto3 clients for one identity."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

#: `agentrft doctor` checks that each exists.
PRIVATE_NAMES = {"boto3:Session()._session": (), "botocore.loaders:create_loader": ()}


class AwsClients:
    """Makes each service's client once. Safe to share between threads."""

    def __init__(
        self,
        session: Any,
        *,
        verify: bool | str | None = None,
        config: Any = None,
        endpoint_for: Callable[[str], str | None] = lambda service: None,
    ) -> None:
        self.session = session
        self.verify = verify
        self.config = config
        self.endpoint_for = endpoint_for
        self._clients: dict[tuple[str, bool, str | None], Any] = {}
        self._lock = threading.Lock()

    @property
    def region(self) -> str:
        return self.session.region_name or ""

    @cached_property
    def account(self) -> str:
        return str(self.client("sts").get_caller_identity()["Account"])

    def client(self, service: str, *, single_try: bool = False, region: str | None = None) -> Any:
        """With `single_try`, botocore neither retries nor waits long: the caller does its own retrying."""
        from botocore.config import Config

        key = (service, single_try, region)
        with self._lock:
            if key not in self._clients:
                config = Config(connect_timeout=10, read_timeout=15 if single_try else 60)
                config = config.merge(self.config) if self.config else config
                if single_try:
                    config = config.merge(Config(retries={"total_max_attempts": 1}))
                self._clients[key] = self.session.client(
                    service, region, endpoint_url=self.endpoint_for(service), verify=self.verify, config=config
                )
            return self._clients[key]


def share_service_models(session: Any) -> None:
    """Each boto3 session would parse its own 20 MiB copy of SageMaker's model. The models hold no credentials."""
    _share(session._session)


def service_model(service: str) -> Any:
    """What the installed botocore knows of a service. Needs no credentials and no region."""
    from botocore.session import get_session

    _share(core := get_session())
    return core.get_service_model(service)


def _share(core: Any) -> None:
    core.register_component("data_loader", _loader(core.get_config_variable("data_path")))


@cache
def _loader(data_path: str | None) -> Any:
    from botocore.loaders import create_loader

    return create_loader(data_path)
