from dataclasses import replace
from datetime import date

import cv2
import numpy as np
import pytest

from pipeline.analyse import Prior, analyse_reviewed_scan, analyse_scan
from pipeline.analysis import Change, LesionClass
from pipeline.scan import ViewPosition
from pipeline.synthetic.phantom import (
    DEFAULT_LESIONS,
    LEFT_FEMUR,
    LEFT_RIB,
    LUMBAR_SPINE,
    RIGHT_PELVIS,
    RIGHT_TIBIA,
    make_phantom,
)
from tests.altered_scans import move_patient, replace_counts, split_counts
from tests.scans import map_counts, replace_views
from tests.spots import (
    analyse_signed_phantom,
    blank_window,
    get_locations,
    get_suspicious_lesions,
    make_labels,
    make_lesion,
)


def make_prior(*spots, **options):
    return make_phantom(lesions=spots, seed=1, **options)


def get_changes(analysis):
    return [lesion.change for lesion in get_suspicious_lesions(analysis)]


def test_lesions_are_new_persistent_or_no_longer_seen(model):
    prior = move_patient(make_prior(LEFT_RIB, LUMBAR_SPINE, LEFT_FEMUR, counts=3e6), shift_x=20, shift_y=-30, degrees=4)

    analysis = analyse_scan(make_phantom(), model, prior=Prior(prior, date(2026, 3, 1)))

    assert get_changes(analysis) == [Change.PERSISTENT, Change.PERSISTENT, Change.NEW]
    assert get_locations(analysis.comparison.no_longer_seen) == get_locations([LEFT_FEMUR])
    assert analysis.comparison.prior_study_uid == prior.study_uid
    assert "1 is new since 2026-03-01: right ilium." in analysis.impression
    assert "1 earlier lesion is no longer seen: left femur." in analysis.impression


def test_involvement_change_uses_one_model_for_both_scans(model):
    prior = make_prior(LEFT_RIB)
    before = analyse_scan(prior, model).burden.involvement_percent

    analysis = analyse_scan(make_phantom(), model, prior=Prior(prior))

    assert analysis.comparison.involvement_change_percent == pytest.approx(analysis.burden.involvement_percent - before)
    assert analysis.comparison.involvement_change_percent > 0


def test_comparison_of_split_counts_shows_no_change(model):
    first, second = split_counts(make_phantom(), np.random.default_rng(0))

    analysis = analyse_scan(first, model, prior=Prior(move_patient(second, shift_x=-15, shift_y=25, degrees=-5)))

    assert get_changes(analysis) == [Change.PERSISTENT] * 3
    assert abs(analysis.comparison.involvement_change_percent) < 0.3


def test_comparison_follows_a_lesion_on_repositioned_legs(model):
    scan = make_prior(RIGHT_TIBIA)
    columns, rows = np.meshgrid(np.arange(256, dtype=np.float32), np.arange(1024, dtype=np.float32))
    spread = 1 - np.maximum(rows - 450, 0) / 800
    prior = map_counts(scan, lambda counts: cv2.remap(counts, 128 + (columns - 128) * spread, rows, cv2.INTER_LINEAR))

    assert get_changes(analyse_signed_phantom(model, [RIGHT_TIBIA], prior=Prior(prior))) == [Change.PERSISTENT]


def test_tracking_uid_persists_across_scans(model):
    first, second = make_prior(LEFT_RIB), make_phantom(lesions=[LEFT_RIB], seed=2)
    (original,) = get_suspicious_lesions(analyse_scan(first, model))
    reported = analyse_scan(second, model, prior=Prior(first))

    third = analyse_scan(make_phantom(), model, prior=Prior(second, reported=reported))

    assert [lesion.tracking_uid == original.tracking_uid for lesion in get_suspicious_lesions(third)] == [
        True,
        False,
        False,
    ]


def test_change_is_persistent_for_a_spot_unmarked_in_the_prior(model):
    fainter = replace(LEFT_RIB, anterior=28, posterior=76)

    assert get_changes(analyse_signed_phantom(model, [LEFT_RIB], prior=Prior(make_prior(fainter), boxes={}))) == [
        Change.PERSISTENT
    ]


def test_change_is_persistent_for_a_spot_under_the_threshold_in_the_prior(model):
    fainter = replace(LEFT_RIB, anterior=14, posterior=38)

    assert get_changes(analyse_signed_phantom(model, [LEFT_RIB], prior=Prior(make_prior(fainter)))) == [
        Change.PERSISTENT
    ]


