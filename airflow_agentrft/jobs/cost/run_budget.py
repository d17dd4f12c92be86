"""Shares `max_run_cost` among the tasks of one DAG run.

Each job has an entry in an Airflow Variable. The task state store would not do, because other tasks cannot read it,
and neither would XComs, because a retry deletes them. The entry's dollars are part of its key, so one listing of keys
adds up a whole run. A job without a cap counts at the most that it can cost. A value is read only to ask AWS about a
job that no task is watching, or about one without a cap when that keeps another from starting.

Variables have no locks. So a task writes its claim, reads all the others, and withdraws its own if the sum is over the
cap. If two tasks claim at once, at least the later one sees both claims.
"""

from __future__ import annotations

import json
import logging
import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import AgentRFTError, CostCapError
from airflow_agentrft.formats import Stored
from airflow_agentrft.jobs.cost.charges import ROUNDING, Charge
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.task_instance import ENDED_STATES, TaskInstanceId
from airflow_agentrft.jobs.variables import Variables, delete_expired, key_without_date, run_prefix
from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

KEY_PREFIX = "agentrft_budget_"
_CLAIM_SECONDS = 60.0
#: A task claims right before each create call, and gives up on that call well within this time.
CREATE_SECONDS = 300.0
#: Airflow lists keys in pages of this size.
_PAGE = 1000
#: A task in one of these states will itself record what its job has cost.
_WATCHING = frozenset({"running", "deferred"})
_KEY = re.compile(
    rf"(?P<job>{KEY_PREFIX}\w{{16}}_\w{{16}}_)(?:(?P<use>spent|held|most|hourly\d+)_(?P<usd>[\d.]+)_(?P<owner>.+)_)?\d{{8}}"
)

Position = tuple[str, int]
#: Describes a charge's job on AWS. Returns the updated charge, and the job if it exists.
LookUp = Callable[[Charge], tuple[Charge, Job | None]]


class _ClaimConflictError(AgentRFTError):
    """Another task changed the budget at the same moment."""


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
    def position(self) -> Position:
        """What Airflow reports a state for. All iterations of a loop's task share it."""
        return self.task_id, self.map_index

    @property
    def end_of_key(self) -> str:
        """A job that nothing bounds has no amount. Release 0.2 put none in any key."""
        charge = self.charge
        use, usd = ("held", charge.allowance) if charge.settled is None else ("spent", charge.settled)
        if usd is None and charge.admitted_at and not isinstance(charge.price, str):
            hourly = charge.price.hourly
            use, usd = (f"hourly{math.floor(charge.admitted_at)}", hourly) if hourly else ("most", charge.most)
        amount = "" if usd in (None, math.inf) else f"{use}_{usd:.9f}_{_owner(self.position, self.iteration)}_"
        return amount + charge.named_on

    def may_create_job(self, states: Mapping[Position, str | None]) -> bool:
        """Airflow reports only the state of a loop's latest iteration, so in a loop the claim's age decides.

        Releasing an old claim is safe, because a task claims again before its next create call.
        """
        if self.iteration:
            return time.time() < self.written_at + CREATE_SECONDS
        return self.position in states and states[self.position] not in ENDED_STATES


@dataclass(frozen=True, order=True)
class _Key:
    """What a Variable's key says. While one key replaces another, the greater of the two counts."""

    settled: bool
    #: Infinite if the key does not say.
    usd: float
    owner: str
    text: str
    #: The start of the text, which all of one job's keys share.
    job: str
    #: The job has no cap, and `usd` is the most that it has cost by now, or else will.
    is_bound: bool = False


@dataclass
class Usage:
    """How much of a run's budget is taken."""

    #: The cost of jobs that have ended, and of running jobs that have no cap.
    spent: float = 0.0
    #: The allowances of jobs that are running or about to start.
    reserved: float = 0.0
    #: The task id of each other task instance that may still ask for an allowance.
    waiting: list[str] = field(default_factory=list)
    #: Whether `reserved` holds the bound of a job without a cap, which may have used far less.
    has_bounds: bool = False

    def describe(self, cap: float) -> str:
        parts = [f"max_run_cost is {dollars(cap)}"]
        parts += [f"the run's earlier jobs have used {dollars(self.spent)}"] if self.spent else []
        parts += [f"{dollars(self.reserved)} is set aside for jobs in progress"] if self.reserved else []
        parts += [f"{len(self.waiting) + 1} tasks share the rest"] if self.waiting else []
        return ", ".join(parts)


