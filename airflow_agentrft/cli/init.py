"""`agentrft init`: print the CloudFormation template that sets an account up."""

import re
import sys
from typing import Annotated

import typer

from airflow_agentrft.aws.stack import AGENT_PREFIX, CHECKPOINTS_SUFFIX, Stack, template
from airflow_agentrft.errors import InvalidInputError

app = typer.Typer()

_NAME = r"(?=.{1,63}$)[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_NAME_RULE = "a name of up to 63 letters and digits, with hyphens between them"
_ARN = r"arn:aws[a-z-]*:{}:[a-z0-9-]+:\d{{12}}:{}/[\w-]+"
#: S3 also refuses a name in the form of an IP address, and keeps some prefixes and suffixes for itself.
_BUCKET = (
    r"(?!.*\.\.|\d+(?:\.\d+){3}$|xn--|sthree-|amzn-s3-demo-|.*(?:-s3alias|--ol-s3|\.mrap|--x-s3|--table-s3)$)"
    r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
)
#: What each option must match. The values go into policies, where a `*` or a `${` would widen or break them.
_RULES = {
    "--bucket": (_BUCKET, "a name that S3 allows for a bucket, in lower case and without s3://"),
    "--group": (_NAME, _NAME_RULE),
    "--endpoint": (_NAME, _NAME_RULE),
    "--mlflow": (_ARN.format("sagemaker", "mlflow-(?:app|tracking-server)"), "the ARN of an MLflow app or server"),
    "--kms-key": (_ARN.format("kms", "key"), "a key's ARN, since a policy cannot name a key by its id or alias"),
    "--airflow-role": (r"(?:arn:aws[a-z-]*:iam::\d{12}:role/(?:\S+/)?)?[\w+=,.@-]{1,64}", "a role's name or ARN"),
}
#: The resources of an endpoint with a long name share only this many characters with it.
_SHARED_START = 36


@app.command()
def init(
    *,
    bucket: Annotated[str, typer.Option(help="The S3 bucket for data and models.")],
    group: Annotated[str, typer.Option(help="The model package group.")],
    airflow_role: Annotated[str | None, typer.Option(help="Attach Airflow's policies to this IAM role.")] = None,
    endpoint: Annotated[str | None, typer.Option(help="How endpoints' names start. Default: the group.")] = None,
    existing_bucket: Annotated[bool, typer.Option("--existing-bucket", help="Do not create the bucket.")] = False,
    existing_group: Annotated[bool, typer.Option("--existing-group", help="Do not create the group.")] = False,
    mlflow: Annotated[str | None, typer.Option(help="Use the MLflow app or tracking server with this ARN.")] = None,
    agents: Annotated[bool, typer.Option("--agents", help="Allow AgentRFT and prompt search.")] = False,
    judges: Annotated[bool, typer.Option("--judges", help="Allow RLAIF, and evaluations by a judge.")] = False,
    bedrock: Annotated[bool, typer.Option("--bedrock", help="Allow deployments to Bedrock.")] = False,
    verl: Annotated[bool, typer.Option("--verl", help="Allow training with verl.")] = False,
    vpc: Annotated[bool, typer.Option("--vpc", help="Allow jobs, endpoints and agents to join a VPC.")] = False,
    kms_key: Annotated[str | None, typer.Option(help="Encrypt with the KMS key that has this ARN.")] = None,
) -> None:
    """Print a CloudFormation template with the bucket, group, roles and policies. Needs no credentials."""
    _check(bucket=bucket, group=group, endpoint=endpoint, mlflow=mlflow, kms_key=kms_key, airflow_role=airflow_role)
    if agents and not re.fullmatch(_NAME, group + CHECKPOINTS_SUFFIX):
        raise InvalidInputError(f"--agents adds a group whose name ends in {CHECKPOINTS_SUFFIX}. Shorten --group.")
    extras = {"agents": agents, "judges": judges, "bedrock": bedrock, "verl": verl, "vpc": vpc}
    stack = Stack(
        bucket=bucket,
        group=group,
        endpoint=(endpoint or group).lower()[:_SHARED_START].rstrip("-"),
        extras=frozenset(feature for feature, wanted in extras.items() if wanted),
        existing_bucket=existing_bucket,
        existing_group=existing_group,
        mlflow=mlflow,
        key=kms_key,
        airflow_role=airflow_role and airflow_role.rpartition("/")[2],
    )
    print(_as_yaml(stack), end="", flush=True)
    print(_next_steps(stack), file=sys.stderr)


def _as_yaml(stack: Stack) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        """Also quotes what other YAML parsers take for a number or a boolean, such as `1e3` and `y`."""

    Dumper.add_implicit_resolver("!not-text", re.compile(r"[-+.]?\d|[yYnN]$"), None)
    return yaml.dump(template(stack), Dumper=Dumper, sort_keys=False, width=200)


def _check(**values: str | None) -> None:
    for name, value in values.items():
        option = f"--{name.replace('_', '-')}"
        pattern, rule = _RULES[option]
        if value is not None and not re.fullmatch(pattern, value, re.ASCII):
            raise InvalidInputError(f"{option} must be {rule}, not {value!r}.")


def _next_steps(stack: Stack) -> str:
    attach = (
        "Attach each Airflow...Policy of the outputs to Airflow's role, and ApiServerPolicy to its API server's.\n"
        "   Or run init again with --airflow-role, which does it for you."
    )
    agent = f"Deploy your agent with the role AgentRole, under a name that starts with {AGENT_PREFIX}."
    steps = [
        "Save the template as agentrft.yaml, and deploy it in the region where your jobs will run:\n"
        "   aws cloudformation deploy --template-file agentrft.yaml --stack-name agentrft "
        "--capabilities CAPABILITY_NAMED_IAM",
        *([] if stack.airflow_role else [attach]),
        f"Put the outputs in your DAG's default_args, and your data in s3://{stack.bucket}:\n"
        "   aws cloudformation describe-stacks --stack-name agentrft --query 'Stacks[0].Outputs' --output table\n"
        f"   Airflow may deploy only to endpoints whose names start with {stack.endpoint}. --endpoint changes that.",
        *([agent] if "agents" in stack.features else []),
        "Check the account. CloudFormation cannot raise quotas, so this prints the command for each that is too low:\n"
        "   agentrft doctor dags/support.py",
    ]
    return "\n".join(["Next:", *(f"{number}. {step}" for number, step in enumerate(steps, 1))])
