"""The panel's routes. Airflow leaves a plugin's routes open to anyone, so each router here names its guard."""

from __future__ import annotations

from functools import partial
from http import HTTPStatus
from typing import Annotated
from uuid import UUID

from fastapi import APIRouter, Body, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException

from airflow_agentrft.registry.comparison_page import RowFilter
from airflow_agentrft.runtime.compat.api_server import LOGGED_IN, User, dag_permission, may_read
from airflow_agentrft.runtime.compat.panel_store import InstanceRow
from airflow_agentrft.ui import actions, pages, serving_now, store
from airflow_agentrft.ui import rows as compared_rows
from airflow_agentrft.ui.models import routes as models
from airflow_agentrft.ui.task_view import TaskView

_require_edit = dag_permission("PUT", "TASK_INSTANCE")
_READ = [Depends(dag_permission("GET", "TASK_INSTANCE")), Depends(dag_permission("GET", "XCOM"))]

app = FastAPI(dependencies=[LOGGED_IN], openapi_url=None)
viewing = APIRouter(prefix="/dags/{dag_id}", dependencies=_READ)
acting = APIRouter(prefix="/dags/{dag_id}", dependencies=[*_READ, Depends(_require_edit)])


def _iterations(dag_id: str, run_id: str, task_id: str, map_index: str = "-1") -> list[InstanceRow]:
    try:
        # Airflow's UI leaves the placeholder as it is for a task that is not mapped.
        index = -1 if map_index == "{MAP_INDEX}" else int(map_index)
    except ValueError:
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"map_index must be a whole number, not {map_index!r}.") from None
    if rows := store.find_iterations(dag_id, run_id, task_id, index):
        return rows
    raise HTTPException(HTTPStatus.NOT_FOUND, f"Run {run_id} of {dag_id} has no such instance of {task_id}.")


IterationsDep = Annotated[list[InstanceRow], Depends(_iterations)]


def _task_view(
    rows: IterationsDep,
    iteration: int | None = None,
    trajectory: int | None = None,
    region_id: UUID | None = None,
    region_index: int | None = None,
) -> TaskView:
    """Our own links name an iteration by number, and Airflow's UI by region. With neither, this is the latest."""
    if region_id is not None:
        rows = [row for row in rows if (row.region_id, row.region_index) == (region_id, region_index)]
    elif iteration is not None:
        rows = [row for row in rows if row.task.iteration == iteration and trajectory in {None, row.task.trajectory}]
    if not rows:
        raise HTTPException(HTTPStatus.NOT_FOUND, "The task has no such iteration in this run.")
    return store.read_task(([row for row in rows if row.state != "removed"] or rows)[-1])


TaskDep = Annotated[TaskView, Depends(_task_view)]


@viewing.get("/task")
def task_panel(request: Request, view: TaskDep, iterations: IterationsDep, user: User, back: bool = False) -> Response:
    try:
        _require_edit(request, user)
        may_edit = True
    except HTTPException:
        may_edit = False
    # A task that started a job and left knows nothing more of it, but a sensor of the same run may.
    left = view.staleness == "unwatched" and view.state == "success"
    run = store.read_run(view.task.dag_id, view.task.run_id) if left else None
    # The stop of a failed task's job is noted a moment after the task has ended.
    live = not view.ended or (view.staleness == "unwatched" and view.state != "success")
    serving = serving_now.read([view], partial(may_read, request, user))
    return pages.render(
        request,
        "task.html",
        view=view,
        iterations=iterations,
        causes=store.read_causes(view),
        serving=serving,
        best_informed=run.best_informed(view) if run else view,
        may_edit=may_edit,
        back=back,
        live=live or any(each.is_changing for each in serving.values()),
    )


@viewing.get("/run")
def run_panel(request: Request, dag_id: str, run_id: str, user: User, page: int = 1) -> Response:
    if (run := store.read_run(dag_id, run_id)) is None:
        raise HTTPException(HTTPStatus.NOT_FOUND, f"{dag_id} has no run {run_id}.")
    serving = serving_now.read(run.views, partial(may_read, request, user))
    live = not run.ended or any(each.is_changing for each in serving.values())
    return pages.render(
        request, "run.html", run=run, serving=serving, live=live, dag_id=dag_id, run_id=run_id, page=page
    )


@viewing.get("/rows")
def rows_page(
    request: Request,
    view: TaskDep,
    wanted: Annotated[RowFilter, Depends()],
    verdict: int = 0,
    metric: str | None = None,
) -> Response:
    found, metric = compared_rows.find_verdict(view, verdict, metric)
    reading = compared_rows.read(found, metric)
    return pages.render(
        request,
        "rows.html",
        status_code=HTTPStatus.BAD_GATEWAY if reading.error and not reading.value else HTTPStatus.OK,
        view=view,
        verdict=found,
        number=verdict,
        metric=metric,
        wanted=wanted,
        reading=reading,
        comparison=reading.value and reading.value.comparison.filtered(reading.value.pairs, wanted),
        # A refresh would empty the filter's fields.
        live="never" if reading.value else True,
    )


@acting.post("/stop", dependencies=[Depends(actions.from_our_page)])
def stop_job(view: TaskDep, user: User, job_arn: Annotated[str, Body(embed=True)]) -> Response:
    actions.stop_and_keep(view, job_arn, user.get_name())
    return Response(status_code=HTTPStatus.NO_CONTENT)


@acting.get("/mlflow")
def open_mlflow(
    request: Request, view: TaskDep, user: User, job_name: str | None = None, in_new_tab: bool = False
) -> Response:
    # Airflow opens a link to its own host in its own tab, and only a click may open another.
    if request.headers.get("sec-fetch-site") == "same-origin" and not in_new_tab:
        return pages.render(request, "mlflow.html", view=view, job_name=job_name, live=False)
    url = actions.mlflow_url(view, job_name, user.get_name())
    return RedirectResponse(url, HTTPStatus.SEE_OTHER, pages.PRIVATE_HEADERS)


@app.exception_handler(HTTPException)
def explain(request: Request, error: HTTPException) -> Response:
    if request.method != "GET":
        return JSONResponse({"detail": error.detail}, error.status_code)
    detail = error.detail
    if error.status_code == HTTPStatus.UNAUTHORIZED:
        detail = "Log in to Airflow, then open this page again."
    elif detail == HTTPStatus.FORBIDDEN.phrase:
        detail = "Viewing needs permission to read this DAG. Opening MLflow needs permission to edit it."
    title = HTTPStatus(error.status_code).phrase.capitalize()
    return pages.render(request, "error.html", status_code=error.status_code, title=title, detail=detail, live=False)


@app.exception_handler(RequestValidationError)
def explain_bad_request(request: Request, error: RequestValidationError) -> Response:
    problems = " ".join(f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors())
    return explain(request, HTTPException(HTTPStatus.BAD_REQUEST, problems))


app.include_router(viewing)
app.include_router(acting)
app.include_router(models.router)
