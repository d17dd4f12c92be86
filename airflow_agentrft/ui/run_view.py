"""A DAG run as its tab shows it: its cost, and its jobs arranged by model."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from airflow_agentrft.jobs.cost.accounting import Total
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.ui.jobless import DEPLOYERS
from airflow_agentrft.ui.sweep_view import Sweep, Trial, find_sweeps
from airflow_agentrft.ui.task_view import TaskView

ROWS_PER_PAGE = 200
_PASSED_OVER = {"skipped", "upstream_failed", "removed"}


@dataclass(frozen=True)
class TablePage:
    number: int
    last: int
    #: As `families` gives them.
    families: dict[str | None, list[tuple[int, TaskView]]]
    #: Tasks that have no job yet.
    waiting: list[TaskView]


@dataclass(frozen=True)
class RunView:
    state: str
    #: The tasks that run jobs, or that have stored something for the panel.
    views: list[TaskView]

    @property
    def ended(self) -> bool:
        return self.state not in {"queued", "running"}

    @property
    def is_blank(self) -> bool:
        shown = (view.runs_jobs or view.work or view.skip_reason or view.has_card for view in self.views)
        return not (any(shown) or self.redeploying)

    @cached_property
    def current(self) -> list[TaskView]:
        """Those whose XComs are of their latest try, in the order in which they ended."""
        views = [view for view in self.views if not view.left_over]
        return sorted(views, key=lambda view: view.row.end_date or view.now)

    @cached_property
    def sweeps(self) -> list[Sweep]:
        return find_sweeps(self.current)

    @cached_property
    def trials(self) -> dict[TaskInstanceId, Trial]:
        """A task that several choices rank counts as a winner if any of them chose it."""
        trials = sorted((trial for sweep in self.sweeps for trial in sweep.trials), key=lambda trial: trial.won)
        return {trial.view.task: trial for trial in trials if trial.view}

    @property
    def earlier_decisions(self) -> list[TaskView]:
        """Promotions and rollbacks that were cleared since. A clear does not undo what they did to the registry."""
        return [view for view in self.views if view.decision and view.left_over]

    @property
    def redeploying(self) -> list[TaskView]:
        """The deployments that `current` has no card for: those between two tries, and those that have just begun."""
        return [
            view
            for view in self.views
            if (view.deployment and view.between_tries)
            or (not view.deployment and view.row.operator in DEPLOYERS and view.state in {"running", "up_for_retry"})
        ]

    def table(self, page: int) -> TablePage:
        """The nearest page, if there is no such one."""
        rows = [(model, *row) for model, family in families(self.views).items() for row in family]
        waiting = [view for view in self._without_job if view.state not in _PASSED_OVER]
        last = max(1, math.ceil((len(rows) + len(waiting)) / ROWS_PER_PAGE))
        number = min(max(page, 1), last)
        start, end = (number - 1) * ROWS_PER_PAGE, number * ROWS_PER_PAGE
        shown = defaultdict(list)
        for model, depth, view in rows[start:end]:
            shown[model].append((depth, view))
        return TablePage(number, last, shown, waiting[max(start - len(rows), 0) : max(end - len(rows), 0)])

    @property
    def passed_over(self) -> list[TaskView]:
        """The job tasks that will start no job."""
        return [view for view in self._without_job if view.state in _PASSED_OVER]

    @property
    def _without_job(self) -> list[TaskView]:
        return [view for view in self.views if view.runs_jobs and not (view.job or view.planned)]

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
        """`view` itself, unless its job's status is stale and another task of the run has a current one."""
        if view.job is None or view.staleness is None:
            return view
        best = self._best_informed[view.job.arn]
        return best if best.staleness is None else view

    @cached_property
    def job_counts(self) -> tuple[int, int]:
        """How many jobs have ended or were stopped by their task, and how many there are, over all tries and stages."""
        ended = {tried.arn: tried.finished for view in self.views for tried in view.jobs.seen}
        ended |= {arn: job.finished for arn, job in self._latest.items()}
        ended |= {view.job.arn: True for view in self.views if view.job and view.staleness == "dropped"}
        return sum(ended.values()), len(ended)


def families(views: list[TaskView]) -> dict[str | None, list[tuple[int, TaskView]]]:
    """For each model that no job of the run made: its descendants, parents first, each with its depth."""
    with_job = [(view, view.job) for view in views if view.job]
    made = {job.output_model_package_arn for _, job in with_job} - {None}
    first_start: dict[tuple[str, int], float] = {}
    for view, job in with_job:  # So that the instances of a mapped task stay together, in their order.
        started = job.created_at.timestamp() if job.created_at else 0
        first_start[view.expansion] = min(started, first_start.get(view.expansion, started))
    children = defaultdict(list)
    for view, _ in sorted(with_job, key=lambda pair: (first_start[pair[0].expansion], pair[0].task.map_index)):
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
