import numpy as np
import pytest
from pydicom.uid import UID

from pipeline.analyse import analyse_reviewed_scan
from pipeline.analysis import LesionClass, Site
from pipeline.measurement.matching import match_boxes
from pipeline.measurement.outline import trace_outline
from pipeline.preprocessing.transform import CANVAS_MM
from pipeline.scan import Box, ViewPosition
from pipeline.synthetic.insertion import HotSpot
from pipeline.synthetic.phantom import DEFAULT_LESIONS, LEFT_RIB, make_phantom
from tests.scans import map_counts
from tests.spots import analyse_signed_phantom, make_labels, make_lesion


def test_group_marks_joins_both_views(model):
    analysis = analyse_signed_phantom(model, DEFAULT_LESIONS)

    assert [[finding.lesion for finding in view.findings] for view in analysis.views] == [[1, 2, 3], [1, 2, 3]]
    assert len({lesion.tracking_uid for lesion in analysis.lesions}) == 3
    assert all(UID(lesion.tracking_uid).is_valid for lesion in analysis.lesions)


def test_group_marks_separates_equal_stored_boxes_of_both_views(model):
    labels = make_labels([LEFT_RIB])[ViewPosition.ANTERIOR]
    analysis = analyse_reviewed_scan(make_phantom(), model, dict.fromkeys(ViewPosition, labels))

    assert {lesion.side for lesion in analysis.lesions} == {"left", "right"}


def test_group_marks_takes_the_more_severe_class(model):
    labels = make_labels([LEFT_RIB], LesionClass.BENIGN) | make_labels([LEFT_RIB], aspects=[ViewPosition.ANTERIOR])

    assert [lesion.kind for lesion in analyse_reviewed_scan(make_phantom(), model, labels).lesions] == [
        LesionClass.METASTASIS
    ]


def test_area_and_uptake_follow_the_lesion_and_not_the_dose(model):
    spots = [
        make_lesion(168, 240, anterior=60, posterior=0),
        make_lesion(88, 240, anterior=180, posterior=0, sigma=5.6),
    ]
    scan, labels = make_phantom(lesions=spots), make_labels(spots, aspects=[ViewPosition.ANTERIOR])

    small, large = sorted(analyse_reviewed_scan(scan, model, labels).lesions, key=lambda lesion: lesion.area_mm2)
    stronger = analyse_reviewed_scan(map_counts(scan, lambda counts: 6 * counts), model, labels).lesions

    assert 2.8 < large.area_mm2 / small.area_mm2 < 4.5
    assert large.area_mm2 == pytest.approx(np.pi * (1.3 * 5.6 * CANVAS_MM) ** 2, rel=0.2)
    assert large.uptake_ratio > 2 * small.uptake_ratio > 4
    assert max(lesion.uptake_ratio for lesion in stronger) == pytest.approx(large.uptake_ratio, rel=0.02)


def test_trace_outline_encloses_a_spot_in_a_loose_box():
    image = HotSpot(centre=(30.0, 40.0), peak=100, sigma=(3, 3)).add_to(np.full((80, 80), 10, np.float32))

    outline = trace_outline(image, Box(20, 28, 44, 48))

    assert outline.centre == pytest.approx((30, 40), abs=0.5)
    assert np.hypot(*(outline.points - (30, 40)).T) == pytest.approx(3 * np.sqrt(2 * np.log(2.5)), abs=1)


def test_match_boxes_is_one_to_one_and_prefers_the_closest():
    first, second = [Box(0, 0, 10, 10), Box(4, 0, 14, 10), Box(90, 0, 100, 10)], [Box(5, 0, 15, 10)]

    assert match_boxes(first, second) == {1: 0}
    assert match_boxes([], second) == match_boxes(first, []) == {}


@pytest.mark.parametrize(("count", "grade"), [(5, 1), (6, 2), (20, 2), (21, 3), (100, 3)])
def test_extent_grade_follows_the_lesion_count(model, count, grade):
    spots = [make_lesion(88 + 16 * (index % 6), 190 + 16 * (index // 6), sigma=2) for index in range(count)]
    burden = analyse_signed_phantom(model, spots).burden

    assert (sum(burden.lesions_by_site.values()), burden.extent_grade) == (count, grade)


def test_high_volume_needs_four_lesions_and_one_beyond_the_spine_and_pelvis(model):
    spine = [make_lesion(128, row, anterior=30) for row in (240, 280, 320, 360)]

    assert not analyse_signed_phantom(model, spine).burden.high_volume
    assert not analyse_signed_phantom(model, [*spine[:2], LEFT_RIB]).burden.high_volume
    assert analyse_signed_phantom(model, [*spine[:3], LEFT_RIB]).burden.high_volume


def test_involvement_is_the_share_of_a_bone_times_that_bones_share_of_the_skeleton(model):
    analysis = analyse_signed_phantom(model, [make_lesion(128, 85, sigma=5)])
    skull_mm2 = 5400 * CANVAS_MM**2

    assert analysis.burden.lesions_by_site == {Site.SKULL: 1}
    assert analysis.burden.involvement_percent == pytest.approx(18.4 * analysis.lesions[0].area_mm2 / skull_mm2, 0.15)


def test_burden_counts_only_suspicious_lesions(model):
    for kind in (LesionClass.EQUIVOCAL, LesionClass.BENIGN):
        burden = analyse_reviewed_scan(make_phantom(), model, make_labels(DEFAULT_LESIONS, kind)).burden
        assert (burden.lesions_by_site, burden.involvement_percent, burden.extent_grade) == ({}, 0, 0)
