"""Registers the panel. Workers, schedulers and triggerers load this too, so the app itself is imported on first use."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin
from pluggy import HookimplMarker

from airflow_agentrft import _MODULES
from airflow_agentrft.runtime.compat import HAS_LOOPS
from airflow_agentrft.ui import JOB_OPERATORS

# Not imported from links/panel.py, whose package brings the operators' machinery with it.
_PREFIX = "agentrft"
_DAG = f"{_PREFIX}/dags/{{DAG_ID}}"
#: A stack of versions, in a grey that shows in both themes.
_ICON = (
    "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24' fill='none' stroke='%238491a7' "
    "stroke-width='2' stroke-linejoin='round'%3E"
    "%3Cpath d='M12 2 2 7l10 5 10-5zM2 12l10 5 10-5M2 17l10 5 10-5'/%3E%3C/svg%3E"
)


class LazyApp:
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_agentrft.ui.app import app

        await app(scope, receive, send)


class FailureListener:
    """Keeps the words of our errors for the panel, whichever task raised them. Airflow puts them only in the log."""

    @HookimplMarker("airflow")
    def on_task_instance_failed(self, task_instance: Any, error: object) -> None:
        from airflow_agentrft.errors import AgentRFTError

        if isinstance(error, AgentRFTError):
            from airflow_agentrft.runtime.task_xcoms import TaskXComs

            TaskXComs.of(task_instance).note_failure(error)


@dataclass(frozen=True)
class TryLink:
    """On Airflow 3.3, replaces the operators' link of the same name with that of the try that is selected.

    Airflow 3.3 stores only the latest try's links. Airflow 3.4 stores those of each try and iteration itself.
    """

    name: str
    xcom_key: str
    #: Airflow compares only a class's name and module, so the classes need not be imported.
    operators = tuple(
        SimpleNamespace(__name__=name, __module__=f"airflow_agentrft.{_MODULES[name]}") for name in JOB_OPERATORS
    )

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        from airflow_agentrft.links import JOB_LINKS
        from airflow_agentrft.runtime.compat import api_server, panel_store
        from airflow_agentrft.ui.store import read_jobs

        (row,) = panel_store.instances(ti_key.dag_id, ti_key.run_id, ti_key.task_id, ti_key.map_index)
        jobs = read_jobs(row)
        tried = jobs.last_of(ti_key.try_number)
        if jobs.seen and tried is None:
            return ""
        is_latest = tried is None or all(each.tries[-1] <= ti_key.try_number for each in jobs.seen)
        # The stored link comes first, since only a worker knows the group that is to receive the package.
        stored = api_server.stored_link(self.name, self.xcom_key, operator, ti_key) if is_latest else ""
        link = next(each for each in JOB_LINKS if each.name == self.name)
        return stored or (link.link_to(row.task, tried) if tried else "")


_TRY_LINKS = [
    TryLink("SageMaker job", "_link_ConsoleLink"),
    TryLink("CloudWatch logs", "_link_LogsLink"),
    TryLink("MLflow run", "_link_MlflowLink"),
    TryLink("Output model", "_link_PackageLink"),
]


class AgentRFTPlugin(AirflowPlugin):
    name = "agentrft"
    operator_extra_links = [] if HAS_LOOPS else _TRY_LINKS
    listeners = [FailureListener()]  # noqa: RUF012
    fastapi_apps = [{"app": LazyApp(), "url_prefix": f"/{_PREFIX}", "name": "SageMaker job panel"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Models",
            "destination": "nav",
            "nav_top_level": True,
            "url_route": "agentrft_groups",
            "href": f"{_PREFIX}/models",
            "icon": _ICON,
        },
        {
            "name": "Fine-tuning",
            "destination": "task_instance",
            "url_route": "agentrft_job",
            "href": _DAG + "/task?run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
        },
        {
            "name": "Fine-tuning",
            "destination": "dag_run",
            "url_route": "agentrft_models",
            "href": _DAG + "/run?run_id={RUN_ID}",
        },
    ]
