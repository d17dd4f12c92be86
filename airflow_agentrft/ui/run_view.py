"""A DAG run as its tab shows it: its cost, its jobs arranged by model, and its sweeps."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from airflow_agentrft.jobs.cost.accounting import Total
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
class RunView:
    state: str
    #: The tasks that run jobs, or that have stored something for the panel.
    views: list[TaskView]

    @property
    def ended(self) -> bool:
        return self.state not in {"queued", "running"}

    @cached_property
    def current(self) -> list[TaskView]:
        """Those whose XComs are of their latest try, in the order in which they ended."""
        views = [view for view in self.views if not view.left_over]
        return sorted(views, key=lambda view: view.row.end_date or view.now)

    @cached_property
    def spending(self) -> Total:
        return Total.of(cost for view in self.views for cost in view.job_costs(self._latest))

    def spending_of(self, view: TaskView) -> Total:
        return Total.of(view.job_costs(self._latest))

    @property
    def cap(self) -> float | None:
        """The highest `max_run_cost` of any task. Without one, the sum of the `max_cost`s if every task has one."""
        costs = [view.cost for view in self.views if view.cost]
        if run_caps := [cost.max_run_cost for cost in costs if cost.max_run_cost]:
            return max(run_caps)
        spenders = [
            view for view in self.views if view.runs_jobs and not view.is_sensor and (view.job or not view.ended)
        ]
        caps = [view.cost.max_cost for view in spenders if view.cost and view.cost.max_cost]
        return sum(caps) if caps and len(caps) == len(spenders) else None

    @cached_property
    def _latest(self) -> dict[str, Job]:
        return {arn: view.job for arn, view in self._best_informed.items() if view.job}

    @cached_property
    def _best_informed(self) -> dict[str, TaskView]:
        """By job ARN, the task that knows best. A sensor knows more than a task that started a job and left."""
        best_last = sorted(self.views, key=lambda view: (bool(view.job and view.job.finished), view.running))
        return {view.job.arn: view for view in best_last if view.job}

    def best_informed(self, view: TaskView) -> TaskView:
        """`view` itself, unless its news of its job is stale and another task of the run has current news."""
        if view.job is None or view.staleness is None:
            return view
        best = self._best_informed[view.job.arn]
        return best if best.staleness is None else view

    @cached_property
    def job_counts(self) -> tuple[int, int]:
        """How many jobs have ended, and how many there are, over all tries and stages."""
        ended = {tried.arn: tried.finished for view in self.views for tried in view.jobs.seen}
        ended |= {arn: job.finished for arn, job in self._latest.items()}
        return sum(ended.values()), len(ended)


def families(views: list[TaskView]) -> dict[str | None, list[tuple[int, TaskView]]]:
    """For each model that no job of the run made: its descendants, parents first, each with its depth."""
    with_job = [(view, view.job) for view in views if view.job]
    made = {job.output_model_package_arn for _, job in with_job} - {None}
    first_start: dict[tuple[str, int], float] = {}
    for view, job in with_job:  # So that the instances of a mapped task stay together, in their order.
        started = job.created_at.timestamp() if job.created_at else 0
        first_start[_expansion(view)] = min(started, first_start.get(_expansion(view), started))
    children = defaultdict(list)
    for view, _ in sorted(with_job, key=lambda pair: (first_start[_expansion(pair[0])], pair[0].task.map_index)):
        children[view.source].append(view)

    found: dict[str | None, list[tuple[int, TaskView]]] = {}
    for root in sorted(children, key=lambda source: source in made):
        stack = [(0, view) for view in reversed(children.pop(root, []))]
        while stack:
            depth, view = stack.pop()
            found.setdefault(root, []).append((depth, view))
            if view.job and (package := view.job.output_model_package_arn):
                stack += [(depth + 1, child) for child in reversed(children.pop(package, []))]
    return found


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
            groups[_expansion(view) if view.task.is_mapped else alike].append((view, job, status))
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


def _expansion(view: TaskView) -> tuple[str, int]:
    """What the instances of a mapped task share. A loop expands the task anew in each iteration."""
    return view.task.task_id, view.task.iteration
