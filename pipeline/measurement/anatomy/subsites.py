"""Subdivides the bones of the trunk and the skull, and locates the urinary tract, by their proportions.

Lengths are in the skeleton network's cells of 4.5 mm.
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import Site, Subsite
from pipeline.inference.skeleton import SUBSITE_LABEL, Region, SiteMap, select_sites
from pipeline.measurement.anatomy.limbs import LimbMaps, find_row_range
from pipeline.scan import ViewPosition

_THIRDS = {
    Site.CERVICAL_SPINE: (Subsite.UPPER_CERVICAL_SPINE, Subsite.MIDDLE_CERVICAL_SPINE, Subsite.LOWER_CERVICAL_SPINE),
    Site.THORACIC_SPINE: (Subsite.UPPER_THORACIC_SPINE, Subsite.MIDDLE_THORACIC_SPINE, Subsite.LOWER_THORACIC_SPINE),
    Site.LUMBAR_SPINE: (Subsite.UPPER_LUMBAR_SPINE, Subsite.MIDDLE_LUMBAR_SPINE, Subsite.LOWER_LUMBAR_SPINE),
    Site.RIB: (Subsite.UPPER_RIBS, Subsite.MIDDLE_RIBS, Subsite.LOWER_RIBS),
}
_KIDNEY_OFFSET = 22
"""The furthest that a kidney's hot centre lies from the midline."""


def label_subsites(limbs: LimbMaps, midline: NDArray[np.float64], aspect: ViewPosition) -> SiteMap:
    """Return a `SUBSITE_LABEL` for each cell, or 0."""
    sites, subsites = limbs.sites, limbs.subsites.copy()
    y = np.arange(len(sites))[:, None] + 0.5
    lateral = np.abs(np.arange(sites.shape[1]) + 0.5 - midline[:, None])

    def assign_subsite(subsite: Subsite, cells: Region) -> None:
        subsites[cells] = SUBSITE_LABEL[subsite]

    for site, thirds in _THIRDS.items():
        bone = select_sites(sites, site)
        if rows := find_row_range(bone):
            for index, third in enumerate(thirds):
                assign_subsite(third, bone & (y >= rows.start + index * len(rows) / 3) if index else bone)
    skull = select_sites(sites, Site.SKULL)
    if aspect is ViewPosition.ANTERIOR and (rows := find_row_range(skull)):
        assign_subsite(Subsite.FACE, skull & (y > rows.start + 0.5 * len(rows)))
    if rows := find_row_range(select_sites(sites, Site.LUMBAR_SPINE)):
        is_level = (y > rows.start - 8) & (y < rows.start + 0.8 * len(rows))
        assign_subsite(Subsite.KIDNEY, (sites == 0) & is_level & (lateral < _KIDNEY_OFFSET))
    pelvis = select_sites(sites, Site.PELVIS)
    if rows := find_row_range(pelvis):
        height, width = (y - rows.start) / len(rows), lateral / np.quantile(lateral[pelvis], 0.99)
        assign_subsite(Subsite.ILIUM, pelvis)
        assign_subsite(Subsite.ACETABULUM, pelvis & (height > 0.54))
        assign_subsite(Subsite.ISCHIUM, pelvis & (height > 0.82))
        assign_subsite(Subsite.PUBIS, pelvis & (height > 0.62) & (width < 0.36))
        joint = (height > 0.1) & (height <= 0.54) & (width > 0.22) & (width < 0.44)
        assign_subsite(Subsite.SACROILIAC, select_sites(sites, Site.PELVIS, Site.SACRUM) & joint)
        assign_subsite(Subsite.BLADDER, (sites == 0) & (height > 0.35) & (height < 0.85) & (width < 0.5))
    return subsites
