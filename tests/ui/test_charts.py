"""Where a chart puts its points and ticks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_agentrft.ui.charts import MAX_INTERVALS, Axis, Chart


def test_curves_share_their_axes():
    chart = Chart.of([[(0, 0.0), (10, 0.5)], [(0, 0.25), (20, 1.0)]])
    assert [line.path for line in chart.lines] == ["M0,100 50,50h0", "M0,75 100,0h0"]
    assert chart.steps.ticks == [(0, "0"), (25, "5"), (50, "10"), (75, "15"), (100, "20")]


def test_a_value_that_is_not_finite_leaves_a_gap():
    (line,) = Chart.of([[(0, 0.0), (1, 1.0), (2, None), (3, 0.5), (4, None)]]).lines
    assert line.path == "M0,100 25,0h0M75,50h0"


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0.35, 0.58], "0.35 0.4 0.45 0.5 0.55 0.6"),
        ([6400, 6400], "0 2,000 4,000 6,000 8,000"),
        ([-2], "-2 -1.5 -1 -0.5 0"),
        ([0.99991, 0.99993], "0.99991 0.999915 0.99992 0.999925 0.99993"),
        ([0, 2e-6], "0 5e-7 1e-6 1.5e-6 2e-6"),
    ],
)
def test_ticks_are_round(values, labels):
    assert [label for _, label in Axis.of_values(values).ticks] == labels.split()


finite = st.floats(allow_nan=False, allow_infinity=False)


@given(st.lists(st.tuples(finite, finite | st.none()), min_size=1, max_size=5))
def test_any_curve_stays_inside_its_frame(curve):
    chart = Chart.of([curve])
    (line,) = chart.lines
    assert [(point.step, point.value) for point in line.points] == curve
    assert all(0 <= point.x <= 100 and 0 <= point.y <= 100 for point in line.points)
    labels = [label for _, label in chart.values.ticks]
    assert 2 <= len(set(labels)) == len(labels) <= MAX_INTERVALS + 2
