"""Labels by geometry what the skeleton network leaves out: the elbows, forearms and hands, the knees, shins and feet.

Lengths are in the network's cells of 4.5 mm, and uptake in multiples of the view's level.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from pipeline.analysis import Site, Subsite
from pipeline.inference.skeleton import LABEL, SUBSITE_LABEL, Region, SiteMap, select_sites
from pipeline.scan import Image

_KNEE_LINE, _ELBOW_LINE = 9, 5
"""From the end of the network's femur and humerus, which stop at the condyles, to the joint line."""
_MIN_FEMUR_LENGTH, _MIN_HUMERUS_LENGTH = 70, 52
"""A shorter one is cut off by the field or amputated, and its end is no joint."""
_TIBIA_TO_FEMUR, _FOREARM_TO_HUMERUS = 0.86, 0.8
_FOREARM_AND_HAND_LENGTH = 105
_FLANK_WIDTH = 5
"""The trunk's soft tissue beside its outermost bone."""
_SHAFT_HALF_WIDTH = 4
_MIN_TISSUE_UPTAKE = 0.08
_MIN_BODY_PART_CELLS = 150


@dataclass(frozen=True, eq=False)
class LimbMaps:
    sites: SiteMap
    """The network's bones, and whole limbs with their soft tissue: their bones are too thin and faint to trace."""
    subsites: SiteMap
    tibial_shafts: Region


def label_limbs(bones: SiteMap, uptake: Image) -> LimbMaps:
    maps = LimbMaps(bones.copy(), np.zeros_like(bones), np.zeros(bones.shape, bool))
    unlabelled = _find_body(uptake) & (bones == 0)
    middle = bones.shape[1] // 2
    # Each half is a NumPy view of one side of the body, with the axis at column 0.
    for half in (np.s_[:, middle:], np.s_[:, middle - 1 :: -1]):
        side = LimbMaps(maps.sites[half], maps.subsites[half], maps.tibial_shafts[half])
        _label_arm(side, unlabelled[half])
        _label_leg(side, unlabelled[half], uptake[half])
    return maps


def find_row_range(cells: Region) -> range:
    """Return the rows of a bone, ignoring a few stray cells. The range is empty for a bone that is not shown."""
    cumulative = cells.sum(1).cumsum()
    if cumulative[-1] < 20:
        return range(0)
    first, last = np.searchsorted(cumulative, np.array([0.01, 0.99]) * cumulative[-1]).tolist()
    return range(first, last + 1)


def _find_body(uptake: Image) -> Region:
    """Return the patient's cells, without a drop on the couch or a marker beside it."""
    _, components, stats, _ = cv2.connectedComponentsWithStats((uptake > _MIN_TISSUE_UPTAKE).astype(np.uint8))
    is_large = stats[:, cv2.CC_STAT_AREA] >= _MIN_BODY_PART_CELLS
    is_large[0] = False
    return np.asarray(is_large.take(np.asarray(components, np.int32)))


def _label_arm(side: LimbMaps, unlabelled: Region) -> None:
    humerus = find_row_range(select_sites(side.sites, Site.HUMERUS))
    trunk = select_sites(side.sites, Site.RIB, Site.PELVIS, Site.FEMUR)
    trunk_rows = np.flatnonzero(trunk.any(1))
    if not humerus or not trunk_rows.size:
        return
    row_count, column_count = trunk.shape
    outermost = column_count - trunk[trunk_rows, ::-1].argmax(1)
    # The lowest ribs and the iliac crests slope inwards, so each row takes the widest of those around it.
    edge = cv2.dilate(np.interp(np.arange(row_count), trunk_rows, outermost)[:, None], np.ones((15, 1)))
    arm = unlabelled & (np.arange(column_count) > edge + _FLANK_WIDTH)
    length = max(len(humerus), _MIN_HUMERUS_LENGTH) + _ELBOW_LINE
    elbow = humerus.start + length
    wrist = elbow + round(_FOREARM_TO_HUMERUS * length)
    _fill_rows(side.sites, arm, humerus.stop, elbow, LABEL[Site.HUMERUS])
    _fill_rows(side.sites, arm, elbow, elbow + _FOREARM_AND_HAND_LENGTH, LABEL[Site.FOREARM_OR_HAND])
    starts = {Subsite.ELBOW: elbow - 9, Subsite.FOREARM: elbow + 13, Subsite.WRIST: wrist - 7, Subsite.HAND: wrist + 7}
    _fill_subsites(side, starts, Site.HUMERUS, Site.FOREARM_OR_HAND)


def _label_leg(side: LimbMaps, unlabelled: Region, uptake: Image) -> None:
    femur_cells = select_sites(side.sites, Site.FEMUR)
    femur = find_row_range(femur_cells)
    if not femur:
        return
    length = max(len(femur), _MIN_FEMUR_LENGTH) + _KNEE_LINE
    knee = femur.start + length
    ankle = knee + round(_TIBIA_TO_FEMUR * length)
    _fill_rows(side.sites, unlabelled, femur.stop, knee, LABEL[Site.FEMUR])
    _fill_rows(side.sites, unlabelled, knee, len(uptake), LABEL[Site.LOWER_LEG_OR_FOOT])
    starts = {Subsite.KNEE: knee - 12, Subsite.TIBIA: knee + 13, Subsite.ANKLE: ankle - 11, Subsite.FOOT: ankle + 7}
    _fill_subsites(side, starts, Site.FEMUR, Site.LOWER_LEG_OR_FOOT)

    # The tibia is the line from the knee along which the median uptake is highest; a median ignores a catheter.
    rows = np.arange(starts[Subsite.TIBIA], min(starts[Subsite.ANKLE], len(uptake)))
    if rows.size:
        knee_column = np.nonzero(femur_cells[max(femur.stop - 6, 0) : femur.stop])[1].mean()
        slopes, offsets = np.linspace(-0.2, 0.2, 21)[:, None, None], np.arange(-2, 3)[:, None]
        lines = (knee_column + offsets + slopes * (rows - knee)).reshape(-1, len(rows))
        lines = lines.round().astype(int).clip(0, uptake.shape[1] - 1)
        columns = lines[np.median(uptake[rows, lines], axis=1).argmax()]
        side.tibial_shafts[rows] = np.abs(np.arange(uptake.shape[1]) - columns[:, None]) <= _SHAFT_HALF_WIDTH


def _fill_subsites(side: LimbMaps, start_rows: dict[Subsite, int], *sites: Site) -> None:
    limb = select_sites(side.sites, *sites)
    for subsite, start in start_rows.items():
        _fill_rows(side.subsites, limb, start, len(limb), SUBSITE_LABEL[subsite])


def _fill_rows(labels: SiteMap, cells: Region, start: int, stop: int, label: int) -> None:
    labels[start:stop][cells[start:stop]] = label
