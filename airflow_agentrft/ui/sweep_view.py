"""A sweep as the run's tab shows it: its trials, the settings in which they differ, and which one was chosen."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from airflow_agentrft.jobs.results.metrics import headline
from airflow_agentrft.runtime.xcom_values import MAX_CHARTED_TRIALS, Choice, RankedTrial
from airflow_agentrft.ui.charts import Axis, Curve
from airflow_agentrft.ui.task_view import TaskView

#: Recipes fill these in for each job, so they differ between trials without being settings.
_PER_JOB = re.compile(r"name|mlflow_\w+|\w+_(path|dir)")


@dataclass(frozen=True)
class Trial:
    label: str
    #: None if the task has been cleared since the choice, so that it no longer holds this trial's job.
    view: TaskView | None
    ranked: RankedTrial | None = None
    won: bool = False
    #: Its value of each hyperparameter in which the trials differ. None if the job leaves it to the recipe.
    settings: dict[str, object] = field(default_factory=dict)

    @property
    def score(self) -> float | None:
        return self.ranked.score if self.ranked else None

    def curve(self, metric: str) -> Curve:
        """The choice's own copy comes first. The status may lack that metric, or its last points."""
        if self.ranked and self.ranked.curve:
            return self.ranked.curve
        return self.view.status.curve(metric) if self.view and self.view.status else []


@dataclass(frozen=True)
class Sweep:
    #: The task that chose, or else the first trial.
    view: TaskView
    #: Best first once there is a choice.
    trials: list[Trial]

    @property
    def choice(self) -> Choice | None:
        return self.view.choice

    @property
    def name(self) -> str:
        tasks = (trial.view.task.with_map_index(-1).label for trial in self.trials if trial.view)
        return ", ".join(dict.fromkeys(tasks))

    @cached_property
    def shown(self) -> list[Trial]:
        trials = self.trials
        if not self.choice and len(trials) > MAX_CHARTED_TRIALS:
            trials = sorted(trials, key=lambda trial: bool(trial.view and trial.view.pruned))
        return trials[:MAX_CHARTED_TRIALS]

    @cached_property
    def metric(self) -> str | None:
        """The metric to chart. If evaluations decided, which have no curves, it is the trainers' main metric."""
        if self.choice and not self.choice.by_evaluators:
            return self.choice.metric
        statuses = (trial.view.status for trial in self.shown if trial.view)
        return next(iter(headline({name for status in statuses if status for name in status.metrics})), None)

    @cached_property
    def curves(self) -> list[Curve]:
        return [trial.curve(self.metric) if self.metric else [] for trial in self.shown]

    @cached_property
    def score_axis(self) -> Axis:
        """At least a tenth of the largest score wide, so that 0.559 and 0.563 are not drawn at opposite ends."""
        scores = [trial.score for trial in self.shown if trial.score is not None]
        return Axis.of_values([*scores, 0.9 * max(scores, key=abs, default=0)])


def find_sweeps(views: list[TaskView]) -> list[Sweep]:
    """The trials of a choice are a sweep. So are a mapped task's instances, and tasks that train one model alike."""
    with_job = [(view, view.job) for view in sorted(views, key=lambda view: view.task) if view.job]
    by_arn = {job.arn: view for view, job in with_job if not view.is_sensor}
    chosen = [_chosen_sweep(view, view.choice, by_arn) for view in views if view.choice and view.state == "success"]
    taken = {trial.view.task for sweep in chosen for trial in sweep.trials if trial.view}
    groups: dict[tuple[object, ...], list[TaskView]] = defaultdict(list)
    for view, job in with_job:
        if not (job.is_evaluation or view.is_sensor or view.task in taken):
            alike = (job.technique, view.source, job.image, *job.inputs.values())
            groups[view.expansion if view.task.is_mapped else alike].append(view)
    return chosen + [_open_sweep(group) for group in groups.values() if len(group) > 1]


def _chosen_sweep(chooser: TaskView, choice: Choice, by_arn: dict[str, TaskView]) -> Sweep:
    views = [by_arn.get(ranked.job_arn or "") for ranked in choice.trials]
    trials = [
        Trial(view.label if view else ranked.task, view, ranked, ranked is choice.trials[0], settings)
        for ranked, view, settings in zip(choice.trials, views, _differing_settings(views), strict=True)
    ]
    return Sweep(chooser, trials)


def _open_sweep(views: list[TaskView]) -> Sweep:
    settings = _differing_settings([*views])
    return Sweep(views[0], [Trial(view.label, view, settings=each) for view, each in zip(views, settings, strict=True)])


def _differing_settings(views: list[TaskView | None]) -> list[dict[str, object]]:
    jobs = [view.job if view and view.job and not view.job.is_evaluation else None for view in views]
    known = [job.hyperparameters for job in jobs if job]
    names = sorted(name for name in set().union(*known) if not _PER_JOB.fullmatch(name))
    differing = [name for name in names if any(each.get(name) != known[0].get(name) for each in known)]
    return [{name: job.hyperparameters.get(name) for name in differing} if job else {} for job in jobs]
