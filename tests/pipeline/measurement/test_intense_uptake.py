import numpy as np
import pytest

from pipeline.analyse import analyse_scan
from pipeline.analysis import LesionClass, Site, Subsite
from pipeline.inference.detector import STRIDE, Output
from pipeline.inference.model import Model
from pipeline.inference.skeleton import select_subsites
from pipeline.synthetic.phantom import make_phantom
from tests.added_disease import HostScan
from tests.spots import make_lesion


class BlindModel(Model):
    """Its detector finds nothing and has no segmentation, as the worst model of a site or an old release might."""

    def run(self, network, batch):
        if network != "detector":
            return super().run(network, batch)
        return np.full((1, Output.EXTENT, batch.shape[2] // STRIDE, batch.shape[3] // STRIDE), -12, np.float32)


@pytest.fixture(scope="module")
def blind_model():
    return BlindModel()


@pytest.fixture(scope="module")
def host(model):
    return HostScan(make_phantom(lesions=()), model)


@pytest.mark.parametrize("name", ["three vertebrae", "one vertebra", "hemipelvis", "femur", "sacrum", "pubis", "knee"])
def test_intense_bone_is_equivocal_whatever_the_detector(blind_model, host, name):
    regions = host.select_large_lesions() | {
        "pubis": select_subsites(host.view.subsites, Subsite.PUBIS),
        "knee": select_subsites(host.view.subsites, Subsite.KNEE) & (host.view.uptake > 0.7) & (host.x < 50),
    }

    analysis = analyse_scan(host.raise_uptake(regions[name], 8, np.random.default_rng(0)), blind_model)

    assert host.measure_coverage(analysis, regions[name], [LesionClass.EQUIVOCAL]) > 0.5
    assert Site.OUTSIDE_SKELETON not in [lesion.site for lesion in analysis.lesions]


@pytest.mark.parametrize(
    "lesions",
    [
        [],
        [make_lesion(128, 425, anterior=900, posterior=400, sigma=7)],
        [make_lesion(150, 318, anterior=150, posterior=500, sigma=5)],
        [make_lesion(38, 305, anterior=3000, posterior=1000, sigma=4)],
        [make_lesion(224, 440, anterior=3000, posterior=1000, sigma=4)],
    ],
    ids=["normal", "bladder", "kidney", "injection at the elbow", "injection in the hand"],
)
def test_urine_and_injection_sites_do_not_trigger_the_rule(blind_model, lesions):
    assert analyse_scan(make_phantom(lesions=lesions), blind_model).lesions == ()
