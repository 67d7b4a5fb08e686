import subprocess

import numpy as np
import pytest

from pipeline.analyse import analyse_scan
from pipeline.analysis import LesionClass
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import DEFAULT_LESIONS, LEFT_FEMUR, RIGHT_TIBIA, make_phantom
from tests.servers import find_program


def test_make_phantom_repeats_pixels_for_a_seed_in_a_new_study():
    first, repeated, other = make_phantom(seed=1), make_phantom(seed=1), make_phantom(seed=2)
    np.testing.assert_array_equal(first.views[0].counts, repeated.views[0].counts)
    assert not np.array_equal(first.views[0].counts, other.views[0].counts)
    assert first.study_uid != repeated.study_uid


def test_make_phantom_has_the_requested_counts():
    assert sum(view.counts.sum() for view in make_phantom(lesions=(), counts=5e5).views) == pytest.approx(1e6, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_make_phantom_without_lesions_is_not_suspicious(seed, model):
    assert analyse_scan(make_phantom(lesions=(), seed=seed), model).suspicious is False


def test_phantom_lesions_lie_at_their_stated_sites(model):
    spots = (*DEFAULT_LESIONS, LEFT_FEMUR, RIGHT_TIBIA)
    lesions = analyse_scan(make_phantom(lesions=spots), model).lesions
    assert {(lesion.site, lesion.side) for lesion in lesions if lesion.kind is not LesionClass.BENIGN} == {
        (spot.site, spot.side) for spot in spots
    }


def test_make_nm_dataset_is_valid_dicom(tmp_path):
    for dataset in (make_nm_dataset(make_phantom()), *make_view_datasets(make_phantom())):
        dataset.save_as(tmp_path / "object.dcm")
        report = subprocess.run(
            [find_program("dciodvfy"), tmp_path / "object.dcm"], capture_output=True, text=True
        ).stderr
        assert "NMImage" in report
        assert "Error" not in report
