"""What a view could not show: bone beyond the scanned field, and bone under the bladder or an injection site.

Uptake is in multiples of the view's level, and areas are in the skeleton network's cells of 20 mm².
"""

from dataclasses import dataclass
from enum import StrEnum

import cv2
import numpy as np

from pipeline.analysis import Site, Subsite
from pipeline.inference.skeleton import CELL, Region, dilate_region, select_sites, select_subsites
from pipeline.measurement.anatomy import Anatomy, Point
from pipeline.measurement.anatomy.limbs import find_row_range
from pipeline.preprocessing.transform import CANVAS_MM
from pipeline.scan import Box

_MIN_BODY_UPTAKE = 0.35
_EDGE_MM = 7
_MAX_EDGE_LENGTH_MM = {"crown": 60, "legs": 20}
"""How much of the body may touch the top or the bottom of the field."""
_MIN_HUMERUS_ROWS = 20
_MAX_TRUNK_EDGE_CELLS = 15
_OBSCURING_UPTAKE = 4.0
_MIN_OBSCURING_CELLS = 8


class Truncation(StrEnum):
    TOP = "top"
    BOTTOM = "bottom"
    SIDE = "side"


@dataclass(frozen=True, eq=False, kw_only=True)
class Coverage:
    anatomy: Anatomy
    field: Box
    """The stored pixels that were scanned, without any padding."""
    under_bladder: Region
    under_injection: Region
    """Where activity outside bone is so intense that it would hide a lesion."""

    @classmethod
    def from_view(cls, view: Anatomy) -> "Coverage":
        stored = view.view.view
        x, y, width, height = cv2.boundingRect((stored.counts > 0).view(np.uint8))
        is_intense = view.uptake > _OBSCURING_UPTAKE
        arms = select_sites(view.labels, Site.FOREARM_OR_HAND) | select_subsites(view.subsites, Subsite.ELBOW)
        bladder, injection = (
            dilate_region(region, 2, 2) & (region.sum() >= _MIN_OBSCURING_CELLS)
            for region in (is_intense & view.bladder, is_intense & arms)
        )
        field = Box(stored.first_column + x, y, stored.first_column + x + width, y + height)
        return cls(anatomy=view, field=field, under_bladder=bladder, under_injection=injection)

    def find_truncations(self) -> set[Truncation]:
        """Find the edges beyond which lies bone where metastases are usual. The feet and the lower arms are not."""
        view = self.anatomy
        top_mm, bottom_mm = self._measure_body_on_ends()
        shows_ankles = select_subsites(view.subsites, Subsite.ANKLE).any()
        is_truncated = {
            Truncation.TOP: top_mm > _MAX_EDGE_LENGTH_MM["crown"] or not view.areas[Site.SKULL],
            Truncation.BOTTOM: not shows_ankles and bottom_mm > _MAX_EDGE_LENGTH_MM["legs"],
            Truncation.SIDE: self._is_side_truncated(),
        }
        return {edge for edge, value in is_truncated.items() if value}

    def is_visible(self, point: Point) -> bool:
        """Tell whether a lesion at this canvas point would have been seen."""
        x, y = point
        xs, ys = self.anatomy.view.transform.unmap_points([(x - 4, y - 4), (x + 4, y + 4)]).T
        field, cell = self.field, self.anatomy.get_cell(point)
        is_inside = field.x0 <= min(xs) and max(xs) <= field.x1 and field.y0 <= min(ys) and max(ys) <= field.y1
        return bool(is_inside and not (self.under_bladder[cell] or self.under_injection[cell]))

    def _measure_body_on_ends(self) -> list[float]:
        """Measure the millimetres of the field's top and bottom edges along which there is body."""
        view = self.anatomy.view
        left, top, right, bottom = map(int, self.field)
        counts = view.view.counts[top:bottom, left - view.view.first_column : right - view.view.first_column]
        row_mm, column_mm = view.view.spacing_mm
        threshold = _MIN_BODY_UPTAKE * view.level * row_mm * column_mm / CANVAS_MM**2
        row_count = max(1, round(_EDGE_MM / row_mm))
        strips = counts[:row_count], counts[-row_count:]
        return [column_mm * int((cv2.blur(strip.mean(0), (1, 5)) > threshold).sum()) for strip in strips]

    def _is_side_truncated(self) -> bool:
        """Tell whether the trunk or a femur runs into the side of the field, or a shoulder lies beyond it."""
        view = self.anatomy
        rows, columns = np.nonzero(view.bones)
        xs = view.view.transform.unmap_points((np.c_[columns, rows] + 0.5) * CELL)[:, 0]
        margin = _EDGE_MM / view.view.view.spacing_mm[1]
        on_edge = np.zeros(view.bones.shape, bool)
        on_edge[rows, columns] = (xs < self.field.x0 + margin) | (xs > self.field.x1 - margin)
        trunk = select_sites(view.bones, Site.RIB, Site.CLAVICLE, Site.SCAPULA, Site.PELVIS, Site.FEMUR)
        if (trunk & on_edge).sum() > _MAX_TRUNK_EDGE_CELLS:
            return True
        halves = zip(
            *(np.hsplit(region, 2) for region in (select_sites(view.bones, Site.HUMERUS), on_edge)), strict=True
        )
        return any(edge.any() and len(find_row_range(bone & ~edge)) < _MIN_HUMERUS_ROWS for bone, edge in halves)
