"""Finds the patient's own midline, which bends with a curved spine, a turned head and legs that lie to one side."""

import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import Site
from pipeline.inference.skeleton import Region, SiteMap, select_sites

SPINE = (Site.CERVICAL_SPINE, Site.THORACIC_SPINE, Site.LUMBAR_SPINE, Site.SACRUM)

_MEDIAN_ROWS = 15
_MIN_LEGS_WIDTH = 12
"""Cells from the outside of one leg to the outside of the other."""


def find_midline(sites: SiteMap) -> NDArray[np.float64]:
    """Return the midline's column in each row, in cells. Without any bone it is the canvas's axis."""
    row_count, column_count = sites.shape
    trunk = select_sites(sites, Site.SKULL, Site.STERNUM, *SPINE)
    legs = select_sites(sites, Site.FEMUR, Site.LOWER_LEG_OR_FOOT)
    is_trunk_row = trunk.sum(1) >= 4
    known_rows = np.flatnonzero(is_trunk_row | _has_both_legs(legs))
    if not known_rows.size:
        return np.full(row_count, column_count / 2)
    start, stop = _find_column_bounds(np.where(is_trunk_row[:, None], trunk, legs)[known_rows])
    centres = np.pad((start + stop) / 2, _MEDIAN_ROWS // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(centres, _MEDIAN_ROWS)
    return np.asarray(np.interp(np.arange(row_count), known_rows, np.median(windows, axis=1)))


def _has_both_legs(legs: Region) -> Region:
    """Tell which rows show two legs of similar width: the middle of an amputee's one leg is no midline."""
    run_numbers = (legs & ~np.roll(legs, 1, axis=1)).cumsum(1, dtype=np.uint8)
    first_fraction = (legs & (run_numbers == 1)).sum(1) / np.maximum(legs.sum(1), 1)
    start, stop = _find_column_bounds(legs)
    is_balanced = np.abs(first_fraction - 0.5) < 0.2
    return np.asarray((run_numbers[:, -1] == 2) & is_balanced & (stop - start >= _MIN_LEGS_WIDTH))


def _find_column_bounds(cells: Region) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    return cells.argmax(1), cells.shape[1] - cells[:, ::-1].argmax(1)
