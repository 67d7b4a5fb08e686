"""A scan with its labels as fixed-size arrays, and weighted sampling of batches.

Both views are held in the anterior's frame: the posterior is mirrored, and the body's axis is at `WIDTH / 2`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.analysis import JOINTS, LesionClass, Site, Subsite
from pipeline.inference.detector import STRIDE
from pipeline.inference.skeleton import CELL, LABEL, select_subsites
from pipeline.measurement.anatomy import Anatomy
from pipeline.preprocessing.canvas import MAX_UPTAKE
from pipeline.scan import Box, Image, ViewPosition

HEIGHT, WIDTH = 960, 288
MAX_SPOTS = 96
INTENSITY_SCALE = 255 / MAX_UPTAKE**0.5
JOINT_LABEL = max(LABEL.values()) + 1
"""In `Sample.bones`, the knees, ankles, feet, elbows, wrists and hands."""

Item = TypeVar("Item")


class Spot(NamedTuple):
    """A box on the canvas, and the targets of the detector's three class outputs there."""

    box: Box
    metastasis: float = 0.0
    benign: float = 0.0
    equivocal: float = 0.0

    @classmethod
    def from_class(cls, kind: LesionClass, box: Box) -> "Spot":
        # Half of a metastasis keeps an equivocal spot between the other two classes.
        if kind is LesionClass.EQUIVOCAL:
            return cls(box, metastasis=0.5, equivocal=1)
        return cls(box, metastasis=kind is LesionClass.METASTASIS, benign=kind is LesionClass.BENIGN)


class Sample(NamedTuple):
    """Arrays whose first axis is the view. `Batch` has the same fields, with the patient as a further first axis."""

    intensity: NDArray[np.uint8]
    """`PreparedView.intensity` times `INTENSITY_SCALE`; zero for a missing view."""
    bones: NDArray[np.uint8]
    """A `LABEL` for each skeleton cell. Of the limbs, only the shafts have their site's label."""
    geometry: NDArray[np.float32]
    """Not by view: the rows of the crown and the soles, and the width of the canvas."""
    spots: NDArray[np.float32]
    """`MAX_SPOTS` rows of centre x, centre y, width, height, and the three targets of a `Spot`."""
    extent: NDArray[np.uint8]
    """The fraction of each output cell that is lesion, times 255."""
    weights: NDArray[np.float32]
    """The weight of `spots` and `extent` in the loss; 0 for an unlabelled view."""
    ribs: NDArray[np.int8]
    """Whether the right ribs hold a lesion: 1, 0, or -1 for unknown."""


class Batch(NamedTuple):
    intensity: torch.Tensor
    bones: torch.Tensor
    geometry: torch.Tensor
    spots: torch.Tensor
    extent: torch.Tensor
    weights: torch.Tensor
    ribs: torch.Tensor
    focus_rows: torch.Tensor
    """The row that each crop must contain, or NaN."""
    is_positive: torch.Tensor


class Request(NamedTuple):
    """A scan to train on."""

    load: Callable[[], Sample]
    rows: Sequence[float] = ()
    """Canvas rows, of which a crop contains one. Without any, it lies anywhere."""
    is_positive: bool = False
    """The strongest spot of the crop, in either view, is a lesion."""

    @classmethod
    def from_sample(cls, sample: Sample, rows: Sequence[float] = ()) -> "Request":
        """Request a sample that is held in memory."""
        return cls(lambda: sample, rows)


class Source(NamedTuple):
    weight: float
    """Its weight in sampling a batch, relative to the other sources."""
    requests: Sequence[Request]


