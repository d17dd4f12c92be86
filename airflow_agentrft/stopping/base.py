"""The base of all stop conditions, and the two ways to join them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, Self

from airflow_agentrft.stopping.history import History

RUNS = {
    "training": "a single-turn training job",
    "agent": "an AgentRFT job",
    "evaluation": "an evaluation job",
    "verl": "a verl job",
    "job": "a job of another category",
    "prompt_search": "a prompt search",
}


class StopCondition(ABC):
    """The base class of stop conditions. Join conditions with ``|`` and ``&``.

    Write your own as a dataclass whose fields hold JSON values, in a module that the triggerer can import. The
    triggerer rebuilds it from those fields after a restart, so it must keep no state between calls.
    """

    #: The kinds of run that report what this condition reads.
    runs: ClassVar[tuple[str, ...]] = tuple(RUNS)

    @abstractmethod
    def reason(self, history: History) -> str | None:
        """Return why the job should stop now, or None to let it run."""

    @property
    def metrics(self) -> frozenset[str]:
        """The names of the metrics that `reason` reads. Only these are fetched from MLflow."""
        return frozenset()

    @property
    def files(self) -> frozenset[str]:
        """The stop files to look for."""
        return frozenset()

    @property
    def _reads_peers(self) -> bool:
        return False

    def argument_problems(self) -> list[str]:
        """What is wrong with the fields, once templates have been rendered."""
        return []

    def problems(self, run: str) -> list[str]:
        """Why this condition cannot apply to a kind of job, such as ``"training"``. Empty if it can."""
        problems = self.argument_problems()
        if run not in self.runs:
            problems = [*problems, f"{type(self).__name__} cannot apply to {RUNS[run]}. Remove it from stop_when."]
        return problems

    def resolve(self, context: Mapping[str, Any]) -> Self:
        """Airflow's templating hook. Renders a copy, because one condition may serve many tasks."""
        if not is_dataclass(self):
            return self
        rendered: Self = replace(self, **context["task"].render_template(arguments(self), context))
        return rendered

    def __or__(self, other: "StopCondition") -> "StopCondition":
        return AnyOf.joining(self, other) if isinstance(other, StopCondition) else NotImplemented

    def __and__(self, other: "StopCondition") -> "StopCondition":
        return AllOf.joining(self, other) if isinstance(other, StopCondition) else NotImplemented


@dataclass(frozen=True, repr=False)
class Joined(StopCondition):
    conditions: tuple[StopCondition, ...]
    symbol: ClassVar[str]

    @classmethod
    def joining(cls, *sides: StopCondition) -> Self:
        return cls(tuple(part for side in sides for part in (side.conditions if isinstance(side, cls) else [side])))

    @property
    def metrics(self) -> frozenset[str]:
        return frozenset().union(*(condition.metrics for condition in self.conditions))

    @property
    def files(self) -> frozenset[str]:
        return frozenset().union(*(condition.files for condition in self.conditions))

    @property
    def _reads_peers(self) -> bool:
        return any(condition._reads_peers for condition in self.conditions)

    def argument_problems(self) -> list[str]:
        return [problem for condition in self.conditions for problem in condition.argument_problems()]

    def problems(self, run: str) -> list[str]:
        return [problem for condition in self.conditions for problem in condition.problems(run)]

    def __repr__(self) -> str:
        return f"({f' {self.symbol} '.join(map(repr, self.conditions))})"


class AnyOf(Joined):
    symbol = "|"

    def reason(self, history: History) -> str | None:
        return next(filter(None, (condition.reason(history) for condition in self.conditions)), None)


class AllOf(Joined):
    symbol = "&"

    def reason(self, history: History) -> str | None:
        reasons = [reason for condition in self.conditions if (reason := condition.reason(history))]
        return " and ".join(reasons) if len(reasons) == len(self.conditions) else None


def arguments(condition: StopCondition) -> dict[str, Any]:
    """The keywords that would build the condition again."""
    if not is_dataclass(condition):
        return {}
    return {field.name: getattr(condition, field.name) for field in fields(condition) if field.init}


def field_values(condition: object) -> list[Any]:
    """Every value inside a condition, so that an operator can depend on the tasks whose output it uses."""
    if isinstance(condition, Joined):
        return [value for part in condition.conditions for value in field_values(part)]
    return list(arguments(condition).values()) if isinstance(condition, StopCondition) else []
