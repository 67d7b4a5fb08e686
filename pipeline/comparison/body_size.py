"""Tells whether two scans plainly show different bodies, from the dimensions of their skeletons."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import Site
from pipeline.inference.skeleton import select_sites
from pipeline.measurement.anatomy import Anatomy

_WIDTHS = (Site.SKULL, Site.SCAPULA, Site.RIB, Site.PELVIS)
_DISTANCES = ((Site.SCAPULA, Site.SACRUM), (Site.SKULL, Site.PELVIS), (Site.PELVIS, Site.FEMUR))
_MAX_DIFFERENCE = 0.04
"""The median relative difference of the dimensions, so that pose, disease or truncation may change a few of them."""
_MIN_DIMENSION_COUNT = 6


def are_different_bodies(first: Sequence[Anatomy], second: Sequence[Anatomy]) -> bool:
    """Compare the views that both scans have. With too few dimensions, the bodies are taken to be the same."""
    pairs = [(one, other) for one in first for other in second if one.aspect is other.aspect]
    ratios = np.array([measure_skeleton(one) / measure_skeleton(other) for one, other in pairs]).ravel()
    ratios = ratios[ratios > 0]
    return len(ratios) >= _MIN_DIMENSION_COUNT and bool(np.median(np.abs(np.log(ratios))) > _MAX_DIFFERENCE)


def measure_skeleton(view: Anatomy) -> NDArray[np.float64]:
    """Measure the bones' widths, and the distances between their centres, in cells. NaN for a missing bone."""
    cells = {site: np.argwhere(select_sites(view.bones, site)) for site in {*_WIDTHS, Site.SACRUM, Site.FEMUR}}
    cells = {site: points if len(points) >= 50 else np.full((1, 2), np.nan) for site, points in cells.items()}
    widths = [cells[site][:, 1].std() for site in _WIDTHS]
    return np.array([*widths, *(cells[lower][:, 0].mean() - cells[upper][:, 0].mean() for upper, lower in _DISTANCES)])