def make_sample(views: Sequence[Anatomy]) -> Sample:
    """Make an unlabelled sample of one or two views."""
    intensity = np.zeros((2, HEIGHT, WIDTH), np.uint8)
    bones = np.zeros((2, HEIGHT // CELL, WIDTH // CELL), np.uint8)
    for view in views:
        labels = view.bones.copy()
        labels[select_subsites(view.subsites, Subsite.FOREARM)] = LABEL[Site.FOREARM_OR_HAND]
        labels[view.limbs.tibial_shafts & (view.labels > 0)] = LABEL[Site.LOWER_LEG_OR_FOOT]
        labels[select_subsites(view.subsites, *JOINTS) & (view.bones == 0)] = JOINT_LABEL
        index = get_view_index(view.aspect)
        _paste_centred(np.rint(view.view.intensity * INTENSITY_SCALE), intensity[index], view.aspect)
        _paste_centred(labels, bones[index], view.aspect)
    first = views[0].view
    return make_unlabelled_sample(intensity, bones, np.array([first.top, first.bottom, first.counts.shape[1]]))


def make_unlabelled_sample(intensity: NDArray[np.uint8], bones: NDArray[np.uint8], geometry: NDArray[Any]) -> Sample:
    return Sample(
        intensity=intensity,
        bones=bones,
        geometry=geometry.astype(np.float32),
        spots=np.zeros((2, MAX_SPOTS, 7), np.float32),
        extent=np.zeros((2, HEIGHT // STRIDE, WIDTH // STRIDE), np.uint8),
        weights=np.zeros(2, np.float32),
        ribs=np.full(2, -1, np.int8),
    )


def label_sample(
    sample: Sample, spots: Mapping[ViewPosition, Iterable[Spot]], extents: Mapping[ViewPosition, Image] | None = None
) -> Sample:
    """Return `sample` with the views in `spots` labelled. Both arguments are on the scan's own canvas.

    `extents` holds lesion probabilities at the detector's stride. Without one, a view's are drawn from its boxes.
    """
    sample = sample._replace(spots=sample.spots.copy(), extent=sample.extent.copy(), weights=sample.weights.copy())
    for aspect, view_spots in spots.items():
        index = get_view_index(aspect)
        strongest = sorted(view_spots, key=lambda spot: -max(spot.metastasis, spot.benign / 2))[:MAX_SPOTS]
        rows = [(*spot.box.centre, spot.box.width, spot.box.height, *spot[1:]) for spot in strongest]
        table = np.array(rows, np.float32).reshape(-1, 7)
        table[:, 0] = WIDTH / 2 + (1 - 2 * index) * (table[:, 0] - sample.geometry[2] / 2)
        sample.spots[index], sample.extent[index], sample.weights[index] = 0, 0, 1
        sample.spots[index, : len(table)] = table
        if extents and aspect in extents:
            _paste_centred(np.rint(255 * extents[aspect]), sample.extent[index], aspect)
        else:
            sample.extent[index] = _draw_extent(sample.intensity[index], table)
    return sample


def get_view_index(aspect: ViewPosition) -> int:
    return int(aspect is ViewPosition.POSTERIOR)


def draw_weighted(
    sources: Sequence[tuple[float, Sequence[Item]]], count: int, random: np.random.Generator
) -> list[Item]:
    """Draw `count` items: each from a non-empty source that is chosen by its weight, and uniformly within it."""
    weights = np.array([weight * bool(items) for weight, items in sources])
    chosen = (sources[index][1] for index in random.choice(len(sources), count, p=weights / weights.sum()))
    return [items[random.integers(len(items))] for items in chosen]


def draw_batch(sources: Sequence[Source], size: int, random: np.random.Generator, device: torch.device) -> Batch:
    requests = draw_weighted(sources, size, random)
    arrays = [
        *map(np.stack, zip(*(request.load() for request in requests), strict=True)),
        np.array([random.choice(request.rows) if len(request.rows) else np.nan for request in requests], np.float32),
        np.array([request.is_positive for request in requests]),
    ]
    return Batch(*(torch.from_numpy(array).to(device) for array in arrays))


def _paste_centred(source: NDArray[Any], target: NDArray[Any], aspect: ViewPosition) -> None:
    source = source[: len(target), :: 1 - 2 * get_view_index(aspect)]
    width = min(source.shape[1], target.shape[1])
    source_start, target_start = ((array.shape[1] - width) // 2 for array in (source, target))
    target[: len(source), target_start : target_start + width] = source[:, source_start : source_start + width]


def _draw_extent(intensity: NDArray[np.uint8], spots: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Take the brightest 65% of each box's pixels as its lesion."""
    mask = np.zeros(intensity.shape, np.uint8)
    for x, y, width, height in spots[spots[:, 4] >= 0.5, :4].tolist():
        left, top, right, bottom = (max(round(edge), 0) for edge in Box.from_centre(x, y, width, height))
        if (window := intensity[top:bottom, left:right]).size:
            mask[top:bottom, left:right][window >= np.quantile(window, 0.35)] = 255
    return np.asarray(cv2.resize(mask, None, fx=1 / STRIDE, fy=1 / STRIDE, interpolation=cv2.INTER_AREA), np.uint8)
