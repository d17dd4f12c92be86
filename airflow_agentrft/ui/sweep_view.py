"""A sweep as the tabs show it: its trials, and the settings in which they differ."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.results.metrics import headline
from airflow_agentrft.runtime.xcom_values import JobStatus
from airflow_agentrft.ui.charts import Curve
from airflow_agentrft.ui.task_view import TaskView

#: As many as the chart has distinct strokes.
MAX_TRIALS = 16
#: Recipes fill these in for each job, so they differ without saying anything.
_PER_JOB = re.compile(r"name|mlflow_\w+|\w+_(path|dir)")


@dataclass(frozen=True)
class Trial:
    view: TaskView
    #: Its value of each hyperparameter in which the trials differ. None if the job leaves it to the recipe.
    settings: dict[str, object]
    curve: Curve


@dataclass(frozen=True)
class Sweep:
    name: str
    metric: str
    trials: list[Trial]
    left_out: int


def sweeps(views: list[TaskView]) -> list[Sweep]:
    """The instances of a mapped task are a sweep. So are tasks that train one model on the same data."""
    groups: dict[tuple[object, ...], list[tuple[TaskView, Job, JobStatus]]] = defaultdict(list)
    for view in sorted(views, key=lambda view: view.task):
        job, status = view.job, view.status
        if job and status and status.metrics and not job.is_evaluation and not view.is_sensor:
            alike = (job.technique, view.source, job.image, *job.inputs.values())
            groups[view.expansion if view.task.is_mapped else alike].append((view, job, status))
    return [_sweep(group) for group in groups.values() if len(group) > 1]


def _sweep(group: list[tuple[TaskView, Job, JobStatus]]) -> Sweep:
    metric = headline({name for _, _, status in group for name in status.metrics})[0]
    settings = [job.hyperparameters for _, job, _ in group]
    names = sorted({name for each in settings for name in each if not _PER_JOB.fullmatch(name)})
    differing = [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]
    trials = [
        Trial(view, {name: job.hyperparameters.get(name) for name in differing}, status.curve(metric))
        for view, job, status in group
    ]
    if len(trials) > MAX_TRIALS:
        trials.sort(key=lambda trial: trial.view.pruned)
    tasks = ", ".join(dict.fromkeys(view.task.with_map_index(-1).label for view, _, _ in group))
    return Sweep(tasks, metric, trials[:MAX_TRIALS], len(trials[MAX_TRIALS:]))
