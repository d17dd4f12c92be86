"""boto3's own credentials, chosen by --profile and --region."""

import logging
import sys
import traceback
from typing import Annotated

import typer

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.cli.terminal import note, plain

Profile = Annotated[str | None, typer.Option("--profile", help="A profile of your AWS configuration.")]
Region = Annotated[str | None, typer.Option("--region", help="The AWS region. By default an ARN's, or the profile's.")]
Prices = Annotated[
    str | None,
    typer.Option("--prices", envvar="AIRFLOW__AGENTRFT__PRICES", metavar="JSON", help="Your own prices, over AWS's."),
]


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"warning: {record.getMessage()}")
        if record.exc_info:
            lines = "".join(traceback.format_exception(*record.exc_info)).splitlines()
            print(*map(plain, lines), sep="\n", file=sys.stderr)


_WARNINGS = _Warnings(logging.WARNING)


def connect(profile: str | None, region: str | None, job: str = "") -> AwsClients:
    import boto3
    from botocore.config import Config

    logging.getLogger("airflow_agentrft").addHandler(_WARNINGS)
    in_arn = parse_arn(job.strip())
    session = boto3.Session(profile_name=profile, region_name=region or (in_arn and in_arn.region) or None)
    # Three tries instead of botocore's five, because a person is waiting for the answer.
    return AwsClients(session, config=Config(retries={"mode": "standard"}))
