"""Runs a plain DAG through Airflow's own task runner, with dictionaries in place of its database and API server.

Templates, retries, deferral, the operators, boto3 and the local service are real. Use it where a test is about what a
task sends to AWS, refuses or returns. Scheduling needs `run_dag`: mapping, loops, trigger rules, clearing and assets.
"""

import asyncio
import json
import logging
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pydoc import locate
from uuid import uuid4

import structlog
from airflow.sdk import BaseOperator
from airflow.sdk.api.datamodels._generated import DagRun, TIRunContext
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time.supervisor import set_supervisor_comms
from airflow.sdk.serde import deserialize, serialize
from airflow.serialization.serialized_objects import LazyDeserializedDAG

from airflow_agentrft.runtime.compat.task_sdk import enclosing_loop

#: Messages that need no answer. The runner also returns the ones that end a try.
IGNORED = (
    comms.SetRenderedFields,
    comms.MaskSecret,
    comms.SucceedTask,
    comms.TaskState,
    comms.RetryTask,
    comms.DeferTask,
)


@dataclass
class Task:
    """Has the fields of `run_dag`'s result for a task."""

    state: str | None = None
    tries: int = 0
    xcom: dict = field(default_factory=dict)
    store: dict = field(default_factory=dict)
    error: BaseException | None = None
    errors: list = field(default_factory=list)
    deferrals: list = field(default_factory=list)
    log: str = field(default="", repr=False)

    @property
    def output(self):
        return self.xcom.get("return_value")


