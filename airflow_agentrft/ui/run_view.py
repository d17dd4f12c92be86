"""A DAG run, as its tab tells it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from airflow_agentrft.jobs.cost.accounting import Total
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.ui.task_view import TaskView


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
        return sorted(views, key=lambda view: view.ended_at or view.now)

    @cached_property
    def spending(self) -> Total:
        return Total.of(cost for view in self.views for cost in view.job_costs(self._latest))

    def spending_of(self, view: TaskView) -> Total:
        return Total.of(view.job_costs(self._latest))

    @property
    def cap(self) -> float | None:
        """Each task holds the run to its own `max_run_cost`, so the highest counts. Or else the tasks' caps add up."""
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
        return {arn: view.job for arn, view in self.witnesses.items() if view.job}

    @cached_property
    def witnesses(self) -> dict[str, TaskView]:
        """By job ARN, the task that knows best. A sensor knows more than a task that started a job and left."""
        best_last = sorted(self.views, key=lambda view: (bool(view.job and view.job.finished), view.running))
        return {view.job.arn: view for view in best_last if view.job}

    def witness(self, view: TaskView) -> TaskView:
        if view.job is None or view.staleness is None:
            return view
        best = self.witnesses[view.job.arn]
        return best if best.staleness is None else view

    @cached_property
    def job_counts(self) -> tuple[int, int]:
        """How many jobs have ended, and how many there are, over all tries and stages."""
        ended = {tried.arn: tried.finished for view in self.views for tried in view.tries.jobs}
        ended |= {arn: job.finished for arn, job in self._latest.items()}
        return sum(ended.values()), len(ended)
