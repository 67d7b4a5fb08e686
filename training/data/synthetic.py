"""Insert focal lesions into a scan's stored pixels, so that a site without positives can still test sensitivity."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import Label, LesionClass, Site
from pipeline.inference.model import Model
from pipeline.inference.skeleton import CELL, select_sites
from pipeline.measurement.anatomy import Anatomy, map_anatomy
from pipeline.preprocessing.canvas import prepare_views
from pipeline.scan import Scan, ViewPosition
from pipeline.synthetic.insertion import HotSpot
from training.data.cases import Case

_SITE_WEIGHTS = {
    Site.RIB: 26, Site.PELVIS: 14, Site.THORACIC_SPINE: 12, Site.LUMBAR_SPINE: 9, Site.FEMUR: 8, Site.SKULL: 5,
    Site.HUMERUS: 5, Site.LOWER_LEG_OR_FOOT: 5, Site.SCAPULA: 4, Site.STERNUM: 3, Site.SACRUM: 3,
    Site.CERVICAL_SPINE: 3, Site.CLAVICLE: 2,
}  # fmt: skip
"""Roughly the distribution of metastases, with more in the limbs, where real examples are fewest."""
_ROW_QUANTILES = {
    Site.SKULL: (0, 0.45), Site.HUMERUS: (0.2, 0.8), Site.FEMUR: (0, 0.8), Site.LOWER_LEG_OR_FOOT: (0.12, 0.6),
}  # fmt: skip
"""The part of a bone that is used, from its top: hot spots in the face, the joints and the feet are mostly benign."""
_LONG_BONES = (Site.HUMERUS, Site.FEMUR, Site.LOWER_LEG_OR_FOOT)
_MIN_VISIBLE_CONTRAST = 0.8
"""From this contrast, a lesion's projection in the opposite view is labelled as a metastasis too."""
_MIN_DISTANCE_CELLS = 9
_MAX_HOST_UPTAKE = 3
"""Hotter cells, such as the bladder's or an arthritic joint's, get no lesion."""


def insert_lesions(case: Case, model: Model, *, count: int, contrast: tuple[float, float], seed: int = 0) -> Case:
    """Return the case with up to `count` lesions, which are its only labels.

    `contrast` bounds a lesion's peak, in multiples of the uptake in the bone under it.
    """
    random = np.random.default_rng([seed, crc32(case.name.encode())])
    views = map_anatomy(prepare_views(case.read()), model)
    spots: dict[ViewPosition, list[HotSpot]] = {view.aspect: [] for view in views}
    labels: dict[ViewPosition, list[Label]] = {view.aspect: [] for view in views}
    free_cells = [view.uptake < _MAX_HOST_UPTAKE for view in views]
    weights = np.array(list(_SITE_WEIGHTS.values()))
    for site_index in random.choice(len(weights), count, p=weights / weights.sum()):
        site, near_index = list(_SITE_WEIGHTS)[site_index], random.integers(len(views))
        cell = _draw_cell(views[near_index], site, free_cells[near_index], random)
        if cell is None:
            continue
        sigmas = _draw_sigmas(site, random)
        peak = np.exp(random.uniform(*np.log(contrast))) * max(views[near_index].uptake[cell], 0.5)
        transmission = random.uniform(0.4, 1) if site in _LONG_BONES else random.uniform(0, 0.5)
        for index, view in enumerate(views):
            is_near = index == near_index
            row, column = cell if is_near else (cell[0], view.uptake.shape[1] - 1 - cell[1])
            window = (slice(max(at - _MIN_DISTANCE_CELLS, 0), at + _MIN_DISTANCE_CELLS) for at in (row, column))
            free_cells[index][tuple(window)] = False
            spot = _map_to_stored(view, (row, column), peak * (1 if is_near else transmission), sigmas)
            is_visible = is_near or peak * transmission >= _MIN_VISIBLE_CONTRAST * max(view.uptake[row, column], 0.5)
            spots[view.aspect].append(spot)
            labels[view.aspect].append(Label(LesionClass.METASTASIS if is_visible else LesionClass.EQUIVOCAL, spot.box))
    return replace(
        case,
        read=partial(_read_with_spots, case, spots),
        labels={position: tuple(view_labels) for position, view_labels in labels.items()},
        positive=None,
    )


def _draw_sigmas(site: Site, random: np.random.Generator) -> NDArray[np.float64]:
    """Draw the standard deviations along x and y. One lesion in four is large, and in a long bone elongated."""
    sigmas = random.uniform(1.7, 3.3) * random.uniform(0.85, 1.2, 2)
    if random.random() < 0.25:
        sigmas *= (1, random.uniform(1.5, 3)) if site in _LONG_BONES else random.uniform(1.1, 1.9, 2)
    return sigmas


def _draw_cell(
    view: Anatomy, site: Site, free_cells: NDArray[np.bool_], random: np.random.Generator
) -> tuple[int, int] | None:
    """Draw the row and column of a cell of `site`, weighted towards bone over the soft tissue beside it."""
    rows, columns = np.nonzero(select_sites(view.labels, site) & free_cells)
    if not rows.size:
        return None
    row = int(np.quantile(np.unique(rows), random.uniform(*_ROW_QUANTILES.get(site, (0, 1))), method="nearest"))
    columns = columns[rows == row]
    weights = view.uptake[row, columns].astype(np.float64) ** 4 + 1e-9
    return row, int(random.choice(columns, p=weights / weights.sum()))


def _map_to_stored(view: Anatomy, cell: tuple[int, int], uptake: float, sigmas: NDArray[np.float64]) -> HotSpot:
    """Make a spot in stored pixels, from `uptake` in multiples of the view's level and `sigmas` in canvas pixels."""
    transform = view.view.transform
    x, y = transform.unmap_points((CELL * (cell[1] + 0.5), CELL * (cell[0] + 0.5))).tolist()
    x_scale, y_scale = np.hypot(*transform.matrix[:2, :2]).tolist()
    peak = float(uptake * view.view.level * x_scale * y_scale)
    return HotSpot(centre=(x, y), peak=peak, sigma=(float(sigmas[0] / x_scale), float(sigmas[1] / y_scale)))


def _read_with_spots(case: Case, spots: Mapping[ViewPosition, Sequence[HotSpot]]) -> Scan:
    scan, random = case.read(), np.random.default_rng(0)
    views = []
    for view in scan.views:
        counts = view.counts
        for spot in spots[view.aspect]:
            counts = replace(spot, centre=(spot.centre[0] - view.first_column, spot.centre[1])).add_to(counts, random)
        views.append(replace(view, counts=counts))
    return replace(scan, views=tuple(views))
