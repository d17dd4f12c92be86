"""`agentrft jobs`: look at, wait for, stop and delete jobs of both SageMaker APIs."""

from __future__ import annotations

from datetime import timedelta
from enum import StrEnum
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from airflow_agentrft.cli.account import Profile, Region, connect
from airflow_agentrft.cli.terminal import AsJson, Yes, confirm, note, print_json, print_lines
from airflow_agentrft.errors import InvalidInputError, JobFailedError, LostContactError

if TYPE_CHECKING:
    from airflow_agentrft.aws.clients import AwsClients
    from airflow_agentrft.jobs.client import JobClient
    from airflow_agentrft.jobs.job import Job
    from airflow_agentrft.jobs.submission.orphans import Sweep

app = typer.Typer(name="jobs", help="List, watch, stop and delete SageMaker jobs.", no_args_is_help=True)


class Status(StrEnum):
    IN_PROGRESS = "InProgress"
    COMPLETED = "Completed"
    FAILED = "Failed"
    STOPPING = "Stopping"
    STOPPED = "Stopped"


def _seconds(text: str) -> float:
    from airflow_agentrft.rendered import seconds

    unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}.get(text[-1:])
    try:
        length = (seconds("", text[:-1] if unit else text) or 0) * (unit or 1)
    except InvalidInputError:
        length = 0
    if not 0 < length <= 86400 * 3650:
        raise typer.BadParameter(f"{text!r} is not a length of time such as 30s, 5m, 2h or 7d")
    return length


_Job = Annotated[str, typer.Argument(metavar="JOB", help="The job's name or ARN.")]
_Kind = Annotated[str | None, typer.Option(help="TrainingJob, or a category such as AgentRFT. By default, any.")]
_Interval = Annotated[float | None, typer.Option(parser=_seconds, metavar="TIME", help="Between polls. 5s by default.")]
_Timeout = Annotated[float | None, typer.Option(parser=_seconds, metavar="TIME", help="Give up waiting after this.")]


def _attach(job: str, kind: str | None, profile: str | None, region: str | None) -> tuple[AwsClients, JobClient, Job]:
    from airflow_agentrft.jobs.client import JobClient

    aws = connect(profile, region, job)
    api = JobClient(aws.client)
    return aws, api, api.attach(job, kind)


