"""Whether two models were scored on the same data, in the same way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.registry.noise import PROMPT_COUNT
from airflow_agentrft.registry.packages import Json

#: An evaluator's XCom: {"version", "data", "settings"}.
SETUP_KEY = "agentrft_setup"
SETUP_FORMAT = StoredFormat("evaluation's setup")

#: These differ between any two jobs, or say which model is scored.
_INCIDENTAL = ("name", "inference_data_s3_path", "output_path", "mlflow", "model_name_or_path", "base_model")
_MEASURED = (PROMPT_COUNT, "eval/reward/rollouts_per_prompt", "eval/reward/success_threshold")


def settings_of(job: Job) -> Json:
    settings = {name: value for name, value in job.hyperparameters.items() if not name.startswith(_INCIDENTAL)}
    settings |= {"evaluator": job.training_config.get("EvaluatorArn"), "agent": job.agent_config}
    return {name: value for name, value in settings.items() if value not in (None, {})}


def setup_differences(candidate: Json, baseline: Json) -> list[str]:
    found = []
    ours, theirs = candidate["data"], baseline["data"]
    if len(ours) != len(theirs) or not all(map(_same_data, ours, theirs)):
        found.append(f"The candidate was scored on {_named(ours)}, and the baseline on {_named(theirs)}.")
    ours, theirs = candidate["settings"], baseline["settings"]
    return found + [_difference(name, ours, theirs) for name in ours | theirs if ours.get(name) != theirs.get(name)]


def score_differences(scores: Mapping[str, Any], baseline: Mapping[str, Any]) -> list[str]:
    """What the scores themselves give away, whichever task made them."""
    shared = [name for name in _MEASURED if name in scores and name in baseline]
    return [_difference(name, scores, baseline) for name in shared if scores[name] != baseline[name]]


def _same_data(ours: Json, theirs: Json) -> bool:
    field = "version" if ours["version"] and theirs["version"] else "uri"
    return bool(ours[field] == theirs[field])


def _named(data: list[Json]) -> str:
    return " and ".join(f"{each['uri']} (version {each['version'] or 'unknown'})" for each in data) or "a benchmark"


def _difference(name: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    return f"{name} is {ours.get(name, 'not set')} for the candidate, {theirs.get(name, 'not set')} for the baseline."
