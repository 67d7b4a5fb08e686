"""Decides which focal lesions are suspicious of metastasis, from all the scan's spots and their sites.

The detector finds focal lesions of any cause. A spot is no more likely to be a metastasis than its patient is to have
any, so its score is the lower of its focal score and the scan's score:

    scan score = sigmoid(slope * log(evidence) + intercept)
    evidence   = sum over both views' spots of site weight * confidence * relative area * sqrt(uptake ratio)

Area and uptake are factors so that a lesion weighs more as it grows, and lesions that merge lose no weight.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from pipeline.analysis import JOINTS, LesionClass, Site, Subsite
from pipeline.inference.bundle import Thresholds
from pipeline.inference.detector import compute_sigmoid
from pipeline.measurement.marks import Mark

_NOT_BONE = (Subsite.CATHETER, Subsite.OUTSIDE_BODY)
_SITE_WEIGHTS = {
    # Degenerative disease is most common here.
    Site.CERVICAL_SPINE: 0.6,
    Site.LUMBAR_SPINE: 0.6,
    # Little else is hot in the shaft of a long bone.
    Site.HUMERUS: 1.5,
    Site.FEMUR: 1.5,
    Site.LOWER_LEG_OR_FOOT: 1.5,
}
_FOCAL_AREA = 100
"""Canvas pixels. A larger lesion counts as several."""
_MAX_UPTAKE_RATIO = 9
_DOUBTFUL_SCORE_FACTOR = 0.1
"""For a spot in a joint or off the skeleton, which then stays under the threshold in a patient with metastases."""


def classify_marks(marks: Sequence[Mark], thresholds: Thresholds, *, view_count: int) -> list[Mark]:
    """Give each of a scan's marks its score and its class."""
    if scan := thresholds.scan:
        scan_score = float(compute_sigmoid(scan.slope * compute_log_evidence(marks, view_count) + scan.intercept))
    else:
        scan_score = max((mark.score for mark in marks if _is_evidence(mark)), default=0)
    return [_classify_mark(mark, scan_score, thresholds.metastasis) for mark in marks]


def compute_log_evidence(marks: Sequence[Mark], view_count: int) -> float:
    evidence = sum(
        _SITE_WEIGHTS.get(mark.site, 1)
        * float(compute_sigmoid(2.5 * mark.candidate.logit - 1))
        * max(mark.outline.area / _FOCAL_AREA, 1)
        * math.sqrt(min(max(mark.uptake_ratio, 1), _MAX_UPTAKE_RATIO))
        for mark in marks
        if _is_evidence(mark)
    )
    return math.log(max(evidence * 2 / view_count, 1e-3))


def _is_evidence(mark: Mark) -> bool:
    """Tell whether a mark can make its scan suspicious. One in a limb's joint or off the skeleton cannot."""
    return mark.site is not Site.OUTSIDE_SKELETON and mark.subsite not in JOINTS


def _classify_mark(mark: Mark, scan_score: float, threshold: float) -> Mark:
    candidate = mark.candidate
    score = min(mark.score * (1 if _is_evidence(mark) else _DOUBTFUL_SCORE_FACTOR), scan_score)
    if mark.subsite in _NOT_BONE:
        score, candidate = 0, replace(candidate, score=0, kind=LesionClass.BENIGN, certainty=1.0)
    elif score >= threshold:
        candidate = replace(candidate, certainty=score)
    elif candidate.kind is LesionClass.METASTASIS:
        candidate = replace(candidate, kind=LesionClass.EQUIVOCAL)
    return replace(mark, score=score, candidate=candidate)
