"""Detects hot spots: builds the detector's input, and decodes its output maps into candidates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import cv2
import numpy as np

from pipeline.analysis import LesionClass, Site
from pipeline.inference.bundle import Thresholds
from pipeline.inference.model import Model
from pipeline.inference.skeleton import Region, dilate_region
from pipeline.preprocessing.canvas import MAX_UPTAKE, PreparedView
from pipeline.scan import Box, Image, ViewPosition

STRIDE = 4
CHANNEL_COUNT = 6
MIN_SCORE = 0.01
MAX_CANDIDATES = 500

_MIN_EXTENT = 0.42
"""The value of the enlarged extent map from which a pixel is lesion."""
_SATURATION_REACH = 2
_MIN_CONFLUENT_AREA = 220
"""Canvas pixels: about one vertebra."""
_MIN_UNBOXED_AREA = 50
_MIN_REFITTED_AREA = 130
"""The box of a smaller lesion is more exact than its segment, whose cells are 4 pixels wide."""
_MIN_PEAK_LOGIT = -1.0
"""A weaker peak within a segment is no lesion of its own."""
_MAX_AREA_PER_PEAK = 170
"""A segment with more pixels for each of its peaks is one confluent lesion, and not a row of focal ones."""


class Output(IntEnum):
    """The detector's maps. Offsets and sizes are in cells; the rest are logits."""

    OFFSET_X = 0
    OFFSET_Y = 1
    LOG_WIDTH = 2
    LOG_HEIGHT = 3
    LESION = 4
    BENIGN = 5
    EQUIVOCAL = 6
    EXTENT = 7
    """The fraction of the cell that is lesion. Release 0.1.0's detector lacks it."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A possible hot spot on one prepared view, judged without its site or the scan's other spots."""

    box: Box
    """On the canvas."""
    score: float
    """The focal score: the calibrated probability that it is a lesion of any kind."""
    logit: float = -np.inf
    """The uncalibrated output behind `score`."""
    kind: LesionClass
    certainty: float
    """Confidence in `kind`."""
    benign: float
    """The network's output for a benign hot spot."""
    marked: bool
    """False for one that is listed only among the faint."""
    site: Site | None = None
    comment: str = ""
    """Both are set only by a reader."""


@dataclass(frozen=True, eq=False)
class Detection:
    score: float
    """The view's highest focal score."""
    candidates: tuple[Candidate, ...]
    """By descending score."""
    extent: Image | None = None
    """The fraction of each output cell that is lesion, if the detector gives it."""
    segmentation: Region | None = None
    """The canvas pixels that are lesion."""


def detect_hot_spots(views: Sequence[PreparedView], model: Model) -> tuple[Detection, ...]:
    def detect_in_view(view: PreparedView, image: Image, opposite: Image | None) -> Detection:
        heights = (np.arange(len(image), dtype=np.float32) - view.top) / (view.bottom - view.top)
        batch = make_input(image, opposite, heights, view.view.aspect)[None]
        return decode_maps(
            model.run("detector", batch)[0], model.thresholds, is_saturated=image**2 >= 0.999 * MAX_UPTAKE
        )

    images = [view.intensity for view in views]
    return model.map_views(detect_in_view, views, images, images[::-1] if len(views) == 2 else [None])


def make_input(image: Image, opposite: Image | None, heights: Image, aspect: ViewPosition) -> Image:
    """Stack the view, the mirrored opposite view, its own mirror image, two coordinates, and the view position."""
    channels = np.empty((CHANNEL_COUNT, *image.shape), np.float32)
    channels[0] = image
    channels[1] = 0 if opposite is None else opposite[:, ::-1]
    channels[2] = image[:, ::-1]
    channels[3] = 2 * heights[:, None] - 1
    channels[4] = np.abs(np.arange(image.shape[1]) + 0.5 - image.shape[1] / 2) / 64 - 1
    channels[5] = 0.5 if aspect is ViewPosition.ANTERIOR else -0.5
    return channels


def decode_maps(maps: Image, thresholds: Thresholds, *, is_saturated: Region | bool = False) -> Detection:
    """Decode one view's `Output` maps. Focal lesions come from the peaks, and confluent ones from the segmentation."""
    candidates, extent, segmentation = _find_peaks(maps, thresholds), None, None
    if len(maps) > Output.EXTENT:
        extent = compute_sigmoid(maps[Output.EXTENT])
        enlarged = np.asarray(cv2.resize(extent, None, fx=STRIDE, fy=STRIDE, interpolation=cv2.INTER_CUBIC), np.float32)
        segmentation = enlarged >= _MIN_EXTENT
        # The network sees no edge within saturated pixels, and would outline a hotter lesion smaller.
        segmentation |= dilate_region(segmentation, _SATURATION_REACH, _SATURATION_REACH) & is_saturated
        candidates = _merge_segments(candidates, enlarged, segmentation, thresholds)
    candidates.sort(key=lambda candidate: -candidate.score)
    highest_peak = _calibrate_logits(maps[Output.LESION].max(), thresholds)
    score = max([float(highest_peak), *(candidate.score for candidate in candidates[:1])])
    return Detection(score, tuple(candidates), extent, segmentation)


