"""What is known about a run at one moment."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Point(NamedTuple):
    """One logged value of a metric. `timestamp` is in epoch seconds."""

    step: int
    value: float
    timestamp: float = 0


#: Each peer's curves, by the peer's name and then by metric. A curve is in step order, and holds only finite values.
Peers = Mapping[str, Mapping[str, Sequence[Point]]]


class Measurements(list[Point]):
    """Points that are known to be one a step and in step order, so that no poll sorts a long history again."""


def measurements(points: Iterable[Point]) -> list[Point]:
    """One point a step, in step order, whatever order they arrived in. A step logged twice keeps its newer value."""
    if isinstance(points, Measurements):
        return list(points)

    def order(point: Point) -> tuple[int, float, bool, float]:
        # Points with the same step and time are ordered by value, so that arrival order never matters. NaN does not
        # compare, so it is put first.
        known = not math.isnan(point.value)
        return point.step, point.timestamp, known, point.value if known else 0

    return list({point.step: point for point in sorted(points, key=order)}.values())


@dataclass(frozen=True)
class History:
    """What a stop condition knows about a job. A count that the job does not report is None.

    :param elapsed: Seconds since the job was created.
    :param metrics: The points logged so far, for the metrics that the condition lists. Read them with `series`.
    :param step: The job's current step.
    :param tokens: The tokens that AWS has billed so far.
    :param candidates: The number of candidates that a prompt search has.
    :param metric_calls: The number of examples that a prompt search has scored.
    :param files: Those of the condition's stop files that exist.
    :param peers: The curves of the other instances of a mapped task. They are read only for `WorseThanPeers`.
    """

    elapsed: float
    metrics: Mapping[str, Sequence[Point]] = field(default_factory=dict)
    step: int | None = None
    tokens: int | None = None
    candidates: int | None = None
    metric_calls: int | None = None
    files: frozenset[str] = frozenset()
    peers: Peers = field(default_factory=dict)

    def series(self, metric: str) -> list[Point]:
        """A metric's points in step order, each with a ``step``, a ``value`` and a ``timestamp``.

        A step that was logged twice keeps its newer value. The list is empty until the metric is logged.
        """
        return measurements(self.metrics.get(metric, ()))
