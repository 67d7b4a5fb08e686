"""Outlines a hot spot within its box: by the detector's segmentation, or else by its counts."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.inference.skeleton import Region
from pipeline.preprocessing.transform import AffineTransform, Matrix, make_scaling, make_translation
from pipeline.scan import Box, Image

_GRID = 24
"""Every box is sampled this finely, so that a small spot gets a round outline and a large one costs no more."""
_MARGIN = 4
_IS_OUTSIDE = np.pad(np.zeros((_GRID, _GRID), bool), _MARGIN, constant_values=True)
_CONTOUR_HEIGHT = 0.4
"""Where a traced outline runs, between the surroundings and the peak."""
_MIN_SEGMENT_PIXELS = 20
_MAX_FOCAL_PIXELS = 450
_MIN_SEGMENT_SPAN = 0.25
"""A segment whose bounds fill less of the box is only a part of what was boxed."""

Pixels = tuple[NDArray[np.intp], NDArray[np.intp]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Outline:
    """In the pixels and the units of the image that it was traced on."""

    points: Matrix
    pixels: Pixels
    """The rows and columns inside it; at least one."""
    centre: tuple[float, float]
    mean: float
    surroundings: float

    @property
    def area(self) -> int:
        return len(self.pixels[0])


def trace_outline(smoothed: Image, box: Box, segmentation: Region | None = None) -> Outline:
    to_grid = make_scaling(_GRID / box.width, _GRID / box.height) @ make_translation(-box.x0, -box.y0)
    patch = AffineTransform(make_translation(_MARGIN, _MARGIN) @ to_grid, _IS_OUTSIDE.shape).warp(smoothed)
    surroundings = float(np.median(patch[_IS_OUTSIDE]))
    row_count, column_count = smoothed.shape
    left, top = min(max(round(box.x0), 0), column_count - 1), min(max(round(box.y0), 0), row_count - 1)
    window = np.s_[top : max(round(box.y1), top + 1), left : max(round(box.x1), left + 1)]
    segment = None if segmentation is None else _find_segment(segmentation[window])
    if segment is not None and segment.sum() <= _MAX_FOCAL_PIXELS:
        # An intense spot's fringe is blur, and would make it seem larger than a faint one of the same size.
        height = surroundings + _CONTOUR_HEIGHT * (smoothed[window][segment].max() - surroundings)
        segment = _find_segment(segment & (smoothed[window] >= height))
    if segment is None:
        points = _trace_contour(patch[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN], surroundings)
        points = box[:2] + (points + 0.5) * (box.width, box.height) / _GRID
        segment = _fill_polygon(points - (left, top), smoothed[window].shape)
    else:
        points = _find_polygon(segment, tolerance=0.7) + np.array([left + 0.5, top + 0.5])
    rows, columns = np.nonzero(segment)
    pixels = rows + top, columns + left
    centre = float(pixels[1].mean()) + 0.5, float(pixels[0].mean()) + 0.5
    mean = float(smoothed[pixels].mean())
    return Outline(points=points, pixels=pixels, centre=centre, mean=mean, surroundings=surroundings)


def _find_segment(window: Region) -> Region | None:
    """Return the largest segment in a box, if it is what the box marks."""
    if window.sum() < _MIN_SEGMENT_PIXELS:
        return None
    _, labels, stats, _ = cv2.connectedComponentsWithStats(window.astype(np.uint8))
    label = 1 + int(stats[1:, cv2.CC_STAT_AREA].argmax())
    _, _, width, height, area = stats[label].tolist()
    is_usable = (
        area >= _MIN_SEGMENT_PIXELS and min(width, height) > 2 and width * height >= _MIN_SEGMENT_SPAN * window.size
    )
    return labels == label if is_usable else None


def _trace_contour(patch: Image, surroundings: float) -> Matrix:
    return _find_polygon(patch > surroundings + _CONTOUR_HEIGHT * (float(patch.max()) - surroundings), tolerance=0.6)


def _find_polygon(mask: Region, *, tolerance: float) -> Matrix:
    """Return the largest contour. A reader may box what is no hotter than its surroundings, which has only its box."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygons = [cv2.approxPolyDP(contour, tolerance, closed=True) for contour in contours]
    bottom, right = (size - 1 for size in mask.shape)
    corners = np.array([[0, 0], [right, 0], [right, bottom], [0, bottom]], np.int32)
    polygon = max(
        (contour for contour in polygons if cv2.contourArea(contour) > 4), key=cv2.contourArea, default=corners
    )
    return np.asarray(polygon.reshape(-1, 2), np.float64)


def _fill_polygon(points: Matrix, shape: tuple[int, ...]) -> Region:
    """Return the pixels of which at least half lies inside `points`, or else the most covered ones."""
    scale = 4
    fine = np.zeros((shape[0] * scale, shape[1] * scale), np.uint8)
    cv2.fillPoly(fine, [np.floor(points * scale).astype(np.int32)], (255,))
    coverage = cv2.resize(fine, shape[::-1], interpolation=cv2.INTER_AREA)
    return np.asarray(coverage >= min(150, coverage.max()))