@dataclass(frozen=True)
class Others:
    """What the run's other tasks will need."""

    #: The ids of the tasks with `max_run_cost` that can run at the same time as this one.
    parallel_tasks: list[str] = field(default_factory=list)
    #: The most that each of them can use, where that is known.
    needs: dict[str, float] = field(default_factory=dict)
    #: Kept back for the tasks downstream.
    later: float = 0.0

    def share(self, free: float, waiting: Iterable[str]) -> float:
        """An equal share, plus what the others cannot use of theirs. Of $200, beside one that needs $5, it is $195."""
        needs = sorted((self.needs.get(task_id, math.inf) for task_id in waiting), reverse=True)
        free -= self.later
        while needs and needs[-1] < free / (len(needs) + 1):
            free -= needs.pop()
        return free / (len(needs) + 1)


@dataclass(frozen=True)
class RunBudget:
    """The budget as one task instance sees it."""

    variables: Variables
    task: TaskInstanceId
    #: Given task ids, returns their states by task id and map index.
    states: Callable[[list[str]], Mapping[Position, str | None]]
    look_up: LookUp
    #: The ids of the DAG's job tasks, with or without a cap.
    job_tasks: Collection[str] = ()

    def enter(self, charge: Charge) -> None:
        """Write or replace the job's entry."""
        entry = BudgetEntry(self.task.task_id, self.task.map_index, charge, self.task.iteration, time.time())
        job = self._start_of_key(charge)
        self._write(job, entry, replacing=list(self.variables.keys(job)))

    def claim(
        self,
        charge: Charge,
        cap: float,
        others: Others,
        *,
        at_least: float = 0,
        at_most: float = math.inf,
        running: bool = False,
    ) -> Charge:
        """Reserve the job's share of the remaining budget, and return the charge with that as its allowance.

        :param at_least: Taken in place of a smaller share. If less is left, nothing is reserved, and the returned
            allowance says how much is left.
        :param running: The job already runs and asks for more. It keeps at least what it had.
        """
        own = self._keys(self._start_of_key(charge)).values()
        had = max((self._read(key).charge.allowance or 0.0 for key in own), default=0.0) if running else 0.0

        def attempt() -> Charge:
            now = time.time()  # Both sums count an hourly job without a cap up to the same moment.
            usage = self.usage(charge, others.parallel_tasks, running=running, now=now)
            if exact := usage.has_bounds and cap - usage.spent - usage.reserved < at_least:
                usage = self.usage(charge, others.parallel_tasks, exact=True, now=now)
            free = cap - usage.spent - usage.reserved
            share = max(others.share(free, usage.waiting), at_least)
            allowance = max(had, min(share, free, at_most))
            claimed = replace(charge, allowance=allowance, limit=usage.describe(cap))
            if allowance <= had or allowance < at_least - ROUNDING:
                if own and not running:  # It waited for a slot with a claim, which would now hold up the others.
                    self.enter(replace(charge, allowance=0.0))
                return claimed
            self.enter(claimed)
            usage = self.usage(charge, others.parallel_tasks, exact=exact or running, now=now)
            if usage.spent + usage.reserved + allowance > cap + ROUNDING:
                self.enter(replace(charge, allowance=had))
                raise _ClaimConflictError(
                    "Other tasks kept claiming max_run_cost at the same moment as this one. Try again."
                )
            return claimed

        return retry_transient(attempt, _CLAIM_SECONDS, when=lambda error: isinstance(error, _ClaimConflictError))

    def usage(
        self,
        but: Charge | None = None,
        parallel_tasks: Collection[str] = (),
        *,
        running: bool = False,
        exact: bool = False,
        now: float | None = None,
    ) -> Usage:
        """What the run's jobs have taken, leaving out the job of `but`.

        :param running: For a job that is stopped unless it gets more. Every unsettled job is then looked up on AWS,
            and nothing is kept for a second try of a task whose job has ended.
        :param exact: Ask AWS what each job without a cap has used so far.
        """
        now = now or time.time()
        keys = self._keys(run_prefix(KEY_PREFIX, self.task), now)
        keys.pop(self._start_of_key(but) if but else "", None)
        # Read the states before asking AWS: a task that has ended by now cannot create a job that we would miss.
        task_ids = {self.task.task_id, *parallel_tasks, *self.job_tasks}
        states = dict(self.states(sorted(task_ids)))
        # A job of another iteration says nothing about its task in this one.
        positions = {_owner(position, each): position for position in states for each in (0, self.task.iteration)}
        usage, served = Usage(), {(self.task.task_id, self.task.map_index)}
        for key in keys.values():
            position = positions.get(key.owner)
            watched = position is not None and states[position] in _WATCHING and not running
            if key.usd == math.inf or (key.is_bound and exact):
                watched = False
            if key.settled or watched or not (key.usd or key.is_bound):
                usage.has_bounds |= key.is_bound
                spent, reserved = (key.usd, 0.0) if key.settled else (0.0, key.usd)
            else:
                entry = self._read(key)
                if entry.task_id not in task_ids:
                    task_ids.add(entry.task_id)
                    states |= self.states([entry.task_id])
                spent, reserved = self._ask_aws(key, entry, now, may_be_created=entry.may_create_job(states))
                position = entry.position if reserved else positions.get(_owner(entry.position, entry.iteration))
            usage.spent += spent
            usage.reserved += reserved
            if position and (reserved or (running and key.usd)):
                served.add(position)
        unserved = [position for position in states.keys() - served if states[position] not in ENDED_STATES]
        usage.waiting = [task_id for task_id, _ in unserved if task_id in parallel_tasks]
        return usage

    def delete_old_entries(self) -> None:
        if self.task.map_index <= 0:  # One instance of a mapped task is enough, and it lists the keys of every run.
            delete_expired(self.variables, KEY_PREFIX)

    def _ask_aws(self, key: _Key, entry: BudgetEntry, now: float, *, may_be_created: bool) -> tuple[float, float]:
        """What the job has spent, and what is reserved for it. One that has ended is settled, to ask only once."""
        charge, job = entry.charge, None
        try:
            if charge.settled is None:
                charge, job = self.look_up(charge)
        except Exception as error:
            if charge.allowance is None:
                raise
            log.warning("Job %s cannot be read (%r), so all of its allowance counts.", charge.name, error)
            return 0.0, charge.allowance
        if charge.settled is not None:
            self._write(key.job, replace(entry, charge=charge), replacing=[key.text])
            return charge.settled, 0.0
        if job is None and may_be_created:
            return 0.0, charge.allowance or 0.0
        if job and charge.allowance is not None and not job.finished:
            return 0.0, charge.allowance
        used = charge.used(job, datetime.fromtimestamp(now, UTC)) if job else charge.without_job().settled
        if used is None:
            raise CostCapError(
                f"max_run_cost cannot be enforced: job {charge.name} has an unknown cost. {charge.why_unknown} "
                f"To go on without counting that job, delete the Variable {key.text}."
            )
        return used, 0.0

    def _keys(self, prefix: str, now: float = 0) -> dict[str, _Key]:
        """The one that counts for each job."""
        listed = set(self.variables.keys(prefix))
        if len(listed) >= _PAGE:  # A key that is deleted between two pages hides another.
            listed |= set(self.variables.keys(prefix))
        keys: dict[str, _Key] = {}
        for found in filter(None, map(_KEY.fullmatch, listed)):
            job, use, usd, owner = found.groups()
            key = _Key(use == "spent", float(usd or math.inf), owner or "", found[0], job, use == "most")
            if use and use.startswith("hourly"):
                hours = max(0.0, now - int(use.removeprefix("hourly"))) / 3600
                key = replace(key, usd=key.usd * hours, is_bound=True)
            keys[key.job] = max(key, keys.get(key.job, key))
        return keys

    def _read(self, key: _Key) -> BudgetEntry:
        """Its owner may have replaced the key since it was listed."""
        try:
            text = self.variables.get(key.text)
        except Exception:
            if (newer := self._keys(key.job).get(key.job, key)) == key:
                raise
            return self._read(newer)
        return BudgetEntry.from_json(json.loads(text))

    def _write(self, start: str, entry: BudgetEntry, replacing: Collection[str]) -> None:
        """The new key comes first, so that the job is never missing from a listing."""
        task = replace(self.task, task_id=entry.task_id, map_index=entry.map_index, iteration=entry.iteration)
        about = f"Counts job {entry.charge.name} against max_run_cost, for {task}."
        self.variables.set(key := start + entry.end_of_key, json.dumps(entry.to_json()), about)
        for old in set(replacing) - {key}:
            try:
                self.variables.delete(old)
            except Exception as error:  # Another task may have deleted it. If it stays, it errs on the safe side.
                log.info("The Variable %s was not deleted: %r", old, error)

    def _start_of_key(self, charge: Charge) -> str:
        return key_without_date(KEY_PREFIX, self.task, charge.name)


def _owner(position: Position, iteration: int) -> str:
    """Names a task instance within a key, which may not be longer than 250 characters."""
    task_id, map_index = position
    return f"{_short(task_id)}_{map_index}_{iteration}"


@cache
def _short(task_id: str) -> str:
    return digest(task_id)[:8]
