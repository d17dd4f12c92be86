"""What a search is asked to do, checked before anything is spent."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from importlib.metadata import version
from typing import Any

from gepa.api import optimize

from airflow_agentrft import rendered
from airflow_agentrft.agents.search.adapter import SandboxAdapter
from airflow_agentrft.errors import InvalidInputError

_OUR_KEYWORDS = {
    *("seed_candidate", "trainset", "valset", "adapter", "task_lm", "evaluator", "reflection_lm", "run_dir", "logger"),
    *("callbacks", "stop_callbacks", "max_metric_calls", "max_reflection_cost", "raise_on_exception", "use_mlflow"),
}


@dataclass(frozen=True)
class Problem:
    """`inputs` holds whatever else decides the result, such as the model's name."""

    prompts: dict[str, str]
    adapter: Any
    trainset: list[Any]
    valset: list[Any]
    reflect: Callable[[Any], str] | None
    options: Mapping[str, Any]
    inputs: Mapping[str, Any]

    def __post_init__(self) -> None:
        problems = []
        texts = self.prompts.values() if isinstance(self.prompts, dict) else ()
        if not texts or not all(isinstance(text, str) for text in texts):
            problems.append('prompts must be a dict of the texts to start from, such as {"system": "Be careful."}.')
        if not all(hasattr(self.adapter, method) for method in ("evaluate", "make_reflective_dataset")):
            problems.append("adapter must have the methods evaluate and make_reflective_dataset.")
        for name in ("trainset", "valset"):
            if not isinstance(rows := getattr(self, name), list | tuple) or not rows:
                problems.append(f"{name} must be a list with at least one example.")
        own_proposer = any(map(self.options.get, ("custom_candidate_proposer", "reflection_strategy")))
        if not (self.reflect or own_proposer or getattr(self.adapter, "propose_new_texts", None)):
            problems.append("Give reflection_model: the model that rewrites the prompts.")
        allowed = inspect.signature(optimize).parameters.keys() - _OUR_KEYWORDS
        for name in sorted(self.options.keys() - allowed):
            why = "the operator sets it" if name in _OUR_KEYWORDS else "gepa.optimize has no such keyword"
            problems.append(f"Remove {name!r} from gepa_options: {why}.")
        if problems:
            raise InvalidInputError(problems)

    @property
    def fingerprint(self) -> str:
        parts = [self.prompts, type(self.adapter), self.trainset, self.valset, self.options, self.inputs]
        return digest([version("gepa"), *parts])

    @property
    def adapter_code(self) -> str | None:
        """A digest of the class of the user's adapter. None for ours, so that an upgrade restarts no search."""
        if type(self.adapter) is SandboxAdapter:
            return None
        try:
            return digest(inspect.getsource(type(self.adapter)))
        except (OSError, TypeError):  # The class has no source file.
            return None

    def check_scores(self, scores: Sequence[float], examples: int) -> None:
        if len(scores) != examples or not all(map(math.isfinite, scores)):
            raise InvalidInputError(f"The adapter must give {examples} finite scores here, not {scores}.")
        # GEPA learns nothing from a batch whose scores all reach `perfect_score`. On a scale of 0 to 10 it would spend
        # its whole budget, and return the starting prompts.
        takes_1_as_perfect = "perfect_score" not in self.options and self.options.get("skip_perfect_score", True)
        if takes_1_as_perfect and round(best := float(max(scores, default=0)), 6) > 1:
            raise InvalidInputError(
                f"An example scored {best:g}, but GEPA takes 1 as perfect and would not try to improve on it. In "
                "gepa_options, set perfect_score to the best possible score, or skip_perfect_score to False."
            )


def digest(value: object) -> str:
    return rendered.digest(_stable(value))


def _stable(value: object) -> object:
    """A JSON value that is the same in the next process. A repr may hold an address, and a set has no order."""
    if isinstance(value, Mapping):
        return {str(key): _stable(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_stable(entry) for entry in value]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if is_dataclass(value) and hasattr(value, "__dict__"):
        return _stable(vars(value))
    if type(value).__repr__ is object.__repr__:
        plain = {
            key: entry for key, entry in getattr(value, "__dict__", {}).items() if isinstance(entry, str | int | float)
        }
        return [type(value).__qualname__, plain]
    return repr(value)
