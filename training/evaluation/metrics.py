"""Lesion-level and patient-level metrics over a set of outcomes."""

from collections.abc import Iterable, Sequence
from math import nan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from training.evaluation.scoring import ScanOutcome

Floats = NDArray[np.float64]


class ConfusionMatrix(NamedTuple):
    """Counts of scans."""

    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int


class DetectionMetrics:
    """Pooled outcomes, with each array of scores sorted. A metric that the labels cannot give is NaN."""

    def __init__(self, outcomes: Sequence[ScanOutcome]) -> None:
        self.lesion_scores = _sort_scores(score for outcome in outcomes for score in outcome.lesion_scores)
        self.false_positive_scores = _sort_scores(
            score for outcome in outcomes for score in outcome.false_positive_scores
        )
        views = [view for outcome in outcomes for view in outcome.view_scores]
        self.positive_view_scores = _sort_scores(score for score, positive in views if positive)
        self.negative_view_scores = _sort_scores(score for score, positive in views if not positive)
        self._positives = [outcome for outcome in outcomes if outcome.positive is True]
        self._negatives = [outcome for outcome in outcomes if outcome.positive is False]
        self.positive_scores = _sort_scores(outcome.score for outcome in self._positives)
        self.negative_scores = _sort_scores(outcome.score for outcome in self._negatives)
        self.labelled_scan_count = sum(outcome.labelled_fraction for outcome in outcomes)

    def get_confusion_matrix(self, threshold: float | None = None) -> ConfusionMatrix:
        """Count the scans by label and prediction: as served, or with `threshold` applied to their scores."""
        true_positives, false_positives = (
            sum(scan.suspicious if threshold is None else scan.superscan or scan.score >= threshold for scan in scans)
            for scans in (self._positives, self._negatives)
        )
        return ConfusionMatrix(
            true_positives,
            len(self._positives) - true_positives,
            false_positives,
            len(self._negatives) - false_positives,
        )

    def get_patient_sensitivity(self) -> float:
        return _compute_ratio(self.get_confusion_matrix().true_positives, len(self._positives))

    def get_patient_specificity(self) -> float:
        return _compute_ratio(self.get_confusion_matrix().true_negatives, len(self._negatives))

    def count_marks_in_positives(self, threshold: float) -> int:
        """Count the spots that reach `threshold` in positive scans. Without boxes, they stand in for lesions found."""
        return sum(score >= threshold for scan in self._positives for score in scan.spot_scores)

    def get_patient_auc(self) -> float:
        return _compute_auc(self.positive_scores, self.negative_scores)

    def get_view_auc(self) -> float:
        return _compute_auc(self.positive_view_scores, self.negative_view_scores)

    def get_lesion_sensitivity(self, threshold: float) -> float:
        return _compute_ratio(count_at_least(self.lesion_scores, threshold), len(self.lesion_scores))

    def get_lesion_precision(self, threshold: float) -> float:
        true_count = count_at_least(self.lesion_scores, threshold)
        false_count = count_at_least(self.false_positive_scores, threshold)
        return _compute_ratio(true_count, true_count + false_count) if len(self.lesion_scores) else nan

    def get_false_positives_per_scan(self, threshold: float) -> float:
        return _compute_ratio(count_at_least(self.false_positive_scores, threshold), self.labelled_scan_count)

    def get_average_precision(self) -> float:
        """Return the area under the precision envelope, as in PASCAL VOC."""
        true_counts, false_counts = self._count_detections()
        precisions = true_counts / (true_counts + false_counts)
        return _compute_ratio(np.maximum.accumulate(precisions[::-1]).sum(), len(self.lesion_scores))

    def get_sensitivity_at(self, false_positives_per_scan: float) -> float:
        """Return the lesion sensitivity at one point of the FROC curve."""
        true_counts, false_counts = self._count_detections()
        allowed = false_counts <= false_positives_per_scan * max(self.labelled_scan_count, 1)
        return _compute_ratio(true_counts[allowed].max(initial=0), len(self.lesion_scores))

    def find_patient_threshold(self, sensitivity: float) -> float:
        """Find the highest threshold that reaches this patient sensitivity."""
        required_count = max(1, int(np.ceil(sensitivity * len(self.positive_scores) - 1e-9)))
        return float(self.positive_scores[-required_count]) if len(self.positive_scores) else nan

    def _count_detections(self) -> tuple[Floats, Floats]:
        """Count the true and the false positives as the threshold falls past each detected lesion."""
        thresholds = self.lesion_scores[self.lesion_scores > 0][::-1]
        false_counts = len(self.false_positive_scores) - np.searchsorted(self.false_positive_scores, thresholds)
        return np.arange(1.0, len(thresholds) + 1), false_counts.astype(np.float64)


def count_at_least(sorted_scores: Floats, threshold: float) -> int:
    return len(sorted_scores) - int(np.searchsorted(sorted_scores, threshold))


def _sort_scores(scores: Iterable[float]) -> Floats:
    return np.sort(np.fromiter(scores, np.float64))


def _compute_ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else nan


def _compute_auc(positive_scores: Floats, negative_scores: Floats) -> float:
    lower_counts = np.searchsorted(negative_scores, positive_scores, "left")
    lower_or_equal_counts = np.searchsorted(negative_scores, positive_scores, "right")
    return _compute_ratio((lower_counts + lower_or_equal_counts).sum() / 2, len(positive_scores) * len(negative_scores))
