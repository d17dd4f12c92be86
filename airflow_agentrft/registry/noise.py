"""Tests whether a gain is more than noise: `PairedGain` from each row's scores, `UnpairedGain` from two means.

NumPy and SciPy are imported on use, since DAG files import this module.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

from airflow_agentrft.jobs.results.scores import finite, standard_error

if TYPE_CHECKING:
    from numpy.typing import NDArray

PROMPT_COUNT = "eval/reward/num_prompts"
DEFAULT_CONFIDENCE = 0.95

#: Up to this many changed groups, every assignment of signs is tried: 1,024 of them.
_MAX_EXACT = 10
#: `reach` and `growth_needed` aim to pass a true gain this often.
_POWER = 0.8
#: A test set must either be large enough to show a loss on this share of all prompts, or allow for one.
_RARE = 0.1


def fewest_rows(confidence: float = DEFAULT_CONFIDENCE, tries: int = 1) -> int:
    """The smallest test set on which any result can pass. Five of five rows get better by luck 1 time in 32."""
    return math.ceil(math.log2(tries / (1 - confidence)))


def rows_to_see_rare_losses(risk: float) -> int:
    return math.ceil(math.log(risk) / math.log(1 - _RARE))


@dataclass(frozen=True)
class PairedGain:
    """A candidate's gain on rows that both models answered. Rows that belong together count as one sample."""

    #: For each group of rows, the sum of their gains, and their number.
    sums: NDArray[Any]
    sizes: NDArray[Any]
    #: The most that one row could lose.
    span: float

    @classmethod
    def of(cls, gains: NDArray[Any], groups: NDArray[Any], span: float) -> PairedGain:
        import numpy as np

        _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        sums = np.bincount(group, gains)
        # In floats, gains that cancel leave a tiny remainder, which a test of signs would count as a change.
        return cls(np.where(np.abs(sums) < 1e-12 * span, 0.0, sums), sizes, span)

    @property
    def samples(self) -> float:
        return len(self.sums)

    @property
    def gain(self) -> float:
        return float(self.sums.sum() / self.sizes.sum())

    @property
    def stderr(self) -> float | None:
        if self.samples < 2:
            return None
        residuals = self.sums - self.gain * self.sizes
        return math.sqrt(self.samples / (self.samples - 1) * float(residuals @ residuals)) / int(self.sizes.sum())

    def is_above(self, bound: float, risk: float) -> bool:
        """Whether the true gain is shown to exceed `bound`, which is 0 or less. `risk` is the chance of a false yes."""
        if self.samples < fewest_rows(1 - risk):
            return False
        return _chance_of_luck(self.sums) <= risk or (bound < 0 and self._chance_of_hidden_loss(bound) <= risk)

    def is_below(self, bound: float, risk: float) -> bool:
        if self.gain >= bound:
            return False
        return replace(self, sums=bound * self.sizes - self.sums).is_above(0, risk)

    def unseen_loss(self, risk: float) -> float:
        """What a small test set's gain must outweigh: a total loss on the share of prompts that it could have missed.

        A model that gains a little on nine prompts in ten, and loses it all on the tenth, often shows ten gains.
        """
        if self.samples >= rows_to_see_rare_losses(risk):
            return 0
        return float(1 - risk ** (1 / self.samples)) * self.span

    def _chance_of_hidden_loss(self, bound: float) -> float:
        """Ten rows that did not change cannot rule out a loss on one row in twenty, although they have no spread.

        So the t-test also gets three made-up groups: two that lost everything, and one that gained as much. For 0/1
        scores that comes close to the exact bound of Clopper and Pearson.
        """
        import numpy as np

        made_up = (np.array([-1, -1, 1]) * self.span - bound) * self.sizes.mean()
        return _t_test(np.append(self.sums - bound * self.sizes, made_up))


