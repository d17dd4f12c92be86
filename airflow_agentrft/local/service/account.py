"""The account in one region, and the base class of each group of AWS operations that it serves."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, cast

from airflow_agentrft.local.service.cloud import Cloud
from airflow_agentrft.local.service.errors import invalid
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.storage import ACCOUNT

MAX_TAGS = 50

SomeApi = TypeVar("SomeApi", bound="Api")
Handler = TypeVar("Handler", bound=Callable[..., Any])


class Account:
    def __init__(self, cloud: Cloud, region: str) -> None:
        self.cloud = cloud
        self.region = region
        self.tags: dict[str, dict[str, str]] = {}
        self._apis: dict[type[Api], Api] = {}

    def api(self, kind: type[SomeApi]) -> SomeApi:
        """This region's instance of `kind`, made on first use."""
        if kind not in self._apis:
            with self.cloud.changed:
                if kind not in self._apis:
                    self._apis[kind] = kind(self)
        return cast(SomeApi, self._apis[kind])

    def close(self) -> None:
        for api in list(self._apis.values()):
            api.close()

    def now(self) -> float:
        return round(time.time() + self.cloud.clock_skew, 3)

    def arn(self, resource: str, service: str = "sagemaker") -> str:
        return f"arn:aws:{service}:{self.region}:{ACCOUNT}:{resource}"

    def check_tags(self, tags: list[Json]) -> dict[str, str]:
        by_key = {tag["Key"]: tag["Value"] for tag in tags}
        if len(by_key) < len(tags):
            raise invalid("Tag keys must be unique.")
        return by_key

    def tag(self, arn: str, tags: list[Json]) -> None:
        merged = self.tags.get(arn, {}) | self.check_tags(tags)
        if len(merged) > MAX_TAGS:
            raise invalid(f"A resource holds at most {MAX_TAGS} tags.")
        self.tags[arn] = merged

    def tag_list(self, arn: str) -> list[Json]:
        if arn not in self.tags:
            raise invalid(f"Resource {arn} does not exist.")
        return [{"Key": key, "Value": value} for key, value in sorted(self.tags[arn].items())]


class Api:
    """A group of AWS operations and the state behind them. Each region has one instance, which a reset discards."""

    #: The names that it reads from `Cloud.quotas`, each with its code in Service Quotas if that is known.
    quota_codes: ClassVar[Mapping[str, str | None]] = {}

    def __init__(self, account: Account) -> None:
        self.account = account

    def after(self, seconds: float, change: Callable[[], object]) -> None:
        """Make a change of state later, under the lock. With 0 it is made at once, and with infinity never."""
        cloud = self.account.cloud

        def apply() -> None:
            with cloud.changed:
                change()
                cloud.changed.notify_all()

        if seconds:
            cloud.timers.after(seconds, apply)
        else:
            apply()

    def close(self) -> None:
        """Release processes and files. Called when the service is reset or closed."""


@dataclass(frozen=True, slots=True)
class Operation:
    service: str
    locked: bool
    rate: float | None
    needs_keys: bool


def operation(
    service: str, *, locked: bool = True, rate: float | None = None, needs_keys: bool = False
) -> Callable[[Handler], Handler]:
    """Mark a method of an `Api` as the handler of the boto3 call with the same name.

    It gets the call's checked arguments and returns the reply's fields, or a `Response` to send as it is.

    :param service: boto3's name for the service.
    :param locked: run it under `Cloud.changed`. Turn this off for a slow handler, which then takes the lock itself.
    :param rate: calls a second above which it is throttled while `rate_limits` is on.
    :param needs_keys: refuse a caller that lacks the service's secret key. Set it on whatever takes or runs code.
    """

    def mark(handler: Handler) -> Handler:
        vars(handler)["operation"] = Operation(service, locked, rate, needs_keys)
        return handler

    return mark
