"""Runs `dag.test()` and gathers what each task did."""

import json
import logging
import warnings
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import pytest
import structlog
from airflow.sdk import DAG, Param
from airflow.triggers.base import TriggerEvent

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.local.service import LocalService
from airflow_agentrft.operators.deferring import DEFAULT_POLL_INTERVAL
from airflow_agentrft.registry.verdict import GATE_KEY, Verdict
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.compat import dag_files, dag_test
from airflow_agentrft.stopping import StopCondition
from airflow_agentrft.testing.collector import rare_collections
from airflow_agentrft.testing.results import Clear, DagResult, TaskResult
from airflow_agentrft.triggers.job import JobTrigger

_LOCAL_POLL_INTERVAL = 0.2


class DagRunner:
    #: Set if the test uses the local service.
    _service: LocalService | None = None

    def __call__(
        self,
        dag: DAG | str | Path,
        *,
        dag_id: str | None = None,
        conf: dict[str, Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        connections: Mapping[str, Mapping[str, Any]] | None = None,
        logical_date: datetime | None = None,
        mark_success: str | None = None,
    ) -> DagResult:
        """Run a DAG, or the one in a file (`dag_id` picks among several). Retries run without their delay.

        :param variables: Airflow Variables; what is not a string is stored as JSON.
        :param connections: for each connection id, the fields of Airflow's JSON form.
        :param mark_success: a regular expression; the tasks it matches succeed without running.
        """
        environment = {
            f"AIRFLOW_VAR_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in (variables or {}).items()
        }
        with _environment(environment, connections or {}):
            dags = [dag] if isinstance(dag, DAG) else dag_files.parse(Path(dag))
        if isinstance(dag, DAG):  # Airflow does this to each DAG that it finds in a file.
            dag.resolve_template_files()
        candidates = [each for each in dags if dag_id in (None, each.dag_id)]
        if len(candidates) != 1:
            raise InvalidInputError(f"Set dag_id to one of the DAGs in {dag}: {sorted(each.dag_id for each in dags)}")
        chosen = candidates[0]
        dag_test.register(dags)
        recorder = _Recorder()

        def run(clear: Clear | None = None) -> DagResult:
            if clear and (unknown := sorted(set(clear.task_ids) - set(chosen.task_ids))):
                raise InvalidInputError(f"{chosen.dag_id} has no task {unknown}. It has {sorted(chosen.task_ids)}.")
            dated: dict[str, Any] = {"logical_date": logical_date} if logical_date and not clear else {}
            with _environment(environment, connections or {}) as patch, recorder.recording(patch), rare_collections():
                # A task writes the run's `conf` into the DAG's own params, where the next run would find it.
                for param in _params_of(chosen):
                    patch.setattr(param, "value", param.value)
                if self._service:
                    _poll_quickly(patch)
                if clear:
                    dag_test.reuse_run(patch, clear.run_id, clear.covers, keep_task_state=clear.keep_task_state)
                ended = chosen.test(run_conf=conf, mark_success_pattern=mark_success, **dated)
                state, run_id = getattr(ended.state, "value", ended.state), ended.run_id
                result = DagResult(state, run_id, recorder.results(chosen.dag_id, run_id), run)
            if self._service:
                _warn_of_local_metrics(self._service, chosen, result)
            return result

        return run()


def _warn_of_local_metrics(service: LocalService, dag: DAG, run: DagResult) -> None:
    """Warn when the DAG relies on a metric that only the local service is known to report."""
    jobs = [job for job in service.jobs if job.tags.get("airflow:dag-id") == dag.dag_id]
    local_only = {name: job for job in jobs for name in job.local_only_metrics}
    for task_id, name in dict.fromkeys(_names_used(dag, run)):
        if job := local_only.get(name):
            warnings.warn(
                f"{task_id} relies on the metric {name!r}, which is local only: AWS is not known to report it for "
                f"this {job.kind} job. See docs/reference/metrics.md for the names that it does report.",
                stacklevel=2,
            )


def _names_used(dag: DAG, run: DagResult) -> Iterator[tuple[str, str]]:
    """Each task, with the names in its rules, its stop condition, its `metric` and the XCom keys that it reads."""
    for instance, result in run.tasks.items():
        if stored := result.xcom.get(GATE_KEY):
            yield from ((instance.task_id, row.metric) for row in Verdict.from_json(stored).rows if row.rule)
    for task in dag.tasks:
        condition, metric = (upstream.argument(task, name) for name in ("stop_when", "metric"))
        names = [*(condition.metrics if isinstance(condition, StopCondition) else ()), metric]
        names += [key for field in task.template_fields for _, key in upstream.references(task, field)]
        yield from ((task.task_id, name) for name in names if isinstance(name, str))


def _params_of(dag: DAG) -> list[Param]:
    declared = [dag.params, *(task.params for task in dag.tasks)]
    return [param for params in declared for param in params.values() if isinstance(param, Param)]


@contextmanager
def _environment(
    variables: Mapping[str, str], connections: Mapping[str, Mapping[str, Any]]
) -> Iterator[pytest.MonkeyPatch]:
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        for conn_id in connections:
            patch.delenv(f"AIRFLOW_CONN_{conn_id.upper()}", raising=False)
        dag_test.replace_connections(connections)
        yield patch


def _poll_quickly(patch: pytest.MonkeyPatch) -> None:
    """A simulated job ends in a moment, so the default interval would be most of a run. Any other one is kept."""
    run = JobTrigger.run

    def run_quickly(trigger: JobTrigger) -> AsyncIterator[TriggerEvent]:
        if trigger.wait.poll_interval == DEFAULT_POLL_INTERVAL:
            trigger.wait = replace(trigger.wait, poll_interval=_LOCAL_POLL_INTERVAL)
        return run(trigger)

    patch.setattr(JobTrigger, "run", run_quickly)


class _Recorder(logging.Handler):
    """Keeps each log line with the task that wrote it."""

    def __init__(self) -> None:
        super().__init__()
        self.watcher = dag_test.Watcher()
        self.lines: defaultdict[TaskInstanceId, list[str]] = defaultdict(list)

    def emit(self, record: logging.LogRecord) -> None:
        if task := self.watcher.current:
            self.lines[task].append(self.format(record))

    def _keep_event(self, _logger: Any, _level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        if task := self.watcher.current:
            hidden = ("event", "timestamp", "level", "logger", "loc", "filename", "lineno", "exc_info")
            fields = [f"{name}={value}" for name, value in event.items() if name not in hidden]
            self.lines[task].append(" ".join([str(event.get("event")), *fields]))
        return event

    @contextmanager
    def recording(self, patch: pytest.MonkeyPatch) -> Iterator[None]:
        # Airflow's own loggers bypass `logging`. They all share this list, whose last entry renders.
        processors = structlog.get_config()["processors"]
        processors.insert(-1, self._keep_event)
        logging.getLogger().addHandler(self)
        try:
            with self.watcher.watching(patch):
                yield
        finally:
            logging.getLogger().removeHandler(self)
            processors.remove(self._keep_event)

    def results(self, dag_id: str, run_id: str) -> dict[TaskInstanceId, TaskResult]:
        stored, results = dag_test.stored_results(dag_id, run_id), {}
        for task in sorted(stored, key=lambda each: (each.task_id, each.iteration, each.map_index)):
            activity = self.watcher.activity[task]
            results[task] = TaskResult(
                **stored[task],
                error=activity.error,
                errors=list(activity.errors),
                deferrals=list(activity.deferrals),
                log="\n".join(self.lines[task]),
            )
        return results