@dataclass(frozen=True)
class UnpairedGain:
    """The difference of two means, each with its standard error."""

    gain: float
    stderr: float
    samples: float

    @classmethod
    def of(cls, metric: str, gain: float, *sides: Mapping[str, Any]) -> UnpairedGain | None:
        """None if a side lacks its error."""
        errors = [error for scores in sides if (error := standard_error(scores, metric)) is not None]
        # A benchmark gives no count, and has hundreds of questions.
        counts = [count for scores in sides if (count := finite(scores.get(PROMPT_COUNT))) is not None]
        return cls(gain, math.hypot(*errors), min(counts, default=math.inf)) if len(errors) == len(sides) else None

    def is_above(self, bound: float, risk: float) -> bool:
        return self.samples >= fewest_rows(1 - risk) and self.gain - bound > margin(self, risk)

    def is_below(self, bound: float, risk: float) -> bool:
        return replace(self, gain=bound - self.gain).is_above(0, risk)


Gain = PairedGain | UnpairedGain


def margin(gain: Gain, risk: float) -> float:
    """About how far luck alone moves the gain in one direction, except with probability `risk`."""
    from scipy import special

    if gain.stderr is None or gain.samples < 2:
        return math.inf
    return -float(special.stdtrit(gain.samples - 1, risk)) * gain.stderr


def reach(gain: Gain, bound: float, risk: float) -> float:
    """How far above `bound` a true gain must be to pass four times in five."""
    return max(_reach_over_spread(gain, risk), _reach_over_hidden_loss(gain, bound, risk))


def growth_needed(gain: Gain, target: float, bound: float, risk: float) -> float:
    """How many times as many rows a true gain of `target` needs."""
    room = target - bound
    return max((_reach_over_spread(gain, risk) / room) ** 2, _reach_over_hidden_loss(gain, bound, risk) / room, 1.1)


def _reach_over_spread(gain: Gain, risk: float) -> float:
    return margin(gain, risk) + NormalDist().inv_cdf(_POWER) * (gain.stderr or 0)


def _reach_over_hidden_loss(gain: Gain, bound: float, risk: float) -> float:
    """`reach` when no row has changed, so that only the made-up groups of `_chance_of_hidden_loss` count."""
    if bound < 0 and isinstance(gain, PairedGain):
        return gain.span * (1 - math.sqrt(3) * NormalDist().inv_cdf(risk)) / gain.samples
    return 0


def _chance_of_luck(gains: NDArray[Any]) -> float:
    """The one-sided p-value of these gains, for two models that are equally good."""
    import numpy as np
    from scipy import special

    changed = gains[gains != 0]
    if changed.sum() <= 0:
        return 1.0
    if np.allclose(np.abs(changed), abs(changed[0]), rtol=1e-9, atol=0):
        # The sign test in its mid-p form. The plain form stays far under its risk on few rows, and misses real gains.
        better, count = int((changed > 0).sum()), len(changed)
        return float(special.bdtrc([better - 1, better], count, 0.5).mean())
    if len(changed) <= _MAX_EXACT:
        from scipy import stats  # It takes far longer to import than `special`, so only this case uses it.

        test = stats.permutation_test((changed,), np.sum, permutation_type="samples", alternative="greater")
        return float(test.pvalue)
    return _t_test(gains, allow_for_skew=True)


def _t_test(gains: NDArray[Any], *, allow_for_skew: bool = False) -> float:
    from scipy import special

    mean, spread = float(gains.mean()), float(gains.std())
    if not spread:
        return float(mean <= 0)
    t = mean / spread * math.sqrt(len(gains) - 1)
    if allow_for_skew:
        # Many small gains beside a few large losses flatter a t-test. This is Hall's correction (1992) for that.
        skew = min(float((((gains - mean) / spread) ** 3).mean()), 0) / math.sqrt(len(gains))
        t += skew * t**2 / 3 + skew**2 * t**3 / 27 + skew / 6
    return float(special.stdtr(len(gains) - 1, -t))
