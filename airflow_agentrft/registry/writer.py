"""The task that writes to the registry, and how a later try knows what an earlier one wrote.

Each write of a status leaves a mark on the package, in the same call. So a repeat can tell "my write never arrived"
from "it arrived, and someone has changed it since", even after a crash.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.packages import Json
from airflow_agentrft.rendered import digest

STATE_KEY = "agentrft_registry"
STATE_FORMAT = StoredFormat("record of a write to the registry")
MARKS_PROPERTY = "agentrft:writes"

_MARK_LENGTH = 10
_MAX_MARKS = packages.MAX_VALUE_LENGTH // (_MARK_LENGTH + 1)


@dataclass(frozen=True)
class Writer:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    first_try: bool
    #: Read and write the task's state under `STATE_KEY`.
    load: Callable[[], Any]
    save: Callable[[Json], None]
    dag_version: str | None = None

    def recall(self) -> Json:
        return STATE_FORMAT.read(stored) if (stored := self.load()) else {}

    def remember(self, **state: Any) -> None:
        self.save(STATE_FORMAT.stamp(state))

    def run_entries(self) -> dict[str, str | None]:
        return {**self._ids(), "airflow:dag-version": self.dag_version}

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
        """The entries that make it as if this task had never written."""
        marks = [mark for mark in _marks(package) if mark != self._mark(status)]
        return {MARKS_PROPERTY: " ".join(marks), **dict.fromkeys(self.run_entries())}

    def earlier_writes(self, sagemaker: Any, group: str, status: str) -> list[str]:
        """The packages that earlier tries left in this status. For when the task's state is gone."""
        if self.first_try:
            return []
        arns = [summary["ModelPackageArn"] for summary in packages.list_packages(sagemaker, group, status)]
        return [arn for arn in arns if self.has_written(packages.describe_package(sagemaker, arn), status)]

    def _ids(self) -> dict[str, str]:
        return {"airflow:dag-id": self.dag_id, "airflow:run-id": self.run_id, "airflow:task-id": self.task_id}

    def _mark(self, status: str) -> str:
        return digest([self.dag_id, self.run_id, self.task_id, self.map_index, status])[:_MARK_LENGTH]


def _marks(package: Json) -> list[str]:
    return packages.properties_of(package).get(MARKS_PROPERTY, "").split()
