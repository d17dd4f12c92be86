"""Tells what another task of the DAG does, without importing its operator."""

from enum import Flag, auto
from typing import Any


class TaskKind(Flag):
    """An operator declares its kinds in the class attribute `task_kind`, and its subclasses inherit them."""

    #: Runs a SageMaker job. An evaluator is `JOB | EVALUATION`.
    JOB = auto()
    EVALUATION = auto()
    #: Waits for a job that another task, or something else, started.
    WAIT = auto()
    #: Looks up the model in use.
    LOOKUP = auto()
    #: Picks the best of several trials.
    SELECTION = auto()
    GATE = auto()
    REVIEW = auto()
    PROMOTION = auto()
    ROLLBACK = auto()
    #: Puts a package into service, or deletes a deployment.
    DEPLOYMENT = auto()
    #: Writes a dataset.
    DATA = auto()


def is_kind(task: Any, kinds: TaskKind) -> bool:
    """Whether the task, mapped or not, is of any of these kinds."""
    declared = getattr(task.operator_class if task.is_mapped else task, "task_kind", None)
    return isinstance(declared, TaskKind) and bool(declared & kinds)
