"""`agentrft endpoints`: what serves, since when, by which run, and at what price."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from airflow_agentrft.aws.errors import error_message, is_denied
from airflow_agentrft.cli.account import Prices, Profile, Region, connect
from airflow_agentrft.cli.terminal import AsJson, note, print_json, print_lines, print_table
from airflow_agentrft.errors import InvalidInputError

if TYPE_CHECKING:
    from airflow_agentrft.aws.clients import AwsClients
    from airflow_agentrft.serving.inventory import Deployment

app = typer.Typer(name="endpoints", help="Show what the provider's deployments serve.", no_args_is_help=True)

Json = dict[str, Any]


@app.command("list")
def list_endpoints(
    prices: Prices = None, as_json: AsJson = False, profile: Profile = None, region: Region = None
) -> None:
    """List the endpoints, adapters and Bedrock models that the provider has deployed, and any private test copies."""
    from airflow_agentrft.serving.inventory import deployments

    aws, found = connect(profile, region), []
    try:
        for each in deployments(aws):
            found.append(each)
    except Exception as error:
        if not (found and is_denied(error)):
            raise
        note(f"warning: The list may lack some deployments: {error_message(error)}")
    rows = _priced(aws, found, prices)
    if as_json:
        print_json(rows)
    elif rows:
        _print_rows(rows)
    else:
        note(f"The provider has deployed nothing in {aws.region}.")


@app.command()
def show(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The endpoint's name.")],
    prices: Prices = None,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Show one endpoint, with its adapters and private test copies."""
    from airflow_agentrft.serving import inventory, names

    aws = connect(profile, region)
    rows = _priced(aws, list(inventory.on_endpoint(aws, names.endpoint_name(name))), prices)
    if not rows:
        raise InvalidInputError(f"There is no endpoint {name} in {aws.region}. See `agentrft endpoints list`.")
    endpoint, *parts = rows
    if as_json:
        print_json(endpoint | {"parts": parts})
        return
    facts = {
        "Endpoint": endpoint["arn"],
        "State": endpoint["state"],
        "Serves": endpoint["package"],
        "Since": _since(endpoint),
        "Deployed by": endpoint["run"],
        "Unfinished run": endpoint["pending_run"],
        "Served before": ", ".join(each for each in endpoint["passed"] if each != endpoint["package"]),
        "Component": endpoint["component"],
        "Instances": _instances(endpoint),
        "Estimated $/hour": _price(endpoint),
    }
    print_table((label, value) for label, value in facts.items() if value)
    if parts:
        print_lines([""])
        _print_rows(parts)


def _priced(aws: AwsClients, found: list[Deployment], own_prices: str | None) -> list[Json]:
    """Only an endpoint has instances. An adapter runs on those of its base, and Bedrock bills by use."""
    from airflow_agentrft.jobs.cost.prices import NoPriceError, PriceList
    from airflow_agentrft.jobs.cost.products import HOUR
    from airflow_agentrft.serving.inventory import instances_of

    price_list, rows = PriceList(aws, own_prices), []
    for each in found:
        instances, usd = instances_of(aws, each), None
        try:
            if instances:
                usd = sum(count * price_list.of_hosting(kind).usd_per[HOUR] for kind, count in instances.items())
        except NoPriceError as error:
            note(f"warning: {error}")
        rows.append(asdict(each) | {"address": each.address, "instances": instances, "usd_per_hour": usd})
    return rows


def _print_rows(rows: list[Json]) -> None:
    from airflow_agentrft.registry.packages import short_model

    print_table(
        (
            (
                row["address"] + (" (Bedrock)" if row["kind"] == "bedrock" else ""),
                row["state"],
                short_model(row["package"] or ""),
                _since(row),
                row["run"] or "",
                _instances(row),
                _price(row),
            )
            for row in rows
        ),
        ("Name", "State", "Serves", "Since", "Run", "Instances", "Estimated $/hour"),
    )


def _since(row: Json) -> str:
    return f"{row['since']:%Y-%m-%d %H:%M} UTC" if row["since"] else ""


def _instances(row: Json) -> str:
    return ", ".join(f"{count} x {kind}" for kind, count in (row["instances"] or {}).items())


def _price(row: Json) -> str:
    if row["instances"] is None:
        return "by use" if row["kind"] == "bedrock" else ""
    return "unknown" if row["usd_per_hour"] is None else f"{row['usd_per_hour']:.2f}"
