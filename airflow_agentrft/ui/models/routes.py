"""The routes of the Models page. A group that the user may not see is answered like one that does not exist."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property, partial
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Body, Depends, HTTPException, Path, Query, Request, Response

from airflow_agentrft.registry import packages
from airflow_agentrft.registry.endpoint_rollback import PROMPT
from airflow_agentrft.runtime.compat import api_server
from airflow_agentrft.runtime.compat.api_server import User
from airflow_agentrft.ui import actions, pages, store
from airflow_agentrft.ui.models import costs, rollback, versions
from airflow_agentrft.ui.models.groups import Group, May, visible_groups
from airflow_agentrft.ui.models.versions import StandingReader, Version
from airflow_agentrft.ui.readings import Reading, patience

GROUPS_ON_A_PAGE = 20

router = APIRouter(prefix="/models", include_in_schema=False)


@dataclass
class Visit:
    """One request, and what its user may see and do."""

    request: Request
    user: User

    @cached_property
    def may_read(self) -> May:
        return cache(partial(api_server.may_read, self.request, self.user))

    @cached_property
    def may_edit(self) -> May:
        return cache(partial(api_server.may_edit, self.request, self.user))

    @cached_property
    def groups(self) -> list[Group]:
        return visible_groups(self.may_read)

    def group_of(self, package: str) -> Group | None:
        return next((group for group in self.groups if packages.is_in(group.arn, package)), None)

    def url(self, group: Group | None = None, path: str = "", **query: object) -> str:
        query = {name: value for name, value in query.items() if value is not None}
        if group:
            path, query = f"/{quote(group.name)}{path}", {"at": group.location, **query}
        return f"{self.request.scope['root_path']}/models{path}{'?' if query else ''}{urlencode(query, safe=':/')}"

    def run_url(self, dag_id: str | None, run_id: str | None) -> str | None:
        """None unless it is a DAG of this Airflow that the user may read."""
        if not (dag_id and run_id and any(dag_id in group.dag_ids for group in self.groups)):
            return None
        return f"{self.request.scope['root_path']}/dags/{quote(dag_id, safe='')}/run?{urlencode({'run_id': run_id})}"

    def why_no_rollback(self, group: Group, endpoint: str | None = None) -> str | None:
        try:
            group.use_for_rollback(endpoint, self.may_edit)
        except PermissionError as error:
            return str(error)
        return None

    def render(self, template: str, readings: list[Reading[Any]], **values: Any) -> Response:
        read = Reading.together(readings)
        values = {"live": read.pending, **values}
        return pages.render(self.request, f"models/{template}.html", visit=self, read=read, **values)


VisitDep = Annotated[Visit, Depends(Visit)]


def _group(visit: VisitDep, name: str, at: str | None = None, dag_id: str | None = None) -> Group:
    """Our own links give the region and account as `at`. A DAG's tab gives its `dag_id`."""
    named = [group for group in visit.groups if group.name.lower() == name.lower() and at in {None, group.location}]
    found = [group for group in named if dag_id in group.dag_ids] or named
    if not found:
        raise HTTPException(
            HTTPStatus.NOT_FOUND,
            f"No DAG that you may read is known to use a group {name}. A group appears here once a task has trained, "
            "promoted, looked up or deployed one of its packages.",
        )
    if len(found) > 1:
        raise HTTPException(HTTPStatus.CONFLICT, f"Several regions or accounts have a {name}. Choose it under Models.")
    return found[0]


GroupDep = Annotated[Group, Depends(_group)]


@router.get("")
def all_groups(visit: VisitDep, page: Annotated[int, Query(ge=1)] = 1) -> Response:
    deadline, start = patience(), (page - 1) * GROUPS_ON_A_PAGE
    groups = visit.groups
    readers = [(group, StandingReader(group)) for group in groups[start : start + GROUPS_ON_A_PAGE]]
    rows = [(group, reader.wait(deadline)) for group, reader in readers]
    readings = [reading for _, standing in rows for reading in standing.readings]
    return visit.render("index", readings, rows=rows, page=page, more=len(groups) > start + GROUPS_ON_A_PAGE)


