"""`agentrft validate`: the trainers' dataset check, on its own."""

from typing import Annotated

import typer

from airflow_agentrft.cli.account import Profile, Region, connect
from airflow_agentrft.cli.terminal import print_findings, print_json, print_lines
from airflow_agentrft.errors import AgentRFTError
from airflow_agentrft.techniques import technique_names

app = typer.Typer()

TechniqueName = Annotated[str, typer.Option("--technique", "-t", help=f"{', '.join(technique_names())} or evaluation.")]
Encoding = Annotated[str | None, typer.Option(help="The code page of files that are not Unicode, such as cp1252.")]


@app.command()
def validate(
    dataset: Annotated[str, typer.Argument(metavar="FILE", help="A file, a folder, or an S3 object or prefix.")],
    technique: TechniqueName,
    validation_dataset: Annotated[str | None, typer.Option(help="A validation set to check and compare.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Refuse fewer rows than this.")] = None,
    model: Annotated[str | None, typer.Option(help="A hub model id, to check the rows for that model.")] = None,
    destination: Annotated[str | None, typer.Option(help="Folder or S3 prefix for a clean copy, if needed.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    profile: Profile = None,
    region: Region = None,
    encoding: Encoding = None,
) -> None:
    """Check a dataset. Exits with 0 if it passes, 1 if it has errors and 2 if it could not be checked."""
    from botocore.exceptions import BotoCoreError, ClientError

    from airflow_agentrft.datasets import check_dataset, is_nova

    try:
        report = check_dataset(
            dataset,
            technique,
            s3=connect(profile, region).client("s3") if profile or region else None,
            validation=validation_dataset,
            batch_size=batch_size,
            nova=is_nova(model),
            destination=destination,
            encoding=encoding,
        )
    except (BotoCoreError, ClientError) as error:
        raise AgentRFTError(f"S3 could not be read. Check your AWS credentials and region. {error}") from error
    if as_json:
        print_json(report.to_json())
    else:
        print_lines([report.summary()])
        print_findings(report.errors, report.warnings)
    raise typer.Exit(1 if report.errors else 0 if report.complete else 2)
