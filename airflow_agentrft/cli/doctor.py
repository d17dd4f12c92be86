"""`agentrft doctor`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from airflow_agentrft.cli.account import Profile, Region, connect
from airflow_agentrft.cli.mistakes import ExitCode
from airflow_agentrft.cli.terminal import AsJson, coloured, one_line, print_json, print_table
from airflow_agentrft.runtime.needs.findings import Finding

app = typer.Typer()


@app.command()
def doctor(
    dag_file: Annotated[
        Path | None,
        typer.Argument(help="Check what this file's tasks need. Without it, the options say what to check."),
    ] = None,
    role: Annotated[str | None, typer.Option(help="ARN of the role that jobs run as.")] = None,
    model_package_group: Annotated[str | None, typer.Option(help="The group that receives models.")] = None,
    checkpoint_package_group: Annotated[str | None, typer.Option(help="The group for AgentRFT's checkpoints.")] = None,
    mlflow_resource_arn: Annotated[str | None, typer.Option(help="By default, the app that a task would pick.")] = None,
    technique: Annotated[
        list[str] | None,
        typer.Option("--technique", "-t", help="SFT, DPO, RLAIF, RLVR or AgentRFT. Can be repeated. By default, all."),
    ] = None,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
    kms_key_id: Annotated[str | None, typer.Option(help="Check that the role may use this key.")] = None,
    judge: Annotated[bool, typer.Option("--judge", help="Check that the role may run an evaluation's judge.")] = False,
    endpoint: Annotated[
        list[str] | None, typer.Option(help="Check that this endpoint's name is free, or that it is ours and whole.")
    ] = None,
    instance_type: Annotated[list[str] | None, typer.Option(help="Check the quota for endpoints of this type.")] = None,
    bedrock: Annotated[bool, typer.Option("--bedrock", help="Check that Bedrock can import a model.")] = False,
) -> None:
    """Check what a first run on AWS needs, and say how to fix it. Changes nothing. Exits with 1 if a check fails."""
    from airflow_agentrft.cli.checks import Checkup
    from airflow_agentrft.errors import InvalidInputError
    from airflow_agentrft.jobs.job import KINDS, parse_kind
    from airflow_agentrft.runtime.needs.serving import ServingCheckup

    given = {
        "--role": role,
        "--model-package-group": model_package_group,
        "--checkpoint-package-group": checkpoint_package_group,
        "mlflow_resource_arn": mlflow_resource_arn,
        "kms_key_id": kms_key_id,
    }
    if dag_file:
        if any([*given.values(), technique, judge, endpoint, instance_type, bedrock]):
            raise InvalidInputError("The file says what to check. With it, pass only --profile, --region and --json.")
        findings = _of_file(dag_file, profile, region)
    else:
        kinds = {parse_kind(each) for each in technique or KINDS}
        aws = connect(profile, region)
        serving = ServingCheckup(aws, endpoint or (), instance_type or (), bedrock)
        findings = list(Checkup(aws, given, kinds, serving, judge=judge).findings())
    failed = any(finding.status == "fail" for finding in findings)
    if as_json:
        print_json({"ok": not failed, "checks": findings})
    else:
        print_table((coloured(finding.status), finding.check, one_line(finding.message)) for finding in findings)
    raise typer.Exit(ExitCode.FAILED if failed else ExitCode.OK)


def _of_file(path: Path, profile: str | None, region: str | None) -> list[Finding]:
    if "airflow" not in sys.modules:
        os.environ.setdefault("AIRFLOW__LOGGING__LOGGING_LEVEL", "CRITICAL")
    # Airflow logs to the standard output that it finds when it is imported, and a DAG file may print.
    with redirect_stdout(sys.stderr):
        from airflow_agentrft.cli.dag_checks import check_file

        return check_file(path, profile, region)
