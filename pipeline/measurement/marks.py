"""Measures each candidate on its own view: its outline, its site, and its uptake against normal bone."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from pipeline.analysis import LesionClass, Site, Subsite
from pipeline.inference.detector import Candidate, Detection
from pipeline.inference.skeleton import CELL, LABEL, SUBSITE_LABEL, dilate_region, select_sites
from pipeline.measurement.anatomy import SITE_BY_LABEL, Anatomy
from pipeline.measurement.outline import Outline, trace_outline
from pipeline.preprocessing.stored import map_boxes_to_stored
from pipeline.scan import Box

_SUBSITE_BY_LABEL = {label: subsite for subsite, label in SUBSITE_LABEL.items()}
_REFERENCE_SITES = {Site.FOREARM_OR_HAND: Site.HUMERUS, Site.LOWER_LEG_OR_FOOT: Site.FEMUR}
"""The bone that gives the normal uptake for a limb that the network does not trace."""
_MIN_REFERENCE_CELLS = 25
_MIN_NORMAL_UPTAKE = 0.05
_MIN_LARGE_AREA = 300
"""Canvas pixels from which a lesion's centre may lie off its bone, as a hemipelvis's does."""
_MIN_SUBSITE_FRACTION = 0.6
"""Of a large lesion."""
_MAX_AIR_UPTAKE = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class Mark:
    anatomy: Anatomy
    candidate: Candidate
    score: float
    """Suspicion of metastasis. It is the candidate's focal score until `classify_marks` has weighed the whole scan."""
    stored_box: Box
    outline: Outline
    """On the canvas, in multiples of the view's level."""
    site: Site
    subsite: Subsite | None
    uptake_ratio: float

    @property
    def anterior_box(self) -> Box:
        """Its box on the canvas of an anterior view."""
        return self.anatomy.mirror_to_anterior(self.candidate.box)


def measure_candidates(view: Anatomy, detection: Detection) -> list[Mark]:
    candidates = detection.candidates
    if not candidates:
        return []
    smoothed = np.asarray(cv2.GaussianBlur(view.view.counts, (0, 0), 1.2)) / np.float32(view.view.level)
    outlines = [
        trace_outline(smoothed, candidate.box, None if candidate.kind is LesionClass.BENIGN else detection.segmentation)
        for candidate in candidates
    ]
    locations = [_find_site(view, outline, candidate) for candidate, outline in zip(candidates, outlines, strict=True)]
    normal = _measure_normal_uptake(
        view, [candidate for candidate in candidates if candidate.marked], {site for site, _ in locations}
    )
    boxes = map_boxes_to_stored(view.view, [candidate.box for candidate in candidates])
    return [
        Mark(
            anatomy=view,
            candidate=candidate,
            score=candidate.score,
            stored_box=box,
            outline=outline,
            site=site,
            subsite=subsite,
            uptake_ratio=outline.mean / normal[site],
        )
        for candidate, box, outline, (site, subsite) in zip(candidates, boxes, outlines, locations, strict=True)
    ]


def _find_site(view: Anatomy, outline: Outline, candidate: Candidate) -> tuple[Site, Subsite | None]:
    cells = outline.pixels[0] // CELL, outline.pixels[1] // CELL
    is_benign, is_large = candidate.kind is LesionClass.BENIGN, outline.area >= _MIN_LARGE_AREA
    if view.catheter[cells].mean() > 0.6:
        return Site.OUTSIDE_SKELETON, Subsite.CATHETER
    for subsite, organ in ((Subsite.BLADDER, view.bladder), (Subsite.KIDNEY, view.kidneys)):
        if is_benign and organ[cells].mean() > 0.6:
            return Site.OUTSIDE_SKELETON, subsite
    counts = np.bincount(view.labels[cells], minlength=len(LABEL))
    if is_large and counts[0] < 0.6 * outline.area:
        site = SITE_BY_LABEL[1 + int(counts[1:].argmax())]
    else:
        # A suspicious spot just off the map's bones is more likely in one than not; a benign one is often urine.
        site = view.get_site(outline.centre, reach=2 if is_benign else 8)
    if site is Site.OUTSIDE_SKELETON and _is_outside_body(view, candidate.box):
        return site, Subsite.OUTSIDE_BODY
    if not counts[LABEL[site]]:
        window = view.get_window(Box.from_centre(*outline.centre, 20, 20))
        subsites = view.subsites[window][view.labels[window] == LABEL[site]]
    else:
        subsites = view.subsites[cells][view.labels[cells] == LABEL[site]]
    counts = np.bincount(subsites, minlength=1)
    is_mixed = is_large and counts.max() < _MIN_SUBSITE_FRACTION * counts.sum()
    return site, None if is_mixed else _SUBSITE_BY_LABEL.get(int(counts.argmax()))


def _is_outside_body(view: Anatomy, box: Box) -> bool:
    """Tell whether a ring of air surrounds `box`. A spot on the skin, or in a limb, has body on at least one side."""
    spot = view.select_boxes([box])
    ring = dilate_region(spot, 5, 5) & ~dilate_region(spot, 3, 3)
    return bool(ring.any() and np.quantile(view.uptake[ring], 0.9) < _MAX_AIR_UPTAKE)


def _measure_normal_uptake(view: Anatomy, marked: Sequence[Candidate], sites: set[Site]) -> dict[Site, float]:
    """Take the median of each bone's unmarked part, or of the whole skeleton's where too little of that is left."""
    unmarked = view.bones.copy()
    for candidate in marked:
        unmarked[view.get_window(candidate.box)] = 0
    normal = {}
    for site in sites:
        own = select_sites(unmarked, _REFERENCE_SITES.get(site, site)) & (unmarked > 0)
        cells = next((region for region in (own, unmarked > 0) if region.sum() >= _MIN_REFERENCE_CELLS), None)
        normal[site] = 1.0 if cells is None else max(float(np.median(view.uptake[cells])), _MIN_NORMAL_UPTAKE)
    return normal
