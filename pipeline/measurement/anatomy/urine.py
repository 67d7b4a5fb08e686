"""Recognises urine by its shape and position: the bladder, the kidneys, and a catheter with its bag.

Lengths are in the skeleton network's cells of 4.5 mm, and uptake in multiples of the view's level.
"""

import cv2
import numpy as np

from pipeline.analysis import Site, Subsite
from pipeline.inference.skeleton import Region, SiteMap, dilate_region, select_sites, select_subsites
from pipeline.measurement.anatomy.limbs import LimbMaps, find_row_range
from pipeline.scan import Image

_MIN_URINE_UPTAKE = 2.0
_MIN_OFF_BONE_FRACTION = 0.25
"""Of a hot region. One that keeps more closely to the shape of a bone is in that bone."""
_BLADDER_OVERLAP = 3
"""How far the bladder may overlie the pubis."""
_MIN_TUBE_UPTAKE = 0.45
_MAX_TUBE_WIDTH = 5
_MIN_TUBE_ROWS, _MIN_THIGH_ROWS = 35, 10
_PERINEUM_ROWS = 20


def find_bladder(bones: SiteMap, subsites: SiteMap, uptake: Image, frontal_ratio: Image) -> Region:
    """Return the bladder's cells. `frontal_ratio` is the anterior view's uptake over the posterior's."""
    inlet = select_subsites(subsites, Subsite.BLADDER)
    hot = _grow_from_peak(uptake, inlet, bones)
    # A full bladder rises in front of the sacrum, so it is brighter from the front, as sacral uptake never is.
    is_in_front = (select_sites(bones, Site.SACRUM) | (bones == 0)) & (frontal_ratio >= 1)
    return dilate_region(hot & (dilate_region(inlet | (hot & is_in_front), _BLADDER_OVERLAP, _BLADDER_OVERLAP)), 2, 2)


def find_kidneys(bones: SiteMap, subsites: SiteMap, uptake: Image) -> Region:
    """Return the cells of hot kidneys, whose upper poles lie under the lowest ribs."""
    loins = select_subsites(subsites, Subsite.KIDNEY)
    is_left_half = np.arange(bones.shape[1]) < bones.shape[1] // 2
    uptake = uptake * ((bones == 0) | select_sites(bones, Site.RIB))
    kidneys = [_grow_from_peak(uptake, loins & half, bones) for half in (is_left_half, ~is_left_half)]
    return dilate_region(kidneys[0] | kidneys[1], 1, 1) & dilate_region(loins, 10, 3)


def find_catheter(bones: SiteMap, limbs: LimbMaps, uptake: Image) -> Region:
    """Return the cells of a catheter, which is a long thin line beside the legs' bones, and of the urine along it."""
    pelvis, femurs = (find_row_range(select_sites(bones, site)) for site in (Site.PELVIS, Site.FEMUR))
    tubes = np.zeros(bones.shape, bool)
    if not (pelvis and femurs):
        return tubes
    # Each shaft is extended through its knee and ankle.
    is_off_bone = ~(dilate_region(bones > 0, 2, 2) | dilate_region(limbs.tibial_shafts, 26, 1))
    is_off_bone[: pelvis.stop + _PERINEUM_ROWS] = False
    contrast = cv2.morphologyEx(uptake, cv2.MORPH_TOPHAT, np.ones((_MAX_TUBE_WIDTH,) * 2)) / np.maximum(uptake, 1e-3)
    is_thin = is_off_bone & (uptake > _MIN_TUBE_UPTAKE) & (contrast > 0.5)
    _, components, stats, _ = cv2.connectedComponentsWithStats(is_thin.view(np.uint8))
    heights = stats[:, cv2.CC_STAT_HEIGHT]
    is_tube = (heights >= 2 * _MAX_TUBE_WIDTH) & (stats[:, cv2.CC_STAT_AREA] <= 1.5 * _MAX_TUBE_WIDTH * heights)
    tubes = is_thin & is_tube[np.asarray(components, np.intp)]
    thighs = tubes[: femurs.stop] & ~select_sites(limbs.sites[: femurs.stop], Site.FOREARM_OR_HAND)
    if tubes.any(1).sum() < _MIN_TUBE_ROWS or thighs.any(1).sum() < _MIN_THIGH_ROWS:
        return np.zeros(bones.shape, bool)
    is_urine = is_thin | (is_off_bone & (uptake > 1))
    # Urine stands in the tube in separate columns, so short gaps are bridged.
    components = cv2.connectedComponents(dilate_region(is_urine, 2, 1).view(np.uint8))[1]
    return dilate_region(is_urine & np.isin(components, components[tubes]), 1, 1)


def _grow_from_peak(uptake: Image, zone: Region, bones: SiteMap) -> Region:
    """Return the hot region around the peak in `zone`, or nothing if that is only the fringe of a hot bone."""
    peak = np.unravel_index((uptake * zone).argmax(), uptake.shape)
    if zone[peak] and uptake[peak] >= _MIN_URINE_UPTAKE:
        for fraction in (0.25, 0.5, 0.75):
            is_hot = uptake >= max(fraction * uptake[peak], _MIN_URINE_UPTAKE)
            components = cv2.connectedComponents(is_hot.view(np.uint8))[1]
            region: Region = components == components[peak]
            if (bones[region] == 0).mean() >= _MIN_OFF_BONE_FRACTION:
                return region
    return np.zeros(uptake.shape, bool)
