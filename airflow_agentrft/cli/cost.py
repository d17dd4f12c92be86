"""`agentrft cost`: what Airflow's jobs have cost."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from airflow_agentrft.cli.account import Prices, Profile, Region, connect
from airflow_agentrft.cli.terminal import AsJson, coloured, note, print_json, print_lines, print_table
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.task_instance import TaskInstanceId

app = typer.Typer()

_DEFAULT_PERIOD = timedelta(days=30)
_AGES = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _moment(text: str) -> datetime:
    text = text.strip()
    try:
        if unit := _AGES.get(text[-1:].lower()):
            moment = datetime.now(UTC) - timedelta(**{unit: abs(float(text[:-1]))})
        else:
            moment = datetime.fromisoformat(text)
        if moment.year in (MINYEAR, MAXYEAR):  # Sums and time zones would overflow later.
            raise OverflowError
    except (ValueError, OverflowError):
        raise typer.BadParameter(f"{text!r} is neither a date such as 2026-10-01 nor an age such as 7d.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _when(description: str) -> Any:
    return typer.Option(parser=_moment, metavar="WHEN", help=description)


@app.command()
def cost(
    dag: Annotated[str | None, typer.Option(help="Only this DAG's jobs, by run.")] = None,
    run: Annotated[str | None, typer.Option(help="Only this run's jobs, one by one.")] = None,
    since: Annotated[
        datetime | None, _when("A date in UTC, or an age such as 7d. Without --run, 30d by default.")
    ] = None,
    until: Annotated[datetime | None, _when("Only jobs created before this.")] = None,
    by_tag: Annotated[
        str | None, typer.Option(metavar="KEY", help="Add up by the value of this tag, such as customer.")
    ] = None,
    prices: Prices = None,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Add up what Airflow's jobs have cost, by DAG, by run, by job or by a tag."""
    from airflow_agentrft.jobs.cost.prices import PriceList
    from airflow_agentrft.jobs.cost.report import cost_report

    if since is None and run is None:
        since = (until or datetime.now(UTC)) - _DEFAULT_PERIOD
    if since and until and since >= until:
        raise InvalidInputError("--since must come before --until.")
    aws = connect(profile, region)
    report = cost_report(aws, PriceList(aws, prices), dag_id=dag, run_id=run, since=since, until=until, by_tag=by_tag)
    if as_json:
        print_json(report)
        return
    period = "".join(f" {word} {at:%Y-%m-%d %H:%M %Z}" for word, at in (("since", since), ("until", until)) if at)
    if not report["jobs"]:
        note(f"No job matches in {aws.region}{period}.")
        return
    if by_tag:
        by_value = [("(not tagged)" if row["value"] is None else row["value"], row) for row in report["tags"]]
        print_table(((value, row["job_count"], _amount(row)) for value, row in by_value), (by_tag, "Jobs", "Cost"))
    elif run:
        print_table(map(_job_row, report["jobs"]), ("Task", "Job", "Technique", "Status", "Cost"))
    else:
        rows, key, title = (report["runs"], "run_id", "Run") if dag else (report["dags"], "dag_id", "DAG")
        print_table(((row[key], row["job_count"], _amount(row)) for row in rows), (title, "Jobs", "Cost"))
    reasons = dict.fromkeys(job["unknown"] for job in report["jobs"] if job["unknown"])
    total = f"Total in {aws.region}{period}: {_amount(report)}"
    print_lines(["", total, *(f"Not known: {reason}" for reason in reasons), report["note"]])


def _job_row(job: Mapping[str, Any]) -> tuple[object, ...]:
    task = TaskInstanceId.from_json(job).label
    return task, job["name"], job["technique"] or "own image", coloured(job["status"]), _amount(job)


def _amount(entry: Mapping[str, Any]) -> str:
    from airflow_agentrft.jobs.cost.prices import dollars

    if entry["usd"] is None and entry.get("known_usd"):
        return f"unknown, at least {dollars(entry['known_usd'])}"
    return dollars(entry["usd"])
