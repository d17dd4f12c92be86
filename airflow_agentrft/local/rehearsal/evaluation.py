"""Single-turn evaluation jobs, and the scoring of a model's answers."""

import json
import statistics
from collections.abc import Sequence

from airflow_agentrft.local.rehearsal.plan import Scale
from airflow_agentrft.local.rehearsal.process import Worker
from airflow_agentrft.local.rehearsal.rewards import Answers, Rewards, reference_of
from airflow_agentrft.local.rehearsal.rows import Example
from airflow_agentrft.local.rollouts import SampleRequest
from airflow_agentrft.local.service import JobContext, JobFailed
from airflow_agentrft.local.service.jobs.rows import read_rows


def answers_to(
    worker: Worker, examples: Sequence[Example], scale: Scale, max_tokens: int, temperature: float = 0, top_p: float = 1
) -> Answers:
    requests = [
        vars(SampleRequest(example["prompt"], temperature, top_p, min(max_tokens, scale.max_new_tokens), str(number)))
        for number, example in enumerate(examples)
    ]
    texts = []
    for start in range(0, len(requests), scale.max_rollouts):
        texts += worker.call("sample", requests[start : start + scale.max_rollouts])
    return list(zip(examples, texts, strict=True))


def exact_match(answers: Answers) -> float:
    return statistics.fmean(answer.strip() == reference_of(example).strip() for example, answer in answers)


def save_inference(job: JobContext, answers: Answers) -> None:
    """Guess: the fields of this file."""
    job.save_inference(
        [
            {"prompt": example["prompt"][-1]["content"], "inference": answer, "gold": example["reference"]}
            for example, answer in answers
        ]
    )


def judge_inference(job: JobContext, rewards: Rewards) -> dict[str, float]:
    """The second job of an LLM judge's evaluation. It needs no model of its own."""
    settings = job.hyperparameters
    if settings.get("custom_metrics"):
        raise JobFailed("ClientError: A rehearsal cannot read custom_metrics. Use builtin_metrics.")
    uri = settings["inference_data_s3_path"]
    answers = [
        ({"prompt": [{"role": "user", "content": row["prompt"]}], "reference": row.get("gold")}, row["inference"])
        for row in read_rows(uri, job.read(uri), any_format=False)
    ]
    return {
        name: statistics.fmean(rewards.judged(job, criterion=name)(answers))
        for name in json.loads(settings["llmaj_metrics"])
    }
