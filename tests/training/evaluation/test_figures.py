import math

import numpy as np
import pytest

from tests.labelled import make_boxed_outcome, make_evaluation
from training.evaluation.intervals import estimate_proportion
from training.evaluation.metrics import DetectionMetrics


def test_detection_metrics_match_worked_example():
    scores = [([0.9, 0], []), ([0.4], [0.6]), ([], [0.5]), ([], [])]
    metrics = DetectionMetrics([make_boxed_outcome(patient, *pair) for patient, pair in enumerate(scores)])
    assert metrics.get_lesion_sensitivity(0.5) == pytest.approx(1 / 3)
    assert metrics.get_lesion_precision(0.5) == pytest.approx(1 / 3)
    assert metrics.get_false_positives_per_scan(0.5) == 0.5
    assert (metrics.get_patient_sensitivity(), metrics.get_patient_specificity()) == (1, 0.5)
    assert (metrics.get_confusion_matrix(), metrics.get_confusion_matrix(0.7)) == ((2, 0, 1, 1), (1, 1, 0, 2))
    assert metrics.get_average_precision() == pytest.approx((1 + 2 / 4) / 3)
    assert (metrics.get_sensitivity_at(0.25), metrics.get_sensitivity_at(0.5)) == pytest.approx((1 / 3, 2 / 3))


@pytest.mark.parametrize("seed", range(5))
def test_patient_auc_equals_fraction_of_ordered_pairs(seed):
    positives, negatives = np.random.default_rng(seed).integers(1, 6, (2, 15)) / 6
    expected = (np.sign(positives[:, None] - negatives).mean() + 1) / 2
    assert make_evaluation(positives, negatives).metrics.get_patient_auc() == pytest.approx(expected)


@pytest.mark.parametrize(("successes", "trials"), [(1, 1), (0, 7), (36, 38), (50, 100)])
def test_estimate_proportion_matches_scipy_wilson_interval(successes, trials):
    from scipy.stats import binomtest

    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert estimate_proportion(successes / trials, trials)[1:] == pytest.approx(tuple(expected), abs=1e-6)


def test_figures_omit_what_labels_cannot_give():
    evaluation = make_evaluation([], [0.7, 0])
    assert math.isnan(evaluation.figures["Lesion sensitivity"].value)
    assert str(evaluation.figures["Patient sensitivity"]) == "not measured"
    assert evaluation.measured_figures.keys() == {"Patient specificity", "False marks a patient"}
    assert str(evaluation.figures["Patient specificity"]) == "0.50 (0.09 to 0.91)"


def test_figures_of_one_perfect_patient_per_class_have_wide_intervals():
    figures = make_evaluation([0.9], [0.1]).figures
    assert str(figures["Patient sensitivity"]) == "1.00 (0.21 to 1.00)"
    assert all(estimate.high - estimate.low > 0.7 for estimate in figures.values())
