"""Affine transforms between a view's stored pixels and the canvas on which the networks run."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.scan import Box, Image, View

CANVAS_MM = 2.26
"""The side of a canvas pixel."""

Matrix = NDArray[np.float64]


def make_translation(x: float, y: float) -> Matrix:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], dtype=np.float64)


def make_scaling(x: float, y: float) -> Matrix:
    return np.diag([x, y, 1.0])


def make_rotation(radians: float) -> Matrix:
    cos, sin = np.cos(radians), np.sin(radians)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


@dataclass(frozen=True, eq=False)
class AffineTransform:
    """Maps stored coordinates to canvas coordinates. Both are x, y, from the outer corner of the first pixel."""

    matrix: Matrix
    shape: tuple[int, int]
    """The canvas's rows and columns."""

    @classmethod
    def from_view(cls, view: View) -> "AffineTransform":
        """Make the transform that scales the whole view to `CANVAS_MM` and undoes any mirroring."""
        rows, columns = view.counts.shape
        scale_y, scale_x = (spacing / CANVAS_MM for spacing in view.spacing_mm)
        matrix = make_translation(-view.first_column, 0)
        if view.mirrored:
            matrix = make_translation(columns, 0) @ make_scaling(-1, 1) @ matrix
        shape = max(1, round(rows * scale_y)), max(1, round(columns * scale_x))
        return cls(make_scaling(scale_x, scale_y) @ matrix, shape)

    @cached_property
    def _inverse(self) -> Matrix:
        return np.asarray(np.linalg.inv(self.matrix), np.float64)

    def compose(self, matrix: Matrix, shape: tuple[int, int]) -> "AffineTransform":
        """Return this transform followed by `matrix`, onto a canvas of `shape`."""
        return AffineTransform(matrix @ self.matrix, shape)

    def warp(self, pixels: NDArray[np.generic], *, first_column: int = 0, is_label_map: bool = False) -> Image:
        """Warp `pixels` onto the canvas, padding with zeros. A label map takes the nearest pixel."""
        # OpenCV counts from the first pixel's centre.
        matrix = make_translation(-0.5, -0.5) @ self.matrix @ make_translation(first_column + 0.5, 0.5)
        flags = cv2.INTER_NEAREST if is_label_map else cv2.INTER_LINEAR
        return np.asarray(cv2.warpAffine(np.asarray(pixels, np.float32), matrix[:2], self.shape[::-1], flags=flags))

    def resample(self, view: View) -> Image:
        """Warp the view's counts onto the canvas, preserving their sum."""
        scale_x, scale_y = np.hypot(*self.matrix[:2, :2])
        pixel_area = np.float32(scale_x * scale_y)
        if min(scale_x, scale_y) >= 0.75:
            return self.warp(view.counts, first_column=view.first_column) / pixel_area
        # Interpolation alone would skip some of the finer pixels and lose their counts.
        rows, columns = view.counts.shape
        size = max(1, round(columns * scale_x)), max(1, round(rows * scale_y))
        binned = np.asarray(cv2.resize(view.counts, size, interpolation=cv2.INTER_AREA))
        to_stored = make_translation(view.first_column, 0) @ make_scaling(columns / size[0], rows / size[1])
        return AffineTransform(self.matrix @ to_stored, self.shape).warp(binned) / pixel_area

    def map_points(self, points: ArrayLike) -> Matrix:
        """Map stored points to the canvas."""
        return _transform_points(self.matrix, points)

    def unmap_points(self, points: ArrayLike) -> Matrix:
        """Map canvas points to stored pixels."""
        return _transform_points(self._inverse, points)

    def map_box(self, box: Box) -> Box:
        """Map a stored box to the canvas."""
        return _transform_box(self.matrix, box)

    def unmap_box(self, box: Box) -> Box:
        """Map a canvas box to stored pixels."""
        return _transform_box(self._inverse, box)


def _transform_points(matrix: Matrix, points: ArrayLike) -> Matrix:
    return np.asarray(points, dtype=np.float64) @ matrix[:2, :2].T + matrix[:2, 2]


def _transform_box(matrix: Matrix, box: Box) -> Box:
    """Move the centre and scale the size. Enclosing the rotated corners would enlarge a round spot's box."""
    x, y = _transform_points(matrix, box.centre).tolist()
    scale_x, scale_y = np.hypot(*matrix[:2, :2]).tolist()
    half_width, half_height = box.width * scale_x / 2, box.height * scale_y / 2
    return Box(x - half_width, y - half_height, x + half_width, y + half_height)
