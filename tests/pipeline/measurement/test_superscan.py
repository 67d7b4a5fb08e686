import numpy as np
import pytest

from pipeline.analyse import analyse_reviewed_scan, analyse_scan
from pipeline.synthetic.phantom import make_phantom
from tests.altered_scans import simulate_superscan
from tests.scans import needs_shared, read_real_scans, replace_views


@pytest.fixture(scope="module")
def superscan(model):
    return simulate_superscan(make_phantom(lesions=()), model, 4, np.random.default_rng(0))


@pytest.mark.parametrize("views", [slice(2), slice(1), slice(1, 2)])
def test_superscan_without_a_focal_spot_is_suspicious(model, superscan, views):
    analysis = analyse_scan(replace_views(superscan, *superscan.views[views]), model)

    assert analysis.superscan
    assert analysis.suspicious
    assert analysis.score >= 0.9
    assert (analysis.burden.extent_grade, analysis.burden.high_volume) == (4, True)
    assert analysis.impression.startswith("Superscan pattern")
    assert "No suspicious" not in analysis.impression


def test_superscan_follows_the_readers_verdict(model, superscan):
    assert analyse_reviewed_scan(superscan, model, {}).suspicious
    assert not analyse_reviewed_scan(superscan, model, {}, superscan=False).suspicious
    assert analyse_reviewed_scan(make_phantom(lesions=()), model, {}, superscan=True).suspicious


@needs_shared
def test_superscan_is_flagged_on_real_scans_only_once_simulated(model):
    rng = np.random.default_rng(0)
    for scan in read_real_scans(3):
        assert not analyse_reviewed_scan(scan, model, {}).superscan
        assert analyse_reviewed_scan(simulate_superscan(scan, model, 4, rng), model, {}).superscan
