"""The file in which a single-turn evaluation leaves its scores."""

import json
import math
import time
from collections.abc import Mapping

from airflow_agentrft.local.service.catalog.benchmarks import BENCHMARKS
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.state import JobState


def result_file(job: JobState, scores: Mapping[str, float], answers: int) -> tuple[str, bytes]:
    """Its path under `eval_results/`, and its content. `answers` is how many a judge scored."""
    if job.request["ServerlessJobConfig"]["EvaluationType"] == "LLMAJEvaluation":
        path, results = "bedrock_llm_judge_results.json", _judge_results(scores, answers)
    else:
        path = f"results_{time.strftime('%Y-%m-%dT%H-%M-%S', time.gmtime())}.json"
        results = _task_results(job.spec.hyperparameters, scores)
    note = {"format": 1, "results": job.label, "local_only": job.local_only_metrics}
    return path, json.dumps({"config_general": note, "results": results}).encode()


def _judge_results(scores: Mapping[str, float], answers: int) -> Json:
    """The fields are those that the SageMaker SDK reads. The spread is that of verdicts that are 0 or 1."""
    return {
        name: {"score": score, "total_evaluations": answers}
        | ({"std_deviation": math.sqrt(score * (1 - score))} if 0 <= score <= 1 else {})
        for name, score in scores.items()
    }


def _task_results(settings: Mapping[str, str], scores: Mapping[str, float]) -> Json:
    """As recorded: a scorer has one entry, and a benchmark one for each subtask, their average, and `all`."""
    task = f"custom|{settings.get('task')}_{settings.get('strategy')}"
    if (benchmark := BENCHMARKS.get(settings.get("task", ""))) is None:
        return {f"{task}|0": dict(scores)}
    subtasks = settings["subtask"].split(",") if settings.get("subtask") else benchmark.subtasks
    # A subtask has its share of the questions, so its error is larger. AWS's total has the mean of those errors.
    spread = math.sqrt(len(benchmark.subtasks) or 1)
    entry = {name: value * spread if name.endswith("_stderr") else value for name, value in scores.items()}
    parts = [*subtasks, "_average"] if len(subtasks) > 1 else subtasks
    return dict.fromkeys([*([f"{task}:{part}|0" for part in parts] or [f"{task}|0"]), "all"], entry)