@router.get("/{name}")
def one_group(visit: VisitDep, group: GroupDep, older_than: Annotated[int | None, Query(ge=2)] = None) -> Response:
    deadline, reader = patience(), StandingReader(group)
    listed = group.account.read(versions.read_versions, group.arn, older_than).wait(deadline)
    standing = reader.wait(deadline)
    readings = [*standing.readings, listed]
    last = rollback.last_rollback(group)
    last = last if last and last.is_open(standing) else None
    live = any(each.pending for each in readings) or bool(last and last.event != rollback.FAILED)
    values = {"group": group, "standing": standing, "listed": listed, "older_than": older_than, "last": last}
    return visit.render("group", readings, live=live, reviews=store.read_waiting_reviews(group.dag_ids), **values)


@router.get("/{name}/versions/{number}")
def one_version(visit: VisitDep, group: GroupDep, number: Annotated[int, Path(ge=1)]) -> Response:
    deadline, reader = patience(), StandingReader(group)
    origin = group.account.read(versions.read_origin, packages.package_in(group.arn, number)).wait(deadline)
    standing = reader.wait(deadline)
    readings = [*standing.readings, origin]
    version = Version(origin.value) if origin.value else None
    values = {"group": group, "standing": standing, "number": number, "version": version}
    return visit.render("version", readings, reviews=store.read_waiting_reviews(group.dag_ids), **values)


@router.get("/{name}/cost")
def cost(visit: VisitDep, group: GroupDep) -> Response:
    deadline, accounts = patience(), group.accounts("trains")
    readers = [each.read(costs.read_jobs, each, fresh_seconds=costs.FRESH_SECONDS) for each in accounts]
    readings = [reader.wait(deadline) for reader in readers]
    # The sum of some accounts would pass for the whole.
    jobs = [job for reading in readings for job in reading.value or ()] if all(each.at for each in readings) else None
    found = None if jobs is None else costs.Costs.of(group, jobs, visit.groups)
    return visit.render("cost", readings, group=group, costs=found, since=costs.period_start())


@router.get("/{name}/rollback")
def ask_to_roll_back(visit: VisitDep, group: GroupDep, to: str | None = None, endpoint: str | None = None) -> Response:
    """:param endpoint: Empty for none. By default, the first that the user may move, of those furthest ahead."""
    if refusal := visit.why_no_rollback(group):
        raise HTTPException(HTTPStatus.FORBIDDEN, refusal)
    reader = StandingReader(group, fresh_seconds=0)
    listed = group.account.read(versions.read_versions, group.arn, None)
    deadline = patience(rollback.PLANNING_SECONDS)
    standing = reader.wait(deadline)
    deployments = standing.deployments.value or []
    movable = [each for each in deployments if each.kind == "endpoint" and not visit.why_no_rollback(group, each.name)]
    choice = rollback.Choice(to or None, rollback.furthest_ahead(movable) if endpoint is None else endpoint or None)
    plan = problem = None
    try:
        _, plan = rollback.plan(group, choice, visit.may_edit)
    except HTTPException as error:
        problem = error.detail
    values: dict[str, Any] = {"choice": choice, "plan": plan, "problem": problem, "movable": movable, "prompt": PROMPT}
    # It never refreshes, so that what the user confirms is what they have read.
    values |= {"group": group, "standing": standing, "listed": listed.wait(deadline)}
    return visit.render("rollback", standing.readings, live="never", **values)


@router.post("/{name}/rollback", dependencies=[Depends(actions.from_our_page)])
def roll_back(
    visit: VisitDep,
    group: GroupDep,
    confirmed: Annotated[str, Body(embed=True)],
    to: str | None = None,
    endpoint: str | None = None,
) -> Response:
    choice = rollback.Choice(to or None, endpoint or None)
    rollback.carry_out(group, choice, confirmed, visit.user.get_name(), visit.may_edit)
    return Response(status_code=HTTPStatus.NO_CONTENT)
