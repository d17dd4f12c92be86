"""Shows a run while it goes: a table that updates in a terminal, and a line for each change elsewhere."""

from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from airflow_agentrft.jobs.task_instance import ENDED_STATES
from airflow_agentrft.local.airflow.client import Run
from airflow_agentrft.local.airflow.stack import AirflowStack
from airflow_agentrft.local.service import LocalService

_COLOURS = {"success": "green", "failed": "red", "deferred": "magenta", "running": "cyan", "up_for_retry": "yellow"}
_HEADLINES = ("rollout/reward/mean", "critic/rewards/mean", "total_loss")


@dataclass(frozen=True)
class Stage:
    task_id: str
    state: str
    job_status: str = ""
    step: int = 0
    total_steps: int = 0
    metric: str = ""

    @property
    def steps(self) -> str:
        return f"step {self.step}/{self.total_steps}" if self.total_steps else ""


def stages_of(run: Run, service: LocalService) -> list[Stage]:
    """Each task's state from Airflow, beside its latest job's from the service."""
    jobs = {
        job.tags.get("airflow:task-id"): job for job in service.jobs if job.tags.get("airflow:run-id") == run.run_id
    }
    stages = []
    for task in sorted(run.tasks(), key=_upstream_first):
        task_id, state = task["task_id"], task["state"] or "waiting"
        if job := jobs.get(task_id):
            metric = next(
                (f"{name} {job.metrics[name][-1][1]:.3f}" for name in _HEADLINES if job.metrics.get(name)), ""
            )
            stages.append(Stage(task_id, state, job.secondary_status, job.current_step, job.total_steps, metric))
        else:
            stages.append(Stage(task_id, state))
    return stages


def _upstream_first(task: dict[str, Any]) -> tuple[int, str]:
    # By default a task weighs as much as it and everything downstream.
    return -task["priority_weight"], task["task_id"]


def follow(run: Run, stack: AirflowStack, service: LocalService, console: Console, timeout: float) -> list[Stage]:
    """Show the run until it ends, and return how it ended."""
    shown: list[Stage] = []

    def ended() -> bool:
        stages = stages_of(run, service)
        if console.is_terminal:
            live.update(_table(stages), refresh=True)
        else:
            for stage in (stage for stage in stages if stage not in shown and stage.state != "waiting"):
                line = f"{stage.task_id:10} {stage.state:10} {stage.job_status:12} {stage.steps:12} {stage.metric}"
                console.print(line.rstrip())
        shown[:] = stages
        return all(stage.state in ENDED_STATES for stage in stages) and run.state() in ENDED_STATES

    with Live(console=console, auto_refresh=False) as live:
        stack.processes.wait_for(ended, f"{run.dag_id} to end", timeout, every=1)
    return shown


def _table(stages: list[Stage]) -> Table:
    table = Table("Task", "Airflow", "Job", "Progress", "", "Metric", box=None)
    for stage in stages:
        bar = ProgressBar(stage.total_steps or 1, stage.step, width=12)
        table.add_row(
            stage.task_id,
            stage.state,
            stage.job_status,
            bar,
            stage.steps,
            stage.metric,
            style=_COLOURS.get(stage.state),
        )
    return table
