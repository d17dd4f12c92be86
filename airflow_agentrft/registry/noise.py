"""How much of a gain could be the luck of the sample."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

from airflow_agentrft.jobs.results.scores import finite, standard_error

PROMPT_COUNT = "eval/reward/num_prompts"
#: With fewer, the spread says little, and the series in `_t_quantile` is too far off.
MIN_PROMPTS = 5


def fewest_rows(confidence: float = 0.95, tries: int = 1) -> int:
    """The smallest test set on which any result can pass. Five of five rows get better by luck 1 time in 32."""
    return math.ceil(math.log2(tries / (1 - confidence)))


def missing_figures(metric: str, scores: Mapping[str, Any]) -> str | None:
    """What the scores would need for `margin`, if they lack it."""
    if standard_error(scores, metric) is None:
        agents = f", or eval/reward/std and {PROMPT_COUNT}" if metric.startswith("eval/reward/") else ""
        return f"{metric}_stderr{agents}"
    return f"at least {MIN_PROMPTS} prompts" if _prompts(scores) < MIN_PROMPTS else None


def margin(metric: str, sides: tuple[Mapping[str, Any], ...], confidence: float) -> float:
    """The gain that a model which is no better stays under, with this probability."""
    errors = [error for scores in sides if (error := standard_error(scores, metric)) is not None]
    return _t_quantile(confidence, min(map(_prompts, sides)) - 1) * math.hypot(*errors)


def _prompts(scores: Mapping[str, Any]) -> float:
    """A benchmark gives no count, and has hundreds of questions."""
    count = finite(scores.get(PROMPT_COUNT))
    return math.inf if count is None else count


def _t_quantile(probability: float, freedom: float) -> float:
    """Student's t by its series around the normal quantile, which saves a dependency on SciPy."""
    z = NormalDist().inv_cdf(probability)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
