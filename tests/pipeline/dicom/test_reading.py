from dataclasses import replace

import cv2
import numpy as np
import pytest
from pydicom.pixels import apply_modality_lut

from pipeline.analyse import analyse_scan
from pipeline.analysis import RefusalError, Side, Status
from pipeline.dicom.header import Header
from pipeline.dicom.objects import read_instance
from pipeline.dicom.pairing import pair_instances
from pipeline.dicom.reading import read_scan
from pipeline.inference.screening import screen_view
from pipeline.scan import ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import LEFT_RIB, make_phantom
from tests import scans
from tests.scans import (
    SHARED,
    VARIANTS,
    add_ge_tags,
    map_counts,
    mirror_view,
    needs_shared,
    replace_views,
    round_trip_dataset,
)
from training.data import bs80k, paraguay

SCAN = make_phantom(lesions=[LEFT_RIB])
ANTERIOR, POSTERIOR = SCAN.views


def get_refusal(datasets, model):
    with pytest.raises(RefusalError) as raised:
        read_scan(datasets, model)
    return raised.value


def has_warning(scan, text):
    return any(text in warning for warning in scan.warnings)


def draw_soft_tissue(counts):
    """Draw a body's outline with a heart, a liver and a bladder."""
    body = (cv2.GaussianBlur(counts, (0, 0), 3) > 3).astype(np.float32)
    for centre, radii in (((140, 245), (22, 20)), ((105, 290), (35, 25)), ((128, 430), (14, 12))):
        cv2.ellipse(body, centre, radii, 0, 0, 360, 5, cv2.FILLED)
    return np.random.default_rng(0).poisson(15 * cv2.GaussianBlur(body, (0, 0), 4))


def draw_text(counts):
    screen = np.zeros(counts.shape, np.uint8)
    for row in range(40, 1000, 30):
        cv2.putText(screen, f"Counts {row * 371}", (10, row), 0, 0.7, 255)
    return screen


@pytest.mark.parametrize("name", VARIANTS)
def test_read_scan_locates_a_left_rib_lesion_in_every_variant(name, model):
    datasets = [round_trip_dataset(dataset) for dataset in VARIANTS[name].store(SCAN)]
    (acquisition,) = pair_instances(map(Header.from_dataset, datasets)).acquisitions
    assert acquisition.complete
    scan = read_scan(datasets, model)
    assert [view.aspect for view in scan.views] == list(ViewPosition)
    posterior = analyse_scan(scan, model).views[1]
    mark = max(posterior.findings, key=lambda finding: finding.score)
    assert mark.side is Side.LEFT
    (source,) = (dataset for dataset in datasets if dataset.SOPInstanceUID == posterior.sop_instance_uid)
    frame = apply_modality_lut(source.pixel_array, source).reshape(-1, source.Rows, source.Columns)[posterior.frame - 1]
    x0, y0, x1, y1 = map(round, mark.box)
    assert frame[y0:y1, x0:x1].mean() > 0.8 * frame[frame > 0].mean() * 4


def test_read_scan_leaves_a_plain_scan_unchanged(model):
    scan = read_scan([make_nm_dataset(SCAN)], model)
    assert (scan.study_uid, scan.sides_known, scan.warnings) == (SCAN.study_uid, True, ())
    assert [(view.frame, view.mirrored) for view in scan.views] == [(1, False), (2, False)]
    np.testing.assert_array_equal([view.counts for view in scan.views], [ANTERIOR.counts, POSTERIOR.counts])


@pytest.mark.parametrize("view", SCAN.views)
@pytest.mark.parametrize("attributes", [{}, {"DetectorInformationSequence": None}])
def test_read_scan_orients_a_single_view(view, attributes, model):
    scan = read_scan([make_nm_dataset(replace_views(SCAN, view), **attributes)], model)
    assert ([result.aspect for result in scan.views], scan.sides_known) == ([view.aspect], True)


def test_read_scan_overrules_a_wrong_tag_with_a_warning(model):
    scan = read_scan([make_nm_dataset(replace_views(SCAN, replace(POSTERIOR, aspect=ViewPosition.ANTERIOR)))], model)
    assert scan.views[0].aspect is ViewPosition.POSTERIOR
    assert has_warning(scan, "tagged anterior was read as the posterior")


