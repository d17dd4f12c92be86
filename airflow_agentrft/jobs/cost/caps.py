"""The two caps as they bear on one job, and the guard that holds a running job to them."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import msgspec

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.cost.run_budget import RunBudget
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.rendered import is_empty, literal
from airflow_agentrft.stopping import Point
from airflow_agentrft.stopping.conditions import STEP_TOKENS

log = logging.getLogger(__name__)

GUARD_FORMAT = StoredFormat("cost cap")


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
    #: The ids of the tasks with `max_run_cost` that can run beside this one.
    rivals: list[str] = field(default_factory=list)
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

    def allow(self, charge: Charge, budget: RunBudget, at_most: float = math.inf, **claim: Any) -> Charge:
        """The charge with the allowance that the tighter cap leaves it. `claim` goes to `RunBudget.claim`."""
        if self.max_run_cost is not None:
            at_most = min(at_most, self.left_to_task)
            claimed = budget.claim(charge, self.max_run_cost, self.rivals, at_most=at_most, **claim)
            if (claimed.allowance or 0.0) < self.left_to_task:
                return claimed
        return replace(charge, allowance=self.left_to_task, limit=self.task_limit)


@dataclass
class Guard:
    """Travels with the trigger of a job that AWS will not stop at its cap."""

    caps: Caps
    charge: Charge

    @property
    def metrics(self) -> frozenset[str]:
        return frozenset([STEP_TOKENS] if self.charge.kind == "AgentRFT" else [])

    def has_room(self, job: Job, now: datetime, logged: Sequence[Point]) -> bool:
        return (self.charge.used(job, now, logged) or 0.0) < min(self.charge.allowance or 0.0, self.caps.left_to_task)

    def reason(self, job: Job, now: datetime, logged: Sequence[Point], budget: RunBudget) -> str | None:
        """Why a job without room must stop. It first asks for more, since other jobs may have left some of theirs."""
        try:
            self.charge = self.caps.allow(self.charge, budget, running=True)
        except Exception as error:
            if self.charge.allowance is None:
                raise
            log.warning("The run's budget cannot be read (%r), so job %s gets no more of it.", error, job.name)
        if self.has_room(job, now, logged):
            return None
        return self.charge.stop_reason(self.charge.used(job, now, logged) or 0.0)

    def to_json(self) -> dict[str, Any]:
        return GUARD_FORMAT.stamp(msgspec.to_builtins(self))

    @classmethod
    def from_json(cls, value: Any) -> Guard:
        return msgspec.convert(GUARD_FORMAT.read(value), cls)
