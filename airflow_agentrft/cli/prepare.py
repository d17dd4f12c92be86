"""`agentrft prepare`: what `PrepareDatasetOperator` does, from a terminal."""

from __future__ import annotations

import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from airflow_agentrft.cli.account import Profile, Region, connect
from airflow_agentrft.cli.terminal import print_findings, print_json, print_lines
from airflow_agentrft.cli.validate import Encoding, TechniqueName
from airflow_agentrft.errors import InvalidInputError

if TYPE_CHECKING:
    from airflow_agentrft.datasets.prepare.preparation import ReadProgress
    from airflow_agentrft.datasets.prepare.report import PreparationReport

app = typer.Typer()

Pairs = list[str] | None


@app.command()
def prepare(
    sources: Annotated[list[str], typer.Argument(help="Files, folders and globs, in S3 or local.")],
    technique: TechniqueName,
    destination: Annotated[str, typer.Option(help="The folder or S3 prefix to write under.")],
    split: Annotated[Pairs, typer.Option(metavar="NAME=SHARE", help="Such as train=0.9,test=0.1.")] = None,
    columns: Annotated[Pairs, typer.Option(metavar="OURS=YOURS", help="Such as prompt=Ticket. Repeat it.")] = None,
    transform: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="Applied to each row. MODULE:NAME works too.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A hub id or an ARN, to pick the rows' layout.")] = None,
    max_bad_share: Annotated[float, typer.Option(help="The share of rows that may be bad, such as 0.01.")] = 0,
    since: Annotated[str | None, typer.Option(metavar="AGE", help="Skip files older than this, such as 90d.")] = None,
    split_by: Annotated[str | None, typer.Option(metavar="FIELD", help="Equal values share a split.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="Drop rows whose prompt is in this data.")] = None,
    pairs_from: Annotated[str | None, typer.Option(metavar="FIELD", help="Make DPO pairs from votes.")] = None,
    encoding: Encoding = None,
    kms_key_id: Annotated[str | None, typer.Option(help="Encrypts what is written to S3.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Make training splits from raw files. Exits with 1, and writes nothing, if the data has errors."""
    from airflow_agentrft.datasets import is_nova
    from airflow_agentrft.datasets.prepare.options import read_options
    from airflow_agentrft.datasets.prepare.preparation import Target, prepared

    options = read_options(
        sources=sources,
        technique=technique,
        destination=destination,
        split=_pairs("--split", [pair for given in split or [] for pair in given.split(",")]),
        columns=_pairs("--columns", columns or []),
        transform=transform and _load(transform),
        model=model,
        max_bad_share=max_bad_share,
        since=since,
        split_by=split_by,
        exclude=exclude,
        pairs_from=pairs_from,
        encoding=encoding,
        kms_key_id=kms_key_id,
    )
    target, s3 = Target(is_nova(options.model)), None
    # Local files and a hub id need no AWS account.
    if options.uses_s3 or profile or region or (options.model or "").startswith("arn:"):
        from airflow_agentrft.jobs.requests.data_target import find_target

        aws = connect(profile, region, options.model or "")
        target = find_target(aws, options.model, options.schema.name) if options.model else target
        s3 = aws.client("s3")
    # What a transform prints must stay out of the report.
    with _bar() as show, redirect_stdout(sys.stderr), prepared(options, target, s3, show) as preparation:
        if preparation.report.rows_digest:
            preparation.publish()
    if as_json:
        print_json(preparation.report.to_json())
    else:
        _print(preparation.report)
    raise typer.Exit(1 if preparation.report.errors else 0)


def _pairs(option: str, given: list[str]) -> dict[str, str]:
    pairs = {}
    for pair in given:
        name, _, value = map(str.strip, pair.partition("="))
        if not name or not value or name in pairs:
            raise InvalidInputError(f"{option} has {pair!r}. Write NAME=VALUE, with each name once.")
        pairs[name] = value
    return pairs


def _load(reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    is_file = place.endswith(".py")
    # As under `python FILE.py` or `python -m MODULE`, but last, so that the user's files hide none of our imports.
    sys.path.append(str(Path(place).absolute().parent if is_file else Path.cwd()))
    try:
        with redirect_stdout(sys.stderr):
            return runpy.run_path(place)[name] if is_file else pkgutil.resolve_name(reference)
    except (Exception, SystemExit) as error:
        raise InvalidInputError(f"--transform {reference} cannot be loaded: {error!r}. Write FILE.py:NAME.") from error


@contextmanager
def _bar() -> Iterator[Callable[[ReadProgress], None]]:
    """On standard error, and only if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = ("{task.description}", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Listing", total=None)

        def show(now: ReadProgress) -> None:
            doing = f"{now.rows:,} rows" if now.bytes_read < now.total_bytes else "Writing"
            bar.update(task, description=doing, completed=now.bytes_read, total=now.total_bytes)

        yield show


def _print(report: PreparationReport) -> None:
    print_lines(report.summary())
    print_findings(report.errors, report.warnings)
    written = {name: split.uri for name, split in report.splits.items()} | {"bad rows": report.bad_rows_uri}
    print_lines(f"Wrote {name} to {uri}" for name, uri in written.items() if uri)
