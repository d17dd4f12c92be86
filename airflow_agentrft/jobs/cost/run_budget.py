"""Shares `max_run_cost` among the tasks of one DAG run.

Each job has an entry in an Airflow Variable. The task state store would not do, because other tasks cannot read it,
and neither would XComs, because a retry deletes them.

Variables have no locks. So a task writes its claim, reads all the others, and withdraws its own if the sum is over the
cap. If two tasks claim at once, at least the later one sees both claims.
"""

from __future__ import annotations

import json
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import AgentRFTError, CostCapError
from airflow_agentrft.formats import Stored
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.task_instance import ENDED_STATES, TaskInstanceId
from airflow_agentrft.jobs.variables import Variables, delete_expired, key_without_date, run_prefix

log = logging.getLogger(__name__)

KEY_PREFIX = "agentrft_budget_"
_CLAIM_SECONDS = 60.0
#: A task claims right before each create call, and gives up on that call well within this time.
CREATE_SECONDS = 300.0
_ROUNDING = 1e-9

#: Describes a charge's job on AWS. Returns the updated charge, and the job if it exists.
LookUp = Callable[[Charge], tuple[Charge, Job | None]]


class _ClaimConflictError(AgentRFTError):
    """Another task claimed the same dollars at the same moment."""


@dataclass(frozen=True)
class BudgetEntry(Stored):
    """The value of one Variable: a job, and the task instance that it belongs to."""

    stored_name = "entry of a run's budget"

    task_id: str
    map_index: int
    charge: Charge
    iteration: int = 0
    #: In epoch seconds.
    written_at: float = 0.0

    @property
    def position(self) -> tuple[str, int]:
        """What Airflow reports a state for. All iterations of a loop's task share it."""
        return self.task_id, self.map_index

    def may_create_job(self, unfinished: Collection[tuple[str, int]]) -> bool:
        """Airflow reports only the state of a loop's latest iteration, so in a loop the claim's age decides.

        Releasing an old claim is safe, because a task claims again before its next create call.
        """
        return time.time() < self.written_at + CREATE_SECONDS if self.iteration else self.position in unfinished


@dataclass
class Usage:
    """How much of a run's budget is taken."""

    #: The cost of jobs that have ended, and of running jobs that have no cap.
    spent: float = 0.0
    #: The allowances of jobs that are running or about to start.
    reserved: float = 0.0
    #: The number of other task instances that may still ask for an allowance.
    waiting: int = 0

    def describe(self, cap: float) -> str:
        parts = [f"max_run_cost is {dollars(cap)}"]
        parts += [f"the run's earlier jobs have used {dollars(self.spent)}"] if self.spent else []
        parts += [f"{dollars(self.reserved)} is set aside for jobs in progress"] if self.reserved else []
        parts += [f"{self.waiting + 1} tasks share the rest"] if self.waiting else []
        return ", ".join(parts)


