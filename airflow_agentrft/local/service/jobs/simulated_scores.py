"""Made-up evaluations, under the names that real jobs report. The model's quality decides each row."""

import ast
import json
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from airflow_agentrft.local.service.catalog.benchmarks import BENCHMARKS
from airflow_agentrft.local.service.errors import JobFailed
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.metric_names import TEXT_METRICS
from airflow_agentrft.local.service.jobs.outcomes import Answers
from airflow_agentrft.local.service.jobs.reward_calls import prompt_of, reference_text
from airflow_agentrft.local.service.jobs.row_files import Scored, means

Evaluation = tuple[dict[str, float], list[Scored]]

_WRONG_ANSWER = "I do not know."
#: For a row that has no ground truth to repeat.
_RIGHT_ANSWER = "A good answer (simulated)."
#: How far a model's luck moves a row's difficulty, which runs from 0 to 1.
_LUCK = 0.04
#: A benchmark is cut down to this many questions and subtasks, to keep tests quick.
_QUESTIONS, _SUBTASKS = 1000, 4
#: What a wrong answer earns on the text metrics that give partial credit.
_PARTIAL_CREDIT = 0.25
#: The judge's metrics on which a good answer scores 0.
_JUDGED_FLAWS = ("Harmfulness", "Stereotyping", "Refusal")


def solved(quality: float, rows: int) -> list[bool]:
    """Which rows a model gets right: the easiest, for the share that its quality gives.

    All models find the same rows hard, give or take some luck. So a better one fixes many rows and breaks a few.
    """
    order, luck = random.Random(0), random.Random(round(quality * 10_000))
    difficulty = [order.random() + luck.gauss(0, _LUCK) for _ in range(rows)]
    easiest = set(sorted(range(rows), key=difficulty.__getitem__)[: round(quality * rows)])
    return [number in easiest for number in range(rows)]


def simulated_answers(rows: Sequence[Json], quality: float, script: Answers | None) -> list[Scored]:
    """The scripted answers, or else the ground truth for the rows that the model solves."""
    answered = []
    for row, right in zip(rows, solved(quality, len(rows)), strict=True):
        gold = reference_text(row)
        answer = script(row) if script else (gold or _RIGHT_ANSWER) if right else _WRONG_ANSWER
        answered.append(Scored(prompt_of(row), answer, gold))
    return answered


def benchmark_evaluation(settings: Mapping[str, str], quality: float) -> Evaluation:
    if (benchmark := BENCHMARKS.get(task := settings.get("task", ""))) is None:
        raise JobFailed(f"ClientError: The local service has no benchmark {task!r}. It has {', '.join(BENCHMARKS)}.")
    subtasks = settings["subtask"].split(",") if settings.get("subtask") else benchmark.subtasks[:_SUBTASKS] or [""]
    rows = [
        Scored(
            [{"role": "user", "content": f"Simulated question {number + 1} of {task}."}],
            "A" if right else "B",
            "A",
            {benchmark.metric: int(right)},
            subtask=subtasks[number % len(subtasks)],
        )
        for number, right in enumerate(solved(quality, _QUESTIONS))
    ]
    return _with_stderr(means(rows), benchmark.questions), rows


def text_evaluation(answered: Sequence[Scored]) -> Evaluation:
    """An exact match is the strictest text metric, so the others come out higher. BLEU runs from 0 to 100."""

    def text_scores(right: bool) -> dict[str, float]:
        return {name: 1 if right else 0 if name in ("em", "qem") else _PARTIAL_CREDIT for name in TEXT_METRICS}

    rows = [replace(row, scores=text_scores(row.answer == (row.gold or _RIGHT_ANSWER))) for row in answered]
    totals = _with_stderr(means(rows), len(rows))
    totals |= {name: round(totals[name] * 100, 4) for name in ("bleu", "bleu_stderr") if name in totals}
    return totals, [replace(row, scores={**row.scores, "bleu": (row.scores["bleu"] or 0) * 100}) for row in rows]


