"""The summary image's chart of skeletal involvement over time."""

from collections.abc import Sequence

import cv2
import numpy as np

from sr_templates.rendering.style import DARK_GREY, GREY, LIGHT_GREY, WHITE, RgbImage
from sr_templates.rendering.text import TextStyle, fill_rectangle
from sr_templates.result import BurdenPoint

CHART_HEIGHT = 132
_TOP, _BASELINE, _SIDE_MARGIN = 46, 100, 40
_MIN_LABEL_DISTANCE = 76
_MIN_RANGE_PERCENT = 1.0
"""The axis starts at zero and spans at least this, so that measurement noise does not look like a trend."""


def draw_burden_chart(area: RgbImage, points: Sequence[BurdenPoint]) -> None:
    """Plot `points`, which are in order of date and end with the current scan. Another model's are hollow."""
    model_id = points[-1].model_id
    has_other_model = any(point.model_id != model_id for point in points)
    title = "Skeletal involvement" + (" (hollow points were measured by another model)" if has_other_model else "")
    TextStyle(12, GREY, 500).draw_text(area, title, 0, 10)
    fill_rectangle(area, 0, _BASELINE, area.shape[1], _BASELINE + 1, LIGHT_GREY)
    days = np.array([point.study_date.toordinal() for point in points])
    values = np.array([point.involvement_percent for point in points])
    xs = np.interp(days, (days[0], days[-1]), (_SIDE_MARGIN, area.shape[1] - _SIDE_MARGIN))
    ys = np.interp(values, (0, max(_MIN_RANGE_PERCENT, values.max())), (_BASELINE, _TOP))
    vertices = np.column_stack([xs, ys]).round().astype(np.int32)
    cv2.polylines(area, [vertices], False, GREY, 1, cv2.LINE_AA)
    last_label_x = area.shape[1] + _MIN_LABEL_DISTANCE
    for point, (x, y) in zip(points[::-1], vertices[::-1].tolist(), strict=True):
        cv2.circle(area, (x, y), 4, DARK_GREY, cv2.FILLED, cv2.LINE_AA)
        if point.model_id != model_id:
            cv2.circle(area, (x, y), 2, WHITE, cv2.FILLED, cv2.LINE_AA)
        if last_label_x - x >= _MIN_LABEL_DISTANCE:
            TextStyle(13, DARK_GREY, 500).draw_text(area, f"{point.involvement_percent:.2f}%", x, y - 15, "centre")
            TextStyle(12, GREY).draw_text(area, point.study_date.isoformat(), x, _BASELINE + 14, "centre")
            last_label_x = x
