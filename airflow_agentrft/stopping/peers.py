"""The stop condition that compares the trials of a sweep."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from airflow_agentrft.stopping.conditions import _count_problems, _number, _OnMetric
from airflow_agentrft.stopping.history import History, Point

#: With 4, the lead is averaged over the last quarter of the trial's measurements.
_PARTS = 4
#: A lead must be this many times its usual change from one measurement to the next.
_NOISE_MARGIN = 2


@dataclass(frozen=True)
class WorseThanPeers(_OnMetric):
    """Stop a trial of a mapped training task that is clearly behind another trial at the same step.

    :param metric: The metric's name in MLflow.
    :param after_steps: No trial is stopped before this step. Choose one after which the curves rarely cross.
    :param mode: ``"max"`` if higher is better, or ``"min"`` if lower is. By default, the metric's name decides.
    """

    after_steps: int | str

    runs = ("training", "agent", "verl")

    @property
    def _reads_peers(self) -> bool:
        return True

    def reason(self, history: History) -> str | None:
        # Only the latest step is judged. Judged at different steps, two trials could each find the other ahead.
        own = history.series(self.metric)
        if not self._sign or not own or not own[-1].step >= _number(self.after_steps):
            return None
        step, value, _ = own[-1]
        for name, curves in history.peers.items():
            peer = curves.get(self.metric, ())
            if peer and peer[0].step <= step <= peer[-1].step and self._is_behind(own, peer):
                return f"{self.metric} is {value:g} at step {step}, behind {_value_at(peer, step):g} of {name}"
        return None

    def _is_behind(self, own: Sequence[Point], peer: Sequence[Point]) -> bool:
        if not math.isfinite(own[-1].value):
            return True
        if self._sign * (peer[-1].value - own[-1].value) <= 0:  # Whatever lead the peer had, it has lost it since.
            return False
        if self._sign * (_value_at(peer, own[-1].step) - own[-1].value) <= 0:
            return False
        shared = [point for point in own if math.isfinite(point.value) and point.step >= peer[0].step]
        leads = [self._sign * (_value_at(peer, point.step) - point.value) for point in shared]
        if len(leads) < 2:
            return False
        part = max(1, len(leads) // _PARTS)
        lead, before = fmean(leads[-part:]), fmean(leads[-2 * part : -part])
        noise = median(abs(later - earlier) for earlier, later in pairwise(leads))
        return lead - _PARTS * max(0.0, before - lead) > _NOISE_MARGIN * noise

    def argument_problems(self) -> list[str]:
        return super().argument_problems() + _count_problems("WorseThanPeers's after_steps", self.after_steps)


def _value_at(curve: Sequence[Point], step: int) -> float:
    """Interpolate linearly, since a peer's curve may be thinned or measured at other steps."""
    at = bisect_left(curve, step, key=lambda point: point.step)
    after, before = curve[at], curve[at - 1]
    if after.step == step:
        return after.value
    return before.value + (after.value - before.value) * (step - before.step) / (after.step - before.step)
