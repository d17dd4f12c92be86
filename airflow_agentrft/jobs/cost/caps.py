"""`max_cost` and `max_run_cost` for one job, and the check that stops a running job at them."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.cost.charges import ROUNDING, Charge
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.cost.run_budget import Others, RunBudget, Usage
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.rendered import is_empty, literal
from airflow_agentrft.stopping import Point
from airflow_agentrft.stopping.conditions import STEP_TOKENS

log = logging.getLogger(__name__)


def read_cap(name: str, value: Any) -> float | None:
    if is_empty(value):
        return None
    number = literal(str(value).strip().removeprefix("$"))
    if type(number) not in (int, float) or not 0 < number < math.inf:
        raise InvalidInputError(f"{name} must be a positive number of US dollars, such as 50 or 12.5, not {value!r}.")
    return float(number)


@dataclass(frozen=True)
class Caps:
    max_cost: float | None = None
    max_run_cost: float | None = None
    others: Others = field(default_factory=Others)
    #: What the task's earlier jobs have used.
    spent: float = 0.0

    def __bool__(self) -> bool:
        return self.max_cost is not None or self.max_run_cost is not None

    @property
    def left_to_task(self) -> float:
        return math.inf if self.max_cost is None else max(0.0, self.max_cost - self.spent)

    @property
    def task_limit(self) -> str:
        earlier = f", and the task's earlier jobs have used {dollars(self.spent)}" if self.spent else ""
        return f"max_cost is {dollars(self.max_cost)}{earlier}"

    def shortfall(
        self, charge: Charge, spent_in_run: float, *, ahead: float = 0, room: float = 0, unwatched: str = ""
    ) -> str | None:
        """Why the job can never start, whatever the jobs in progress leave over. None if it may.

        :param ahead: The least that the jobs will cost which must come first, and are not created yet.
        :param room: What the advice leaves for those jobs, so that it still holds after they have run.
        :param unwatched: Why nothing could stop the job in time, if that is so.
        """
        limits = [(self.left_to_task, self.task_limit)]
        if self.max_run_cost is not None:
            limit = Usage(spent_in_run).describe(self.max_run_cost)
            limit += f", and what runs before it costs at least {dollars(ahead)}" if ahead else ""
            limits.append((self.max_run_cost - spent_in_run - ahead, limit))
        (left, limit), need = min(limits), charge.need(watched=not unwatched)
        if left > 0 and need <= left + ROUNDING:
            return None
        why = "" if need == charge.need() else f"{unwatched} "
        if need == math.inf:
            return (
                f"{why}The job's cost has no upper bound, so a cap cannot cover it. Its estimate is {charge.estimate} "
                "Let Airflow's role read its data and its recipe, or set the task's max_cost and max_run_cost to None."
            )
        safe = min(left, (self.max_run_cost or math.inf) - spent_in_run - room)
        fewer = charge.estimate.answer_tokens_within(safe) if charge.estimate else None
        less = charge.estimate.less_work if charge.estimate else "ask for less work"
        less = f'set hyperparameters={{"max_new_tokens": {fewer}}} on each evaluation' if fewer else less
        return (
            f"{why}The job needs {dollars(need)}, and {dollars(max(0.0, left))} is left: {limit}. "
            f"Its estimate is {charge.estimate} Raise the cap, or {less}, and clear the task."
        )

    def allow(self, charge: Charge, budget: RunBudget, *, at_most: float = math.inf, **claim: Any) -> Charge:
        """The charge with an allowance from whichever cap leaves less. The keywords go to `RunBudget.claim`."""
        if self.max_run_cost is not None:
            at_most = min(at_most, self.left_to_task)
            claimed = budget.claim(charge, self.max_run_cost, self.others, at_most=at_most, **claim)
            if (claimed.allowance or 0.0) < self.left_to_task:
                return claimed
        return replace(charge, allowance=self.left_to_task, limit=self.task_limit)


@dataclass
class CapGuard(Stored):
    """Tells a trigger when to stop a job whose cap SageMaker cannot enforce. It is the trigger's `cap` argument."""

    stored_name = "cost cap"
    stored_version = 2

    caps: Caps
    charge: Charge

    @classmethod
    def migrate(cls, value: Json, version: int) -> Json:
        """Release 0.2 knew of the other tasks only their ids."""
        match value:
            case {"caps": {"rivals": task_ids, **caps}}:
                return value | {"caps": caps | {"others": {"parallel_tasks": task_ids}}}
        return value

    @property
    def metrics(self) -> frozenset[str]:
        """The MLflow metrics that `has_room` needs."""
        return frozenset([STEP_TOKENS] if api_of(self.charge.kind).logs_step_tokens else [])

    def has_room(self, job: Job, now: datetime, logged: Sequence[Point]) -> bool:
        allowance = min(self.charge.allowance or 0.0, self.caps.left_to_task)
        return (self.charge.used(job, now, logged) or 0.0) <= allowance + ROUNDING

    def stop_reason(self, job: Job, now: datetime, logged: Sequence[Point], budget: RunBudget) -> str | None:
        """For a job that has used its allowance. None if the run's budget gives it more, as after a cheap job."""
        try:
            self.charge = self.caps.allow(self.charge, budget, running=True)
        except Exception as error:
            if self.charge.allowance is None:
                raise
            log.warning("The run's budget cannot be read (%r), so job %s gets no more of it.", error, job.name)
        if self.has_room(job, now, logged):
            return None
        return self.charge.stop_reason(self.charge.used(job, now, logged) or 0.0)
