"""Made-up evaluation scores, under the names that real jobs report. All follow from the model's quality."""

import json
import math
from collections.abc import Mapping

from airflow_agentrft.local.service.catalog.benchmarks import BENCHMARKS
from airflow_agentrft.local.service.errors import JobFailed
from airflow_agentrft.local.service.jobs.metric_names import TEXT_METRICS


def binary_rewards(prefix: str, mean: float) -> dict[str, float]:
    """The statistics of rewards that are either 0 or 1."""
    mean = min(1, max(0, mean))
    figures = {"mean": mean, "std": math.sqrt(mean * (1 - mean)), "min": 0, "max": 1, "zero_frac": 1 - mean}
    return {f"{prefix}/{name}": round(value, 4) for name, value in figures.items()}


def benchmark_scores(task: str, quality: float) -> dict[str, float]:
    if (benchmark := BENCHMARKS.get(task)) is None:
        raise JobFailed(f"ClientError: The local service has no benchmark {task!r}. It has {', '.join(BENCHMARKS)}.")
    return _with_stderr({benchmark.metric: quality}, benchmark.questions)


def scorer_scores(quality: float, rows: int, *, custom: bool) -> dict[str, float]:
    """An exact match is the strictest text metric, so the others come out higher. BLEU runs from 0 to 100."""
    shares = {name: quality if name in ("em", "qem") else round(math.sqrt(quality), 4) for name in TEXT_METRICS}
    scores = _with_stderr(shares, rows)
    scores |= {name: round(scores[name] * 100, 4) for name in ("bleu", "bleu_stderr")}
    return scores | ({"byoc_failure_count": 0} if custom else {})


def agent_scores(quality: float, prompts: int, settings: Mapping[str, str]) -> dict[str, float]:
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
