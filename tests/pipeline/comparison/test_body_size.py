import numpy as np
import pytest

from pipeline.analyse import Prior, analyse_scan
from pipeline.comparison.body_size import are_different_bodies
from pipeline.synthetic.phantom import make_phantom
from tests.added_disease import HostScan
from tests.altered_scans import move_patient
from tests.scans import map_counts
from tests.spots import blank_window


@pytest.mark.parametrize("scale", [0.9, 1.1])
def test_analyse_scan_withholds_the_comparison_with_another_body(model, scale):
    other = map_counts(make_phantom(seed=1), lambda counts: counts, spacing_mm=(2.26 * scale,) * 2)

    analysis = analyse_scan(make_phantom(), model, prior=Prior(other))

    assert analysis.comparison is None
    assert [lesion.change for lesion in analysis.lesions] == [None] * len(analysis.lesions)
    assert "may be another patient's" in analysis.impression


def test_are_different_bodies_ignores_disease_position_and_truncation(model):
    host, rng = HostScan(make_phantom(lesions=()), model), np.random.default_rng(0)
    diseased = host.raise_uptake(host.draw_region(12, rng, is_focal=False), 8, rng)

    for scan in (
        diseased,
        move_patient(host.scan, shift_x=20, shift_y=30, degrees=5),
        blank_window(host.scan, np.s_[520:]),
    ):
        assert not are_different_bodies(host.views, HostScan(scan, model).views)
