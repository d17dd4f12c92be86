"""Registers the panel. Workers, schedulers and triggerers load this too, so the app itself is imported on first use."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin
from pluggy import HookimplMarker

from airflow_agentrft import _MODULES

# Not imported from links/panel.py, whose package brings the operators' machinery with it.
_PREFIX = "agentrft"
_DAG = f"{_PREFIX}/dags/{{DAG_ID}}"
#: Tells tasks that have yet to start a job from other tasks. A subclass shows up once it has a status.
JOB_OPERATORS = (
    "AgentEvaluationOperator",
    "AgentRFTOperator",
    "DPOOperator",
    "JobSensor",
    "ModelEvaluationOperator",
    "RLAIFOperator",
    "RLVROperator",
    "SFTOperator",
    "SubmitJobOperator",
    "VERLOperator",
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
    """Takes the place of the operators' link of the same name. Only a plugin's link is told which try is selected."""

    name: str
    xcom_key: str
    #: Airflow compares only a class's name and module, so the classes need not be imported.
    operators = tuple(
        SimpleNamespace(__name__=name, __module__=f"airflow_agentrft.{_MODULES[name]}") for name in JOB_OPERATORS
    )

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        from airflow_agentrft.ui.try_links import link_of_try

        return link_of_try(self.name, operator, ti_key)


class AgentRFTPlugin(AirflowPlugin):
    name = "agentrft"
    operator_extra_links = [  # noqa: RUF012
        TryLink("SageMaker job", "_link_ConsoleLink"),
        TryLink("CloudWatch logs", "_link_LogsLink"),
        TryLink("MLflow run", "_link_MlflowLink"),
        TryLink("Output model", "_link_PackageLink"),
    ]
    listeners = [FailureListener()]  # noqa: RUF012
    fastapi_apps = [{"app": LazyApp(), "url_prefix": f"/{_PREFIX}", "name": "SageMaker job panel"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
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
