"""How a job calls a reward Lambda that was deployed to the service, and what a simulated model says to it."""

import statistics
import zlib
from collections.abc import Sequence

from airflow_agentrft.local.service.errors import JobFailed
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.backend import JobContext
from airflow_agentrft.local.service.jobs.reward_calls import (
    Invoke,
    RewardFailed,
    evaluation_event,
    read_results,
    reference_text,
    training_event,
)

#: Rows, each with the model's answer.
Answered = Sequence[tuple[Json, str]]

_WRONG_ANSWER = "I do not know."
_ROWS_PER_STEP = 32
_ROWS_PER_EVALUATION = 200


def training_rewards(job: JobContext, invoke: Invoke, answered: Answered) -> list[float]:
    """Guess: a function that raises fails the job as one with a malformed reply does."""
    samples = [training_event(row, answer, number) for number, (row, answer) in enumerate(answered)]
    try:
        reply = invoke(samples)
        rewards = [reward for reward, _ in read_results(reply, samples)]
        if _is_nova(job) and not isinstance(reply, list):
            raise RewardFailed("Nova's training takes a bare list of results, not a statusCode and a body.")
        _check_body(job, reply)
    except RewardFailed as error:
        # A failure reason is cut at 1,024 characters, and a traceback's last lines tell the most.
        job.log(str(error))
        raise JobFailed(f"ClientError: InvalidLambdaResponseException: {str(error)[-900:]}") from error
    return rewards


def evaluation_scores(job: JobContext, invoke: Invoke, answered: Answered) -> dict[str, float]:
    """The mean of each metric. As on AWS, a call that fails is counted and left out, and the job goes on."""
    make_sample = training_event if _is_nova(job) else evaluation_event
    scores: list[tuple[float, dict[str, float]]] = []
    for number, (row, answer) in enumerate(answered):
        samples = [make_sample(row, answer, number)]
        try:
            reply = invoke(samples)
            _check_body(job, reply)
            scores += read_results(reply, samples)
        except RewardFailed as error:
            job.log(f"The scorer failed on row {number + 1}: {error}")
        if job.stop_requested:
            return {}
    # Guess: the aggregate is reported under this name. AWS's samples read only the names in `metrics_list`.
    measured = [{"aggregate_reward_score": reward, **metrics} for reward, metrics in scores]
    names = dict.fromkeys(name for row in measured for name in row)
    means = {name: statistics.fmean(row[name] for row in measured if name in row) for name in names}
    return means | {"byoc_failure_count": len(answered) - len(scores)}


def simulated_reward(job: JobContext, batch: Sequence[Json], step: int) -> float | None:
    """One step's mean reward. None unless the job has a real reward function, and rows to call it on."""
    if job.kind != "RLVR" or not batch or (invoke := job.reward_lambda) is None:
        return None
    return statistics.fmean(training_rewards(job, invoke, _simulated_answers(job, batch[:_ROWS_PER_STEP], step)))


def simulated_scores(job: JobContext, rows: Sequence[Json]) -> dict[str, float]:
    """What the job's scorer makes of a simulated model. Empty unless it has a real scorer."""
    if (invoke := job.reward_lambda) is None:
        return {}
    return evaluation_scores(job, invoke, _simulated_answers(job, rows[:_ROWS_PER_EVALUATION], 0))


def _simulated_answers(job: JobContext, rows: Sequence[Json], step: int) -> Answered:
    """The scripted answers, or else the ground truth for the share of rows that the model's quality gives."""
    if (script := job.scripted_answers) is not None:
        return [(row, script(row)) for row in rows]
    # One order of difficulty for all models, so that a better one gets right whatever a worse one does.
    easiest_first = sorted(range(len(rows)), key=lambda number: zlib.crc32(str(number).encode()))
    known = set(easiest_first[: round(job.simulated_quality(step) * len(rows))])
    return [(row, (number in known and reference_text(row)) or _WRONG_ANSWER) for number, row in enumerate(rows)]


def _is_nova(job: JobContext) -> bool:
    return "nova" in job.base_model


def _check_body(job: JobContext, reply: object) -> None:
    if not _is_nova(job) and isinstance(reply, dict) and not isinstance(reply.get("body", ""), str):
        raise RewardFailed("For an open-weight model, the reply's body must be a JSON string.")
