"""Run a model on a case through the serving code, and match its detections to the labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.analyse import analyse_scan
from pipeline.analysis import Analysis, Label, LesionClass, ViewAnalysis
from pipeline.inference.model import Model
from pipeline.scan import Box
from training.data.cases import Case

MATCHING_IOU = 0.3


class ScoredView(NamedTuple):
    score: float
    detections: Sequence[tuple[Box, float]]
    labels: Sequence[Label] | None
    """None for an unlabelled view."""


@dataclass(frozen=True, kw_only=True)
class ScanOutcome:
    """One model's predictions on one scan, matched to the ground truth."""

    name: str = ""
    patient: str
    score: float
    suspicious: bool
    superscan: bool = False
    positive: bool | None
    """None when the scan has no boxed metastasis and no scan-level label, and a view is unlabelled."""
    spot_scores: tuple[float, ...] = ()
    """The score of every candidate in every view, labelled or not."""
    metastasis_count: int = 0
    """The number of lesions that the model classes as metastasis."""
    view_scores: tuple[tuple[float, bool], ...] = ()
    """The score of each labelled view, and whether it contains a metastasis."""
    lesion_scores: tuple[float, ...] = ()
    """For each boxed metastasis, the score of the matching detection, or 0."""
    false_positive_scores: tuple[float, ...] = ()
    labelled_fraction: float = 0
    """The fraction of the scan's views on which false positives are counted."""
    image: bytes = b""
    """A JPEG of the scan with the model's marks, if a report needs one."""


def score_case(case: Case, model: Model) -> ScanOutcome:
    """Analyse the case and match the result to its labels. Raises `RefusalError`."""
    return score_analysis(case, analyse_scan(case.read(), model))


def score_analysis(case: Case, analysis: Analysis) -> ScanOutcome:
    """Match a completed analysis to the labels of `case`."""
    assert analysis.score is not None
    views = [ScoredView(view.score, get_scored_boxes(view), case.labels.get(view.aspect)) for view in analysis.views]
    outcome = make_outcome(case, views, score=analysis.score, suspicious=bool(analysis.suspicious))
    metastasis_count = sum(lesion.kind is LesionClass.METASTASIS for lesion in analysis.lesions)
    return replace(outcome, superscan=bool(analysis.superscan), metastasis_count=metastasis_count)


def get_scored_boxes(view: ViewAnalysis) -> list[tuple[Box, float]]:
    """Return the box and score of every candidate of any class, so that any threshold can be applied later."""
    return [(finding.box, finding.score) for finding in view.findings + view.faint]


def make_outcome(case: Case, views: Sequence[ScoredView], *, score: float, suspicious: bool) -> ScanOutcome:
    """Match the detections of each labelled view. `score` and `suspicious` are the scan-level prediction."""
    matches = [
        (view.score, *match_detections(view.detections, view.labels)) for view in views if view.labels is not None
    ]
    lesion_scores = tuple(value for _, matched, _ in matches for value in matched)
    has_ground_truth = bool(lesion_scores) or len(matches) == len(views)
    return ScanOutcome(
        name=case.name,
        patient=case.patient,
        score=score,
        suspicious=suspicious,
        positive=bool(lesion_scores) if has_ground_truth else case.positive,
        spot_scores=tuple(value for view in views for _, value in view.detections),
        view_scores=tuple((view_score, bool(matched)) for view_score, matched, _ in matches),
        lesion_scores=lesion_scores,
        false_positive_scores=tuple(value for _, _, unmatched in matches for value in unmatched),
        labelled_fraction=len(matches) / len(views),
    )


def match_detections(
    detections: Sequence[tuple[Box, float]], labels: Sequence[Label]
) -> tuple[list[float], list[float]]:
    """Match detections to boxed metastases greedily, by descending score.

    Returns the score that matches each metastasis (0 if none), and the scores of the false positives. A detection on
    an equivocal box is neither.
    """
    metastases = [label.box for label in labels if label.kind is LesionClass.METASTASIS]
    equivocal = [label.box for label in labels if label.kind is LesionClass.EQUIVOCAL]
    lesion_scores, false_positive_scores = np.zeros(len(metastases)), []
    for box, score in sorted(detections, key=lambda detection: -detection[1]):
        unmatched_ious = np.where(lesion_scores > 0, 0, compute_iou(box, metastases))
        if unmatched_ious.max(initial=0) >= MATCHING_IOU:
            lesion_scores[unmatched_ious.argmax()] = score
        elif compute_iou(box, equivocal).max(initial=0) < MATCHING_IOU:
            false_positive_scores.append(score)
    return lesion_scores.tolist(), false_positive_scores


def compute_iou(box: Box, others: Sequence[Box]) -> NDArray[np.float64]:
    """Compute the intersection over union of `box` with each of `others`."""
    corners = np.array(others, dtype=np.float64).reshape(-1, 4)
    intersections = np.maximum(np.minimum(corners[:, 2:], box[2:]) - np.maximum(corners[:, :2], box[:2]), 0).prod(1)
    areas = (corners[:, 2:] - corners[:, :2]).prod(1)
    return np.asarray(intersections / (areas + box.width * box.height - intersections))
