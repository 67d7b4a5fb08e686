"""Choose an operating point: a threshold for a target sensitivity, or a score offset that matches another model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.inference.detector import MIN_SCORE
from training.data.cases import TrainingError
from training.evaluation.intervals import MetricEstimate, estimate_proportion
from training.evaluation.metrics import ConfusionMatrix, DetectionMetrics, count_at_least
from training.evaluation.scoring import ScanOutcome

_CROSS_FITTING_FOLDS = 10
_TABLE_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_MAX_MARGIN = 0.5
"""In logits: the most by which an offset lifts the weakest matched score above the threshold."""


class OperatingPoint(NamedTuple):
    threshold: float
    confusion_matrix: ConfusionMatrix

    @property
    def sensitivity(self) -> MetricEstimate:
        return _estimate_fraction(self.confusion_matrix.true_positives, self.confusion_matrix.false_negatives)

    @property
    def specificity(self) -> MetricEstimate:
        return _estimate_fraction(self.confusion_matrix.true_negatives, self.confusion_matrix.false_positives)


def tabulate_thresholds(metrics: DetectionMetrics, current_threshold: float) -> list[OperatingPoint]:
    """List the patient-level results at fixed thresholds and at `current_threshold`."""
    thresholds = sorted({*_TABLE_THRESHOLDS, current_threshold})
    return [OperatingPoint(threshold, metrics.get_confusion_matrix(threshold)) for threshold in thresholds]


def choose_threshold(metrics: DetectionMetrics, sensitivity: float) -> OperatingPoint:
    """Choose the highest threshold of three decimals at which the patient sensitivity reaches `sensitivity`."""
    if not len(metrics.positive_scores) or not len(metrics.negative_scores):
        raise TrainingError(
            "choosing a threshold needs positive and negative studies; "
            f"{len(metrics.positive_scores)} positive and {len(metrics.negative_scores)} negative could be read"
        )
    threshold = min(math.floor(1000 * metrics.find_patient_threshold(sensitivity)), 999) / 1000
    if threshold < MIN_SCORE:
        lowest = OperatingPoint(MIN_SCORE, metrics.get_confusion_matrix(MIN_SCORE))
        raise TrainingError(
            f"no threshold reaches a sensitivity of {sensitivity:g}: at the lowest, {MIN_SCORE}, it is "
            f"{lowest.sensitivity}; `node evaluate` names the missed studies"
        )
    return OperatingPoint(threshold, metrics.get_confusion_matrix(threshold))


def find_score_offset(old: DetectionMetrics, new: DetectionMetrics, threshold: float, *, allow_negative: bool) -> float:
    """Find the logit offset with which `new` detects as many lesions and positive scans at `threshold` as `old`.

    Offsetting the scores leaves the threshold unchanged, so a site's own setting keeps its meaning. The offset is
    negative only if `allow_negative`, and never puts the weakest detection closer to the threshold than `old` has it.
    """
    offsets = [] if allow_negative else [0.0]
    for old_scores, new_scores in ((old.lesion_scores, new.lesion_scores), (old.positive_scores, new.positive_scores)):
        if detected_count := count_at_least(old_scores, threshold):
            old_logit = compute_logit(old_scores[-detected_count])
            new_logit = compute_logit(max(new_scores[-detected_count], MIN_SCORE))
            sufficient = max(compute_logit(threshold) + _MAX_MARGIN - new_logit, 0)
            offsets.append(min(old_logit - new_logit, sufficient))
    return max(offsets, default=0)


def cross_fit_outcomes(
    old: Sequence[ScanOutcome],
    new: Sequence[ScanOutcome],
    threshold: float,
    find_offset: Callable[[DetectionMetrics, DetectionMetrics], float],
) -> list[ScanOutcome]:
    """Shift each of the `new` outcomes by the offset that `find_offset(old, new)` gives for the other folds.

    No patient then influences the offset under which they are judged. `old` and `new` list the same scans in order.
    """
    positive_patients = {outcome.patient for outcome in old if outcome.positive}
    patients = sorted({outcome.patient for outcome in old}, key=lambda patient: (patient in positive_patients, patient))
    folds = {patient: index % _CROSS_FITTING_FOLDS for index, patient in enumerate(patients)}

    def exclude_fold(outcomes: Sequence[ScanOutcome], fold: int) -> DetectionMetrics:
        return DetectionMetrics([outcome for outcome in outcomes if folds[outcome.patient] != fold])

    offsets = {fold: find_offset(exclude_fold(old, fold), exclude_fold(new, fold)) for fold in set(folds.values())}
    return [shift_outcome(outcome, offsets[folds[outcome.patient]], threshold) for outcome in new]


def shift_outcome(outcome: ScanOutcome, offset: float, threshold: float) -> ScanOutcome:
    """Add `offset` to the logit of every score, and decide `suspicious` again at `threshold`."""
    if not offset:
        return outcome

    def shift_score(score: float) -> float:
        return compute_sigmoid(compute_logit(score) + offset) if score else 0

    return replace(
        outcome,
        score=shift_score(outcome.score),
        suspicious=outcome.superscan or shift_score(outcome.score) >= threshold,
        spot_scores=tuple(map(shift_score, outcome.spot_scores)),
        view_scores=tuple((shift_score(score), positive) for score, positive in outcome.view_scores),
        lesion_scores=tuple(map(shift_score, outcome.lesion_scores)),
        false_positive_scores=tuple(map(shift_score, outcome.false_positive_scores)),
    )


def compute_logit(probability: float) -> float:
    probability = min(max(probability, 1e-6), 1 - 1e-6)
    return math.log(probability / (1 - probability))


def compute_sigmoid(logit: float) -> float:
    return 0.5 + 0.5 * math.tanh(logit / 2)


def _estimate_fraction(correct_count: int, wrong_count: int) -> MetricEstimate:
    total = correct_count + wrong_count
    return estimate_proportion(correct_count / max(total, 1), total)
