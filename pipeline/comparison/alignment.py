"""Registers one scan of a patient to another: by the bones' centres, then by optical flow for the change of pose."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import RefusalError, Status
from pipeline.inference.skeleton import BONES, CELL, select_sites
from pipeline.measurement.anatomy import Anatomy
from pipeline.preprocessing.transform import AffineTransform, make_translation
from pipeline.scan import Box, Image

_MAX_UPTAKE = 2.5
"""Uptake is clipped here, so that a lesion in only one of the scans does not distort the flow."""
_MIN_SHARED_BONES = 3


@dataclass(frozen=True, eq=False)
class Alignment:
    """Maps the canvas of one scan's anterior view to that of another's."""

    offset: tuple[float, float]
    """The x and y, in canvas pixels, from the source's body to the target's."""
    flow: Image
    """For each cell of the source, the remaining displacement in canvas pixels."""

    @classmethod
    def from_scans(cls, source: Sequence[Anatomy], target: Sequence[Anatomy]) -> "Alignment":
        shared = {view.aspect for view in source} & {view.aspect for view in target}
        source, target = ([view for view in views if view.aspect in shared] or views for views in (source, target))
        fixed, moving = _make_registration_image(source), _make_registration_image(target)
        x, y = (moving.shape[1] - fixed.shape[1]) / 2, _estimate_row_offset(source[-1], target[-1])
        translated = AffineTransform(make_translation(-x, -y), (len(fixed), fixed.shape[1])).warp(moving)
        solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        solver.setFinestScale(1)
        flow = solver.calc(fixed, translated.astype(np.uint8), np.zeros((*fixed.shape, 2), np.float32))
        return cls((CELL * x, CELL * y), CELL * np.asarray(flow, np.float32))

    def translate_box(self, box: Box) -> Box:
        """Return where the box would be had the pose not changed."""
        return _move_box(box, *self.offset)

    def warp_box(self, box: Box) -> Box:
        column, row = np.clip(np.array(box.centre) // CELL, 0, np.array(self.flow.shape[1::-1]) - 1).astype(int)
        return _move_box(self.translate_box(box), *self.flow[row, column].tolist())


def _move_box(box: Box, x: float, y: float) -> Box:
    return Box(box.x0 + x, box.y0 + y, box.x1 + x, box.y1 + y)


def _make_registration_image(views: Sequence[Anatomy]) -> NDArray[np.uint8]:
    uptakes = [view.mirror_image_to_anterior(view.uptake) for view in views]
    return np.asarray(255 * np.sqrt(np.minimum(np.mean(uptakes, 0) / _MAX_UPTAKE, 1)), np.uint8)


def _estimate_row_offset(source: Anatomy, target: Anatomy) -> float:
    """Estimate how many cells lower the target's bones lie. The median ignores those that one scan truncates."""
    offsets = []
    for site in BONES:
        before, after = (np.nonzero(select_sites(view.bones, site))[0] for view in (source, target))
        if before.size and after.size:
            offsets.append(after.mean() - before.mean())
    if len(offsets) < _MIN_SHARED_BONES:
        raise RefusalError(Status.NOT_ASSESSABLE, "the two scans show too few of the same bones")
    return float(np.median(offsets))
