"""Calibrate a detector's spot scores and choose its spot thresholds, from its outcomes on held-out patients."""

import numpy as np
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from pipeline.inference.bundle import Thresholds
from training.evaluation.metrics import DetectionMetrics, Floats

UNCALIBRATED_THRESHOLDS = Thresholds(calibration=(2.5, 0), metastasis=0.5, equivocal=0.25)
"""For a detector before calibration. A focal loss pulls the outputs towards 0.5, which this slope roughly undoes."""
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.05, 0.5
_TARGET_SENSITIVITY = 0.9
"""The fraction of the positive scans whose highest spot must reach the threshold."""
_MIN_FITTED_SCORE = 0.2
_MIN_SAMPLES_PER_CLASS = 10
_MIN_SLOPE = 0.5


def calibrate_thresholds(metrics: DetectionMetrics) -> Thresholds:
    """Fit the calibration and choose the spot thresholds. `metrics` must hold uncalibrated scores."""
    slope, intercept = fit_platt_scaling(metrics)
    threshold = choose_default_threshold(expit(slope * logit(metrics.positive_scores) + intercept))
    return Thresholds(calibration=(slope, intercept), metastasis=threshold, equivocal=threshold / 2)


def choose_default_threshold(positive_scores: Floats) -> float:
    """Choose a new detector's threshold from the calibrated scores of positive scans."""
    if not len(positive_scores):
        return _MAX_THRESHOLD
    score = np.quantile(positive_scores, 1 - _TARGET_SENSITIVITY, method="lower")
    # Rounded down, since a threshold exactly at one patient's score leaves no margin for the next such patient.
    return float(np.clip(np.floor(20 * score) / 20, _MIN_THRESHOLD, _MAX_THRESHOLD))


def fit_platt_scaling(metrics: DetectionMetrics) -> tuple[float, float]:
    """Fit the slope and intercept that turn a detection's logit into the log-odds that it is a true positive."""
    true_scores, false_scores = (
        scores[scores >= _MIN_FITTED_SCORE] for scores in (metrics.lesion_scores, metrics.false_positive_scores)
    )
    if min(len(true_scores), len(false_scores)) < _MIN_SAMPLES_PER_CLASS:
        return UNCALIBRATED_THRESHOLDS.calibration
    logits = logit(np.minimum(np.concatenate([true_scores, false_scores]), 1 - 1e-6))
    regression = LogisticRegression(C=10).fit(logits[:, None], np.arange(len(logits)) < len(true_scores))
    return max(round(regression.coef_.item(), 3), _MIN_SLOPE), round(regression.intercept_.item(), 3)
