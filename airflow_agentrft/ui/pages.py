"""Renders the panel. Jinja escapes every value, and the page's policy lets no script run but our own."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from airflow_agentrft.jobs.cost.accounting import CAVEAT
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.progress_log import duration
from airflow_agentrft.jobs.results.metrics import format_number
from airflow_agentrft.jobs.submission.task_jobs import TaskJob
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.links.job import ConsoleLink, LogsLink
from airflow_agentrft.links.panel import PREFIX, task_path
from airflow_agentrft.registry.packages import group_of, short_model
from airflow_agentrft.registry.review import Question
from airflow_agentrft.runtime.compat.asset_consumers import assets_watching, operators_started_by
from airflow_agentrft.ui.charts import Chart
from airflow_agentrft.ui.task_view import TaskView

# Every route needs a login. Both are inlined so that the page which says "log in" has its style too.
_STYLE, _SCRIPT = ((Path(__file__).parent / "static" / name).read_text() for name in ("panel.css", "panel.js"))
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
PRIVATE_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff"}
_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH}'; style-src 'unsafe-inline'; "
    "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
)
#: Job statuses in the colours of the task states that they resemble.
_TONES = {"InProgress": "running", "Completed": "success", "Failed": "failed", "Stopping": "restarting"}


def render(request: Request, template: str, *, status_code: int = 200, **values: Any) -> HTMLResponse:
    root = request.scope.get("root_path", "").removesuffix(f"/{PREFIX}")

    def route(name: str, task: TaskInstanceId) -> str:
        return f"{root}/{task_path(name, task)}"

    html = _templates.get_template(template).render(route=route, now=datetime.now(UTC), **values)
    # A lone surrogate is valid in JSON, but not in UTF-8.
    return HTMLResponse(
        html.encode(errors="replace"), status_code, PRIVATE_HEADERS | {"Content-Security-Policy": _POLICY}
    )


def _job_links(view: TaskView, tried: TaskJob) -> dict[str, str]:
    links = {link.name: link.link_to(view.task, tried) for link in (ConsoleLink(), LogsLink())}
    return {name: url for name, url in links.items() if url}


def _on_approval(question: Question) -> str:
    """What Approve leads to, including the DAGs that the promotion's assets or a watcher of the group would start."""
    group = group_of(question.package)
    watched = assets_watching(group) if group and question.promotions else []
    names = list(dict.fromkeys([*question.assets, *watched]))
    started = {name: operators_started_by([name]) for name in names}
    if deploying := [name for name in names if started[name] & {"DeployEndpointOperator", "DeployBedrockOperator"}]:
        return replace(question, assets=deploying).on_approval(assets_deploy=True)
    # A DAG without one of our deploying operators may still deploy in its own way.
    return replace(question, assets=[name for name in names if started[name]]).on_approval()


_templates = Environment(
    loader=ChoiceLoader([PackageLoader("airflow_agentrft.ui"), PackageLoader("airflow_agentrft.registry")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    style=_STYLE,
    script=_SCRIPT,
    chart_of=Chart.of,
    job_links=_job_links,
    on_approval=_on_approval,
    caveat=CAVEAT,
)
_templates.filters.update(
    as_text=lambda value: value if isinstance(value, str) else json.dumps(value, default=str),
    duration=duration,
    dollars=dollars,
    number=lambda value: "NaN" if value is None else format_number(value),
    short_model=short_model,
    thousands=lambda count: f"{count:,}",
    tone=lambda status: _TONES.get(status, "none"),
    utc=lambda time: f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
    words=lambda name: re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).capitalize(),
)
