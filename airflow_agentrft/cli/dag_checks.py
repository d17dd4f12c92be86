"""`agentrft doctor DAG_FILE`: checks the account against what each task in the file needs."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from airflow.sdk import Variable
from jinja2 import TemplateError

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.cli import checks, internals
from airflow_agentrft.cli.account import connect
from airflow_agentrft.errors import ConnectionMissingError, InvalidInputError
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.runtime.compat import dag_files
from airflow_agentrft.runtime.needs.findings import Finding, Verdict
from airflow_agentrft.runtime.needs.tasks import TaskNeeds, not_known, uses_aws
from airflow_agentrft.runtime.preflight import LaterTask, NotKnownYet, checks_of
from airflow_agentrft.runtime.upstream import Task


@dataclass(frozen=True)
class TaskFinding(Finding):
    #: The tasks that have this need, each as `dag_id.task_id`.
    tasks: list[str] = field(default_factory=list)


class _Variables:
    """`var.value` or `var.json` in a template. It adds each name that it cannot find to `unset`."""

    def __init__(self, unset: list[str], *, as_json: bool) -> None:
        self._unset = unset
        self.get = partial(Variable.get, deserialize_json=as_json)

    def __getattr__(self, name: str) -> Any:
        if (value := self.get(name, None)) is None:
            self._unset.append(name)
            raise AttributeError(name)
        return value


class _UnstartedTask(LaterTask):
    """A task before any run. Its templates see the Variables and the defaults of the params, and no date or XCom."""

    def __init__(self, task: Task, cache: dict[Hashable, Any], profile: str | None, region: str | None) -> None:
        params = {name: task.params.get_param(name).value for name in task.params}
        self._unset: list[str] = []
        variables = partial(_Variables, self._unset)
        context: Any = {
            # `LaterTask` renders templates through the running task, and here no task is running.
            "task": SimpleNamespace(task_id=None, render_template=task.render_template),
            "params": {name: value for name, value in params.items() if type(value).__module__ == "builtins"},
            "var": SimpleNamespace(value=variables(as_json=False), json=variables(as_json=True)),
        }
        super().__init__(context, task, cache)
        self._profile, self._region = profile, region

    def other(self, task: Task) -> LaterTask:
        return _UnstartedTask(task, self._cache, self._profile, self._region)

    def has_succeeded(self, task: Task) -> bool:
        return False

    def failed_sources(self, name: str) -> list[str]:
        return []

    @property
    def _asker(self) -> Task:
        return self.task

    @cached_property
    def _its_context(self) -> Any:
        return self.context

    def value(self, name: str, default: Any = None) -> Any:
        try:
            return super().value(name, default)
        except (TemplateError, KeyError, AttributeError) as error:
            raise NotKnownYet(name) from error

    def unset_variables(self) -> dict[str, str]:
        """Each argument whose template names a Variable that is not set, with that Variable."""
        found = {}
        for argument in self.task.template_fields:
            self._unset.clear()
            with suppress(Exception):  # The check that needs the argument reports any other error.
                self.value(argument)
            if self._unset:
                found[argument] = self._unset[0]
        return found

    @cached_property
    def aws(self) -> AwsClients:
        settings = self.connection_settings()
        settings["region_name"] = settings["region_name"] or self._region
        hook = self.once(("hook", repr(settings)), partial(self._hook, settings))
        asker: Any = self.context["task"]
        asker.hook = hook
        return hook.aws

    def _hook(self, settings: dict[str, Any]) -> CustomizationHook:
        hook = CustomizationHook(**settings)
        if self._profile:
            hook.aws = connect(self._profile, settings["region_name"])
        return hook

    def connection(self) -> Verdict:
        try:
            aws = self.aws
        except ConnectionMissingError as error:
            return "fail", f"{error} Or pass --profile, to check with other credentials than Airflow's."
        except NotKnownYet as unknown:
            return not_known(unknown)
        identity = self.once(("identity", id(aws)), lambda: aws.client("sts").get_caller_identity()["Arn"])
        return "ok", f"{identity} in {aws.region}"


def check_file(path: Path, profile: str | None, region: str | None) -> list[Finding]:
    """One finding for each need, with all the tasks that have it."""
    # Airflow puts the DAGs' folder on the path, so a file may import its neighbours.
    with dag_files.reading_the_database(), patch.object(sys, "path", [*sys.path, str(path.resolve().parent)]):
        ours = [task for dag in dag_files.parse(path) for task in dag.tasks if uses_aws(task)]
        if not ours:
            raise InvalidInputError(f"{path} has no task of this provider that uses AWS. Name the file with the DAG.")
        found: dict[Finding, list[str]] = {_check_libraries(ours): []}
        cache: dict[Hashable, Any] = {}
        tasks = [_UnstartedTask(task, cache, profile, region) for task in ours]
        with _logged_warnings() as warnings:
            for later in tasks:
                for finding in _findings(later, tasks, warnings):
                    found.setdefault(finding, []).append(f"{later.task.dag_id}.{later.task.task_id}")
    return [TaskFinding(each.check, each.status, each.message, [*dict.fromkeys(ids)]) for each, ids in found.items()]


def _check_libraries(tasks: list[Task]) -> Finding:
    """Only `SubmitJobOperator` uses the SageMaker SDK."""
    may_use_sdk = any("step_args" in task.template_fields for task in tasks)
    find_missing = internals.missing_in_this_installation if may_use_sdk else internals.missing_in_this_process
    return checks.run_check("libraries", partial(checks.libraries, find_missing))


def _findings(
    later: _UnstartedTask, beside: list[_UnstartedTask], warnings: list[logging.LogRecord]
) -> Iterator[Finding]:
    unset = later.unset_variables()
    for name in unset.values():
        fix = f"Run `airflow variables set {name} VALUE`, or export AIRFLOW_VAR_{name.upper()} for this command."
        yield Finding(f"Variable {name}", "fail", f"It is not set in the Airflow on this machine. {fix}")
    yield (connection := checks.run_check("connection", later.connection))
    if connection.status != "ok":
        yield Finding("other needs", "unchecked", "They can be checked only with a working connection.")
        return
    failed, reported = bool(unset), {f"{argument} of {later.task.task_id}" for argument in unset}
    for need in (needs := TaskNeeds(later, beside)):
        if need.name in reported:
            continue
        yield (finding := checks.run_check(need.name, partial(needs.verdict, need)))
        failed |= finding.status == "fail"
    # A request that is built on a failed need would only repeat the failure.
    if not failed and (preflights := [check for _, check in checks_of([later.task])]):
        name, warnings[:] = f"arguments of {later.task.task_id}", []
        finding = checks.run_check(name, partial(_preflight, later, preflights, warnings))
        if finding.status != "ok":
            yield finding


def _preflight(
    later: LaterTask, preflights: list[Callable[[LaterTask], list[str]]], warnings: list[logging.LogRecord]
) -> Verdict:
    """Run the checks that an upstream job would run before it pays. A trainer, for example, checks its rows."""
    problems = []
    for preflight in preflights:
        try:
            problems += preflight(later)
        except NotKnownYet as unknown:
            return not_known(unknown)
    if problems:
        return "fail", " ".join(problems)
    said = " ".join(dict.fromkeys(record.getMessage() for record in warnings))
    return "warn" if said else "ok", said


@contextmanager
def _logged_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collect the provider's warnings instead of printing them."""
    logger, handler = logging.getLogger("airflow_agentrft"), BufferingHandler(sys.maxsize)
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with patch.multiple(logger, handlers=[handler], propagate=False):
            yield handler.buffer
    finally:
        logger.setLevel(level)