def enclose_region(x: int, y: int, width: int, height: int) -> Box:
    """Return the box of a lesion with these pixel bounds. Its margin keeps the box visible around saturated pixels."""
    margin = min(1 + 0.04 * max(width, height), 4)
    return Box(x - margin, y - margin, x + width + margin, y + height + margin)


def compute_sigmoid(logits: Image | float) -> Image:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2), np.float32)


def _calibrate_logits(logits: Image | float, thresholds: Thresholds) -> Image:
    slope, intercept = thresholds.calibration
    return compute_sigmoid(slope * logits + intercept)


def _find_peaks(maps: Image, thresholds: Thresholds) -> list[Candidate]:
    scores = _calibrate_logits(maps[Output.LESION], thresholds)
    benign, equivocal = compute_sigmoid(maps[Output.BENIGN : Output.EXTENT])
    # Suspicious cells outrank benign ones, so that a benign box never suppresses a lesion.
    ranks = np.where(scores >= thresholds.equivocal, 1 + scores, np.maximum(scores, np.maximum(benign, equivocal)))
    is_peak = ranks >= cv2.dilate(ranks, np.ones((3, 3)))
    cells = rows, columns = np.nonzero(is_peak & ((scores >= MIN_SCORE) | (ranks >= thresholds.benign)))
    offset_x, offset_y = maps[: Output.LOG_WIDTH, rows, columns]
    width, height = STRIDE * np.exp(np.clip(maps[Output.LOG_WIDTH : Output.LESION, rows, columns], -1, 4))
    x, y = (columns + 0.5 + offset_x) * STRIDE, (rows + 0.5 + offset_y) * STRIDE
    kept = cv2.dnn.NMSBoxes(
        np.c_[x - width / 2, y - height / 2, width, height].tolist(), ranks[cells].tolist(), 0, 0.15
    )
    table = np.c_[x, y, width, height, maps[Output.LESION][cells], benign[cells], equivocal[cells]].tolist()
    return [_make_candidate(Box.from_centre(*table[i][:4]), thresholds, *table[i][4:]) for i in kept[:MAX_CANDIDATES]]


def _merge_segments(
    peaks: list[Candidate], extent: Image, segmentation: Region, thresholds: Thresholds
) -> list[Candidate]:
    """Make each confluent segment one candidate in place of its peaks, and fit a lone peak's box to its segment."""
    _, segments, stats, _ = cv2.connectedComponentsWithStats(segmentation.view(np.uint8))
    members: dict[int, list[Candidate]] = {}
    for peak in peaks:
        x, y = np.clip(peak.box.centre, 0, np.array(segments.shape[::-1]) - 1).astype(int)
        members.setdefault(int(segments[y, x]), []).append(peak)
    candidates = members.get(0, [])
    for label, (x, y, width, height, area) in enumerate(stats[1:].tolist(), 1):
        inside, box = members.get(label, []), enclose_region(x, y, width, height)
        strong = [peak for peak in inside if peak.logit >= _MIN_PEAK_LOGIT]
        is_confluent = area >= max(_MIN_CONFLUENT_AREA, _MAX_AREA_PER_PEAK * len(strong))
        if is_confluent or (not strong and area >= _MIN_UNBOXED_AREA):
            window = np.s_[y : y + height, x : x + width]
            confidence = min(float(np.quantile(extent[window][segments[window] == label], 0.75)), 0.995)
            logit = max([float(np.log(confidence / (1 - confidence))) - 1, *(peak.logit for peak in inside)])
            merged = _make_candidate(box, thresholds, logit)
            candidates += [merged] if merged.marked else [merged, *inside]
        elif len(strong) == 1 and area >= _MIN_REFITTED_AREA:
            corners = (
                *np.minimum(box[:2], strong[0].box[:2]).tolist(),
                *np.maximum(box[2:], strong[0].box[2:]).tolist(),
            )
            candidates.append(replace(strong[0], box=Box(*corners)))
        else:
            candidates += inside
    return candidates


def _make_candidate(
    box: Box, thresholds: Thresholds, logit: float, benign: float = 0, equivocal: float = 0
) -> Candidate:
    score = float(_calibrate_logits(logit, thresholds))
    if score >= thresholds.metastasis:
        kind, certainty = LesionClass.METASTASIS, score
    elif score >= thresholds.equivocal or equivocal >= max(benign, thresholds.benign):
        kind, certainty = LesionClass.EQUIVOCAL, max(score, equivocal)
    else:
        kind, certainty = LesionClass.BENIGN, 1 - score
    marked = kind is not LesionClass.BENIGN or benign >= thresholds.benign
    return Candidate(box=box, score=score, logit=logit, kind=kind, certainty=certainty, benign=benign, marked=marked)
