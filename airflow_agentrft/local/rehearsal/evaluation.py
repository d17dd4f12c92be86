"""Single-turn evaluation jobs, and the scoring of a model's answers."""

import json
from collections.abc import Sequence
from dataclasses import replace

from airflow_agentrft.local.rehearsal.plan import Scale
from airflow_agentrft.local.rehearsal.process import Worker
from airflow_agentrft.local.rehearsal.rewards import Answers, Rewards, reference_of
from airflow_agentrft.local.rehearsal.rows import Example
from airflow_agentrft.local.rollouts.policy import SampleRequest
from airflow_agentrft.local.service import JobContext, JobFailed
from airflow_agentrft.local.service.jobs.row_files import Scored, means, with_own_scores
from airflow_agentrft.local.service.jobs.simulated_scores import read_answers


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


def as_rows(answers: Answers) -> list[Scored]:
    return [Scored(example["prompt"], answer, reference_of(example)) for example, answer in answers]


def score_answers(job: JobContext, answers: Answers, own: Sequence[dict[str, float]]) -> dict[str, float]:
    """The totals of an exact match, and of the scorer's `own` metrics for each answer."""
    rows = [replace(row, scores={"em": float(row.answer.strip() == row.gold.strip())}) for row in as_rows(answers)]
    totals, scored = with_own_scores(rows, own)
    if job.reward_lambda is None:
        del totals["byoc_failure_count"]
    return job.keep_rows(means(rows) | totals, scored)


def judge_inference(job: JobContext, rewards: Rewards) -> dict[str, float]:
    """The second job of an LLM judge's evaluation. It needs no model of its own."""
    settings = job.hyperparameters
    if settings.get("custom_metrics"):
        raise JobFailed("ClientError: A rehearsal cannot read custom_metrics. Use builtin_metrics.")
    rows = read_answers(job.read(settings["inference_data_s3_path"]))
    answers = [({"prompt": row.prompt, "reference": row.gold}, row.answer) for row in rows]
    verdicts = {name: rewards.judged(job, criterion=name)(answers) for name in json.loads(settings["llmaj_metrics"])}
    rows = [replace(row, scores={name: each[at] for name, each in verdicts.items()}) for at, row in enumerate(rows)]
    return job.keep_rows(means(rows), rows)
