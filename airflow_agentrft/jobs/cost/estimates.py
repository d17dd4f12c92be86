"""What a job will cost, from its data and hyperparameters. The constants are guesses unless they say otherwise."""

from __future__ import annotations

import math
from dataclasses import dataclass

from airflow_agentrft.jobs.cost.accounting import EstimateSummary, tokens_usd
from airflow_agentrft.jobs.cost.prices import Price, dollars
from airflow_agentrft.jobs.cost.products import MILLION_TOKENS
from airflow_agentrft.jobs.job import ANSWERS_ONLY, DEFAULT_RUNTIME, Job
from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.rendered import literal, names
from airflow_agentrft.techniques import find_technique

#: The rule of thumb counts four bytes as a token. A tokenizer may take half as many, or one for each byte.
_FEWER_TOKENS, _MORE_TOKENS = 0.5, 4
#: A chat template adds up to this many tokens to a row. Some hold a whole system prompt.
_TEMPLATE_TOKENS = 100
#: The tokens of one episode in the only recorded AgentRFT job, whose agent took six or seven turns.
_RECORDED_EPISODE = {"prefill": 3776, "sample": 609, "train": 4375}
#: An episode may be one short turn, or far longer than the recorded ones.
_SHORTEST_EPISODE, _LONGEST_EPISODE = 0.02, 10
#: The only recorded RLVR job, on a model of 1B parameters, took 51 s for each step and 50 s around them.
_RECORDED_STEP_SECONDS, _RECORDED_OTHER_SECONDS = 51, 50
_LEAST_STEP_SECONDS, _LEAST_SECONDS = 15, 60
#: The questions in each benchmark's smallest and largest published test set, and likewise in its subtasks.
_BENCHMARK_ROWS = {
    "mmlu": ((14_042, 14_042), (100, 1534)),
    "mmlu_pro": ((12_032, 12_032), None),
    "bbh": ((6511, 6511), (146, 250)),
    "gpqa": ((198, 546), None),
    "math": ((500, 5000), (38, 1187)),
    "strong_reject": ((313, 313), None),
    "ifeval": ((541, 541), None),
    "mmmu": ((900, 11_550), (30, 11_550)),
}
_QUESTION_TOKENS = (50, 1000)
#: An answer that reasons step by step.
_USUAL_ANSWER = 500
#: With shorter answers than this, a score would mostly measure how often they were cut off.
_LEAST_USEFUL_ANSWER = 64
_ANSWER_TOKENS = 8192


@dataclass(frozen=True)
class Estimate:
    low: float
    #: None if nothing bounds it.
    high: float | None
    #: What the figures are based on, such as "10 steps of 32 rows".
    basis: str
    #: The cost if the job runs like a real one that we recorded.
    typical: float | None = None
    #: The high figure for one step. None if steps do not measure the job's cost.
    high_per_step: float | None = None
    #: For an evaluation, the part of `high` that the prompts take, and what each token of `max_new_tokens` adds.
    high_for_prompts: float = 0.0
    high_per_answer_token: float = 0.0
    #: What else lowers the figures, in words that follow "or".
    less_work: str = "ask for less work"

    def answer_tokens_within(self, usd: float) -> int | None:
        """The `max_new_tokens` at which the high estimate is `usd`. None if no useful one is."""
        tokens = (usd - self.high_for_prompts) / self.high_per_answer_token if self.high_per_answer_token else 0
        return math.floor(tokens) if tokens >= _LEAST_USEFUL_ANSWER else None

    def __str__(self) -> str:
        low = dollars(self.low)
        span = f"{low} or more" if self.high is None else f"{low} to {dollars(self.high)}"
        typical = "" if self.typical is None else f" A recorded job suggests {dollars(self.typical)}."
        return f"{span}, for {self.basis}.{typical}"

    def summary(self) -> EstimateSummary:
        return EstimateSummary(self.low, self.high, self.typical, str(self))


