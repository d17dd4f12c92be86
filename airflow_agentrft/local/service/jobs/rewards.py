"""How a job calls a reward Lambda that was deployed to the service."""

import statistics
from collections.abc import Sequence

from airflow_agentrft.local.service.errors import JobFailed
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.backend import JobContext
from airflow_agentrft.local.service.jobs.reward_calls import (
    Invoke,
    RewardFailed,
    evaluation_event,
    read_results,
    training_event,
)
from airflow_agentrft.local.service.jobs.simulated_scores import simulated_answers

#: Rows, each with the model's answer.
Answered = Sequence[tuple[Json, str]]

_ROWS_PER_STEP = 32


def training_rewards(job: JobContext, invoke: Invoke, answered: Answered) -> list[float]:
    """Guess: a function that raises fails the job as one with a malformed reply does."""
    samples = [training_event(row, answer, number) for number, (row, answer) in enumerate(answered)]
    try:
        reply = invoke(samples)
        rewards = [reward for reward, _ in read_results(reply, samples)]
        if _is_nova(job) and not isinstance(reply, list):
            raise RewardFailed("Nova's training takes a bare list of results, not a statusCode and a body.")
        # Guess: after the SageMaker SDK's check of a reward, and AWS's workshop.
        if not _is_nova(job) and isinstance(reply, list):
            raise RewardFailed("Open-weight training takes a statusCode and a body, not a bare list of results.")
        _check_body(job, reply)
    except RewardFailed as error:
        # A failure reason is cut at 1,024 characters, and a traceback's last lines tell the most.
        job.log(str(error))
        raise JobFailed(f"ClientError: InvalidLambdaResponseException: {str(error)[-900:]}") from error
    return rewards


def evaluation_scores(job: JobContext, invoke: Invoke, answered: Answered) -> list[dict[str, float]]:
    """Each row's metrics. As on AWS, a call that fails leaves its row without any, and the job goes on."""
    make_sample = training_event if _is_nova(job) else evaluation_event
    scores: list[dict[str, float]] = [{} for _ in answered]
    for number, (row, answer) in enumerate(answered):
        if job.stop_requested:
            break
        samples = [make_sample(row, answer, number)]
        try:
            reply = invoke(samples)
            _check_body(job, reply)
            ((reward, metrics),) = read_results(reply, samples)
            # Guess: the aggregate is reported under this name. AWS's samples read only the names in `metrics_list`.
            scores[number] = {"aggregate_reward_score": reward, **metrics}
        except RewardFailed as error:
            job.log(f"The scorer failed on row {number + 1}: {error}")
    return scores


def simulated_reward(job: JobContext, batch: Sequence[Json], step: int) -> float | None:
    """One step's mean reward. None unless the job has a real reward function, and rows to call it on."""
    if job.kind != "RLVR" or not batch or (invoke := job.reward_lambda) is None:
        return None
    rows = batch[:_ROWS_PER_STEP]
    answers = [each.answer for each in simulated_answers(rows, job.simulated_quality(step), job.scripted_answers)]
    return statistics.fmean(training_rewards(job, invoke, list(zip(rows, answers, strict=True))))


def _is_nova(job: JobContext) -> bool:
    return "nova" in job.base_model


def _check_body(job: JobContext, reply: object) -> None:
    if not _is_nova(job) and isinstance(reply, dict) and not isinstance(reply.get("body", ""), str):
        raise RewardFailed("For an open-weight model, the reply's body must be a JSON string.")
