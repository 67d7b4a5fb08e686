"""Computes the geometry of a line chart, which `templates/parts.html` draws as SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 44, 396, 10, 130
"""The edges of the plot area, in an SVG view box of 430 by 156."""
_MIN_TICK_SPACING = 78
_SERIES_OFFSET = 3
"""The horizontal distance between series, so that equal values do not hide each other."""
_MAX_TOTAL_OFFSET = 14


class Sample(NamedTuple):
    day: date
    value: float
    tooltip: str


class Point(NamedTuple):
    x: float
    y: float
    tooltip: str


@dataclass(frozen=True)
class Chart:
    lines: dict[str, list[Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    """A tick is a coordinate and a label."""


def build_chart(
    series: Mapping[str, Sequence[Sample]],
    *,
    axis_days: Iterable[date] = (),
    unit: str = "",
    date_format: str = "%Y-%m",
) -> Chart:
    """Lay out `series` on a time axis that spans their samples and `axis_days`."""
    samples = [sample for line in series.values() for sample in line]
    days = sorted({*axis_days, *(sample.day for sample in samples)})
    y_max = _round_up_limit(max((sample.value for sample in samples), default=0))
    offset = min(_SERIES_OFFSET, _MAX_TOTAL_OFFSET / max(len(series), 1))

    def to_x(day: date, series_index: float = (len(series) - 1) / 2) -> float:
        fraction = (day - days[0]) / (days[-1] - days[0]) if len(days) > 1 else 0.5
        return round(LEFT + fraction * (RIGHT - LEFT) + offset * (series_index - (len(series) - 1) / 2), 1)

    def to_y(value: float) -> float:
        return round(BOTTOM - value / y_max * (BOTTOM - TOP), 1)

    x_ticks: list[tuple[float, str]] = []
    for day in reversed(days):
        if not x_ticks or x_ticks[-1][0] - to_x(day) >= _MIN_TICK_SPACING:
            x_ticks.append((to_x(day), day.strftime(date_format)))
    lines = {
        name: [Point(to_x(day, index), to_y(value), tooltip) for day, value, tooltip in line]
        for index, (name, line) in enumerate(series.items())
    }
    return Chart(lines, x_ticks, [(to_y(value), f"{value:g}{unit}") for value in (0, y_max / 2, y_max)])


def _round_up_limit(value: float) -> float:
    """Round `value` up to an axis limit whose half is a round number too."""
    if value <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value)