def estimate(job: Job, workload: Workload, price: Price) -> Estimate:
    """`job` is the request, read as a job."""
    size = _Size(job, workload)
    if price.hourly is not None:
        return _by_time(job, size, price.hourly / 3600)
    if MILLION_TOKENS not in price.usd_per:
        return _by_episodes(job, size, price)
    per_token = price.usd_per[MILLION_TOKENS] / 1e6
    return _evaluation(size, per_token) if job.is_evaluation else _by_rows(job, size, per_token)


class _Size:
    def __init__(self, job: Job, workload: Workload) -> None:
        self._settings = workload.defaults | job.hyperparameters
        self.benchmark = str(self._settings.get("task"))
        self.subtasks = [name for name in names(self._settings.get("subtask")) if name.upper() != "ALL"]
        self.rows, self.tokens = workload.rows, workload.tokens
        self._most_tokens = workload.most_tokens
        self._media_rows = workload.media_rows
        longest = None if workload.media_rows else workload.longest_row_bytes
        self.longest_row = longest and longest + _TEMPLATE_TOKENS
        self.batch = self.setting("global_batch_size")
        self._share_trained_on = 1 if "validation" in job.inputs else self.setting("train_val_split_ratio") or 1

    def setting(self, *keys: str) -> float | None:
        values = (literal(self._settings.get(key)) for key in keys)
        return next((value for value in values if type(value) in (int, float) and 0 < value < math.inf), None)

    def steps(self) -> tuple[int, int | None]:
        """The fewest and the most. A last batch that is not full, and the rows held out, may or may not be billed."""
        limit, epochs = self.setting("max_steps"), self.setting("max_epochs")
        most = math.ceil(limit) if limit else None
        if not (epochs and self.rows and self.batch):
            return (most if most and not epochs else 1), most
        fewest = math.ceil(max(1, self.rows * self._share_trained_on // self.batch) * epochs)
        by_epochs = math.ceil(math.ceil(self.rows / self.batch) * epochs)
        return min(fewest, most or fewest), min(by_epochs, most or by_epochs)

    def row_tokens(self, sequence_length: float | None) -> tuple[float, float] | None:
        """The least and the most that the rows have on average. None if that is not known.

        A picture's address says nothing of its tokens, so a row that has one counts as a whole sequence.
        Guess: AWS bills no more than that for such a row.
        """
        if not self.rows or self.tokens is None or (self._media_rows and not sequence_length):
            return None
        most = (self._most_tokens or self.tokens * _MORE_TOKENS) + self._media_rows * (sequence_length or 0)
        return self.tokens * _FEWER_TOKENS / self.rows, most / self.rows + _TEMPLATE_TOKENS


def _steps_in_words(fewest: int, most: int | None) -> str:
    if most is None:
        return "an unknown number of steps"
    return f"{most:,} step{'s' * (most != 1)}" if fewest == most else f"{fewest:,} to {most:,} steps"


def _by_rows(job: Job, size: _Size, per_token: float) -> Estimate:
    fewest, most = size.steps()
    longest = size.setting("dataset_max_len", "max_context_length", "max_length")
    low, high = size.row_tokens(longest) or (1, longest)
    if not (size.batch and high):
        return Estimate(0, None, "data of unknown size")
    longest = min(longest or math.inf, size.longest_row or math.inf)
    if most and size.rows and size.tokens is not None:
        # Steps that end within an epoch may take its longest rows, so the whole of that epoch counts.
        taken = most * size.batch
        epochs = math.ceil(most / math.ceil(size.rows / size.batch))
        high *= max(1, epochs * size.rows / taken)
    low, high = min(low, longest), min(high, longest)
    sequences = 2 if job.technique == "DPO" else 1  # The chosen answer and the rejected one.
    per_step = size.batch * sequences * high * per_token
    return Estimate(
        fewest * size.batch * low * per_token,
        most and most * per_step,
        f"{_steps_in_words(fewest, most)} of {size.batch:g} rows, each of {low:,.0f} to {sequences * high:,.0f} tokens",
        high_per_step=per_step,
        less_work="lower max_epochs in hyperparameters",
    )


def _by_episodes(job: Job, size: _Size, price: Price) -> Estimate:
    episode = tokens_usd(_RECORDED_EPISODE, price)
    (fewest, most), batch, group = size.steps(), size.batch, size.setting("group_size")
    if job.is_evaluation:
        fewest, most, batch, group = 1, 1, size.rows, size.setting("eval_group_size") or 1
    if not (batch and group):
        return Estimate(0, None, "an unknown number of episodes")
    step = batch * group * episode
    steps = "" if job.is_evaluation else f"{_steps_in_words(fewest, most)} of "
    return Estimate(
        fewest * step * _SHORTEST_EPISODE,
        most and most * step * _LONGEST_EPISODE,
        f"{steps}{batch * group:,.0f} episodes, whose length depends on your agent",
        typical=most and most * step,
        high_per_step=step * _LONGEST_EPISODE if steps else None,
        less_work=f"lower {'max_steps' if steps else 'eval_group_size'} in hyperparameters",
    )


def _by_time(job: Job, size: _Size, per_second: float) -> Estimate:
    runtime = job.max_runtime or DEFAULT_RUNTIME
    technique = find_technique(job.technique)  # The pace of a step is known only for training on rewards.
    fewest, most = size.steps() if technique and technique.reward else (0, None)
    least = min(runtime, _LEAST_SECONDS + fewest * _LEAST_STEP_SECONDS)
    steps = f" ({_steps_in_words(fewest, most)})" if most else ""
    return Estimate(
        least * per_second,
        runtime * per_second,
        f"{least / 60:,.0f} minutes{steps} up to the runtime limit of {runtime / 3600:.3g} hours",
        typical=most and min(runtime, _RECORDED_OTHER_SECONDS + most * _RECORDED_STEP_SECONDS) * per_second,
        less_work="lower max_epochs in hyperparameters" if most else "lower max_runtime",
    )


def _evaluation(size: _Size, per_token: float) -> Estimate:
    answer, less_work = size.setting("max_new_tokens") or _ANSWER_TOKENS, "use a dataset with fewer rows"
    model_length = size.setting("max_model_len")
    if size.rows and (tokens := size.row_tokens(model_length)):
        fewest, most, basis = size.rows, size.rows, f"{size.rows:,} rows"
        likely = f"about {dollars((size.tokens or 0) * per_token)} if they are as long as the data's own"
    elif size.benchmark in _BENCHMARK_ROWS:
        (fewest, most), subtask = _BENCHMARK_ROWS[size.benchmark]
        if subtask and size.subtasks:
            fewest, most = len(size.subtasks) * subtask[0], min(most, len(size.subtasks) * subtask[1])
        tokens, basis = _QUESTION_TOKENS, f"{'' if fewest == most else 'up to '}{most:,} questions"
        usual = min(answer, _USUAL_ANSWER)
        likely = f"about {dollars(most * (tokens[1] / 5 + usual) * per_token)} if they average {usual:,.0f}"
        less_work = "name fewer subtasks" if subtask else "use a smaller benchmark"
    else:
        return Estimate(0, None, "data of unknown size")
    longest = min(tokens[1] + answer, model_length or math.inf)
    can_shorten = size.benchmark != ANSWERS_ONLY
    setting = "the hyperparameter max_new_tokens; " if can_shorten else ""
    return Estimate(
        fewest * min(tokens[0], longest) * per_token,
        most * longest * per_token,
        f"{basis} with answers of up to {min(answer, longest):,.0f} tokens ({setting}{likely})",
        high_for_prompts=most * tokens[1] * per_token,
        high_per_answer_token=most * per_token * can_shorten,
        less_work=less_work,
    )
