from dataclasses import replace

import numpy as np
import pytest

from pipeline.analyse import analyse_scan, measure_scan
from pipeline.analysis import LesionClass, Site, Subsite
from pipeline.inference.bundle import Thresholds
from pipeline.inference.model import Model
from pipeline.measurement.classification import classify_marks
from pipeline.synthetic.phantom import DEFAULT_LESIONS, LEFT_FEMUR, LEFT_RIB, LUMBAR_SPINE, RIGHT_TIBIA, make_phantom
from tests.altered_scans import replace_counts
from tests.scans import needs_shared, read_shared_scan
from tests.spots import get_suspicious_lesions, make_lesion

JOINT_POSITIONS = {
    Subsite.KNEE: (88, 605),
    Subsite.ANKLE: (92, 765),
    Subsite.FOOT: (170, 800),
    Subsite.ELBOW: (38, 305),
    Subsite.HAND: (32, 455),
}


@pytest.fixture(scope="module")
def mark(model):
    """A rib lesion's mark, of which the detector is sure."""
    mark = measure_scan(make_phantom(lesions=[LEFT_RIB]), model).lesions[0].marks[0]
    return replace(
        mark, score=0.95, candidate=replace(mark.candidate, score=0.95, logit=2, kind=LesionClass.METASTASIS)
    )


def classify(marks, thresholds):
    return [mark.candidate.kind for mark in classify_marks(marks, thresholds, view_count=2)]


@pytest.mark.parametrize("subsite", JOINT_POSITIONS)
def test_analyse_scan_names_a_hot_joint_and_does_not_suspect_it(model, subsite):
    analysis = analyse_scan(
        make_phantom(lesions=[make_lesion(*JOINT_POSITIONS[subsite], anterior=300, posterior=200)]), model
    )

    assert not analysis.suspicious
    assert subsite in [lesion.subsite for lesion in analysis.lesions]


@pytest.mark.parametrize(
    "lesion",
    [
        RIGHT_TIBIA,
        LEFT_FEMUR,
        LUMBAR_SPINE,
        make_lesion(88, 440, anterior=150, posterior=120),
        make_lesion(58, 190, anterior=200, posterior=120),
    ],
    ids=["tibial shaft", "femoral shaft", "spine", "hip", "shoulder"],
)
def test_analyse_scan_suspects_one_clear_lesion_outside_the_limb_joints(model, lesion):
    assert len(get_suspicious_lesions(analyse_scan(make_phantom(lesions=[lesion]), model))) == 1


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_classify_marks_makes_a_joint_or_an_off_bone_spot_equivocal(model, mark, is_calibrated):
    thresholds = model.thresholds if is_calibrated else Thresholds(metastasis=0.25, equivocal=0.125)
    doubtful = [replace(mark, subsite=Subsite.KNEE), replace(mark, site=Site.OUTSIDE_SKELETON, subsite=None)]

    assert classify(doubtful, thresholds) == [LesionClass.EQUIVOCAL] * 2
    assert classify([mark, mark, *doubtful], thresholds) == [LesionClass.METASTASIS] * 2 + [LesionClass.EQUIVOCAL] * 2


def test_classify_marks_suspects_a_faint_spot_only_among_others(model, mark):
    faint = replace(mark, score=0.5, uptake_ratio=1.5, candidate=replace(mark.candidate, score=0.5, logit=0))

    assert classify([faint], model.thresholds) == [LesionClass.EQUIVOCAL]
    assert classify([faint] * 8, model.thresholds) == [LesionClass.METASTASIS] * 8


@pytest.mark.parametrize("threshold", [None, 0.05, 0.8, 0.999])
def test_analyse_scan_keeps_score_classes_and_verdict_consistent(threshold):
    faint = [replace(spot, anterior=spot.anterior / 3, posterior=spot.posterior / 3) for spot in DEFAULT_LESIONS]
    model = Model(threshold=threshold)
    for lesions in ((), faint[:1], faint, DEFAULT_LESIONS):
        analysis = analyse_scan(make_phantom(lesions=lesions), model)
        findings = [finding for view in analysis.views for finding in view.findings + view.faint]

        assert analysis.score == max((finding.score for finding in findings), default=0)
        assert analysis.suspicious == (analysis.score >= analysis.threshold)
        assert all(
            (finding.kind is LesionClass.METASTASIS) == (finding.score >= analysis.threshold) for finding in findings
        )


def test_analyse_scan_names_activity_outside_the_body(model):
    analysis = analyse_scan(make_phantom(lesions=[make_lesion(22, 690, anterior=400, posterior=200)]), model)

    (drop,) = (lesion for lesion in analysis.lesions if lesion.subsite is Subsite.OUTSIDE_BODY)
    assert (drop.kind, analysis.suspicious, analysis.burden.involvement_percent) == (LesionClass.BENIGN, False, 0)


def test_analyse_scan_ignores_a_catheter_but_not_a_lesion_beside_it(model):
    y, x = np.indices((1024, 256))
    tube = 120 * np.exp(-0.5 * ((x - 128 - 12 * np.sin(y / 35)) / 1.6) ** 2) * (y > 470) * (y < 790)
    scan = make_phantom(
        lesions=[RIGHT_TIBIA, make_lesion(128 + 12 * np.sin(700 / 35), 700, anterior=300, posterior=300)]
    )
    scan = replace_counts(scan, [scan.views[0].counts + tube, scan.views[1].counts + tube[:, ::-1]])

    assert [lesion.subsite for lesion in get_suspicious_lesions(analyse_scan(scan, model))] == [Subsite.TIBIA]
    assert measure_scan(scan, model).views[0].catheter.any(1).sum() > 100


@needs_shared
@pytest.mark.parametrize("patient", ["2767", "2804"], ids=["catheter", "speck in the air"])
def test_analyse_scan_counts_nothing_off_the_bones_of_real_patients(model, patient):
    sites = {lesion.site for lesion in get_suspicious_lesions(analyse_scan(read_shared_scan(patient), model))}

    assert not sites & {Site.OUTSIDE_SKELETON, Site.LOWER_LEG_OR_FOOT}
