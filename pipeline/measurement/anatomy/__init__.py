"""Tells which bone, which part of it and which side of the patient lie at a point of a view."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import Side, Site
from pipeline.inference.model import Model
from pipeline.inference.skeleton import CELL, LABEL, Region, SiteMap, downsample_counts, segment_skeleton
from pipeline.measurement.anatomy.limbs import LimbMaps, label_limbs
from pipeline.measurement.anatomy.midline import SPINE, find_midline
from pipeline.measurement.anatomy.subsites import label_subsites
from pipeline.measurement.anatomy.urine import find_bladder, find_catheter, find_kidneys
from pipeline.preprocessing.canvas import PreparedView
from pipeline.scan import Box, Image, ViewPosition

Point = tuple[float, float]
Pixel = TypeVar("Pixel", bound=np.generic)

SITE_BY_LABEL = {label: site for site, label in LABEL.items()}
_UNPAIRED_SITES = (*SPINE, Site.STERNUM)
_MIDLINE_HALF_WIDTH = {Site.SKULL: 6, Site.PELVIS: 3, Site.OUTSIDE_SKELETON: 10}
"""Canvas pixels within which no side is named; 2 for other sites."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Anatomy:
    """One view with its anatomical maps. Points are on its canvas; the arrays are in the skeleton network's cells."""

    view: PreparedView
    uptake: Image
    """Smoothed counts, in multiples of the view's level."""
    frontal_ratio: Image
    """The anterior view's uptake over the posterior's; 1 if the scan has only one."""
    bones: SiteMap
    """The skeleton network's labels."""
    limbs: LimbMaps
    catheter: Region
    """What either view shows of one."""

    @property
    def aspect(self) -> ViewPosition:
        return self.view.view.aspect

    @property
    def labels(self) -> SiteMap:
        """The bones, and the limbs beyond them."""
        return self.limbs.sites

    @cached_property
    def midline(self) -> NDArray[np.float64]:
        return find_midline(self.labels)

    @cached_property
    def subsites(self) -> SiteMap:
        return label_subsites(self.limbs, self.midline, self.aspect)

    @cached_property
    def bladder(self) -> Region:
        return find_bladder(self.bones, self.subsites, self.uptake, self.frontal_ratio)

    @cached_property
    def kidneys(self) -> Region:
        return find_kidneys(self.bones, self.subsites, self.uptake)

    @cached_property
    def areas(self) -> dict[Site, int]:
        """The area of each bone that the network labels, in canvas pixels."""
        cell_counts = np.bincount(self.bones[self.bones > 0], minlength=len(LABEL))
        return {site: int(cell_counts[label]) * CELL**2 for site, label in LABEL.items()}

    def mirror_to_anterior(self, box: Box) -> Box:
        """Return the box as an anterior view would show it. The mapping is its own inverse."""
        width = self.view.counts.shape[1]
        return box if self.aspect is ViewPosition.ANTERIOR else Box(width - box.x1, box.y0, width - box.x0, box.y1)

    def mirror_image_to_anterior(self, image: NDArray[Pixel]) -> NDArray[Pixel]:
        """Return an array of this view as an anterior view would show it."""
        return image if self.aspect is ViewPosition.ANTERIOR else image[:, ::-1]

    def select_boxes(self, boxes: Iterable[Box]) -> Region:
        """Return the cells that any of `boxes` touches."""
        cells = np.zeros(self.bones.shape, bool)
        for box in boxes:
            cells[self.get_window(box)] = True
        return cells

    def get_cell(self, point: Point) -> tuple[int, int]:
        """Return the row and column of the cell nearest to `point`."""
        rows, columns = self.labels.shape
        return min(max(int(point[1] / CELL), 0), rows - 1), min(max(int(point[0] / CELL), 0), columns - 1)

    def get_window(self, box: Box) -> tuple[slice, slice]:
        """Return the index of the cells that `box` touches."""
        (top, left), (bottom, right) = self.get_cell(box[:2]), self.get_cell(box[2:])
        return slice(top, bottom + 1), slice(left, right + 1)

    def get_site(self, point: Point, *, reach: int) -> Site:
        """Return the nearest bone within `reach` canvas pixels."""
        row, column = self.get_cell(point)
        if label := self.labels.item(row, column):
            return SITE_BY_LABEL[label]
        top, left = max(row - reach // CELL, 0), max(column - reach // CELL, 0)
        window = self.labels[top : row + reach // CELL + 1, left : column + reach // CELL + 1]
        rows, columns = np.nonzero(window)
        if not rows.size:
            return Site.OUTSIDE_SKELETON
        distances = np.hypot(left + columns + 0.5 - point[0] / CELL, top + rows + 0.5 - point[1] / CELL)
        return SITE_BY_LABEL[int(window[rows, columns][distances.argmin()])]

    def get_side(self, point: Point, site: Site) -> Side | None:
        offset = point[0] - CELL * self.midline.item(self.get_cell(point)[0])
        if site in _UNPAIRED_SITES or abs(offset) < _MIDLINE_HALF_WIDTH.get(site, 2):
            return None
        return Side.LEFT if (offset > 0) == (self.aspect is ViewPosition.ANTERIOR) else Side.RIGHT


def map_anatomy(views: Sequence[PreparedView], model: Model) -> tuple[Anatomy, ...]:
    return make_anatomy(views, segment_skeleton(views, model))


def make_anatomy(views: Sequence[PreparedView], bone_maps: Sequence[SiteMap]) -> tuple[Anatomy, ...]:
    uptakes = [np.asarray(cv2.GaussianBlur(downsample_counts(view), (0, 0), 1), np.float32) for view in views]
    ratio = (uptakes[0] + 0.01) / (uptakes[1][:, ::-1] + 0.01) if len(views) == 2 else np.ones_like(uptakes[0])
    limbs = list(map(label_limbs, bone_maps, uptakes))
    catheters = list(map(find_catheter, bone_maps, limbs, uptakes))
    if len(views) == 2:
        catheters = [own | other[:, ::-1] for own, other in zip(catheters, catheters[::-1], strict=True)]
    return tuple(
        Anatomy(
            view=view,
            uptake=uptakes[index],
            frontal_ratio=ratio[:, ::-1] if index else ratio,
            bones=bone_maps[index],
            limbs=limbs[index],
            catheter=catheters[index],
        )
        for index, view in enumerate(views)
    )