@pytest.mark.parametrize("window", [np.s_[640:], np.s_[660:720]], ids=["cut off", "shielded"])
def test_change_is_not_comparable_where_the_prior_was_not_scanned(model, window):
    analysis = analyse_signed_phantom(model, [LEFT_RIB, RIGHT_TIBIA], prior=Prior(blank_window(make_prior(), window)))

    assert get_changes(analysis) == [Change.NEW, Change.NOT_COMPARABLE]
    assert "1 could not be compared with the prior scan: right tibia." in analysis.impression


def test_change_is_not_comparable_under_the_priors_bladder(model):
    prior = make_prior(make_lesion(128, 425, anterior=900, posterior=600, sigma=11))

    analysis = analyse_signed_phantom(model, [make_lesion(140, 442)], prior=Prior(prior, boxes={}))

    assert get_changes(analysis) == [Change.NOT_COMPARABLE]
    assert any(warning.startswith("Prior scan: ") and "bladder" in warning for warning in analysis.warnings)


def test_change_is_not_comparable_on_a_view_that_the_prior_lacks(model):
    prior = make_prior()
    labels = make_labels([LEFT_RIB], aspects=[ViewPosition.POSTERIOR])

    analysis = analyse_reviewed_scan(make_phantom(), model, labels, prior=Prior(replace_views(prior, prior.views[0])))

    assert get_changes(analysis) == [Change.NOT_COMPARABLE]


def test_change_is_not_comparable_with_unknown_sides(model):
    analysis = analyse_signed_phantom(model, [LEFT_RIB], prior=Prior(replace(make_prior(), sides_known=False)))

    assert get_changes(analysis) == [Change.NOT_COMPARABLE]


def test_no_longer_seen_excludes_truncated_and_unmarked_lesions(model):
    spots = [LEFT_RIB, RIGHT_TIBIA]
    now = blank_window(make_phantom(lesions=spots), np.s_[640:])

    comparison = analyse_reviewed_scan(
        now, model, {}, prior=Prior(make_prior(*spots), boxes=make_labels(spots))
    ).comparison

    assert comparison.no_longer_seen == ()
    assert [lesion.change for lesion in comparison.not_marked_now] == [Change.PERSISTENT, Change.NOT_COMPARABLE]


def test_comparison_uses_the_priors_signed_verdicts(model):
    verdicts = make_labels([LEFT_RIB, LUMBAR_SPINE], LesionClass.BENIGN, [ViewPosition.POSTERIOR])
    verdicts |= make_labels([RIGHT_PELVIS], aspects=[ViewPosition.ANTERIOR])

    analysis = analyse_signed_phantom(model, [], prior=Prior(make_prior(*DEFAULT_LESIONS), boxes=verdicts))

    assert get_locations(analysis.comparison.no_longer_seen) == get_locations([RIGHT_PELVIS])


def test_unusable_prior_gives_only_a_warning(model):
    empty = replace_counts(make_prior(), [np.zeros((1024, 256))] * 2)

    analysis = analyse_signed_phantom(model, [LEFT_RIB], prior=Prior(empty))

    assert (analysis.suspicious, analysis.comparison, get_changes(analysis)) == (True, None, [None])
    assert analysis.warnings == ("The prior scan was not compared: the anterior view shows no body.",)


def test_no_longer_seen_is_empty_for_a_superscan(model):
    prior = Prior(make_prior(LEFT_RIB), boxes=make_labels([LEFT_RIB]))

    comparison = analyse_signed_phantom(model, [], prior=prior, superscan=True).comparison

    assert (comparison.no_longer_seen, comparison.involvement_change_percent) == ((), None)
    assert [lesion.change for lesion in comparison.not_marked_now] == [Change.NOT_COMPARABLE]


def test_change_is_not_comparable_with_a_signed_superscan(model):
    reported = analyse_reviewed_scan(make_prior(), model, {}, superscan=True)

    analysis = analyse_signed_phantom(model, [LEFT_RIB], prior=Prior(make_prior(), boxes={}, reported=reported))

    assert get_changes(analysis) == [Change.NOT_COMPARABLE]
    assert "Prior scan: Superscan pattern" in analysis.impression