def test_read_scan_selects_undescribed_windows_by_counts(model):
    scatter = map_counts(SCAN, lambda counts: 0.4 * cv2.GaussianBlur(counts, (0, 0), 2))
    dataset = make_nm_dataset(replace_views(SCAN, *scatter.views, *SCAN.views), EnergyWindowInformationSequence=None)
    assert [view.frame for view in read_scan([dataset], model).views] == [3, 4]


def test_read_scan_does_not_pair_two_untagged_anteriors(model):
    scan = read_scan(
        make_view_datasets(replace_views(SCAN, ANTERIOR, ANTERIOR), DetectorInformationSequence=None), model
    )
    assert [view.aspect for view in scan.views] == [ViewPosition.ANTERIOR]
    assert has_warning(scan, "more than once")


@pytest.mark.parametrize("posterior", [POSTERIOR, mirror_view(POSTERIOR)])
def test_read_scan_resolves_the_ge_mirror_flag_by_pixels(posterior, model):
    dataset = add_ge_tags(
        make_nm_dataset(replace_views(SCAN, ANTERIOR, posterior)), ["WB_E", "WB_F"], orientations=[0, 1]
    )
    scan = read_scan([dataset], model)
    assert (scan.sides_known, scan.views[1].mirrored) == (True, posterior is not POSTERIOR)


@pytest.mark.parametrize(
    "dataset",
    [
        add_ge_tags(make_nm_dataset(replace_views(SCAN, POSTERIOR)), ["WB_F"], orientations=[1]),
        make_nm_dataset(replace_views(SCAN, replace(mirror_view(POSTERIOR), mirrored=True))),
        make_nm_dataset(replace_views(SCAN, replace(mirror_view(ANTERIOR), mirrored=True), POSTERIOR)),
        make_nm_dataset(map_counts(SCAN, np.fliplr, mirrored=True)),
        make_nm_dataset(replace_views(SCAN, mirror_view(ANTERIOR), POSTERIOR)),
    ],
)
def test_read_scan_names_no_side_if_mirroring_is_uncertain(dataset, model):
    analysis = analyse_scan(read_scan([dataset], model), model)
    assert has_warning(analysis, "no side is named")
    assert {lesion.side for lesion in analysis.lesions} == {None}


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (np.zeros_like, Status.NOT_ASSESSABLE),
        (lambda counts: np.random.default_rng(0).binomial(counts.astype(int), 0.01), Status.NOT_ASSESSABLE),
        (lambda counts: np.random.default_rng(0).poisson(20, counts.shape), Status.SKIPPED),
        (lambda counts: np.full_like(counts, 100), Status.SKIPPED),
        (lambda counts: 255 - (3 * counts).clip(max=255), Status.NOT_ASSESSABLE),
        (lambda counts: cv2.GaussianBlur(counts, (0, 0), 10), Status.SKIPPED),
        (lambda counts: np.pad(counts[150:330], ((422, 422), (0, 0))), Status.NOT_ASSESSABLE),
        (draw_soft_tissue, Status.SKIPPED),
        (draw_text, Status.SKIPPED),
    ],
)
def test_read_scan_refuses_an_image_without_a_skeleton(function, status, model):
    assert get_refusal([make_nm_dataset(map_counts(SCAN, function))], model).status is status


@pytest.mark.parametrize("function", [np.flipud, np.flip])
def test_read_scan_reports_an_upside_down_scan(function, model):
    error = get_refusal([make_nm_dataset(map_counts(SCAN, function))], model)
    assert error.status is Status.NOT_ASSESSABLE
    assert "upside down" in error.reason


def test_read_scan_ignores_an_empty_frame_when_screening_its_partner(model, monkeypatch):
    def screen_uncertainly(view, model):
        return replace(screen_view(view, model), skeleton_logit=3 if view.counts.any() else -10)

    monkeypatch.setattr("pipeline.dicom.reading.screen_view", screen_uncertainly)
    scan = read_scan(
        [make_nm_dataset(replace_views(SCAN, ANTERIOR, replace(POSTERIOR, counts=0 * POSTERIOR.counts)))], model
    )
    assert [view.aspect for view in scan.views] == [ViewPosition.ANTERIOR]


def test_read_scan_skips_a_child(model):
    assert get_refusal([make_nm_dataset(SCAN, PatientAge="012Y")], model).status is Status.SKIPPED


