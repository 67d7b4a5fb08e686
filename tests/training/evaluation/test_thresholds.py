from functools import partial

import numpy as np
import pytest

from tests.labelled import make_boxed_outcome, make_evaluation
from training.data.cases import TrainingError
from training.evaluation.calibration import calibrate_thresholds
from training.evaluation.metrics import DetectionMetrics
from training.evaluation.thresholds import (
    choose_threshold,
    compute_logit,
    compute_sigmoid,
    cross_fit_outcomes,
    find_score_offset,
)


def test_calibrate_thresholds_recovers_true_slope_and_intercept():
    random = np.random.default_rng(0)
    scores = random.uniform(0.2, 0.9, 3000)
    is_true = random.random(3000) < [compute_sigmoid(3 * compute_logit(score) + 0.5) for score in scores]
    metrics = DetectionMetrics([make_boxed_outcome(0, list(scores[is_true]), list(scores[~is_true]))])
    assert calibrate_thresholds(metrics).calibration == pytest.approx((3, 0.5), abs=0.25)


def test_find_score_offset_restores_sensitivity_and_is_negative_only_if_allowed():
    def find_offset(new_score, allow_negative):
        old, new = (make_evaluation([score] * 20, []).metrics for score in (0.8, new_score))
        return find_score_offset(old, new, 0.5, allow_negative=allow_negative)

    assert compute_logit(0.3) + find_offset(0.3, False) == pytest.approx(0.5)
    assert find_offset(0.9, True) < 0 == find_offset(0.9, False) == find_offset(0.8, True)


def test_cross_fit_outcomes_exposes_patient_whom_only_own_offset_would_save():
    old, new = make_evaluation([0.9] * 10, [0.1] * 10), make_evaluation([0.9] * 9 + [0.05], [0.01] * 10)
    find_offset = partial(find_score_offset, threshold=0.5, allow_negative=False)
    assert compute_logit(0.05) + find_offset(old.metrics, new.metrics) > 0
    outcomes = cross_fit_outcomes(old.outcomes, new.outcomes, 0.5, find_offset)
    assert DetectionMetrics(outcomes).get_patient_sensitivity() == 0.9


def test_cross_fit_outcomes_undoes_uniform_drop_in_scores():
    logits = np.linspace(0.3, 3, 12)
    old, new = (make_evaluation([compute_sigmoid(logit - drop) for logit in logits], [0.1]) for drop in (0, 2))
    outcomes = cross_fit_outcomes(
        old.outcomes, new.outcomes, 0.5, partial(find_score_offset, threshold=0.5, allow_negative=False)
    )
    assert new.metrics.get_patient_sensitivity() < DetectionMetrics(outcomes).get_patient_sensitivity() == 1


@pytest.mark.parametrize("seed", range(10))
def test_choose_threshold_is_highest_that_reaches_target(seed):
    random = np.random.default_rng(seed)
    metrics, target = make_evaluation(*random.uniform(0.02, 0.99, (2, 25))).metrics, random.uniform(0.5, 1)
    point = choose_threshold(metrics, target)
    assert point.sensitivity.value >= target > metrics.get_confusion_matrix(point.threshold + 0.001).true_positives / 25
    assert point.specificity.value == np.mean(metrics.negative_scores < point.threshold)


@pytest.mark.parametrize(
    ("positives", "message"),
    [([], "0 positive and 1 negative"), ([0.9, 0.001], "no threshold reaches a sensitivity of 1")],
)
def test_choose_threshold_refuses_unreachable_target(positives, message):
    with pytest.raises(TrainingError, match=message):
        choose_threshold(make_evaluation(positives, [0.1]).metrics, 1)
