"""The task that writes to the registry, and how a later try knows what an earlier one wrote.

Each write of a status leaves a mark on the package, in the same call. So a repeat can tell "my write never arrived"
from "it arrived, and someone has changed it since", even after a crash.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.origin.provenance import StartedBy
from airflow_agentrft.rendered import digest

STATE_KEY = "agentrft_registry"
MARKS_PROPERTY = "agentrft:writes"
ITERATION_PROPERTY = "airflow:iteration"

_MARK_LENGTH = 10
_MAX_MARKS = packages.MAX_VALUE_LENGTH // (_MARK_LENGTH + 1)


@dataclass(frozen=True)
class RegistryWrite(Stored):
    """What a promotion or a rollback has set out to do, kept in its task's state."""

    stored_name = "record of a write to the registry"

    # A promotion sets `package` to `status`.
    package: str | None = None
    status: str | None = None
    #: The package's status before the first try.
    found: str | None = None
    phase: Literal["read", "writing", "done"] = "read"

    # A rollback of `group` to the version `to` rejects the packages in `reject`.
    group: str | None = None
    to: str | None = None
    reject: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Writer:
    task: StartedBy
    first_try: bool
    #: Read and write the task's state under `STATE_KEY`.
    load: Callable[[], Any]
    save: Callable[[Json], None]

    def recall(self) -> RegistryWrite | None:
        return RegistryWrite.from_json(stored) if (stored := self.load()) else None

    def remember(self, write: RegistryWrite) -> None:
        self.save(write.to_json())

    def run_entries(self) -> dict[str, str | None]:
        iteration = str(self.task.iteration) if self.task.in_loop else None
        return {**self._ids(), ITERATION_PROPERTY: iteration, "airflow:dag-version": self.task.dag_version}

    def has_written(self, package: Json, status: str) -> bool:
        if marks := _marks(package):
            return self._mark(status) in marks
        # Release 0.1 left no marks, only the ids of the last task that wrote.
        properties = packages.properties_of(package)
        ours = all(properties.get(key) == packages.storable(value) for key, value in self._ids().items())
        return ours and not self.first_try

    def marked(self, package: Json, status: str) -> dict[str, str | None]:
        marks = list(dict.fromkeys([*_marks(package), self._mark(status)]))
        return {MARKS_PROPERTY: " ".join(marks[-_MAX_MARKS:])}

    def unmarked(self, package: Json, status: str) -> dict[str, str | None]:
        """The entries that remove this task's mark and ids from the package."""
        marks = [mark for mark in _marks(package) if mark != self._mark(status)]
        return {MARKS_PROPERTY: " ".join(marks), **dict.fromkeys(self.run_entries())}

    def earlier_writes(self, sagemaker: Any, group: str, status: str) -> list[str]:
        """The packages that earlier tries left in this status. For when the task's state is gone."""
        if self.first_try:
            return []
        arns = [summary["ModelPackageArn"] for summary in packages.list_packages(sagemaker, group, status)]
        return [arn for arn in arns if self.has_written(packages.describe_package(sagemaker, arn), status)]

    def _ids(self) -> dict[str, str]:
        task = self.task
        return {"airflow:dag-id": task.dag_id, "airflow:run-id": task.run_id, "airflow:task-id": task.task_id}

    def _mark(self, status: str) -> str:
        return digest([*self.task.to_json().values(), status])[:_MARK_LENGTH]


def _marks(package: Json) -> list[str]:
    return packages.properties_of(package).get(MARKS_PROPERTY, "").split()