class Run:
    """One DAG run. It answers the messages that a task sends to its supervisor."""

    def __init__(self, dag, conf, variables):
        now = datetime.now(UTC)
        self.dag, self.variables, self.run_id = dag, variables, f"manual__{now.isoformat()}"
        self.tasks = {task_id: Task() for task_id in dag.task_ids}
        self._xcoms, self._unanswered, self._current = defaultdict(dict), [], None
        dates = ("logical_date", "data_interval_start", "data_interval_end", "run_after", "start_date")
        self._dag_run = DagRun(
            **dict.fromkeys(dates, now),
            **dict.fromkeys(("end_date", "partition_key")),
            dag_id=dag.dag_id,
            run_id=self.run_id,
            run_type="manual",
            state="running",
            conf=as_stored(conf or {}),
            consumed_asset_events=[],
        )

    def __getitem__(self, task_id):
        return self.tasks[task_id]

    @property
    def states(self):
        return {task_id: task.state for task_id, task in self.tasks.items()}

    def check(self):
        """Raise the exception of the first task that failed."""
        for task in self.tasks.values():
            if task.state == "failed":
                raise task.error
        return self

    def run(self):
        LazyDeserializedDAG.from_dag(self.dag)  # Raises for an argument that Airflow could not store.
        for operator in self.dag.topological_sort():
            assert isinstance(operator, BaseOperator), "A mapped task needs run_dag."
            assert enclosing_loop(operator) is None, "A loop needs run_dag."
            assert operator.trigger_rule == "all_success", "A trigger rule needs run_dag."
            task = self._current = self.tasks[operator.task_id]
            before = {self.tasks[task_id].state for task_id in operator.upstream_task_ids} - {"success"}
            if before:
                task.state = "skipped" if before == {"skipped"} else "upstream_failed"
            with set_supervisor_comms(self), logging_to(task):
                while task.state in (None, "up_for_retry"):
                    self._try(operator, task)
            task.xcom = deserialize(self._xcoms[operator.task_id])
        # The task may have caught the error that `send` raised.
        assert not self._unanswered, f"Only run_dag answers {self._unanswered}."
        return self

    def _try(self, operator, task):
        task.tries += 1
        self._xcoms[operator.task_id].clear()
        message = self._work(operator, task)
        while task.state == "deferred":
            kwargs = deserialize(as_stored(message.trigger_kwargs))
            task.deferrals.append({"classpath": message.classpath, "kwargs": kwargs})
            event = asyncio.run(first_event(locate(message.classpath)(**kwargs)))
            resume = as_stored({**(message.next_kwargs or {}), "event": serialize(event.payload)})
            message = self._work(operator, task, next_method=message.next_method, next_kwargs=resume)

    def _work(self, operator, task, **resume):
        from_server = TIRunContext(
            dag_run=self._dag_run, max_tries=operator.retries, should_retry=task.tries <= operator.retries, **resume
        )
        ti = task_runner.RuntimeTaskInstance.model_construct(
            id=uuid4(),
            dag_version_id=uuid4(),
            dag_id=self.dag.dag_id,
            run_id=self.run_id,
            task_id=operator.task_id,
            map_index=-1,
            try_number=task.tries,
            max_tries=operator.retries,
            task=operator,
            start_date=datetime.now(UTC),
            _ti_context_from_server=from_server,
        )
        context, log = ti.get_template_context(), structlog.get_logger(logger_name="task")
        task.state = "running"
        state, message, task.error = task_runner.run(ti, context, log)
        if isinstance(task.error, KeyboardInterrupt):
            raise task.error
        task.state = state.value
        task.errors += [task.error] if task.error else []
        task_runner.finalize(ti, state, context, log, task.error)
        return message

    async def asend(self, msg):
        return self.send(msg)

    def send(self, msg):
        match msg:
            case comms.SetXCom():
                self._xcoms[msg.task_id][msg.key] = as_stored(msg.value)
            case comms.GetXCom():
                return comms.XComResult(key=msg.key, value=self._xcoms[msg.task_id].get(msg.key))
            case comms.GetXComSequenceSlice():
                pushed = self._xcoms[msg.task_id]
                return comms.XComSequenceSliceResult(root=[pushed[msg.key]] if msg.key in pushed else [])
            case comms.GetTaskStates():
                states = {name: state for name, state in self.states.items() if name in (msg.task_ids or self.tasks)}
                return comms.TaskStatesResult(task_states={self.run_id: states})
            case comms.SkipDownstreamTasks():
                for task_id in msg.tasks:
                    self.tasks[task_id].state = "skipped"
            case _ if not isinstance(msg, IGNORED):
                return self._look_up(msg)
        return None

    def _look_up(self, msg):
        store = self._current.store
        match msg:
            case comms.SetTaskStateStore():
                store[msg.key] = as_stored(msg.value)
            case comms.GetTaskStateStore() if msg.key in store:
                return comms.TaskStateStoreResult(value=as_stored(store[msg.key]))
            case comms.GetTaskStateStore():
                return comms.ErrorResponse(error=ErrorType.TASK_STORE_NOT_FOUND)
            case comms.PutVariable():
                self.variables[msg.key] = msg.value
            case comms.DeleteVariable():
                self.variables.pop(msg.key, None)
                return comms.OKResponse(ok=True)
            case comms.GetVariable() if msg.key in self.variables:
                return comms.VariableResult(key=msg.key, value=self.variables[msg.key])
            case comms.GetVariable():
                return comms.ErrorResponse(error=ErrorType.VARIABLE_NOT_FOUND)
            case comms.GetVariableKeys():
                keys = sorted(key for key in self.variables if key.startswith(msg.prefix or ""))
                return comms.VariableKeysResult(keys=keys, total_entries=len(keys))
            case comms.GetConnection():
                return comms.ErrorResponse(error=ErrorType.CONNECTION_NOT_FOUND)
            case _:
                self._unanswered.append(msg)
                raise NotImplementedError(msg)
        return None


def as_stored(value):
    return json.loads(json.dumps(value))


async def first_event(trigger):
    return await anext(trigger.run())


@contextmanager
def logging_to(task):
    """Airflow's own loggers bypass `logging`, and share one list of processors whose last entry renders."""

    def keep_record(record):
        task.log += f"{record.getMessage()}\n"

    def keep_event(_logger, _level, event):
        task.log += f"{event.get('event')}\n"
        return event

    handler, processors = logging.Handler(), structlog.get_config()["processors"]
    handler.emit = keep_record
    logging.getLogger().addHandler(handler)
    processors.insert(-1, keep_event)
    try:
        yield
    finally:
        processors.remove(keep_event)
        logging.getLogger().removeHandler(handler)