@pytest.mark.parametrize(("age", "unknown"), [(None, True), ("000Y", True), ("061Y", False)])
def test_read_scan_warns_if_the_age_is_unknown(age, unknown, model):
    scan = read_scan([make_nm_dataset(SCAN, PatientBirthDate="", PatientAge=age)], model)
    assert has_warning(scan, "age is not stated") is unknown


def test_read_scan_fails_for_views_of_two_patients(model):
    anterior, posterior = make_view_datasets(SCAN)
    posterior.PatientID = "another"
    assert get_refusal([anterior, posterior], model).status is Status.FAILED


@pytest.mark.parametrize(("content", "reason"), [(bytes(100), "truncated"), (bytes(2 * 256 * 1024), "empty")])
def test_read_scan_leaves_out_only_the_damaged_view(content, reason, model):
    anterior, posterior = make_view_datasets(SCAN)
    anterior.PixelData = content
    scan = read_scan([anterior, posterior], model)
    assert [view.aspect for view in scan.views] == [ViewPosition.POSTERIOR]
    assert has_warning(scan, reason)


@pytest.mark.parametrize(
    ("attributes", "text"),
    [
        ({"PixelSpacing": ""}, "assume 2.26 mm"),
        ({"StudyDate": "01/02/2026", "AcquisitionDate": None}, "01/02/2026 is ambiguous"),
        ({"LossyImageCompression": "01"}, "compressed with loss"),
        ({"SeriesDescription": "Enhanced"}, "enhanced"),
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_read_scan_warns_of_storage_defects(attributes, text, model):
    assert has_warning(read_scan([make_nm_dataset(SCAN, **attributes)], model), text)


@needs_shared
def test_read_scan_orients_real_scans_without_tags(model):
    for real in scans.read_real_scans(20):
        anterior, posterior = real.views
        for stored in (posterior, mirror_view(posterior)):
            scan = read_scan(
                [make_nm_dataset(replace_views(real, stored, anterior), DetectorInformationSequence=None)], model
            )
            assert [(view.frame, view.mirrored) for view in scan.views] == [(2, False), (1, stored is not posterior)]
            assert scan.sides_known or stored is not posterior


@needs_shared
def test_read_scan_accepts_high_contrast_superscans(model):
    for real in scans.read_real_scans(20):
        superscan = map_counts(real, lambda counts: cv2.GaussianBlur(counts, (0, 0), 1).clip(max=50) ** 3 / 300)
        assert len(read_scan([make_nm_dataset(superscan)], model).views) == 2


@needs_shared
def test_read_scan_gives_equal_marks_for_each_lossless_encoding(model):
    marks = set()
    for encoding in ("uncompressed", "rle", "jpeg-lossless", "jpegls-lossless", "j2k-lossless"):
        scan = read_scan([read_instance(SHARED / f"dicom/bone-scan/ge-millennium-anterior-{encoding}.dcm")], model)
        assert (scan.sides_known, len(scan.warnings), has_warning(scan, "age is not stated")) == (True, 1, True)
        (view,) = analyse_scan(scan, model).views
        marks.add((view.aspect, view.score, view.findings))
    assert [aspect for aspect, *_ in marks] == [ViewPosition.ANTERIOR]


@needs_shared
def test_read_scan_warns_of_lossy_encodings_or_refuses_them(model):
    def read_encoding(encoding):
        return [read_instance(SHARED / f"dicom/bone-scan/ge-millennium-anterior-{encoding}.dcm")]

    assert all(
        has_warning(read_scan(read_encoding(name), model), "with loss") for name in ("jpegls-near", "jpeg-12bit")
    )
    assert get_refusal(read_encoding("j2k-lossy"), model).status is Status.NOT_ASSESSABLE


@needs_shared
def test_read_scan_names_no_side_for_a_real_mirrored_anterior(model):
    known_failure = [case for case in bs80k.read_cases(SHARED / "bs80k") if case.patient == "2994"]
    for case in (*known_failure, *scans.read_validation_cases()[:20], *paraguay.read_cases(SHARED / "paraguay")[:20]):
        real = case.read()
        dataset = make_nm_dataset(replace_views(real, mirror_view(real.views[0]), real.views[1]))
        assert not read_scan([dataset], model).sides_known, case.name


def test_read_scan_pairs_views_whose_identity_an_archive_completed(model):
    anterior, posterior = make_view_datasets(SCAN)
    posterior.update({"PatientName": "PHANTOM^BONE^A", "IssuerOfPatientID": "PACS"})
    assert len(read_scan([anterior, posterior], model).views) == 2
