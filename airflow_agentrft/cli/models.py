"""`agentrft models`: the packages of a group, and where each came from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message, is_denied
from airflow_agentrft.cli.account import Prices, Profile, Region, connect
from airflow_agentrft.cli.rollback import rollback
from airflow_agentrft.cli.terminal import AsJson, note, print_json, print_lines, print_table
from airflow_agentrft.errors import InvalidInputError

app = typer.Typer(name="models", help="List a group's models, show what made one, and go back.", no_args_is_help=True)

_SCORES_LISTED = 3
_SOURCES_SHOWN = 10


@app.command("list")
def list_models(
    group: Annotated[str, typer.Argument(metavar="GROUP", help="The model package group's name or ARN.")],
    limit: Annotated[int, typer.Option(min=0, help="List at most this many, and the one in use; 0 lists all.")] = 20,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """List a group's packages, highest version first."""
    from airflow_agentrft.registry import packages
    from airflow_agentrft.registry.origin.lineage import recorded

    aws = connect(profile, region, group)
    sagemaker = aws.client("sagemaker")
    in_use = packages.latest_approved(sagemaker, group.strip())
    arns = [summary["ModelPackageArn"] for summary in packages.list_packages(sagemaker, group.strip())]
    serving = _serving(aws) if arns else {}
    always = {in_use, *(serving or ())}
    shown = [arn for position, arn in enumerate(arns) if not limit or position < limit or arn in always]
    models = [
        recorded(packages.describe_package(sagemaker, arn))
        | {"in_use": arn == in_use, "serving": None if serving is None else serving.get(arn, [])}
        for arn in shown
    ]
    if as_json:
        print_json(models)
    elif models:
        print_table(map(_row, models), ("Version", "Status", "Serving", "Created", "Reviewer", "Scores"))
    if not arns:
        note(f"{group} has no packages.")
    elif len(shown) < len(arns):
        note(f"{len(arns) - len(shown)} more are not shown. Pass --limit 0 for all.")


@app.command()
def show(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A package's ARN, GROUP/VERSION, or a group.")],
    prices: Prices = None,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Show which data, code and jobs made a model. For a group, that is the model in use."""
    from airflow_agentrft.jobs.cost.prices import PriceList, dollars
    from airflow_agentrft.registry.origin.lineage import lineage

    aws = connect(profile, region, model)
    found = lineage(aws, _package(aws.client("sagemaker"), model.strip()), PriceList(aws, prices))
    if as_json:
        print_json(found)
        return
    print_table(_facts(found, "Package"))
    for parent in found["parents"]:
        print_lines([""])
        print_table(_facts(parent, "Parent"))
    with_parents = " with its parents" if found["parents"] else ""
    print_lines(["", f"Cost{with_parents}: {dollars(found['cost']['usd'])}. {found['cost']['note']}"])
    if found["unknown"]:
        print_lines(["", "Not known:", *(f"  {gap}" for gap in found["unknown"])])


app.command()(rollback)


def _serving(aws: AwsClients) -> dict[str, list[str]] | None:
    """The addresses at which each package answers. None if the deployments may not be listed."""
    from airflow_agentrft.serving.inventory import deployments

    addresses: dict[str, list[str]] = {}
    try:
        for each in deployments(aws):
            if each.package:
                addresses.setdefault(each.package, []).append(each.address)
    except Exception as error:
        if not is_denied(error):
            raise
        note(f"warning: The deployments could not be listed: {error_message(error)}")
        return None
    return addresses


def _package(sagemaker: Any, model: str) -> str:
    from airflow_agentrft.aws.arns import parse_arn
    from airflow_agentrft.registry import packages

    if parse_arn(model, "package"):
        return model
    group, slash, version = (model, "", "") if model.startswith("arn:") else model.partition("/")
    if slash and not version.isdecimal():
        raise InvalidInputError(f"{model!r} is neither a package's ARN, GROUP/VERSION such as support/3, nor a group.")
    if slash:
        return packages.package_in(packages.group_arn(sagemaker, group), int(version))
    if in_use := packages.latest_approved(sagemaker, group):
        return in_use
    raise InvalidInputError(f"{group} has no approved package. Name a version from `agentrft models list {group}`.")


def _row(model: Mapping[str, Any]) -> tuple[str, ...]:
    scores = _scores(model)
    more = f" and {len(scores) - _SCORES_LISTED} more" if len(scores) > _SCORES_LISTED else ""
    return (
        model["package"].rpartition("/")[2],
        _status(model),
        "unknown" if model["serving"] is None else ", ".join(model["serving"]),
        model["created_at"][:16].replace("T", " "),
        (model["review"] or {}).get("reviewer") or "",
        ", ".join(scores[:_SCORES_LISTED]) + more,
    )


def _status(model: Mapping[str, Any]) -> str:
    failed = ", failed its smoke test" if model["failed_on"] else ""
    gate = ", turned down by a gate" if model["gate_rejection"] and model["approval_status"] != "Approved" else ""
    return (model["approval_status"] or "Undecided") + gate + failed + (", in use" if model.get("in_use") else "")


def _scores(model: Mapping[str, Any]) -> list[str]:
    return [f"{name} {value:.4g}" for name, value in model["scores"].items() if not name.endswith("_stderr")]


def _facts(model: Mapping[str, Any], title: str) -> list[tuple[str, object]]:
    facts: list[tuple[str, object]] = [(title, model["package"])]
    if "created_at" in model:  # A parent that was deleted has only its ARN.
        review = model["review"]
        facts += [
            ("Status", _status(model)),
            *(("Deployment", f"{each['arn']} ({each['state']})") for each in model.get("deployments") or ()),
            ("Failed on", ", ".join(model["failed_on"])),
            ("Note", model["description"]),
            ("Created", model["created_at"]),
            ("Base model", model["base_model"]),
            ("Scores", ", ".join(_scores(model))),
            ("Turned down by a gate", model["gate_rejection"]),
            ("Review", review and f"{review['decision']} by {review['reviewer']} at {review['at']}"),
            ("Promoted by" if model["rolled_back_by"] else "Status set by", _run(model["promotion"])),
            ("Rolled back by", model["rolled_back_by"]),
            *(("Metadata", f"{key}: {value}") for key, value in model["metadata"].items()),
            *(_job_facts(model["job"]) if model["job"] else ()),
        ]
    return [(name, value) for name, value in facts if value]


def _job_facts(job: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    from airflow_agentrft.jobs.cost.prices import dollars

    yield "Job", f"{job['name']} ({job['technique'] or 'own image'}, {job['status']})"
    yield "Cost", dollars(job["cost"]["usd"])
    yield "Started by", _run(job["run"])
    yield from ((name.capitalize(), value) for name, value in job["code"].items())
    for data in job["data"]:
        yield f"Data: {data['channel']}", _versioned(data)
        yield from (("  made from", _versioned(source)) for source in data["sources"][:_SOURCES_SHOWN])
        if (more := len(data["sources"]) - _SOURCES_SHOWN) > 0:
            yield "  made from", f"{more} more files, which --json lists"


def _versioned(data: Mapping[str, Any]) -> str:
    return f"{data['uri']} (version {data['version'] or 'unknown'})"


def _run(run: Mapping[str, Any] | None) -> str | None:
    if run is None:
        return None
    task = f"{run['dag_id']}.{run['task_id']}" + (f", round {run['iteration']}" if "iteration" in run else "")
    return f"{task}, run {run['run_id']}, DAG version {run['dag_version'] or 'unknown'}"
