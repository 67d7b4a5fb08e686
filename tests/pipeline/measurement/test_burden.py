import numpy as np
import pytest

from pipeline.analyse import Prior, analyse_reviewed_scan, analyse_scan
from pipeline.analysis import Label, Site
from pipeline.synthetic.phantom import make_phantom
from tests.added_disease import HostScan
from tests.scans import needs_shared, read_shared_scan
from tests.spots import get_suspicious_lesions

REPEATABILITY = 0.3


@pytest.fixture(scope="module")
def host(model):
    return HostScan(make_phantom(lesions=()), model)


@pytest.mark.parametrize("factor", [4, 16])
@pytest.mark.parametrize("name", ["three vertebrae", "one vertebra", "hemipelvis", "femur"])
def test_large_lesion_is_one_metastasis_with_its_whole_area(model, host, name, factor):
    region = host.select_large_lesions()[name]

    analysis = analyse_scan(host.raise_uptake(region, factor, np.random.default_rng(0)), model)

    assert len(get_suspicious_lesions(analysis)) == 1
    assert host.measure_coverage(analysis, region) > 0.75
    assert analysis.burden.involvement_percent == pytest.approx(host.compute_involvement(region), rel=0.3, abs=0.15)
    assert not analysis.superscan


@pytest.mark.parametrize("seed", range(4))
def test_more_disease_never_clears_a_scan_or_lowers_its_burden(model, host, seed):
    rng = np.random.default_rng(seed)
    region, factor = host.draw_region(rng.uniform(0.3, 3), rng, is_focal=seed % 2), rng.uniform(4, 6)
    more = region | host.draw_region(2, rng, is_focal=seed < 2)

    before, *worse = (
        analyse_scan(host.raise_uptake(*disease, rng), model)
        for disease in ((region, factor), (region, 3 * factor), (more, factor))
    )

    assert before.suspicious
    for after in worse:
        assert after.suspicious
        assert after.burden.involvement_percent > before.burden.involvement_percent - REPEATABILITY


def test_involvement_does_not_fall_when_vertebrae_grow_hotter(model, host):
    region, rng = host.select_large_lesions()["three vertebrae"], np.random.default_rng(0)

    analysis = analyse_scan(host.raise_uptake(region, 8, rng), model, prior=Prior(host.raise_uptake(region, 3, rng)))

    assert analysis.comparison.involvement_change_percent > -0.05
    assert [lesion.change for lesion in get_suspicious_lesions(analysis)] == ["persistent"]


def test_signing_a_large_lesion_unchanged_keeps_its_burden(model, host):
    scan = host.raise_uptake(host.select_large_lesions()["hemipelvis"], 6, np.random.default_rng(0))
    analysis = analyse_scan(scan, model)
    labels = {view.aspect: [Label(finding.kind, finding.box) for finding in view.findings] for view in analysis.views}

    assert analyse_reviewed_scan(scan, model, labels).burden == analysis.burden


@needs_shared
@pytest.mark.parametrize(("patient", "site", "min_area_cm2"), [("379", Site.PELVIS, 50), ("2886", Site.FEMUR, 50)])
def test_real_confluent_disease_is_outlined_whole(model, patient, site, min_area_cm2):
    lesions = get_suspicious_lesions(analyse_scan(read_shared_scan(patient), model))

    assert max(lesion.area_mm2 for lesion in lesions if lesion.site is site) > 100 * min_area_cm2


@needs_shared
def test_superscan_is_not_flagged_for_a_real_hot_hemipelvis(model):
    host = HostScan(read_shared_scan("2591"), model)
    scan = host.raise_uptake(host.select_large_lesions()["hemipelvis"], 3, np.random.default_rng(0))

    analysis = analyse_scan(scan, model)

    assert (analysis.superscan, analysis.suspicious) == (False, True)
