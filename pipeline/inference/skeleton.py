"""Segments the skeleton: builds the network's input, and turns its output into a map of bones."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import Site, Subsite
from pipeline.inference.model import Model
from pipeline.preprocessing.canvas import PreparedView, compute_intensity
from pipeline.scan import Image, ViewPosition

CELL = 2
"""Canvas pixels along the side of one of the network's cells."""
CHANNEL_COUNT = 5
BONES = tuple(Site)[:12]
"""The sites that the network labels."""
LABEL = {site: label for label, site in enumerate(Site, 1)} | {Site.OUTSIDE_SKELETON: 0}
SUBSITE_LABEL = {subsite: label for label, subsite in enumerate(Subsite, 1)}

SiteMap = NDArray[np.uint8]
"""A label for each cell of a view."""
Region = NDArray[np.bool_]

_NETWORK_STRIDE = 16
_CROWN_TO_KNEES = 288
"""Cells; more in a tall patient."""


def segment_skeleton(views: Sequence[PreparedView], model: Model) -> tuple[SiteMap, ...]:
    images = [downsample_counts(view) for view in views]
    # The network labels nothing below the knees, so most of those rows are left out.
    row_count = _NETWORK_STRIDE * int(np.ceil(max(_CROWN_TO_KNEES, 0.75 * len(images[0])) / _NETWORK_STRIDE))
    crops = [image[:row_count] for image in images]

    def segment_view(view: PreparedView, crop: Image, opposite: Image | None) -> SiteMap:
        logits = model.run("skeleton", make_input(crop, opposite, view.top / CELL, view.view.aspect)[None])[0]
        labels = np.zeros(images[0].shape, np.uint8)
        # An argmax, several times faster than NumPy's along the first axis.
        labels[:row_count] = ((logits == logits.max(0)) * np.arange(len(logits), dtype=np.uint8)[:, None, None]).max(0)
        return labels

    return model.map_views(segment_view, views, crops, crops[::-1] if len(views) == 2 else [None])


def downsample_counts(view: PreparedView) -> Image:
    """Return the view at the network's resolution, in multiples of its level."""
    counts = cv2.resize(view.counts, None, fx=1 / CELL, fy=1 / CELL, interpolation=cv2.INTER_AREA)
    return np.asarray(counts / np.float32(view.level))


def make_input(counts: Image, opposite: Image | None, top: float, aspect: ViewPosition) -> Image:
    """Stack the view, the mirrored opposite view, the distances from row `top` and the axis, and the view position."""
    rows, columns = counts.shape
    channels = np.empty((CHANNEL_COUNT, rows, columns), np.float32)
    channels[0] = compute_intensity(counts, 1)
    channels[1] = 0 if opposite is None else compute_intensity(opposite, 1)[:, ::-1]
    channels[2] = (np.arange(rows)[:, None] - top) / 128 - 1
    channels[3] = np.abs(np.arange(columns) + 0.5 - columns / 2) / 32
    channels[4] = 0.5 if aspect is ViewPosition.ANTERIOR else -0.5
    return channels


def select_sites(labels: SiteMap, *sites: Site) -> Region:
    """Return the cells of any of `sites`."""
    return _select_labels(labels, [LABEL[site] for site in sites])


def select_subsites(labels: SiteMap, *subsites: Subsite) -> Region:
    """Return the cells of any of `subsites`."""
    return _select_labels(labels, [SUBSITE_LABEL[subsite] for subsite in subsites])


def dilate_region(cells: Region, rows: int, columns: int) -> Region:
    """Return `cells` and those within `rows` and `columns` of one."""
    return np.asarray(cv2.dilate(cells.astype(np.uint8), np.ones((2 * rows + 1, 2 * columns + 1))) > 0)


def _select_labels(labels: SiteMap, selected: Sequence[int]) -> Region:
    cells: Region = np.logical_or.reduce([labels == label for label in selected])
    return cells
