"""Statistics of the rewards from repeated tries of each task."""

import statistics
from collections.abc import Callable, Sequence
from math import comb


def reward_statistics(groups: Sequence[Sequence[float | None]], success_threshold: float) -> dict[str, float]:
    """An AgentRFT evaluation's `eval/reward/` metrics, without that prefix. Each group holds one task's rewards.

    As on AWS, a rollout succeeds if its reward reaches the threshold, and fails if not. None stands for a rollout that
    broke, which counts only towards `broken_rollouts`. At least one rollout must have a reward.
    """
    scored = [kept for group in groups if (kept := [reward for reward in group if reward is not None])]
    rewards = [reward for group in scored for reward in group]
    succeeded = sum(reward >= success_threshold for reward in rewards)
    summaries: dict[str, Callable[[list[float]], float]] = {
        "mean": statistics.fmean,
        "std": statistics.pstdev,
        "min": min,
        "max": max,
    }
    return {
        **{name: summary(rewards) for name, summary in summaries.items()},
        **{f"{name}_within_groups": statistics.fmean(map(summary, scored)) for name, summary in summaries.items()},
        **pass_rates(scored, success_threshold),
        "zero_frac": rewards.count(0) / len(rewards),
        "success_threshold": success_threshold,
        "num_prompts": len(scored),
        "rollouts_per_prompt": max(map(len, groups)),
        "succeeded_rollouts": succeeded,
        "failed_rollouts": len(rewards) - succeeded,
        "broken_rollouts": sum(map(len, groups)) - len(rewards),
    }


def pass_rates(groups: Sequence[Sequence[float]], success_threshold: float) -> dict[str, float]:
    """`pass_at_k` (any of k tries succeeds) and `pass_power_k` (all do). Each group holds one task's rewards.

    k runs over the powers of two and the largest group's size. Both are the unbiased estimates from all of a task's
    tries, and a task with fewer than k is left out of that k.
    """
    counts = [(len(group), sum(reward >= success_threshold for reward in group)) for group in groups if group]
    largest = max((tries for tries, _ in counts), default=0)
    rates = {}
    for k in range(1, largest + 1):
        if k.bit_count() == 1 or k == largest:
            enough = [(tries, wins) for tries, wins in counts if tries >= k]
            rates[f"pass_at_{k}"] = statistics.fmean(1 - comb(n - wins, k) / comb(n, k) for n, wins in enough)
            rates[f"pass_power_{k}"] = statistics.fmean(comb(wins, k) / comb(n, k) for n, wins in enough)
    return rates
