"""The rule that needs no detector: uptake in bone far above normal for that bone is at least equivocal.

It guards every model, a site's own and older ones too. Arrays are in the skeleton network's cells.
"""

from dataclasses import replace

import cv2
import numpy as np

from pipeline.analysis import LesionClass, Site, Subsite
from pipeline.inference.detector import Candidate, Detection, enclose_region
from pipeline.inference.skeleton import BONES, CELL, LABEL, Region, dilate_region, select_subsites
from pipeline.measurement.anatomy import Anatomy
from pipeline.scan import Box, Image, ViewPosition

_NORMAL_UPTAKE = {
    Site.SKULL: (2.7, 1.9),
    Site.CERVICAL_SPINE: (2.8, 2.05),
    Site.THORACIC_SPINE: (2.5, 2.9),
    Site.RIB: (1.2, 1.3),
    Site.STERNUM: (3.05, 3.05),
    Site.CLAVICLE: (1.6, 1.15),
    Site.SCAPULA: (1.8, 1.5),
    Site.HUMERUS: (1.35, 0.85),
    Site.LUMBAR_SPINE: (1.75, 2.8),
    Site.SACRUM: (1.7, 2.75),
    Site.PELVIS: (2.15, 2.15),
    Site.FEMUR: (1.15, 1.05),
}
"""Each bone's 90th percentile in multiples of the view's level, anterior and posterior.

They are medians over 266 patients of two hospitals. The skull's are raised, since a hot vault is a normal variant.
"""
_NORMAL_SHAFT_UPTAKE, _NORMAL_JOINT_UPTAKE = 1.0, 1.7
_INTENSE_RATIO = 2.7
"""Multiples of normal from which uptake is intense."""
_BORDER_RATIO = 1.6
_MIN_INTENSE_CELLS = 5
_MIN_MARKED_FRACTION = 0.6
_RULE_CERTAINTY = 0.5
_MIN_DROP_UPTAKE = 3.0
_MAX_DROP_ROWS = 22
"""A longer hot region is a diseased bone."""


def mark_intense_uptake(view: Anatomy, detection: Detection) -> Detection:
    """Add an equivocal candidate for each intense region that suspicious or equivocal ones leave mostly unmarked."""
    ratios = compute_uptake_ratios(view)
    count, regions, stats, _ = cv2.connectedComponentsWithStats((ratios >= _BORDER_RATIO).view(np.uint8))
    is_intense = ratios >= _INTENSE_RATIO
    labels = np.flatnonzero(np.bincount(regions[is_intense], minlength=count) >= _MIN_INTENSE_CELLS)
    is_marked = view.select_boxes(
        [candidate.box for candidate in detection.candidates if candidate.kind is not LesionClass.BENIGN]
    )
    candidates, added = list(detection.candidates), np.zeros(ratios.shape, bool)
    for label in labels:
        region = regions == label
        if is_marked[region & is_intense].mean() >= _MIN_MARKED_FRACTION:
            continue
        # The new candidate replaces the fragments inside it, and inherits the strongest of them.
        inside = [candidate for candidate in candidates if region[view.get_cell(candidate.box.centre)]]
        box = enclose_region(*(CELL * stats[label, :4]).tolist())
        candidates = [candidate for candidate in candidates if candidate not in inside] + [_make_candidate(box, inside)]
        added |= region
    if not added.any():
        return detection
    segmentation = added.repeat(CELL, 0).repeat(CELL, 1)
    if detection.segmentation is not None:
        segmentation |= detection.segmentation
    candidates.sort(key=lambda candidate: -candidate.score)
    return replace(detection, candidates=tuple(candidates), segmentation=segmentation)


def compute_uptake_ratios(view: Anatomy) -> Image:
    """Return each bone cell's uptake over normal for that bone; 0 outside bone, and where urine or a vein may lie."""
    table = np.zeros(len(LABEL), np.float32)
    table[1 : len(BONES) + 1] = [_NORMAL_UPTAKE[site][view.aspect is ViewPosition.POSTERIOR] for site in BONES]
    normal = table[view.bones]
    normal[view.limbs.tibial_shafts & (view.labels > 0)] = _NORMAL_SHAFT_UPTAKE
    normal[select_subsites(view.subsites, Subsite.KNEE, Subsite.ANKLE, Subsite.FOOT)] = _NORMAL_JOINT_UPTAKE
    is_bone = (normal > 0) & ~(view.bladder | view.kidneys | view.catheter | _find_injection_sites(view))
    # A hot bone blurs into its neighbours, so each cell is held to the highest normal around it.
    normal = cv2.dilate(normal, np.ones((3, 3))) * _estimate_skeletal_level(view, table)
    return np.divide(view.uptake, normal, out=np.zeros_like(view.uptake), where=is_bone)


def _estimate_skeletal_level(view: Anatomy, table: Image) -> float:
    """Estimate how bright this patient's healthy bone is, from the fainter bones, since disease only adds uptake."""
    uptakes = ((view.uptake[view.bones == label], table[label]) for label in range(1, len(BONES) + 1))
    ratios = [np.quantile(uptake, 0.9) / normal for uptake, normal in uptakes if uptake.size >= 50]
    return float(np.clip(np.quantile(ratios, 0.4), 0.25, 1.6)) if ratios else 1.0


def _find_injection_sites(view: Anatomy) -> Region:
    """Return the elbows, wrists and hands, and all of a hot drop that reaches into one of them."""
    veins = select_subsites(view.subsites, Subsite.ELBOW, Subsite.WRIST, Subsite.HAND)
    _, drops, stats, _ = cv2.connectedComponentsWithStats((view.uptake > _MIN_DROP_UPTAKE).view(np.uint8))
    labels = [
        label for label in np.unique(drops[veins]) if label and stats[label, cv2.CC_STAT_HEIGHT] <= _MAX_DROP_ROWS
    ]
    return veins | dilate_region(np.isin(drops, labels), 1, 1)


def _make_candidate(box: Box, fragments: list[Candidate]) -> Candidate:
    strongest = max(fragments, key=lambda fragment: fragment.score, default=None)
    if strongest and strongest.kind is not LesionClass.BENIGN:
        return replace(strongest, box=box)
    score = strongest.score if strongest else 0
    return Candidate(box=box, score=score, kind=LesionClass.EQUIVOCAL, certainty=_RULE_CERTAINTY, benign=0, marked=True)