@dataclass(frozen=True)
class RunBudget:
    """The budget as one task instance sees it."""

    variables: Variables
    task: TaskInstanceId
    #: Given task ids, returns their states by task id and map index.
    states: Callable[[list[str]], Mapping[tuple[str, int], str | None]]
    look_up: LookUp

    def enter(self, charge: Charge) -> None:
        """Write or replace the job's entry."""
        entry = BudgetEntry(self.task.task_id, self.task.map_index, charge, self.task.iteration, time.time())
        about = f"Counts job {charge.name} against max_run_cost, for {self.task}."
        self.variables.set(self._key(charge), json.dumps(entry.to_json()), about)

    def claim(
        self,
        charge: Charge,
        cap: float,
        parallel_tasks: Collection[str],
        *,
        at_least: float = 0,
        at_most: float = math.inf,
        wanted: float = 0,
        running: bool = False,
    ) -> Charge:
        """Reserve the job's share of the remaining budget, and return the charge with that as its allowance.

        With $200 left and three other tasks waiting, the share is $50.

        :param parallel_tasks: The ids of the capped tasks that can run at the same time as this one.
        :param at_least: If less is left, nothing is reserved, and the returned allowance says how much is left.
        :param wanted: Taken in place of a smaller share, if that much is left.
        :param running: The job already runs and asks for more. It keeps at least what it had.
        """
        claims = [entry.charge.allowance or 0.0 for entry in self._entries(self._key(charge))] if running else []
        had = max(claims, default=0.0)

        def attempt() -> Charge:
            usage = self.usage(charge, parallel_tasks, expect_retries=not running)
            free = cap - usage.spent - usage.reserved
            share = max(free / (1 + usage.waiting), at_least, wanted if wanted <= free else 0)
            claimed = replace(charge, allowance=max(had, min(share, free, at_most)), limit=usage.describe(cap))
            if (allowance := claimed.allowance or 0.0) <= had or allowance < at_least:
                return claimed
            self.enter(claimed)
            usage = self.usage(charge, parallel_tasks)
            if usage.spent + usage.reserved + allowance > cap + _ROUNDING:
                self.enter(replace(charge, allowance=had))
                raise _ClaimConflictError(
                    "Other tasks kept claiming max_run_cost at the same moment as this one. Try again."
                )
            return claimed

        return retry_transient(attempt, _CLAIM_SECONDS, when=lambda error: isinstance(error, _ClaimConflictError))

    def usage(
        self, but: Charge | None = None, parallel_tasks: Collection[str] = (), *, expect_retries: bool = True
    ) -> Usage:
        """What the run's jobs have taken, leaving out the job of `but`.

        :param expect_retries: Count a task as waiting if its job has ended and the task has not.
        """
        entries = list(self._entries(run_prefix(KEY_PREFIX, self.task), but=self._key(but) if but else None))
        # Read the states before asking AWS: a task that has ended by now cannot create a job that we would miss.
        states = self.states(sorted({self.task.task_id, *parallel_tasks, *(entry.task_id for entry in entries)}))
        unfinished = {position for position, state in states.items() if state not in ENDED_STATES}
        usage, served = Usage(), {(self.task.task_id, self.task.map_index)}
        for entry in entries:
            spent, reserved = self._spent_and_reserved(entry.charge, may_be_created=entry.may_create_job(unfinished))
            usage.spent += spent
            usage.reserved += reserved
            # A job from another iteration does not mean that its task has had its share in this one.
            if reserved or (not expect_retries and entry.iteration in {0, self.task.iteration}):
                served.add(entry.position)
        usage.waiting = sum(task_id in parallel_tasks for task_id, _ in unfinished - served)
        return usage

    def delete_old_entries(self) -> None:
        delete_expired(self.variables, KEY_PREFIX)

    def _spent_and_reserved(self, charge: Charge, *, may_be_created: bool) -> tuple[float, float]:
        if charge.settled is not None:
            return charge.settled, 0.0
        try:
            charge, job = self.look_up(charge)
        except Exception as error:
            if charge.allowance is None:
                raise
            log.warning("Job %s cannot be read (%r), so all of its allowance counts.", charge.name, error)
            return 0.0, charge.allowance
        if job is None:
            return (0.0, charge.allowance or 0.0) if may_be_created else (charge.without_job().settled or 0.0, 0.0)
        if charge.allowance is not None and not job.finished:
            return 0.0, charge.allowance
        if (used := charge.used(job, datetime.now(UTC))) is None:
            raise CostCapError(f"max_run_cost cannot be kept, since job {job.name} has an unknown cost. {charge.price}")
        return used, 0.0

    def _entries(self, prefix: str, but: str | None = None) -> Iterator[BudgetEntry]:
        for key in self.variables.keys(prefix):
            if key != but:
                yield BudgetEntry.from_json(json.loads(self.variables.get(key)))

    def _key(self, charge: Charge) -> str:
        return key_without_date(KEY_PREFIX, self.task, charge.name) + charge.named_on
