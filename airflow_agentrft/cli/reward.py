"""`agentrft reward`: try a reward function before it is deployed."""

import io
import os
from collections.abc import Iterable, Sequence
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.cli.account import Profile, Region, connect
from airflow_agentrft.cli.mistakes import ExitCode
from airflow_agentrft.cli.terminal import AsJson, print_json, print_lines
from airflow_agentrft.cli.validate import Encoding

if TYPE_CHECKING:
    from airflow_agentrft.evaluators.samples import PlacedRow

app = typer.Typer(name="reward", help="Try a reward function on this machine.", no_args_is_help=True)

_TRACEBACK = "Traceback (most recent call last):"


@app.command("test")
def try_function(
    function: Annotated[str, typer.Argument(metavar="MODULE:FUNCTION", help="Such as rewards:exact, or a.py:exact.")],
    dataset: Annotated[str, typer.Option(help="A file, a folder, or an S3 object or prefix.")],
    source_folder: Annotated[Path | None, typer.Option(help="A folder of your own code to pack with it.")] = None,
    requirements: Annotated[Path | None, typer.Option(help="A requirements file to install with it.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to try.")] = 8,
    timeout: Annotated[int, typer.Option(min=1, max=900, help="Seconds allowed for one call.")] = 60,
    repeatable: Annotated[bool, typer.Option(help="Fail if a DAG file's function scores otherwise there.")] = True,
    as_json: AsJson = False,
    encoding: Encoding = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Pack the function as for Lambda, and call it on sample rows. Exits with 1 if it fails."""
    from airflow_agentrft.evaluators.package import HANDLER, pack
    from airflow_agentrft.evaluators.protocol import RewardError, reply_of
    from airflow_agentrft.evaluators.requirements import Requirements
    from airflow_agentrft.evaluators.source import Source
    from airflow_agentrft.evaluators.trial import Comparison, Trial, check_loads, try_reward
    from airflow_agentrft.local.lambda_process import LambdaProcesses

    source = Source.named(function)
    package = pack(
        source,
        Path(os.path.normpath(source_folder.absolute())) if source_folder else None,
        Requirements.of(requirements, Path.cwd()) if requirements else None,
    )
    samples, printed, errors = rows_of(dataset, encoding, profile, region, count=rows), [], []
    with closing(LambdaProcesses(package.as_zip(), HANDLER, timeout, {})) as processes:

        def invoke(event: object) -> Any:
            invocation = processes.invoke(event)
            # The runtime logs a failure's traceback last, and the error will show it.
            output = invocation.output.partition(_TRACEBACK)[0] if invocation.failed else invocation.output
            printed.extend(output.splitlines())
            return reply_of(invocation.payload, failed=invocation.failed)

        try:
            check_loads(invoke)
            comparison = Comparison(invoke, source.function) if repeatable and source.function else None
            with redirect_stdout(io.StringIO()):  # What the function prints is shown once, from its subprocess.
                trial = try_reward(comparison or invoke, samples)
            trial.warnings += comparison.warnings if comparison else []
        except RewardError as error:
            trial, errors = Trial(), [str(error)]
    lines = [f"Packed {', '.join(package.listing)}", *(f"printed: {line}" for line in printed), *map(str, trial.rows)]
    report = {"files": package.listing, "rows": list(map(asdict, trial.rows))}
    finish(report if as_json else None, lines, errors, trial.warnings)


def rows_of(
    dataset: str, encoding: str | None, profile: str | None, region: str | None, **options: Any
) -> "list[PlacedRow]":
    from airflow_agentrft.evaluators.samples import sample_rows

    s3 = connect(profile, region).client("s3") if is_s3_uri(dataset) else None
    return sample_rows(dataset, s3, encoding, **options)


def finish(
    report: dict[str, Any] | None, lines: Iterable[str], errors: Sequence[str], warnings: Sequence[str]
) -> NoReturn:
    """Print a trial's outcome, as JSON if `report` is given."""
    if report is not None:
        print_json(report | {"passed": not errors, "errors": errors, "warnings": warnings})
    else:
        findings = [*(f"error: {error}" for error in errors), *(f"warning: {warning}" for warning in warnings)]
        print_lines([*lines, *(line for finding in findings for line in finding.split("\n"))])
    raise typer.Exit(ExitCode.FAILED if errors else ExitCode.OK)