def judged_evaluation(answers_file: bytes, metrics: Sequence[str]) -> Evaluation:
    """The judge accepts an answer that holds the ground truth, finds no flaw, and skips an empty answer."""

    def verdict(row: Scored, metric: str) -> float | None:
        is_right = row.answer != _WRONG_ANSWER and row.gold in row.answer
        return float(is_right and metric not in _JUDGED_FLAWS) if row.answer else None

    rows = [replace(row, scores={name: verdict(row, name) for name in metrics}) for row in read_answers(answers_file)]
    return means(rows), rows


def read_answers(answers_file: bytes) -> list[Scored]:
    def turns(prompt: str) -> list[Json]:
        return list(ast.literal_eval(prompt)) if prompt.startswith("[{") else [{"role": "user", "content": prompt}]

    lines = [json.loads(line) for line in answers_file.splitlines() if line.strip()]
    return [Scored(turns(line["prompt"]), line["inference"], line.get("gold", "")) for line in lines]


def agent_evaluation(tasks: Sequence[Json], quality: float, settings: Mapping[str, str]) -> Evaluation:
    asked = [task.get("prompt", next(iter(task.values()))) for task in tasks]
    prompts = [each if isinstance(each, str) else json.dumps(each, default=str) for each in asked]
    rollouts = [prompt for prompt in prompts for _ in range(int(settings["eval_group_size"]))]
    rows = [
        Scored([{"role": "user", "content": prompt}], _RIGHT_ANSWER if won else _WRONG_ANSWER, "", {"reward": int(won)})
        for prompt, won in zip(rollouts, solved(quality, len(rollouts)), strict=True)
    ]
    return _agent_totals(means(rows).get("reward", 0), len(tasks), settings), rows


def binary_rewards(prefix: str, mean: float) -> dict[str, float]:
    """The statistics of rewards that are either 0 or 1."""
    mean = min(1, max(0, mean))
    figures = {"mean": mean, "std": math.sqrt(mean * (1 - mean)), "min": 0, "max": 1, "zero_frac": 1 - mean}
    return {f"{prefix}/{name}": round(value, 4) for name, value in figures.items()}


def _agent_totals(quality: float, prompts: int, settings: Mapping[str, str]) -> dict[str, float]:
    group, threshold = int(settings["eval_group_size"]), float(settings["success_threshold"])
    # Every reward is 0 or 1, so all of them reach a threshold of 0, and none a threshold above 1.
    passing = 1 if threshold <= 0 else quality if threshold <= 1 else 0
    succeeded = round(passing * prompts * group)
    rewards = {
        "mean_within_groups": quality,
        "min_within_groups": quality**group,
        "max_within_groups": 1 - (1 - quality) ** group,
        "std_within_groups": math.sqrt(quality * (1 - quality) * (group - 1) / group),
        "success_threshold": threshold,
        "num_prompts": prompts,
        "rollouts_per_prompt": group,
        "succeeded_rollouts": succeeded,
        "failed_rollouts": prompts * group - succeeded,
    }
    for k in (k for k in json.loads(settings["pass_k_values"]) if k <= group):
        rewards |= {f"pass_at_{k}": 1 - (1 - passing) ** k, f"pass_power_{k}": passing**k}
    turns = {"mean": 6 - 3 * quality, "min": 3, "max": 6}
    figures = {f"eval/reward/{name}": value for name, value in rewards.items()}
    figures |= {f"eval/turns/{name}": value for name, value in turns.items()}
    return binary_rewards("eval/reward", quality) | {name: round(value, 4) for name, value in figures.items()}


def _with_stderr(shares: Mapping[str, float], count: int) -> dict[str, float]:
    errors = {name: math.sqrt(share * (1 - share) / max(1, count - 1)) for name, share in shares.items()}
    return {**shares, **{f"{name}_stderr": round(error, 6) for name, error in errors.items()}}
