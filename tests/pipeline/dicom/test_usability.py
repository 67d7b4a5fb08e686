from dataclasses import replace

import cv2
import numpy as np
import pytest

from pipeline.analyse import analyse_scan
from pipeline.analysis import RefusalError, Status
from pipeline.dicom.reading import read_scan
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.scans import SHARED, alter_body, map_counts, needs_shared, replace_views, store_side_by_side
from training.data import paraguay
from training.screening.bodies import amputate_limb, make_other_tracer, raise_arms

SCAN = make_phantom()
STATIC = ["ORIGINAL", "PRIMARY", "STATIC", "EMISSION"]
STORAGE_FAULTS = [
    (lambda counts: counts.max() - counts, None, "inverted"),
    (lambda counts: 65535 - counts, None, "inverted"),
    (lambda counts: counts + 1024, None, "no Rescale Intercept"),
    (np.rot90, None, "on its side"),
    (lambda counts: np.rot90(counts, -1), None, "on its side"),
    (np.copy, (1, 1), "pixel size of 1 mm"),
    (np.copy, (0.6, 0.6), "pixel size of 0.6 mm"),
    (np.copy, (4.52, 4.52), "pixel size of 4.52 mm"),
    (np.copy, (4.52, 2.26), "pixel size of 4.52 by 2.26 mm"),
    (lambda counts: 4095 - np.flipud(counts), (1, 1), "inverted"),
]


def get_refusal(scan, model, **attributes):
    with pytest.raises(RefusalError) as raised:
        read_scan([make_nm_dataset(scan, **attributes)], model)
    return raised.value


@pytest.mark.parametrize(
    ("function", "spacing_mm", "expected"),
    [
        *STORAGE_FAULTS,
        (lambda counts: 255 * (cv2.GaussianBlur(counts, (0, 0), 4) > 2), None, "saturated"),
        (np.copy, (0.226, 0.226), "no camera makes 256 by 1024 pixels of 0.226 mm"),
        (np.copy, (1e6, 1e6), "no camera makes"),
        (lambda counts: counts[50:290], None, "only part of the body"),
    ],
)
def test_check_view_reports_an_unreadable_bone_scan_with_its_cause(function, spacing_mm, expected, model):
    refusal = get_refusal(map_counts(SCAN, function, spacing_mm=spacing_mm or (2.26, 2.26)), model)
    assert refusal.status is Status.NOT_ASSESSABLE
    assert expected in refusal.reason


@pytest.mark.parametrize(("function", "spacing_mm"), [fault[:2] for fault in STORAGE_FAULTS])
def test_check_view_skips_another_tracer_despite_a_storage_fault(function, spacing_mm, model):
    other_tracer = alter_body(SCAN, lambda _, body, rng: make_other_tracer(body, rng))
    assert (
        get_refusal(map_counts(other_tracer, function, spacing_mm=spacing_mm or (2.26, 2.26)), model).status
        is Status.SKIPPED
    )


def test_check_view_reports_inverted_views_side_by_side(model):
    (dataset,) = store_side_by_side(map_counts(SCAN, lambda counts: 4095 - counts))
    with pytest.raises(RefusalError, match="inverted"):
        read_scan([dataset], model)


def test_check_view_skips_a_spot_view_that_is_not_labelled_whole_body(model):
    spot_view = map_counts(SCAN, lambda counts: np.pad(counts[150:330], ((422, 422), (0, 0))))
    assert get_refusal(spot_view, model, ImageType=STATIC).status is Status.SKIPPED


def test_check_view_counts_rescaled_values(model):
    thinned = map_counts(SCAN, lambda counts: 100 * np.random.default_rng(0).binomial(counts.astype(int), 0.05))
    refusal = get_refusal(thinned, model, RescaleSlope=0.01, RescaleIntercept=0)
    assert refusal.status is Status.NOT_ASSESSABLE
    assert "too few counts" in refusal.reason


def test_read_scan_does_not_skip_a_scan_with_an_unassessable_view(model):
    anterior, posterior = SCAN.views
    flood, inverted = np.full_like(anterior.counts, 100), 4095 - posterior.counts
    scan = replace_views(SCAN, replace(anterior, counts=flood), replace(posterior, counts=inverted))
    assert get_refusal(scan, model).status is Status.NOT_ASSESSABLE


@pytest.mark.parametrize(("spacing_mm", "is_plausible"), [(1.55, False), (2, True), (2.6, True), (3.2, False)])
def test_read_scan_warns_of_an_implausible_body_size(spacing_mm, is_plausible, model):
    scan = read_scan([make_nm_dataset(SCAN, PixelSpacing=[spacing_mm] * 2)], model)
    assert ["implausible" in warning for warning in scan.warnings] == ([] if is_plausible else [True])


@pytest.mark.parametrize("last_row", [480, 560, 660])
def test_read_scan_does_not_blame_the_pixel_size_for_a_shortened_sweep(last_row, model):
    assert read_scan([make_nm_dataset(map_counts(SCAN, lambda counts: counts[:last_row]))], model).warnings == ()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("function", [amputate_limb, raise_arms])
def test_read_scan_accepts_amputees_and_raised_arms(function, seed, model):
    scan = read_scan([make_nm_dataset(alter_body(SCAN, function, seed))], model)
    assert (len(scan.views), scan.warnings) == (2, ())
    assert analyse_scan(scan, model).status is Status.ANALYSED


def test_read_scan_warns_of_a_saturated_skeleton(model):
    scan = read_scan([make_nm_dataset(map_counts(SCAN, lambda counts: counts.clip(max=15)))], model)
    assert ["saturated" in warning for warning in scan.warnings] == [True]


@needs_shared
@pytest.mark.parametrize("gain", [8, 16, 30])
def test_read_scan_keeps_views_and_sides_under_intense_axial_disease(gain, model):
    for case in paraguay.read_cases(SHARED / "paraguay")[:15]:
        real = case.read()
        anterior, posterior = real.views
        both = cv2.GaussianBlur(anterior.counts + np.fliplr(posterior.counts), (0, 0), 3)
        is_diseased = both > np.quantile(both, 0.87)
        is_diseased[:130] = is_diseased[480:] = False
        gains = 1 + (gain - 1) * cv2.GaussianBlur(is_diseased.astype(np.float32), (0, 0), 2)
        diseased = replace_views(
            real,
            replace(anterior, counts=anterior.counts * gains),
            replace(posterior, counts=posterior.counts * np.fliplr(gains)),
        )
        scan = read_scan([make_nm_dataset(diseased)], model)
        assert (len(scan.views), scan.sides_known) == (2, True), case.name


@needs_shared
def test_read_scan_accepts_the_second_hospital_without_warnings(model):
    for case in paraguay.read_cases(SHARED / "paraguay"):
        scan = read_scan([make_nm_dataset(case.read())], model)
        assert (len(scan.views), scan.warnings) == (2, ()), case.name
