"""Task instances under a model of Airflow that the test steps by hand.

The operator, the trigger, boto3 and the local service are real. The worker pauses on either side of every AWS call
and every write to Airflow, so that a test can crash, mark, clear or time it out between any two of them.
`make chaos` checks the same guarantees on real Airflow.
"""

import asyncio
import json
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from types import SimpleNamespace

from airflow.sdk import RetryAction, Variable
from airflow.sdk.exceptions import AirflowTaskTimeout, TaskDeferred
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.sdk.execution_time.xcom import XCom
from greenlet import getcurrent, greenlet

from airflow_agentrft import CustomizationHook
from airflow_agentrft.jobs.polling import shared_poller
from airflow_agentrft.jobs.submission import decision, lifecycle
from airflow_agentrft.operators import base, deferring
from airflow_agentrft.runtime import installation
from airflow_agentrft.triggers import job as triggers

RETRIES = 3
WAITING_FOR_A_WORKER = {None, "scheduled", "up_for_retry"}


def as_stored(value):
    return json.loads(json.dumps(value))


def skips_retries(operator, error):
    return operator.retry_policy.evaluate(error, try_number=1, max_tries=RETRIES).action is RetryAction.FAIL


@contextmanager
def no_thread_left():
    """A call still in flight would meet the faults of a later step, and the run could not be repeated."""
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if not thread.daemon:
            thread.join()


def in_a_triggerer(work):
    with no_thread_left():
        result = asyncio.run(asyncio.wait_for(work, 60))
        while shared_poller._pollers:
            shared_poller._pollers.popitem()[1].close()
    return result


class Worker(greenlet):
    pass


def pause(**_):
    if isinstance(getcurrent(), Worker):
        getcurrent().parent.switch()


def pausing_clients():
    aws = CustomizationHook(None, botocore_config={"retries": {"total_max_attempts": 1}}).aws
    for event in ("before-send", "after-call", "after-call-error"):
        aws.client("sagemaker").meta.events.register(event, pause)
    return aws


class Table(dict):
    refuses = False

    def set(self, key, value, **_):
        pause()
        if self.refuses:
            raise RuntimeError("404: a clear has given the task instance a new id")
        self[key] = as_stored(value)
        pause()


class SteppedAirflow:
    """What the task instances of one run share."""

    def __init__(self, patch, aws):
        self.tasks, self.clock_ahead, self.run_clears = {}, 0, 0
        clock = SimpleNamespace(
            time=lambda: time.time() + self.clock_ahead,
            monotonic=time.monotonic,
            sleep=lambda _: getcurrent().task.linger(),
        )
        for module in (base, deferring, decision, lifecycle, triggers):
            patch.setattr(module, "time", clock)
        patch.setattr(CustomizationHook, "aws", aws)
        patch.setattr("airflow_agentrft.triggers.job.run_on_worker", lambda trigger: getcurrent().task.block(trigger))
        patch.setattr(XCom, "set", lambda key, value, **ids: self._task(**ids).xcom.set(key, value))
        patch.setattr(XCom, "get_one", lambda key, **ids: self._task(**ids).xcom.get(key))
        self.variables = Table({f"{installation.KEY_PREFIX}stepped": ""})
        patch.setattr(Variable, "keys", self._variable_keys)
        patch.setattr(Variable, "get", self.variables.__getitem__)
        patch.setattr(Variable, "set", lambda key, value, description: self.variables.set(key, value))
        patch.setattr(Variable, "delete", lambda key: self.variables.pop(key, None))
        patch.setattr(RuntimeTaskInstance, "get_task_states", self._states)

    def poll_all(self, until_one_of):
        """Run every deferred task's trigger in one triggerer, until that of one of the given tasks fires."""

        async def run():
            waiting = [task for task in self.tasks.values() if task.trigger]
            firing = {asyncio.ensure_future(anext(triggers.JobTrigger(**task.trigger).run())): task for task in waiting}
            awaited = [each for each, task in firing.items() if task in until_one_of]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            events = {task: as_stored(each.result().payload) for each, task in firing.items() if not each.cancel()}
            await asyncio.gather(*firing, return_exceptions=True)
            return events

        for task, event in in_a_triggerer(run()).items():
            task.trigger, task.state, task.event = None, "scheduled", event

    def _task(self, task_id, map_index, **_):
        return self.tasks[task_id, map_index]

    def _variable_keys(self, prefix):
        keys = [key for key in self.variables if key.startswith(prefix)]
        pause()
        return keys

    def _states(self, dag_id, task_ids, run_ids, map_index=None):
        wanted = {key: task for key, task in self.tasks.items() if key[0] in task_ids and map_index in (None, key[1])}
        return {"run": {f"{name}_{at}" if at >= 0 else name: task.state for (name, at), task in wanted.items()}}


