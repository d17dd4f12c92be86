"""Lays out line charts for `templates/chart.html`. Positions are percentages, so a chart fits any width."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

#: `(step, value)` pairs. A value of None was NaN or infinite, which JSON cannot hold.
Curve = Sequence[tuple[float, float | None]]

MAX_INTERVALS = 5


@dataclass(frozen=True)
class Axis:
    """In decimals, so that ticks are round and the span of two huge floats does not overflow."""

    low: Decimal
    high: Decimal
    interval: Decimal

    @classmethod
    def of_values(cls, values: Sequence[float]) -> Axis:
        """Runs from tick to tick. A constant is drawn against zero, which shows its size."""
        low, high = Decimal(str(min(values, default=0))), Decimal(str(max(values, default=0)))
        if low == high:
            low, high = min(low, Decimal(0)), max(high, Decimal(0 if high else 1))
        interval = _round_interval(high - low)
        return cls(math.floor(low / interval) * interval, math.ceil(high / interval) * interval, interval)

    @classmethod
    def of_steps(cls, steps: Sequence[float]) -> Axis:
        low, high = Decimal(str(min(steps, default=0))), Decimal(str(max(steps, default=0)))
        high = max(high, low + 1, low.next_plus())
        return cls(low, high, max(Decimal(1), _round_interval(high - low)))

    def percent(self, value: float | Decimal) -> float:
        return round(float(100 * (Decimal(str(value)) - self.low) / (self.high - self.low)), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each one's position and label."""
        first, last = math.ceil(self.low / self.interval), math.floor(self.high / self.interval)
        values = [(count * self.interval).normalize() for count in range(first, last + 1)]
        plain = all(-5 < value.adjusted() < 7 for value in values)
        return [(self.percent(value), format(value, ",f" if plain or not value else "e")) for value in values]


@dataclass(frozen=True)
class Point:
    step: float
    value: float | None
    x: float
    #: From the top, as SVG counts. A point without a value lies on the top edge.
    y: float


@dataclass(frozen=True)
class Line:
    points: list[Point]

    @property
    def path(self) -> str:
        """SVG path data, with a gap where a value is missing. `h0` makes a point that stands alone visible."""
        runs = itertools.groupby(self.points, key=lambda point: point.value is not None)
        return "".join("M" + " ".join(f"{each.x:g},{each.y:g}" for each in run) + "h0" for known, run in runs if known)

    def each_with_band(self) -> list[tuple[Point, float, float]]:
        """Each point, with the left edge and the width of the strip in which it is the nearest."""
        edges = [0, *((left.x + right.x) / 2 for left, right in itertools.pairwise(self.points)), 100]
        bands = zip(self.points, itertools.pairwise(edges), strict=True)
        return [(point, round(left, 2), round(abs(right - left), 2)) for point, (left, right) in bands]


@dataclass(frozen=True)
class Chart:
    """Any number of curves on the same axes, a line for each."""

    steps: Axis
    values: Axis
    lines: list[Line]

    @classmethod
    def of(cls, curves: Sequence[Curve]) -> Chart:
        steps = Axis.of_steps([step for curve in curves for step, _ in curve])
        values = Axis.of_values([value for curve in curves for _, value in curve if value is not None])

        def place(step: float, value: float | None) -> Point:
            return Point(
                step, value, steps.percent(step), 0 if value is None else round(100 - values.percent(value), 2)
            )

        return cls(steps, values, [Line([place(*pair) for pair in curve]) for curve in curves])

    @property
    def every_point(self) -> Line:
        """Those of all lines, from left to right."""
        return Line(sorted((point for line in self.lines for point in line.points), key=lambda point: point.x))


def _round_interval(span: Decimal) -> Decimal:
    """The least of 1, 2 or 5 times a power of ten that cuts `span` into at most `MAX_INTERVALS`."""
    least = span / MAX_INTERVALS
    sizes = (Decimal(digit).scaleb(least.adjusted()) for digit in (1, 2, 5, 10))
    return next(size for size in sizes if size >= least)
