"""What an evaluation scored and how, and the ways in which two evaluations differ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.results.scores import finite
from airflow_agentrft.registry.noise import PROMPT_COUNT
from airflow_agentrft.registry.origin.provenance import DataVersion
from airflow_agentrft.registry.verdict import ExpectedInUse

SETUP_KEY = "agentrft_setup"

#: Hyperparameters that differ between any two jobs, or only say which model is scored.
_INCIDENTAL = ("name", "inference_data_s3_path", "output_path", "mlflow", "model_name_or_path", "base_model")
#: These follow from the model: Nova's requests spell the same test differently, and each recipe has its own length.
_BY_MODEL = ("metric", "evaluation_metric", "lambda_type", "max_model_len")
#: Scores that describe the test, not the model.
_TEST_FIGURES = (PROMPT_COUNT, "eval/reward/rollouts_per_prompt", "eval/reward/success_threshold")


@dataclass(frozen=True)
class EvaluationSetup(Stored):
    """An evaluation task records this if a gate follows it."""

    stored_name = "evaluation's setup"

    #: A package's ARN or a base model's.
    model: str | None = None
    #: Empty for a benchmark. None if it was not recorded.
    data: list[DataVersion] | None = None
    #: The scorer or the agent, and the sampling settings.
    settings: Json = field(default_factory=dict)
    #: Empty unless `model` was chosen as the model in use. None before release 0.3.
    expected_in_use: list[ExpectedInUse] | None = None
    #: A digest of the scorer's or the agent's Lambda function, or of a judge's own metrics. None if it is unknown.
    scorer_code: str | None = None
    #: None until the job has ended, before release 0.3, and if `rows_problem` says why there are no rows.
    rows_uri: str | None = None
    rows_problem: str | None = None
    #: The number of rows, and for each of their metrics the number that have a score.
    rows: int = 0
    rows_scored: dict[str, int] = field(default_factory=dict)

    def with_model_of(self, job: Json | None) -> EvaluationSetup:
        """Releases 0.1 and 0.2 stored the model only in the task's XCom `job`."""
        return replace(self, model=job.get("source_model") if job else None)

    def differences(self, baseline: EvaluationSetup) -> list[str]:
        """A sentence for each difference, other than the model, between this evaluation and the baseline's."""
        if self.data is None or baseline.data is None:
            return []
        found = []
        if len(self.data) != len(baseline.data) or not all(map(DataVersion.same_as, self.data, baseline.data)):
            found.append(
                f"The candidate was scored on {_named(self.data)}, and the baseline on {_named(baseline.data)}."
            )
        ours, theirs = self.settings, baseline.settings
        found += [_difference(name, ours, theirs) for name in differing_settings(ours, theirs)]
        if not found and self.scorer_code and baseline.scorer_code and self.scorer_code != baseline.scorer_code:
            found.append(
                f"The scorer's code is {self.scorer_code} for the candidate, {baseline.scorer_code} for the baseline."
            )
        return found


def settings_of(job: Job) -> Json:
    settings = {name: value for name, value in job.hyperparameters.items() if not name.startswith(_INCIDENTAL)}
    settings |= {"evaluator": job.training_config.get("EvaluatorArn"), "agent": job.agent_config}
    return {name: value for name, value in settings.items() if value not in (None, {})}


def score_differences(scores: Mapping[str, Any], baseline: Mapping[str, Any]) -> list[str]:
    """The differences that show in the scores themselves, such as the number of prompts."""
    shared = [name for name in _TEST_FIGURES if name in scores and name in baseline]
    return [_difference(name, scores, baseline) for name in shared if scores[name] != baseline[name]]


def differing_settings(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    names = [name for name in {**ours, **theirs} if name not in _BY_MODEL]
    return [name for name in names if not _same_setting(ours.get(name), theirs.get(name))]


def _same_setting(ours: object, theirs: object) -> bool:
    """A request holds numbers as text, so a temperature may be "0" on one side and "0.0" on the other."""
    return ours == theirs or (finite(ours) is not None and finite(ours) == finite(theirs))


def _named(data: list[DataVersion]) -> str:
    return " and ".join(f"{each.uri} (version {each.version or 'unknown'})" for each in data) or "a benchmark"


def _difference(name: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    return f"{name} is {ours.get(name, 'not set')} for the candidate, {theirs.get(name, 'not set')} for the baseline."
