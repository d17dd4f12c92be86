"""`agentrft models rollback`: takes a group, and its endpoint, back to the last model that served well."""

from __future__ import annotations

from typing import Annotated

import typer

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message
from airflow_agentrft.cli.account import Profile, Region, connect
from airflow_agentrft.cli.terminal import Yes, confirm, note, print_lines
from airflow_agentrft.errors import InvalidInputError


def rollback(
    group: Annotated[str, typer.Argument(metavar="GROUP", help="The model package group's name or ARN.")],
    to: Annotated[
        str | None, typer.Option(metavar="VERSION", help="An approved version. By default the last that served well.")
    ] = None,
    endpoint: Annotated[str | None, typer.Option(metavar="NAME", help="Also roll back this endpoint.")] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which adapter of the endpoint, if several serve the group.")
    ] = None,
    yes: Yes = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Reject the model in use, and put the one before it back. Running it twice goes back only once."""
    from airflow_agentrft.registry.endpoint_rollback import PROMPT, GroupRollback
    from airflow_agentrft.registry.packages import short_model, version_of

    if adapter is not None and endpoint is None:
        raise InvalidInputError("--adapter names an adapter of an endpoint. Pass --endpoint too.")
    aws = connect(profile, region, group)
    plan = GroupRollback.plan(aws, group.strip(), to, endpoint, adapter)
    target, move = short_model(plan.registry.target), plan.move
    if plan.registry.reject:
        rejected = ", ".join(map(short_model, sorted(plan.registry.reject, key=version_of)))
        note(f"This rejects {rejected}, so that {target} is in use.")
        if endpoint and not move:
            note(f"{endpoint} serves {target} already, and will not change. To leave {target} too, pass --to.")
    else:
        note(f"The registry has gone back to {target} already. To go further, pass --to with an earlier version.")
    if move:
        note(f"{move.deployment.address} will serve {target}.")
        if move.needs_trial:
            note(f"{target} has not served there. It must first answer {PROMPT!r} on a private trial, which bills.")
            note("To have your own smoke test and alarms apply, leave out --endpoint and then run the serving DAG.")
    if plan.registry.reject or move:
        confirm("Roll back?", yes)
        caller = aws.client("sts").get_caller_identity()["Arn"].rpartition(":")[2]
        plan.carry_out(f"agentrft models rollback as {caller}", note)
    print_lines([f"In use: {plan.registry.target}"])
    if endpoint is None:
        note("No endpoint was changed.")
    else:
        print_lines([f"{move.deployment.address if move else endpoint} serves it."])
    _warn_of_others(aws, plan.group, plan.registry.target)


def _warn_of_others(aws: AwsClients, group: str, target: str) -> None:
    """Names each endpoint and Bedrock model whose callers still get another version of the group."""
    from airflow_agentrft.registry.packages import is_in, short_model
    from airflow_agentrft.serving.inventory import deployments

    try:
        others = [each for each in deployments(aws) if is_in(group, each.package) and each.package != target]
    except Exception as error:  # The rollback has been made, so this must not look like its failure.
        note(f"warning: Could not check what else serves this group: {error_message(error)}")
        return
    for each in others:
        where, fix = f"{each.name} in Bedrock", "Run its serving DAG."
        if each.kind == "endpoint":
            where, fix = each.address, f"Repeat this with --endpoint {each.name}, or run its serving DAG."
        note(f"warning: {where} still serves {short_model(str(each.package))}. {fix}")
