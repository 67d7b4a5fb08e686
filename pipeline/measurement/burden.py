"""Measures how much disease the suspicious lesions amount to."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import Burden, LesionClass, Site
from pipeline.inference.skeleton import CELL, LABEL
from pipeline.measurement.anatomy import Anatomy
from pipeline.measurement.anatomy.midline import SPINE
from pipeline.measurement.lesions import LocalizedLesion


class Bone(NamedTuple):
    sites: tuple[Site, ...]
    percent: float
    """Its percentage of the skeleton's weight, both sides together (Spiers, 1968)."""
    median_pixels: int
    """Its median area in the masks, on the view that shows more of it; an estimate for the last two."""


SKELETON = (
    Bone((Site.SKULL,), 16.6 + 1.8, 5400),
    Bone(SPINE, 8.3, 7400),
    Bone((Site.RIB,), 4.4, 9800),
    Bone((Site.STERNUM,), 0.3, 1500),
    Bone((Site.CLAVICLE,), 2 * 0.5, 1100),
    Bone((Site.SCAPULA,), 2 * 1.5, 3300),
    Bone((Site.HUMERUS,), 2 * 3.3, 3400),
    Bone((Site.PELVIS,), 7.5, 6000),
    Bone((Site.FEMUR,), 2 * 8.9, 5900),
    Bone((Site.FOREARM_OR_HAND,), 2 * (1.5 + 1.2 + 1.5), 6000),
    Bone((Site.LOWER_LEG_OR_FOOT,), 2 * (5.1 + 1.3 + 5.8), 8000),
)
_MIN_SHOWN_FRACTION = 0.6
"""A bone under this fraction of its median area is cut off, covered or not traced, and the median is used."""
_MAX_FOCAL_AREA = 300
"""Canvas pixels. All of a smaller lesion is in its site; a larger one is divided among the bones under it."""


def measure_burden(lesions: Sequence[LocalizedLesion], views: Sequence[Anatomy], *, superscan: bool) -> Burden:
    suspicious = [localized for localized in lesions if localized.lesion.kind is LesionClass.METASTASIS]
    counts = Counter(localized.lesion.site for localized in suspicious)
    beyond_spine_and_pelvis = counts.keys() - {*SPINE, Site.PELVIS, Site.OUTSIDE_SKELETON}
    return Burden(
        lesions_by_site={site: counts[site] for site in Site if site in counts},
        involvement_percent=round(_compute_involvement(suspicious, views), 2) if suspicious else 0.0,
        extent_grade=4 if superscan else sum(len(suspicious) >= minimum for minimum in (1, 6, 21)),
        high_volume=superscan or (len(suspicious) >= 4 and bool(beyond_spine_and_pelvis)),
    )


def _compute_involvement(lesions: Sequence[LocalizedLesion], views: Sequence[Anatomy]) -> float:
    """Sum over the bones: diseased area / the bone's area * its fraction of the skeleton, in per cent."""
    labels = np.array([_label_diseased_pixels(lesions, view) for view in views])
    uptakes = [view.mirror_image_to_anterior(view.uptake).repeat(CELL, 0).repeat(CELL, 1) for view in views]
    # A pixel that both views mark counts once, for the bone of the view that sees it brighter.
    brighter = np.where(labels > 0, uptakes, -1).argmax(0)
    pixel_counts = np.bincount(np.take_along_axis(labels, brighter[None], 0).ravel(), minlength=len(LABEL))
    return sum(
        bone.percent * min(sum(int(pixel_counts[LABEL[site]]) for site in bone.sites) / _get_bone_area(bone, views), 1)
        for bone in SKELETON
    )


def _label_diseased_pixels(lesions: Sequence[LocalizedLesion], view: Anatomy) -> NDArray[np.uint8]:
    """Return the bone of each canvas pixel that a suspicious mark of `view` covers, as an anterior would show it."""
    labels = np.zeros(view.view.counts.shape, np.uint8)
    for localized in lesions:
        for mark in localized.marks:
            if mark.anatomy is view and mark.candidate.kind is LesionClass.METASTASIS:
                rows, columns = mark.outline.pixels
                bones = view.labels[rows // CELL, columns // CELL]
                if mark.outline.area <= _MAX_FOCAL_AREA or mark.candidate.site:
                    # The camera's blur carries a lesion beyond its bone. One that is mostly off the map counts whole.
                    bones = np.where((bones > 0) | ((bones > 0).mean() < 0.5), LABEL[localized.lesion.site], 0)
                labels[rows, columns] = bones
    return view.mirror_image_to_anterior(labels)


def _get_bone_area(bone: Bone, views: Sequence[Anatomy]) -> int:
    shown = max(sum(view.areas[site] for site in bone.sites) for view in views)
    return shown if shown >= _MIN_SHOWN_FRACTION * bone.median_pixels else bone.median_pixels
