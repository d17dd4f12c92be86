"""Shares `max_run_cost` among the tasks of one DAG run.

Each job has an entry in an Airflow Variable. A task's own state store is hidden from the others, and a retry wipes its
XComs, so neither would do. Variables have no locks: a task writes its claim, reads all the others, and withdraws if
the sum is too high. Of two tasks that claim at once, at least the later one sees both claims.
"""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol

import msgspec

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import AgentRFTError, CostCapError
from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

KEY_PREFIX = "agentrft_budget_"
_KEY = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{16}}_[0-9a-f]{{16}}_(?P<day>\d{{8}})")
ENTRY_FORMAT = StoredFormat("entry of a run's budget")
#: A job runs for at most 28 days, and Airflow keeps its task's state for 30 more.
KEEP = timedelta(days=60)
_CLAIM_SECONDS = 60.0
_ROUNDING = 1e-9
_ENDED = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})

#: A task id and a map index.
Instance = tuple[str, int]
#: Looks at a charge's job on AWS. Returns the charge as it stands now, and the job if it exists.
Refresh = Callable[[Charge], tuple[Charge, Job | None]]


class Variables(Protocol):
    def keys(self, prefix: str) -> Iterable[str]: ...
    def get(self, key: str) -> Any: ...
    def set(self, key: str, value: str, description: str) -> None: ...
    def delete(self, key: str) -> None: ...


class _Collision(AgentRFTError):
    """Another task claimed the same dollars at the same moment."""


@dataclass(frozen=True)
class _Entry:
    task_id: str
    map_index: int
    charge: Charge


@dataclass
class Others:
    """The run's jobs other than the one that asks."""

    #: By jobs that have ended, and by running ones that have no cap.
    spent: float = 0.0
    #: The allowances of jobs that run or are about to.
    held: float = 0.0
    #: The task instances that may want an allowance while the asking job runs.
    waiting: int = 0

    def describe(self, cap: float) -> str:
        parts = [f"max_run_cost is {dollars(cap)}"]
        parts += [f"the run's earlier jobs have used {dollars(self.spent)}"] if self.spent else []
        parts += [f"{dollars(self.held)} is set aside for jobs in progress"] if self.held else []
        parts += [f"{self.waiting + 1} tasks share the rest"] if self.waiting else []
        return ", ".join(parts)


@dataclass(frozen=True)
class RunBudget:
    """The budget as one task instance sees it."""

    variables: Variables
    dag_id: str
    run_id: str
    instance: Instance
    #: Gives the state of each instance of some of the run's tasks.
    states: Callable[[list[str]], Mapping[Instance, str | None]]
    refresh: Refresh

    def note(self, charge: Charge) -> None:
        entry = ENTRY_FORMAT.stamp(msgspec.to_builtins(_Entry(*self.instance, charge)))
        about = f"Counts job {charge.name} against max_run_cost in run {self.run_id} of {self.dag_id}."
        self.variables.set(self._key(charge), msgspec.json.encode(entry).decode(), about)

    def claim(
        self,
        charge: Charge,
        cap: float,
        rivals: Collection[str],
        *,
        at_least: float = 0,
        at_most: float = math.inf,
        wanted: float = 0,
        running: bool = False,
    ) -> Charge:
        """The charge with an equal share of what is free as its allowance. It is claimed unless it is below
        `at_least`, which it is only if no more is free.

        :param rivals: The ids of the capped tasks that can run beside this one.
        :param wanted: Taken in place of a smaller share, if that much is free.
        :param running: The job keeps at least what it has claimed before, and nothing is set aside for second tries.
        """
        claims = [entry.charge.allowance or 0.0 for entry in self._entries(self._key(charge))] if running else []
        had = max(claims, default=0.0)

        def attempt() -> Charge:
            others = self.others(charge, rivals, once_each=running)
            free = cap - others.spent - others.held
            share = max(free / (1 + others.waiting), at_least, wanted if wanted <= free else 0)
            claimed = replace(charge, allowance=max(had, min(share, free, at_most)), limit=others.describe(cap))
            if (allowance := claimed.allowance or 0.0) <= had or allowance < at_least:
                return claimed
            self.note(claimed)
            others = self.others(charge, rivals)
            if others.spent + others.held + allowance > cap + _ROUNDING:
                self.note(replace(charge, allowance=had))
                raise _Collision("Other tasks kept claiming max_run_cost at the same moment as this one. Try again.")
            return claimed

        return retry_transient(attempt, _CLAIM_SECONDS, when=lambda error: isinstance(error, _Collision))

    def others(self, own: Charge | None, rivals: Collection[str] = (), *, once_each: bool = False) -> Others:
        """With `once_each`, a task whose job has ended is not taken to want another, although it may not have ended."""
        entries = list(self._entries(self._prefix, but=self._key(own) if own else None))
        # The states come before the looks at AWS: a task that has ended by now creates no job after them.
        states = self.states(sorted({self.instance[0], *rivals, *(entry.task_id for entry in entries)}))
        at_work = {instance for instance, state in states.items() if state not in _ENDED}
        others, served = Others(), {self.instance}
        for entry in entries:
            instance = (entry.task_id, entry.map_index)
            spent, held = self._amounts(entry.charge, may_be_created=instance in at_work)
            others.spent, others.held = others.spent + spent, others.held + held
            served |= {instance} if held or once_each else set()
        others.waiting = sum(task_id in rivals for task_id, _ in at_work - served)
        return others

    def prune(self) -> None:
        """Delete the old entries of every run."""
        oldest = f"{datetime.now(UTC) - KEEP:%Y%m%d}"
        try:
            for key in self.variables.keys(KEY_PREFIX):
                if (ours := _KEY.fullmatch(key)) and ours["day"] < oldest:
                    self.variables.delete(key)
        except Exception as error:
            log.info("Old Variables of run budgets were not deleted: %r", error)

    def _amounts(self, charge: Charge, *, may_be_created: bool) -> tuple[float, float]:
        """What the job has spent, and what is held for it."""
        if charge.settled is not None:
            return charge.settled, 0.0
        try:
            charge, job = self.refresh(charge)
        except Exception as error:
            if charge.allowance is None:
                raise
            log.warning("Job %s cannot be read (%r), so all of its allowance counts.", charge.name, error)
            return 0.0, charge.allowance
        if job is None:
            return (0.0, charge.allowance or 0.0) if may_be_created else (charge.gone().settled or 0.0, 0.0)
        if charge.allowance is not None and not job.finished:
            return 0.0, charge.allowance
        if (used := charge.used(job, datetime.now(UTC))) is None:
            raise CostCapError(f"max_run_cost cannot be kept, since job {job.name} has an unknown cost. {charge.price}")
        return used, 0.0

    def _entries(self, prefix: str, but: str | None = None) -> Iterator[_Entry]:
        for key in self.variables.keys(prefix):
            if key != but:
                yield msgspec.convert(ENTRY_FORMAT.read(msgspec.json.decode(self.variables.get(key))), _Entry)

    @property
    def _prefix(self) -> str:
        return f"{KEY_PREFIX}{digest([self.dag_id, self.run_id])[:16]}_"

    def _key(self, charge: Charge) -> str:
        return f"{self._prefix}{digest([self.instance, charge.name])[:16]}_{charge.named_on}"
