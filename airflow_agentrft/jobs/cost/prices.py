"""Prices in US dollars: the user's own, or else those of AWS's Price List."""

from __future__ import annotations

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message, is_denied, is_transient
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.jobs.cost.products import HOUR, MILLION_TOKENS, Product, hosting, products_of, token_unit
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

#: The Price List is served from a few regions only, and each of them has the prices of all.
_PRICE_LIST_REGION = "us-east-1"
CACHE_SECONDS = 24 * 3600.0
RETRY_SECONDS = 5.0
#: The Price List's units, as ours and the factor that converts the price.
_UNITS = {
    **dict.fromkeys(("hrs", "hour", "hours"), (HOUR, 1)),
    "1m tokens": (MILLION_TOKENS, 1),
    "1k tokens": (MILLION_TOKENS, 1000),
}


def dollars(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    return f"${usd:.4f}" if 0.00005 <= usd < 0.1 and round(usd, 4) != round(usd, 2) else f"${usd:,.2f}"


@dataclass(frozen=True)
class Price:
    product: str
    #: Dollars for each unit, such as `hour` or `million_prefill_tokens`.
    usd_per: dict[str, float]
    source: str

    @property
    def hourly(self) -> float | None:
        return self.usd_per.get(HOUR)

    def __str__(self) -> str:
        rates = ", ".join(f"{dollars(usd)} per {unit.replace('_', ' ')}" for unit, usd in self.usd_per.items())
        return f"{rates} ({self.source})"


class NoPriceError(Exception):
    """Says why, and how to give the price. `transient` means that the Price List may answer later."""

    def __init__(self, product: Product, why: str, *, transient: bool = False) -> None:
        example = json.dumps({product.name: dict.fromkeys(product.billed_by[0], "USD")}).replace('"USD"', "<USD>")
        super().__init__(
            f"There is no price for {product.name}: {why}. Give it in Airflow's option [agentrft] prices, as {example}."
        )
        self.transient = transient


class PriceList:
    """The prices of one region.

    :param own: The user's prices as JSON text. Each key is a product's name, or a pattern of names.
    :param cache: A folder in which the processes of one machine share what they have looked up.
    """

    def __init__(self, aws: AwsClients, own: str | None = None, cache: Path | None = None) -> None:
        self._aws, self._own, self._cache = aws, own, cache
        self._known: dict[str, Price | NoPriceError] = {}

    def through(self, aws: AwsClients) -> PriceList:
        """The same settings, for another connection or region."""
        return PriceList(aws, self._own, self._cache)

    def of_job(self, job: Job) -> Price:
        """Raises `NoPriceError`."""
        parts = [(self.of(product), count) for product, count in products_of(job)]
        if not job.instances:
            return parts[0][0]
        name = " + ".join(price.product if count == 1 else f"{count} x {price.product}" for price, count in parts)
        source = " and ".join(dict.fromkeys(price.source for price, _ in parts))
        return Price(name, {HOUR: sum(price.usd_per[HOUR] * count for price, count in parts)}, source)

    def of_hosting(self, instance_type: str) -> Price:
        """Raises `NoPriceError`."""
        return self.of(hosting(instance_type))

    def of(self, product: Product) -> Price:
        if product.name not in self._known:
            try:
                self._known[product.name] = self._own_price(product) or self._list_price(product)
            except NoPriceError as error:
                self._known[product.name] = error
        if isinstance(known := self._known[product.name], NoPriceError):
            raise known
        return known

    def _own_price(self, product: Product) -> Price | None:
        try:
            own = msgspec.json.decode((self._own or "").strip() or "{}", type=dict[str, dict[str, float]])
        except msgspec.DecodeError as error:
            raise NoPriceError(product, f"the configured prices cannot be read ({error})") from None
        matching = [pattern for pattern in own if fnmatchcase(product.name.lower(), pattern.lower())]
        if not matching:
            return None
        pattern = max(matching, key=lambda each: len(each.replace("*", "")))
        rates = own[pattern]
        if set(rates) not in map(set, product.billed_by) or not all(0 <= usd < math.inf for usd in rates.values()):
            wanted = " or else ".join(" and ".join(units) for units in product.billed_by)
            raise NoPriceError(product, f"the configured price {pattern!r} must give {wanted}, as 0 or more")
        return Price(product.name, rates, "configured")

    def _list_price(self, product: Product) -> Price:
        if not product.is_listed:
            raise NoPriceError(product, "its entry in AWS's Price List is not known")
        try:
            # With a single try: where the Price List is out of reach, botocore's own would hold each task for a minute.
            client = self._aws.client("pricing", single_try=True, region=_PRICE_LIST_REGION)
            key = digest([client.meta.endpoint_url, self._aws.region, product.name])
            if cached := self._read_cache(key):
                return cached
            rates = retry_transient(lambda: list(self._rates(client, product)), RETRY_SECONDS, when=_is_worth_retrying)
        except Exception as error:
            cause = "without the permission pricing:GetProducts" if is_denied(error) else f"({error_message(error)})"
            why = f"AWS's Price List cannot be read {cause}"
            raise NoPriceError(product, why, transient=is_transient(error)) from error
        # One job's input and output tokens may be listed apart but counted together. The higher rate is the safe one.
        highest = {unit: usd for unit, usd, _ in sorted(rates)}
        units = next((units for units in product.billed_by if set(units) == highest.keys()), None)
        if units is None:
            raise NoPriceError(product, f"AWS's Price List has none for {self._aws.region}")
        notes = [note for _, _, note in rates if "made up" in note.lower()]
        price = Price(product.name, {unit: highest[unit] for unit in units}, notes[0] if notes else "AWS's list price")
        self._write_cache(key, price)
        return price

    def _rates(self, client: Any, product: Product) -> Iterator[tuple[str, float, str]]:
        """Each matching rate's unit, dollars and description."""
        inside, _ = product.usage_type
        attributes = {"regionCode": self._aws.region, **product.attributes}
        filters = [{"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in attributes.items()]
        filters += [{"Type": "CONTAINS", "Field": "usagetype", "Value": inside}] if inside else []
        pages = client.get_paginator("get_products").paginate(ServiceCode="AmazonSageMaker", Filters=filters)
        for entry in (json.loads(text) for page in pages for text in _entries(page)):
            listed = entry["product"]["attributes"]
            if not product.is_listed_as(listed):
                continue
            for term in entry["terms"].get("OnDemand", {}).values():
                for rate in term["priceDimensions"].values():
                    if (known := _UNITS.get(rate["unit"].lower())) is None:
                        raise ValueError(f"its unit {rate['unit']!r} is not known")
                    unit, factor = known
                    unit = token_unit(listed["tokentype"]) if "component" in product.attributes else unit
                    yield unit, float(rate["pricePerUnit"]["USD"]) * factor, rate.get("description", "")

    def _read_cache(self, key: str) -> Price | None:
        with suppress(OSError, msgspec.DecodeError):  # Absent, or half written by another process.
            if self._cache and time.time() - (file := self._cache / f"{key}.json").stat().st_mtime < CACHE_SECONDS:
                return msgspec.json.decode(file.read_bytes(), type=Price)
        return None

    def _write_cache(self, key: str, price: Price) -> None:
        if self._cache:
            try:
                self._cache.mkdir(parents=True, exist_ok=True)
                (self._cache / f"{key}.json").write_bytes(msgspec.json.encode(price))
            except OSError as error:
                log.info("The price is not cached: %s", error)


def _entries(page: dict[str, Any]) -> list[str]:
    from botocore.parsers import ResponseParserError

    if "PriceList" not in page:  # botocore reads a body that was cut short as an empty reply.
        raise ResponseParserError("the reply was cut short")
    return list(page["PriceList"])


def _is_worth_retrying(error: BaseException) -> bool:
    """AWS answered, with throttling or a fault of its own. No answer at all usually means that there is no route."""
    return bool(error_code(error)) and is_transient(error)
