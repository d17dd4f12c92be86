"""The trigger behind every job operator and the sensor."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import msgspec
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_agentrft.errors import ConnectionMissingError, JobNotFoundError
from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.polling.shared_poller import SharedPoller, shared_poller
from airflow_agentrft.jobs.polling.watched_job import WatchedJob
from airflow_agentrft.jobs.progress_log import HEARTBEAT_EVERY, ProgressLog
from airflow_agentrft.jobs.submission.events import TryState, WaitEvent, WaitOutcome
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.rendered import digest
from airflow_agentrft.runtime import task_states
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.triggers.live_reporter import LiveReporter

TRIGGER_FORMAT = StoredFormat("trigger")

#: Airflow reports an unreachable API server or secrets backend as a missing connection, so look more than once.
_LOOKUP_PAUSES = (1, 2, 4, 8)
DEADLINE_STOP_RETRY_SECONDS = 30.0
MAX_HANDOVER = 15.0

#: The event loop holds its tasks only weakly.
_kills: set[asyncio.Task[None]] = set()


class JobTrigger(BaseTrigger):
    """Waits, on the process's shared poller, for a job to end or for a turn to create it.

    It fires one `WaitEvent`, as JSON.

    :param aws: From `CustomizationHook.settings()`.
    :param job: What is known of the job, as `Job.to_json()` gives it. With `slot`, only its name and kind.
    :param deadline: When to stop waiting, in epoch seconds.
    :param task: The task whose panel shows the job.
    :param owns_job: Stop the job at the deadline, and when the task is marked or cleared.
    :param slot: Wait for a turn to create the job: `{"since": epoch seconds, "refused": bool, "quota": str}`.
    :param cap: Stop the job at this cost cap, as `CapGuard.to_json()` gives it.
    :param carry: The try's state. It comes back in the event, since `dag.test()` drops the kwargs of `defer`.
    """

    def __init__(
        self,
        *,
        aws: dict[str, Any],
        job: dict[str, Any],
        poll_interval: float,
        outage_limit: float,
        deadline: float | None = None,
        task: dict[str, Any] | None = None,
        owns_job: bool = False,
        stop_when: dict[str, Any] | None = None,
        slot: dict[str, Any] | None = None,
        carry: dict[str, Any] | None = None,
        cap: dict[str, Any] | None = None,
        version: int = TRIGGER_FORMAT.version,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        TRIGGER_FORMAT.read({"version": version})
        self.aws = aws
        self.job = job
        self.poll_interval = poll_interval
        self.outage_limit = outage_limit
        self.deadline = deadline
        self.xcoms = TaskXComs(TaskInstanceId.from_json(task)) if task else None
        self.owns_job = owns_job
        self.stop_when = stop_when
        self.slot = slot
        self.carry = carry
        self.cap = cap

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_agentrft.triggers.job.JobTrigger", {
            "version": TRIGGER_FORMAT.version,
            "aws": self.aws,
            "job": self.job,
            "poll_interval": self.poll_interval,
            "outage_limit": self.outage_limit,
            "deadline": self.deadline,
            "task": self.xcoms and self.xcoms.to_json(),
            "owns_job": self.owns_job,
            "stop_when": self.stop_when,
            "slot": self.slot,
            "carry": self.carry,
            **({"cap": self.cap} if self.cap else {}),
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # Airflow fails a task that resumes before the scheduler has seen its last worker exit (apache/airflow#72716),
        # so in a triggerer no event comes before one poll has passed.
        handover = 0 if self.trigger_id is None else min(self.poll_interval, MAX_HANDOVER)
        earliest = time.monotonic() + handover
        try:
            with await self._poller() as poller:
                if self.slot:
                    await _sleep_until(earliest)  # Before the queue, so that no turn is held idle.
                result = await (self._wait_for_turn(poller, self.slot) if self.slot else self._wait_for_end(poller))
        except ConnectionMissingError as error:
            result = WaitEvent(WaitOutcome.NO_CONNECTION, message=str(error))
        except Exception:
            await self._note_handback()
            raise
        if result.error_type:
            await self._note_handback()
        await _sleep_until(earliest)
        yield TriggerEvent(replace(result, carry=msgspec.convert(self.carry, TryState | None)).to_json())

    async def on_kill(self) -> None:
        if self.owns_job and self.xcoms:
            # Airflow cancels this after 30 s, which a busy or newly started triggerer can spend on the lookups alone.
            kill = asyncio.create_task(self._stop_if_given_up(self.xcoms))
            _kills.add(kill)
            kill.add_done_callback(_kills.discard)
            await asyncio.shield(kill)

    async def _stop_if_given_up(self, xcoms: TaskXComs) -> None:
        job = Job.from_json(self.job)
        if not await asyncio.to_thread(task_states.dropped_job, xcoms, job, min(self.poll_interval, 5)):
            self.log.warning("The trigger was cancelled, but the task is still active. Job %s keeps running.", job.name)
            return
        self.log.info("The task was marked, cleared or deleted. Stopping job %s.", job.name)
        with await self._poller() as poller:
            await poller.stop(job, self.outage_limit)
        await asyncio.to_thread(xcoms.note_dropped, job.name)

    async def _note_handback(self) -> None:
        if self.owns_job and self.xcoms:
            await asyncio.to_thread(self.xcoms.note_handback, Job.from_json(self.job))

    async def _wait_for_turn(self, poller: SharedPoller, slot: dict[str, Any]) -> WaitEvent:
        queue = poller.create_queue(self.job["kind"], slot.get("quota"))  # Release 0.1 stored no quota.
        place = {"since": slot["since"], "refused": slot["refused"]}
        while (left := self._time_left()) > 0:
            if await queue.wait(self.job["name"], **place, interval=self.poll_interval, timeout=left):
                return WaitEvent(WaitOutcome.TURN)
        return WaitEvent(WaitOutcome.DEADLINE)

    async def _wait_for_end(self, poller: SharedPoller) -> WaitEvent:
        watch = WatchedJob(
            Job.from_json(self.job),
            self.poll_interval,
            self.outage_limit,
            eager=bool(self.stop_when or self.cap),
            owned=self.owns_job,
        )
        progress_log = ProgressLog(watch.job)
        with (
            poller.status_poller(watch.job.kind).watching(watch),
            LiveReporter(poller, watch, self.xcoms, self.aws, self.stop_when, self.cap) as reporter,
        ):
            while not watch.settled and (left := self._time_left()) > 0:
                await watch.changed(min(left, reporter.interval or HEARTBEAT_EVERY))
                for line in progress_log.news(watch.job, poller.client.now()):
                    self.log.info("%s", line)
                reporter.look()
        if watch.job.finished:
            return WaitEvent(WaitOutcome.ENDED, watch.job)
        if watch.error:
            outcome = WaitOutcome.MISSING if isinstance(watch.error, JobNotFoundError) else WaitOutcome.LOST
            return WaitEvent(outcome, message=str(watch.error))
        if self.owns_job:
            await self._stop_at_deadline(poller, watch.job)
        return WaitEvent(WaitOutcome.DEADLINE)

    async def _stop_at_deadline(self, poller: SharedPoller, job: Job) -> None:
        # The worker stops it too, but the task may queue long for one.
        self.log.info("execution_timeout has passed. Stopping job %s.", job.name)
        try:
            await poller.stop(job, DEADLINE_STOP_RETRY_SECONDS)
        except Exception:
            self.log.warning("Leaving the stop to the worker.")

    def _time_left(self) -> float:
        return HEARTBEAT_EVERY if self.deadline is None else self.deadline - time.time()

    async def _poller(self) -> AbstractContextManager[SharedPoller]:
        settings = self.aws
        for pause in _LOOKUP_PAUSES:
            try:
                identity = await asyncio.to_thread(_identity, settings)
                break
            except ConnectionMissingError:
                await asyncio.sleep(min(pause, self.poll_interval * pause))
        else:
            identity = await asyncio.to_thread(_identity, settings)
        return shared_poller(identity, lambda: CustomizationHook.from_settings(settings).aws)


async def _sleep_until(moment: float) -> None:
    await asyncio.sleep(max(0, moment - time.monotonic()))


def _identity(settings: dict[str, Any]) -> str:
    """Covers the connection's contents, so that a task deferred after an edit does not poll with the old keys."""
    connection = CustomizationHook.from_settings(settings).connection
    return digest([json.dumps(settings), connection and (connection.login, connection.password, connection.extra)])


def run_on_worker(trigger: JobTrigger) -> dict[str, Any]:
    """Wait here instead of in the triggerer, with the same code and so the same outcome."""

    async def first_event() -> dict[str, Any]:
        return dict((await anext(trigger.run())).payload)

    return asyncio.run(first_event())
