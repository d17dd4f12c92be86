"""Checks hyperparameters against a recipe's spec, and spells them as the SageMaker SDK does."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_agentrft import rendered
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.recipes import Recipe, Spec

MAX_HYPERPARAMETERS = 100
MAX_VALUE_LENGTH = 2500

#: The SageMaker SDK refuses other characters in a value.
_ODD_CHARACTER = re.compile(r"""[^\w\s/.:,'"\[\]-]""", re.ASCII)
#: Each set holds the names that one hyperparameter has had in different versions of a recipe.
_FORMER_NAMES = [{"lr_warmup_ratio", "lr_warmup_steps_ratio"}, {"rollout", "rollout_n"}]
#: Most recipes have these, so they are not typos. If a recipe lacks one, do not suggest a similar name.
_USUAL_NAMES = {"learning_rate", "global_batch_size", "lora_rank", "lora_alpha", "max_epochs", "max_steps"}


def defaults(recipe: Recipe) -> dict[str, str]:
    spec = _settable(recipe)
    return {name: str(rule["default"]) for name, rule in spec.items() if rule.get("default") is not None}


def batch_sizes(recipe: Recipe) -> Sequence[int] | None:
    """Those that the recipe allows. None if that is not known."""
    rule = (recipe.spec or {}).get("global_batch_size", {})
    if choices := rule.get("enum"):
        return [int(choice) for choice in choices]
    return range(int(rule["min"]), int(rule["max"]) + 1) if rule.get("min") and rule.get("max") else None


def check(given: Mapping[str, Any], recipe: Recipe, problems: rendered.Problems) -> dict[str, str]:
    """The given hyperparameters that are right, as text. The others add to `problems`."""
    spec = None if recipe.spec is None else _settable(recipe)
    checked = {}
    for name, value in given.items():
        with problems.collect():
            if spec is not None and name not in spec:
                raise InvalidInputError(_unknown(name, recipe))
            checked[name] = _spelled(name, value, spec[name] if spec else {})
    effective = defaults(recipe) | checked
    problems += [
        f"hyperparameters: the recipe requires {name!r}, which has no default. Set it."
        for name, rule in (spec or {}).items()
        if rule.get("required") and name not in effective and name not in given
    ]
    if len(effective) > MAX_HYPERPARAMETERS:
        problems.append(
            f"hyperparameters: a job takes {MAX_HYPERPARAMETERS}, defaults included, and this has {len(effective)}."
        )
    for names in (("max_prompt_length", "max_response_length"), ("dataset_max_len",)):
        lengths = [effective.get(name, "") for name in names]
        total = sum(map(int, lengths)) if all(map(str.isdigit, lengths)) else 0
        if recipe.sequence_tokens and total > recipe.sequence_tokens:
            problems.append(
                f"hyperparameters: the value of {' + '.join(names)} is {total}, over the recipe's "
                f"{recipe.sequence_tokens} tokens. Lower it, or set a longer sequence_length."
            )
    return checked


def _settable(recipe: Recipe) -> Spec:
    return {name: rule for name, rule in (recipe.spec or {}).items() if name not in recipe.set_by_service}


def _unknown(name: str, recipe: Recipe) -> str:
    if name in recipe.set_by_service:
        return f"hyperparameters: {name!r} comes from the task's dataset and output arguments. Remove it."
    spec = _settable(recipe)
    if name in _USUAL_NAMES:
        in_steps = name == "max_epochs" and "max_steps" in spec
        instead = " To train for longer or shorter, put max_steps under hyperparameters." if in_steps else ""
        return f"hyperparameters: {name} cannot be set in this model's {recipe.name} recipe. Leave it out.{instead}"
    renamed = [other for names in _FORMER_NAMES if name in names for other in names & spec.keys()]
    near = renamed or difflib.get_close_matches(name.lower(), spec, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Remove it. The recipe has: {', '.join(map(repr, sorted(spec)))}."
    return f"hyperparameters: the {recipe.name} recipe has no {name!r}. {hint}"


def _spelled(name: str, given: Any, rule: Mapping[str, Any]) -> str:
    value = _typed(f"hyperparameters: {name}", given, rule.get("type"))
    if choices := rule.get("enum"):
        if value not in choices and str(value) not in map(str, choices):
            offered = [choice for choice in choices if choice != ""]
            raise InvalidInputError(f"hyperparameters: {name} must be one of {offered}, not {value!r}.")
    elif isinstance(value, int | float):
        low, high = (rendered.literal(rule.get(bound)) for bound in ("min", "max"))
        if (low is not None and value < low) or (high is not None and value > high):
            bounds = [f"at {word} {bound}" for word, bound in (("least", low), ("most", high)) if bound is not None]
            raise InvalidInputError(f"hyperparameters: {name} must be {' and '.join(bounds)}, not {value}.")
    if isinstance(value, str) and (odd := _ODD_CHARACTER.search(value)):
        raise InvalidInputError(
            f"hyperparameters: {name} holds {odd[0]!r}. Use letters, digits, spaces and / _ . : , - ' \" [ ] only."
        )
    if len(str(value)) > MAX_VALUE_LENGTH:
        raise InvalidInputError(f"hyperparameters: {name} is over {MAX_VALUE_LENGTH} characters. Shorten it.")
    return str(value)


def _typed(label: str, given: Any, kind: str | None) -> Any:
    if kind == "string":
        return str(given).strip()
    if kind == "boolean":
        return rendered.flag(label, given)
    value = rendered.literal(given)
    if kind not in {"integer", "float", "number"}:
        return value.strip() if isinstance(value, str) else value
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or (kind == "integer" and value != int(value)):
        raise InvalidInputError(
            f"{label} must be {'a whole number' if kind == 'integer' else 'a number'}, not {given!r}."
        )
    return int(value) if kind == "integer" else value
