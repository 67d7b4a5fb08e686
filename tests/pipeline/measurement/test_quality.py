from dataclasses import replace

import numpy as np
import pytest

from pipeline.analyse import analyse_reviewed_scan
from pipeline.synthetic.phantom import make_phantom
from tests.scans import map_counts, replace_views
from tests.spots import blank_window, make_lesion


def get_only_warning(scan, model):
    analysis = analyse_reviewed_scan(scan, model, {})
    (warning,) = analysis.warnings
    assert warning in analysis.impression
    return warning


def test_warning_for_low_counts(model):
    assert get_only_warning(make_phantom(counts=4e5), model).startswith("Low counts")


@pytest.mark.parametrize(("kept", "missing"), [(0, "posterior"), (1, "anterior")])
def test_warning_names_the_missing_view(model, kept, missing):
    scan = make_phantom()

    assert f"The {missing} view is missing" in get_only_warning(replace_views(scan, scan.views[kept]), model)


@pytest.mark.parametrize(
    ("window", "edge"),
    [
        (np.s_[:95], "top"),
        (np.s_[:165], "top"),
        (np.s_[520:], "bottom"),
        (np.s_[720:], "bottom"),
        (np.s_[:, :60], "side"),
        (np.s_[:, :85], "side"),
    ],
)
def test_warning_for_a_body_truncated_by_padding(model, window, edge):
    assert f"cut off at the {edge}:" in get_only_warning(blank_window(make_phantom(), window), model)


@pytest.mark.parametrize("window", [np.s_[:, :40], np.s_[795:]], ids=["forearm", "toes"])
def test_no_warning_for_a_truncated_forearm_or_foot(model, window):
    assert analyse_reviewed_scan(blank_window(make_phantom(), window), model, {}).warnings == ()


def test_warning_for_a_body_truncated_by_the_frame(model):
    scan = map_counts(make_phantom(), lambda counts: counts[100:650])

    assert "cut off at the top and bottom:" in get_only_warning(scan, model)


def test_warning_for_a_bladder_that_hides_bone(model):
    scan = make_phantom(lesions=[make_lesion(128, 425, anterior=900, posterior=400, sigma=11)])

    assert "bladder" in get_only_warning(scan, model)


@pytest.mark.parametrize(("column", "row", "side"), [(38, 305, "right"), (224, 440, "left")])
def test_warning_for_an_injection_site_names_a_known_side(model, column, row, side):
    scan = make_phantom(lesions=[make_lesion(column, row, anterior=3000, posterior=1000, sigma=4)])

    assert f"in the {side} arm, possibly the injection site" in get_only_warning(scan, model)
    assert "in an arm" in get_only_warning(replace(scan, sides_known=False), model)


def test_warnings_from_reading_are_kept(model):
    assert get_only_warning(replace(make_phantom(), warnings=("It was compressed.",)), model) == "It was compressed."
