import re
from dataclasses import replace

import pytest

from tests.labelled import make_evaluation
from training.evaluation.comparison import Verdict, compare_models

OLD = make_evaluation([0.8] * 20, [0.9] * 10 + [0.1] * 10)


@pytest.mark.parametrize(
    ("lesion_score", "false_positive_count", "expected"),
    [(0.8, 0, Verdict.BETTER), (0.8, 10, Verdict.UNCLEAR), (0.4, 0, Verdict.WORSE), (0.8, 11, Verdict.WORSE)],
)
def test_compare_models_needs_fewer_false_positives_at_same_sensitivity(lesion_score, false_positive_count, expected):
    new = make_evaluation([lesion_score] * 20, [0.9] * false_positive_count + [0.1] * (20 - false_positive_count))
    assert compare_models(OLD, new).verdict is expected


def test_compare_models_counts_safety_failure_as_worse():
    comparison = compare_models(OLD, make_evaluation([0.8] * 20, [0.1] * 20), ["The safety check failed."])
    assert (comparison.verdict, comparison.reasons) == (Verdict.WORSE, ["The safety check failed."])


def test_compare_models_counts_lesions_lost_in_unboxed_positives_as_worse():
    def add_spots(evaluation, count):
        outcomes = [replace(outcome, spot_scores=(0.9,) * count) for outcome in evaluation.outcomes]
        return replace(evaluation, outcomes=outcomes)

    comparison = compare_models(add_spots(OLD, 4), add_spots(make_evaluation([0.8] * 20, [0.1] * 20), 2))
    assert (comparison.verdict, comparison.reasons) == (
        Verdict.WORSE,
        ["Marks in the positive studies fell from 80 to 40."],
    )


def test_compare_models_estimates_study_count_that_settles_unclear_verdict():
    def compare_repeated(repeat_count):
        old, new = (make_evaluation([0.8], ([0.9] * count + [0.1] * (20 - count)) * repeat_count) for count in (10, 9))
        return compare_models(old, new)

    unclear = compare_repeated(1)
    additional_count = int(re.search(r"About (\d+) more negative studies", unclear.reasons[0])[1])
    assert unclear.verdict is Verdict.UNCLEAR
    assert 50 < additional_count < 250
    assert compare_repeated(1 + additional_count // 20).verdict is Verdict.BETTER