@app.command("list")
def list_jobs(
    kind: _Kind = None,
    status: Annotated[Status | None, typer.Option(case_sensitive=False, help="Only jobs in this status.")] = None,
    name: Annotated[str | None, typer.Option(help="Only jobs whose name contains this.")] = None,
    since: Annotated[
        float | None, typer.Option(parser=_seconds, metavar="TIME", help="Only jobs younger than this, such as 7d.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="List at most this many; 0 lists all.")] = 20,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """List jobs, newest first."""
    from airflow_agentrft.cli import views
    from airflow_agentrft.jobs.client import JobClient

    api = JobClient(connect(profile, region).client)
    after = api.now() - timedelta(seconds=since) if since else None
    merged = api.search(kind, status=status and status.value, name_contains=name, created_after=after)
    jobs = list(islice(merged, limit + 1 if limit else None))
    shown = jobs[: limit or None]
    if as_json:
        print_json([views.listed(job) for job in shown])
    elif shown:
        views.print_jobs(shown, api.now())
    else:
        note(f"No job in {api.region} matches.")
    if len(jobs) > len(shown):
        note("There are more. Raise --limit, or pass --limit 0 for all.")


@app.command()
def show(
    job: _Job, kind: _Kind = None, as_json: AsJson = False, profile: Profile = None, region: Region = None
) -> None:
    """Show a job's status, models, cost, timeline and hyperparameters."""
    from airflow_agentrft.cli import views

    _, api, found = _attach(job, kind, profile, region)
    if as_json:
        print_json(views.described(found))
    else:
        views.print_job(found, api.now())


@app.command()
def watch(
    job: _Job,
    kind: _Kind = None,
    interval: _Interval = None,
    timeout: _Timeout = None,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Wait for a job, then print its result. Exits with 0 only if it succeeded. Ctrl-C leaves it running."""
    from airflow_agentrft.cli import following, views
    from airflow_agentrft.jobs.logs import log_tail
    from airflow_agentrft.jobs.results.output import result_of

    aws, api, found = _attach(job, kind, profile, region)
    ended = following.wait(api, found, interval, timeout)
    if failure := views.problem(ended):
        if as_json:
            print_json(views.described(ended) | {"result": None})
        for line in log_tail(aws, ended):
            note(f"log: {line}")
        raise failure
    result = result_of(aws, ended)
    if as_json:
        print_json(views.described(ended) | {"result": result})
    elif isinstance(result, dict):
        views.print_values(result)
    elif result:
        print_lines([result])


@app.command()
def logs(
    job: _Job,
    kind: _Kind = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    tail: Annotated[int | None, typer.Option(min=1, max=10_000, help="Start with only this many lines.")] = None,
    interval: _Interval = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Print a job's CloudWatch log, all its streams in order of time."""
    from airflow_agentrft.cli.following import log_events

    aws, api, found = _attach(job, kind, profile, region)
    empty = True
    for event in log_events(aws, api, found, follow=follow, tail=tail, interval=interval):
        empty = False
        if as_json:
            print_json(event, indent=None)
        else:
            print_lines(event.message.replace("\r\n", "\n").rstrip("\n").split("\n"))
    if empty:
        note(f"Job {found.name} has logged nothing.")


@app.command()
def metrics(
    job: _Job,
    kind: _Kind = None,
    metric: Annotated[
        list[str] | None, typer.Option("--metric", "-m", help="A metric to show. Can be repeated.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Each metric's last value; with --json, all values.")] = False,
    rows: Annotated[int, typer.Option(min=4, help="At most this many steps in the table. JSON holds them all.")] = 20,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Print a job's metrics from MLflow. By default, only the main ones."""
    from airflow_agentrft.cli import views
    from airflow_agentrft.jobs.results.history import mlflow_run_of
    from airflow_agentrft.jobs.results.metrics import MetricsUnavailableError, headline

    aws, _, found = _attach(job, kind, profile, region)
    if not (found.mlflow and found.mlflow.resource_arn):
        raise InvalidInputError(f"Job {found.name} does not log to MLflow. Try `agentrft jobs logs {found.name}`.")
    reader, run_id = mlflow_run_of(aws, found) or (None, "")
    try:
        latest = reader.latest(run_id) if reader else {}
        if latest and (unknown := sorted(set(metric or ()) - latest.keys())):
            raise InvalidInputError(
                f"Job {found.name} has not logged {', '.join(unknown)}. List its metrics with --all."
            )
        if every and latest and not as_json:
            views.print_values(latest)
            return
        names = sorted(latest) if every else metric or headline(latest)
        histories = reader.history(run_id, names) if reader and latest else {}
    except MetricsUnavailableError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        raise LostContactError(str(error)) from error
    if as_json:
        print_json({name: [point._asdict() for point in points] for name, points in histories.items()})
    elif histories:
        views.print_histories(histories, rows)
    else:
        note(f"Job {found.name} has logged no metrics.")


@app.command()
def stop(
    job: _Job,
    kind: _Kind = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it has stopped.")] = False,
    interval: _Interval = None,
    timeout: _Timeout = None,
    yes: Yes = False,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Stop a job. One that has ended is left as it is. An Airflow task that waits for it fails."""
    from airflow_agentrft.cli import following, views

    _, api, found = _attach(job, kind, profile, region)
    if found.status == "InProgress":
        confirm(f"Stop job {found.name}?", yes)
        api.stop(found.name, found.kind)
        found = api.describe(found.name, found.kind)
    else:
        note("It was not running, so no stop was sent.")
    if wait and not found.finished:
        found = following.wait(api, found, interval, timeout)
    if as_json:
        print_json(views.described(found))
    else:
        print_lines([views.state(found)])


def sweep_by_database(aws: AwsClients) -> Sweep:
    """A sweep that reads task states from Airflow's database, as the `airflow` command does."""
    from sqlalchemy.exc import SQLAlchemyError

    from airflow_agentrft.jobs.submission.orphans import Sweep
    from airflow_agentrft.runtime import installation
    from airflow_agentrft.runtime.compat import database

    try:
        names = installation.names_from(database.variable_keys())
    except SQLAlchemyError as error:
        raise InvalidInputError(
            f"Airflow's database cannot be read ({type(error).__name__}), so no task's state is known. Run this where "
            "`airflow dags list` shows your DAGs, or use StopOrphanedJobsOperator."
        ) from error
    return Sweep(aws, names, database.read_status)


@app.command()
def orphans(
    stop: Annotated[bool, typer.Option("--stop", help="Stop the jobs and delete the endpoints.")] = False,
    grace: Annotated[
        str, typer.Option(metavar="TIME", help="With --stop, first wait this long and check again. 0 does not wait.")
    ] = "10m",
    yes: Yes = False,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """List the running jobs and trial endpoints that Airflow has left behind. Run it where `airflow` works."""
    from airflow_agentrft.cli import views
    from airflow_agentrft.runtime.compat import database
    from airflow_agentrft.serving import orphaned_trials

    wait = 0 if grace.rstrip("smhd") == "0" else _seconds(grace)
    sweep = sweep_by_database(connect(profile, region))
    trials, deleted = orphaned_trials.find(sweep.aws, sweep.installations, database.run_is_active), []
    if stop and trials:
        confirm(f"Delete {', '.join(trial.name for trial in trials)}?", yes)
        deleted = [trial for trial in trials if orphaned_trials.delete(sweep.aws, trial)]
    found = sweep.find()
    if stop and (certain := [orphan.job.name for orphan in found if orphan.is_certain]):
        confirm(f"Stop {', '.join(certain)}?", yes)
        note(f"Waiting {grace}, then stopping the jobs that are that old and are still orphans.")
        found = sweep.stop(found, wait)
    if as_json:
        endpoints = [{"name": t.name, "kind": "Endpoint", "arn": t.arn, "stopped": t in deleted} for t in trials]
        print_json([*(views.listed(each.job) | each.findings() for each in found), *endpoints])
    elif found or trials:
        print_lines(f"{each}{' It was stopped.' * each.stopped}" for each in found)
        print_lines(f"{trial}{' It was deleted.' * (trial in deleted)}" for trial in trials)
    else:
        note(f"No orphan of this Airflow runs in {sweep.aws.region}.")


@app.command()
def delete(
    job: _Job,
    kind: _Kind = None,
    yes: Yes = False,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Delete a finished job's record. Its model packages, files and logs stay."""
    _, api, found = _attach(job, kind, profile, region)
    if not found.finished:
        raise InvalidInputError(f"Job {found.name} is {found.status}. Run `agentrft jobs stop --wait` on it first.")
    confirm(f"Delete the record of job {found.name}?", yes)
    api.delete(found.name, found.kind)
    left = api.find(found.name, found.kind)
    if left and left.status == "DeleteFailed":
        raise JobFailedError(f"Job {found.name} could not be deleted: {left.failure_reason}")
    status = "Deleting" if left else "Deleted"
    if as_json:
        print_json({"name": found.name, "kind": found.kind, "arn": found.arn, "status": status})
    else:
        print_lines([f"Job {found.name} is {'being deleted' if left else 'deleted'}."])