class SteppedTask:
    def __init__(self, patch, aws, make_operator, airflow=None, task_id="train", map_index=-1):
        self.airflow = airflow or SteppedAirflow(patch, aws)
        self.airflow.tasks[task_id, map_index] = self
        self.make_operator, self.task_id, self.map_index = make_operator, task_id, map_index
        self.retries = RETRIES
        self._begin()

    def _begin(self):
        self.store, self.xcom = Table(), Table()
        self.state, self.try_number, self.max_tries = None, 0, self.retries
        self.operator = self.worker = self.trigger = self.event = self.error = self.output = None
        self.lingers, self.region_id = False, None
        self.run_after = self.start_date = datetime.now(UTC)

    def delete_and_make_again(self):
        """The run is deleted while the task is deferred. Returns the trigger that Airflow is yet to cancel."""
        cancelled = self.trigger
        self._begin()
        return cancelled

    @property
    def busy(self):
        """A worker is between two of its effects, rather than absent or waiting for a job."""
        return self.worker is not None and self.trigger is None and not self.lingers

    def start(self):
        if self.event is None:
            self.try_number += 1
            self.start_date = datetime.now(UTC)
            self.xcom.clear()
        self.state, self.error, self.operator = "running", None, self.make_operator()
        event, self.event = self.event, None
        self.operator.retries = self.retries
        self.worker = Worker(lambda: self._execute(event))
        self.worker.task = self
        self._resume(self.worker.switch)

    def step(self, effects=10_000):
        for _ in range(effects):
            if not self.busy:
                return
            self._resume(self.worker.switch)

    def crash(self):
        self._kill()
        self._fail(RuntimeError("The worker was killed."))

    def time_out_worker(self):
        self.trigger = None
        self._resume(lambda: self.worker.throw(AirflowTaskTimeout()))

    def interrupt(self, state, signal_in_time):
        """Mark or clear. Returns the trigger, if any, whose `on_kill` Airflow is yet to call."""
        self.state, self.event = state, None
        if self.worker is None:
            cancelled, self.trigger = self.trigger, None
            return cancelled
        # A worker learns of it at its next heartbeat, and may get to its end first.
        if signal_in_time:
            self._signal()
        self.step()
        if self.worker:
            self._signal()
            self._kill()
            self.state = None if state == "restarting" else state
        return None

    def clear(self, signal_in_time):
        self.store.refuses = True
        self.airflow.run_clears += 1
        cancelled = self.interrupt("restarting" if self.worker else None, signal_in_time)
        self.store.refuses, self.output = False, None
        self.store.clear()  # As Airflow 3.4 does by default.
        if self.state is None:
            self.max_tries = self.try_number + self.retries
        else:
            self.state = "running"
            self._fail(RuntimeError("The worker ended before Airflow could kill it."))
        return cancelled

    def poll(self, until=None, **changes):
        """Run the stored trigger in a fresh triggerer, to its event or until `until()` holds."""

        async def run():
            firing = asyncio.ensure_future(anext(triggers.JobTrigger(**self.trigger | changes).run()))
            while not firing.done() and not (until and until()):
                await asyncio.wait([firing], timeout=0.002)
            if firing.cancel():
                with suppress(asyncio.CancelledError):
                    await firing
                return None
            return as_stored(firing.result().payload)

        if event := in_a_triggerer(run()):
            self.trigger = None
            if self.worker:
                self._resume(lambda: self.worker.switch(event))
            else:
                self.state, self.event = "scheduled", event

    @staticmethod
    def kill_trigger(kwargs):
        in_a_triggerer(triggers.JobTrigger(**kwargs).on_kill())

    def context(self):
        own = {name: getattr(self, name) for name in ("task_id", "map_index", "max_tries", "try_number")}
        ti = SimpleNamespace(
            region_id=self.region_id,
            start_date=self.start_date,
            dag_id="dag",
            run_id="run",
            xcom_push=self.xcom.set,
            **own,
        )
        run = SimpleNamespace(clear_number=self.airflow.run_clears, run_after=self.run_after)
        return {"ti": ti, "dag_run": run, "run_id": "run", "task": self.operator, "task_state_store": self.store}

    def _execute(self, event):
        context = self.context()
        return self.operator.execute_complete(context, event) if event else self.operator.execute(context)

    def block(self, trigger):
        self.trigger = as_stored(trigger.serialize()[1])
        return self.worker.parent.switch()

    def linger(self):
        self.lingers = True
        self.worker.parent.switch()

    def _resume(self, switch):
        try:
            output = switch()
        except TaskDeferred as deferral:
            if self.state == "running":
                self.state, self.trigger = "deferred", as_stored(deferral.trigger.serialize()[1])
        except (Exception, AirflowTaskTimeout) as error:
            self._fail(error)
        else:
            if self.worker.dead and self.state == "running":
                self.state, self.output = "success", output
        if self.worker.dead:
            self.worker = None

    def _fail(self, error):
        if self.state == "running":
            final = skips_retries(self.operator, error) or self.try_number > self.max_tries
            self.state, self.error = "failed" if final else "up_for_retry", error

    def _signal(self):
        with no_thread_left():
            self.operator.on_kill()

    def _kill(self):
        while not self.worker.dead:
            self.worker.throw()
        self.worker, self.trigger, self.lingers = None, None, False
