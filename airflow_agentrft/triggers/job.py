"""The trigger behind every job operator and the sensor."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_agentrft.errors import ConnectionMissingError, JobNotFoundError
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.polling.shared_poller import SharedPoller, shared_poller
from airflow_agentrft.jobs.polling.watched_job import WatchedJob
from airflow_agentrft.jobs.progress_log import HEARTBEAT_EVERY, ProgressLog
from airflow_agentrft.jobs.submission.events import Slot, Wait, WaitEvent, WaitOutcome
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.rendered import digest
from airflow_agentrft.runtime import task_states, task_store
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.triggers.live_reporter import LiveReporter

#: Airflow reports an unreachable API server or secrets backend as a missing connection, so look more than once.
_LOOKUP_PAUSES = (1, 2, 4, 8)
DEADLINE_STOP_RETRY_SECONDS = 30.0
MAX_HANDOVER = 15.0

#: The event loop holds its tasks only weakly.
_kills: set[asyncio.Task[None]] = set()


class JobTrigger(BaseTrigger):
    """Waits, on the process's shared poller, for a job to end or for a turn to create it.

    Its kwargs are the fields of `Wait`. It fires one `WaitEvent`, as JSON.
    """

    wait_type: ClassVar[type[Wait]] = Wait

    def __init__(self, *, version: int = Wait.stored_version, **kwargs: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.wait = self.wait_type.from_json({"version": version, **kwargs})
        self.xcoms = TaskXComs(TaskInstanceId.from_json(self.wait.task)) if self.wait.task else None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_agentrft.triggers.job.JobTrigger", self.wait.to_json()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # Airflow fails a task that resumes before the scheduler has seen its last worker exit (apache/airflow#72716),
        # so in a triggerer no event comes before one poll has passed.
        handover = 0 if self.trigger_id is None else min(self.wait.poll_interval, MAX_HANDOVER)
        earliest = time.monotonic() + handover
        try:
            with await self._poller() as poller:
                if self.wait.slot:
                    await _sleep_until(earliest)  # Before the queue, so that no turn is held idle.
                result = await (
                    self._wait_for_turn(poller, self.wait.slot) if self.wait.slot else self._wait_for_end(poller)
                )
        except ConnectionMissingError as error:
            result = WaitEvent(WaitOutcome.NO_CONNECTION, message=str(error))
        except Exception:
            await self._note_handback()
            raise
        if result.error_type:
            await self._note_handback()
        await _sleep_until(earliest)
        yield TriggerEvent(replace(result, carry=self.wait.carry).to_json())

    async def on_kill(self) -> None:
        if self.wait.owns_job and self.xcoms:
            await outlast_cancellation(self._stop_if_given_up(self.xcoms))

    async def _stop_if_given_up(self, xcoms: TaskXComs) -> None:
        job = Job.from_json(self.wait.job)
        if not await asyncio.to_thread(task_states.dropped_job, xcoms, job, min(self.wait.poll_interval, 5)):
            self.log.warning("The trigger was cancelled, but the task is still active. Job %s keeps running.", job.name)
            return
        self.log.info("The task was marked, cleared or deleted. Stopping job %s.", job.name)
        await asyncio.to_thread(task_store.note_unwanted_job, xcoms.task, job.name)
        with await self._poller() as poller:
            await poller.stop(job, self.wait.outage_limit)
        await asyncio.to_thread(xcoms.note_dropped, job.name)

    async def _note_handback(self) -> None:
        if self.wait.owns_job and self.xcoms:
            await asyncio.to_thread(self.xcoms.note_handback, Job.from_json(self.wait.job))

    async def _wait_for_turn(self, poller: SharedPoller, slot: Slot) -> WaitEvent:
        queue = poller.create_queue(self.wait.job["kind"], slot.quota)
        while (left := self._time_left()) > 0:
            if await queue.wait(
                self.wait.job["name"],
                since=slot.since,
                refused=slot.refused,
                interval=self.wait.poll_interval,
                timeout=left,
            ):
                return WaitEvent(WaitOutcome.TURN)
        return WaitEvent(WaitOutcome.DEADLINE)

    async def _wait_for_end(self, poller: SharedPoller) -> WaitEvent:
        watch = WatchedJob(
            Job.from_json(self.wait.job),
            self.wait.poll_interval,
            self.wait.outage_limit,
            eager=bool(self.wait.stop_when or self.wait.cap),
            owned=self.wait.owns_job,
        )
        progress_log = ProgressLog(watch.job)
        with (
            poller.status_poller(watch.job.kind).watching(watch),
            LiveReporter(poller, watch, self.xcoms, self.wait.aws, self.wait.stop_when, self.wait.cap) as reporter,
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
        if self.wait.owns_job:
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
        return HEARTBEAT_EVERY if self.wait.deadline is None else self.wait.deadline - time.time()

    async def _poller(self) -> AbstractContextManager[SharedPoller]:
        settings = self.wait.aws
        for pause in _LOOKUP_PAUSES:
            try:
                identity = await asyncio.to_thread(_identity, settings)
                break
            except ConnectionMissingError:
                await asyncio.sleep(min(pause, self.wait.poll_interval * pause))
        else:
            identity = await asyncio.to_thread(_identity, settings)
        return shared_poller(identity, lambda: CustomizationHook.from_settings(settings).aws)


async def outlast_cancellation(work: Coroutine[Any, Any, None]) -> None:
    """Airflow cancels `on_kill` after 30 s, which a busy triggerer can spend on lookups alone. `work` then goes on."""
    task = asyncio.create_task(work)
    _kills.add(task)
    task.add_done_callback(_kills.discard)
    await asyncio.shield(task)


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
