import json
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from pipeline.analyse import analyse_reviewed_scan, analyse_scan
from pipeline.analysis import Analysis, Label, LesionClass, RefusalError, Site, Status, make_refusal
from pipeline.impression import NOT_ASSESSED
from pipeline.scan import Box, ViewPosition
from pipeline.synthetic.phantom import DEFAULT_LESIONS, LEFT_RIB, make_phantom
from tests.scans import map_counts, needs_shared, read_real_scans, replace_views
from tests.spots import get_locations, get_suspicious_lesions, make_labels, make_lesion


def assert_inside_frames(analysis, scan):
    for view, stored in zip(analysis.views, scan.views, strict=True):
        rows, columns = stored.counts.shape
        for finding in view.findings + view.faint:
            x0, y0, x1, y1 = finding.box
            assert stored.first_column <= x0 < x1 <= stored.first_column + columns
            assert 0 <= y0 < y1 <= rows
            assert all(x0 <= x <= x1 and y0 <= y <= y1 for x, y in finding.outline)
        assert all(len(finding.outline) >= 3 for finding in view.findings)


def test_analyse_scan_finds_names_and_summarises_clear_lesions(model):
    analysis = analyse_scan(make_phantom(), model)

    assert get_locations(get_suspicious_lesions(analysis)) == get_locations(DEFAULT_LESIONS)
    assert analysis.suspicious
    assert analysis.score == max(lesion.score for lesion in analysis.lesions)
    assert analysis.impression.startswith("3 suspicious lesions: middle lumbar spine, left middle rib, right ilium.")
    assert analysis.impression.endswith(NOT_ASSESSED)
    assert analysis.warnings == ()


def test_analyse_scan_never_reports_no_metastases(model):
    analysis = analyse_scan(make_phantom(lesions=()), model)

    assert analysis.suspicious is False
    assert analysis.impression.startswith("No suspicious hot spot was marked.")
    assert (analysis.burden.extent_grade, analysis.burden.involvement_percent) == (0, 0)


def test_analysis_is_deterministic_and_round_trips_through_json(model):
    scan = make_phantom()
    analysis = analyse_scan(scan, model)

    assert analyse_scan(scan, model) == analysis
    assert Analysis.from_dict(json.loads(json.dumps(analysis.to_dict(), allow_nan=False))) == analysis


def test_make_refusal_has_no_verdict():
    analysis = make_refusal("1.2", RefusalError(Status.NOT_ASSESSABLE, "too few counts"), "abc")

    assert (analysis.status, analysis.reason) == (Status.NOT_ASSESSABLE, "too few counts")
    assert (analysis.score, analysis.suspicious, analysis.views) == (None, None, ())


def test_reviewed_scan_keeps_unchanged_boxes_and_tracking_uids(model):
    scan = make_phantom()
    analysis = analyse_scan(scan, model)
    labels = {view.aspect: [Label(finding.kind, finding.box) for finding in view.findings] for view in analysis.views}

    review = analyse_reviewed_scan(scan, model, labels)

    for view in review.views:
        assert {finding.box for finding in view.findings} == {label.box for label in labels[view.aspect]}
    assert [lesion.tracking_uid for lesion in get_suspicious_lesions(review)] == [
        lesion.tracking_uid for lesion in get_suspicious_lesions(analysis)
    ]


def test_reviewed_scan_overrules_the_detector(model):
    review = analyse_reviewed_scan(make_phantom(), model, make_labels([LEFT_RIB], LesionClass.EQUIVOCAL))

    assert review.suspicious is False
    assert review.impression.startswith("No suspicious hot spot was marked.\n1 equivocal spot: left middle rib.")


def test_reviewed_scan_rejects_a_box_without_area_or_view(model):
    scan = make_phantom()
    with pytest.raises(ValueError, match="no area"):
        analyse_reviewed_scan(
            scan, model, {ViewPosition.ANTERIOR: [Label(LesionClass.METASTASIS, Box(10, 10, 10, 20))]}
        )
    with pytest.raises(ValueError, match="outside the anterior view"):
        analyse_reviewed_scan(
            scan, model, {ViewPosition.ANTERIOR: [Label(LesionClass.METASTASIS, Box(300, 10, 310, 20))]}
        )
    with pytest.raises(ValueError, match="no posterior view"):
        analyse_reviewed_scan(replace_views(scan, scan.views[0]), model, make_labels([LEFT_RIB]))


def test_reviewed_scan_keeps_an_off_bone_spot_suspicious(model):
    spots = [make_lesion(128, 540)]
    analysis = analyse_reviewed_scan(make_phantom(lesions=spots), model, make_labels(spots))

    assert [lesion.site for lesion in get_suspicious_lesions(analysis)] == [Site.OUTSIDE_SKELETON]
    assert analysis.suspicious
    assert analysis.burden.extent_grade == 1


@pytest.mark.parametrize("seed", range(4))
def test_reviewed_scan_keeps_random_boxes_in_the_frame_with_finite_measures(model, seed):
    rng = np.random.default_rng(seed)
    top, left, rows, columns = rng.integers((0, 0, 120, 40), (600, 100, 1024, 256))
    scan = map_counts(make_phantom(), lambda counts: counts[top : top + rows, left : left + columns])
    scan = replace_views(scan, scan.views[0], replace(scan.views[1], first_column=256, mirrored=bool(seed % 2)))
    labels = {}
    for view in scan.views:
        centres = rng.uniform(0, view.counts.shape[::-1], (45, 2)) + np.array([view.first_column, 0])
        halves = rng.uniform(0.2, 40, centres.shape)
        corners = np.hstack([centres - halves, centres + halves]).tolist()
        labels[view.aspect] = [Label(kind, Box(*row)) for kind, row in zip(cycle(LesionClass), corners)]

    analysis = analyse_reviewed_scan(scan, model, labels)

    assert_inside_frames(analysis, scan)
    assert [lesion.number for lesion in analysis.lesions] == list(range(1, len(analysis.lesions) + 1))
    assert len({lesion.tracking_uid for lesion in analysis.lesions}) == len(analysis.lesions)
    assert all(lesion.area_mm2 > 0 for lesion in analysis.lesions)
    json.dumps(analysis.to_dict(), allow_nan=False)


@needs_shared
def test_findings_agree_with_lesions_on_real_scans(model):
    for scan in read_real_scans(4):
        analysis = analyse_scan(scan, model)
        findings = [finding for view in analysis.views for finding in view.findings]

        assert_inside_frames(analysis, scan)
        labels = {
            view.aspect: [Label(finding.kind, finding.box) for finding in view.findings] for view in analysis.views
        }
        assert analyse_reviewed_scan(scan, model, labels).burden == analysis.burden
        assert all(finding.kind is analysis.lesions[finding.lesion - 1].kind for finding in findings)
        assert {finding.lesion for finding in findings} == {lesion.number for lesion in analysis.lesions}
        assert analysis.suspicious == (
            analysis.superscan or any(finding.kind is LesionClass.METASTASIS for finding in findings)
        )
