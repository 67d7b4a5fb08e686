"""Points whose bone and side are known without our networks: from the published masks, or from the image."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from pipeline.analysis import Side, Site
from pipeline.inference.skeleton import BONES, SiteMap, select_sites
from pipeline.measurement.anatomy.midline import SPINE
from pipeline.scan import View, ViewPosition

_AXIAL = (*SPINE, Site.STERNUM)


class KnownPoint(NamedTuple):
    site: Site
    side: Side
    """Of the mask's own midline, however near to it."""
    centre: tuple[float, float]


def sample_known_points(view: View, mask: SiteMap, rng: np.random.Generator) -> Iterator[KnownPoint]:
    """Sample one point in each bone, 2 pixels or more inside its mask, and one on a shin."""
    axis = np.argwhere(select_sites(mask, Site.SKULL, *_AXIAL))

    def make_point(site: Site, row: int, column: int) -> KnownPoint:
        row_distances = np.abs(axis[:, 0] - row)
        is_right_of_axis = column > axis[row_distances <= row_distances.min() + 8, 1].mean()
        side = Side.LEFT if is_right_of_axis == (view.aspect is ViewPosition.ANTERIOR) else Side.RIGHT
        return KnownPoint(site, side, (column + 0.5, row + 0.5))

    for site in BONES:
        inside = np.argwhere(cv2.erode(select_sites(mask, site).view(np.uint8), np.ones((5, 5))))
        if len(inside):
            yield make_point(site, *rng.choice(inside).tolist())

    # The tibia is the brightest column some way below the end of a femur, which also tells its side.
    femurs = np.argwhere(select_sites(mask, Site.FEMUR))
    knee, column = rng.choice(femurs[femurs[:, 0] > femurs[:, 0].max() - 15]).tolist()
    row, left = knee + int(rng.integers(60, 130)), max(column - 20, 0)
    profile = cv2.blur(view.counts[row - 10 : row + 10], (5, 1)).sum(0)[left : column + 20]
    centre = left + int(profile.argmax()) + 0.5, row + 0.5
    yield KnownPoint(Site.LOWER_LEG_OR_FOOT, make_point(Site.FEMUR, knee, column).side, centre)
