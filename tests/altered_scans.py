"""Known alterations of a scan: count splitting, patient movement, an inserted lesion, a simulated superscan."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import ArrayLike

from pipeline.inference.model import Model
from pipeline.inference.skeleton import CELL, SiteMap
from pipeline.measurement.anatomy import Anatomy, map_anatomy
from pipeline.preprocessing.canvas import prepare_views
from pipeline.preprocessing.transform import AffineTransform, make_rotation, make_scaling, make_translation
from pipeline.scan import Scan, ViewPosition
from pipeline.synthetic.insertion import HotSpot


def replace_counts(scan: Scan, images: Sequence[ArrayLike]) -> Scan:
    views = (
        replace(view, counts=np.asarray(image, np.float32)) for view, image in zip(scan.views, images, strict=True)
    )
    return replace(scan, views=tuple(views))


def split_counts(scan: Scan, rng: np.random.Generator) -> tuple[Scan, Scan]:
    """Split the counts binomially into two scans, each with half the acquisition time."""
    first = [rng.binomial(view.counts.astype(int), 0.5) for view in scan.views]
    second = [view.counts - taken for view, taken in zip(scan.views, first, strict=True)]
    return replace_counts(scan, first), replace_counts(scan, second)


def move_patient(scan: Scan, *, shift_x: float, shift_y: float, degrees: float) -> Scan:
    """Translate and rotate the patient, in a frame padded by 64 pixels on each side."""
    images = []
    for view in scan.views:
        rows, columns = view.counts.shape
        sign = 1 if view.aspect is ViewPosition.ANTERIOR else -1
        to_centre = make_translation(columns / 2 + 64 + sign * shift_x, rows / 2 + 64 + shift_y)
        matrix = to_centre @ make_rotation(sign * np.radians(degrees)) @ make_translation(-columns / 2, -rows / 2)
        images.append(AffineTransform(matrix, (rows + 128, columns + 128)).warp(view.counts))
    return replace_counts(scan, images)


def insert_hot_spot(scan: Scan, aspect: ViewPosition, centre: tuple[float, float], rng: np.random.Generator) -> Scan:
    """Insert a spot of 13 mm FWHM that peaks at 4 times the local bone, and at 40% of that in the opposite view."""
    views = {prepared.view.aspect: prepared for prepared in prepare_views(scan)}
    near = views[aspect]
    column, row = map(int, centre)
    bone = near.view.counts[max(row - 3, 0) : row + 4, max(column - 3, 0) : column + 4].mean()
    peak = 3 * max(float(bone), near.level)
    x, y = near.transform.map_points(centre)
    images = []
    for view in views.values():
        opposite_centre = tuple(view.transform.unmap_points((near.counts.shape[1] - x, y)))
        spot = HotSpot(centre=centre, peak=peak) if view is near else HotSpot(centre=opposite_centre, peak=0.4 * peak)
        images.append(spot.add_to(view.view.counts, rng))
    return replace_counts(scan, images)


def simulate_superscan(scan: Scan, model: Model, contrast: float, rng: np.random.Generator) -> Scan:
    """Multiply the uptake of the segmented bones by `contrast`, relative to soft tissue and kidneys."""
    images = []
    for anatomy in map_anatomy(prepare_views(scan), model):
        counts = anatomy.view.view.counts
        bone = cv2.GaussianBlur((map_bones_to_stored_pixels(anatomy) > 0).astype(np.float32), (0, 0), 1.5)
        expected = cv2.GaussianBlur(counts, (0, 0), 0.8) * (1 + (contrast - 1) * bone)
        images.append(rng.poisson(expected * (counts.sum() / expected.sum())))
    return replace_counts(scan, images)


def map_bones_to_stored_pixels(anatomy: Anatomy) -> SiteMap:
    view = anatomy.view
    to_stored = AffineTransform(
        np.linalg.inv(view.transform.matrix) @ make_scaling(CELL, CELL), view.view.counts.shape[:2]
    )
    return to_stored.warp(anatomy.bones, is_label_map=True).astype(np.uint8)
