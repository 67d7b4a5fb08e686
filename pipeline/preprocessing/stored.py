"""Boxes and outlines as they are reported: in stored pixels, inside their view, to a tenth of a pixel."""

from collections.abc import Sequence

import numpy as np

from pipeline.preprocessing.canvas import PreparedView
from pipeline.preprocessing.transform import Matrix
from pipeline.scan import Box


def map_boxes_to_stored(view: PreparedView, boxes: Sequence[Box]) -> list[Box]:
    """Map canvas boxes to the frame, in one operation. A box that lies beyond the frame keeps a pixel at its edge."""
    starts, stops = np.array(boxes).reshape(-1, 2, 2).transpose(1, 0, 2)
    centres = view.transform.unmap_points((starts + stops) / 2)
    pixel = view.transform.unmap_box(Box(0, 0, 1, 1))
    halves = (stops - starts) / 2 * (pixel.width, pixel.height)
    rows, columns = view.view.counts.shape
    left = view.view.first_column
    right = left + columns
    lowest, highest = (left, 0, left + 1, 1), (right - 1, rows - 1, right, rows)
    corners = np.clip(np.hstack([centres - halves, centres + halves]), lowest, highest)
    return [Box(*row) for row in corners.round(1).tolist()]


def map_outline_to_stored(view: PreparedView, points: Matrix, *, within: Box) -> tuple[tuple[float, float], ...]:
    """Map an outline to the frame and clip it to the stored box `within`, whose corners replace a degenerate one."""
    x0, y0, x1, y1 = within
    inside = np.clip(view.transform.unmap_points(points), (x0, y0), (x1, y1)).round(1)
    if np.ptp(inside, axis=0).min() == 0:
        return (x0, y0), (x1, y0), (x1, y1), (x0, y1)
    return tuple(dict.fromkeys((x, y) for x, y in inside.tolist()))
