"""Recognises a superscan: the whole skeleton is bright, and the kidneys and soft tissue are faint."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.analysis import Site
from pipeline.inference.skeleton import dilate_region, select_sites
from pipeline.measurement.anatomy import Anatomy
from pipeline.scan import ViewPosition

SUPERSCAN_SCORE = 0.9
"""The lowest score of a superscan's views, which may hold no focal spot for the detector to score."""

_TRUNK_PARTS = (
    ((Site.RIB,), {ViewPosition.ANTERIOR: 0.88, ViewPosition.POSTERIOR: 0.8}),
    ((Site.THORACIC_SPINE, Site.LUMBAR_SPINE), {ViewPosition.ANTERIOR: 1.3, ViewPosition.POSTERIOR: 1.95}),
    ((Site.PELVIS,), {ViewPosition.ANTERIOR: 1.2, ViewPosition.POSTERIOR: 0.97}),
)
"""Each part's usual median uptake, relative to the whole trunk's."""
_MIN_CELLS = 30


class RelativeUptake(NamedTuple):
    """As a fraction of the uptake of the trunk's bones."""

    soft_tissue: float
    kidneys: float


_LIMITS = {ViewPosition.ANTERIOR: RelativeUptake(0.10, 0.33), ViewPosition.POSTERIOR: RelativeUptake(0.14, 0.62)}
"""Under 1% of the training patients are below both limits. The anterior shows less of the kidneys."""


def is_superscan(views: Sequence[Anatomy]) -> bool:
    """Judge the posterior view where there is one, since the kidneys lie at the back."""
    measured, limit = measure_relative_uptake(views[-1]), _LIMITS[views[-1].aspect]
    return measured is not None and measured.soft_tissue < limit.soft_tissue and measured.kidneys < limit.kidneys


def measure_relative_uptake(view: Anatomy) -> RelativeUptake | None:
    """Return None if the view lacks the loins, the thighs or a part of the trunk."""
    is_clear = ~dilate_region(view.bones > 0, 2, 2)
    loins = dilate_region(select_sites(view.bones, Site.LUMBAR_SPINE), 0, 14) & is_clear
    thighs = dilate_region(select_sites(view.bones, Site.FEMUR), 0, 6) & is_clear
    thighs &= ~select_sites(view.bones, Site.PELVIS).any(1, keepdims=True)
    parts = [(select_sites(view.bones, *sites), usual[view.aspect]) for sites, usual in _TRUNK_PARTS]
    if min(loins.sum(), thighs.sum(), *(cells.sum() for cells, _ in parts)) < _MIN_CELLS:
        return None
    # The faintest part decides, since in a superscan all are bright. One hot bone does not make one.
    bone = 1.08 * min(float(np.median(view.uptake[cells])) / usual for cells, usual in parts)
    soft_tissue, kidneys = float(np.median(view.uptake[thighs])), float(np.quantile(view.uptake[loins], 0.8))
    return RelativeUptake(soft_tissue / max(bone, 1e-6), kidneys / max(bone, 1e-6))
