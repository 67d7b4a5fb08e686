"""The input of Cheng et al. (2021): the chest alone, with both views fused into one image. Needs no torch.

The paper's text lacks its flowchart for intensity. Our reading solves for one gain that puts the clipped mean in the
middle of the stated range. The skeleton network stands in for the paper's chest detector.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from pipeline.analyse import analyse_scan
from pipeline.analysis import Label, LesionClass, RefusalError, Site, Status
from pipeline.inference.detector import MIN_SCORE, decode_maps
from pipeline.inference.model import Model
from pipeline.inference.skeleton import CELL, segment_skeleton, select_sites
from pipeline.preprocessing.canvas import prepare_views
from pipeline.preprocessing.transform import AffineTransform, make_scaling, make_translation
from pipeline.scan import Box, Image, Scan, View, ViewPosition
from training.data.cases import Case
from training.evaluation.scoring import ScanOutcome, ScoredView, compute_iou, get_scored_boxes, make_outcome
from training.evaluation.thresholds import compute_logit, compute_sigmoid

CHEST_SIZE = 160
CHEST_MEANS = np.linspace(25, 48, 6)
"""The paper's six mean grey levels for augmentation."""
_FRAME_SHAPE = 950, 256
"""Each half of the paper's 512 x 950 image."""
_BODY_MEAN = (7 + 14) / 2
_NMS_IOU = 0.15

ScoredBox = tuple[Box, float]


@dataclass(frozen=True)
class Chest:
    greys: Image
    """The grey levels of both views, with the posterior mirrored."""
    transforms: tuple[AffineTransform, ...]
    """From each view's stored pixels."""

    @classmethod
    def from_scan(cls, scan: Scan, model: Model) -> Self:
        if len(scan.views) != 2:
            raise RefusalError(Status.SKIPPED, "the paper recipe needs both views")
        transforms = [_centre_body(view) for view in scan.views]
        body = _scale_to_mean(np.array(list(map(AffineTransform.resample, transforms, scan.views))), _BODY_MEAN)
        x, y = transforms[0].map_points(_find_chest_centre(scan, model))
        shape = CHEST_SIZE, CHEST_SIZE
        window = AffineTransform(make_translation(round(CHEST_SIZE / 2 - x), round(CHEST_SIZE / 2 - y)), shape)
        greys = np.array([window.warp(view) for view in body])
        return cls(greys, tuple(transform.compose(window.matrix, shape) for transform in transforms))

    def merge_boxes(self, boxes_by_view: Sequence[Sequence[ScoredBox]]) -> list[ScoredBox]:
        """Map both views' boxes into the chest. Of two that overlap, the one with the higher value is kept."""
        boxes = [
            (transform.map_box(box), value)
            for transform, view_boxes in zip(self.transforms, boxes_by_view, strict=True)
            for box, value in view_boxes
        ]
        return _suppress_overlaps(
            [(box, value) for box, value in boxes if all(0 <= c < CHEST_SIZE for c in box.centre)]
        )

    def merge_labels(self, case: Case) -> list[Label] | None:
        """Map the case's labels into the chest. Returns None unless both views are labelled."""
        if len(case.labels) < 2:
            return None
        classes = [LesionClass.BENIGN, LesionClass.EQUIVOCAL, LesionClass.METASTASIS]
        ranked = [[(label.box, classes.index(label.kind)) for label in case.labels[view]] for view in ViewPosition]
        return [Label(classes[int(rank)], box) for box, rank in self.merge_boxes(ranked)]


def fuse_views(greys: Image, mean: float = float(CHEST_MEANS.mean())) -> Image:
    """Make the network's input. Red: anterior. Green: mirrored posterior. Blue: their product, scaled to `mean`."""
    anterior, posterior = _scale_to_mean(greys, mean)
    return np.array(
        [channel / 64 for channel in (anterior, posterior, _scale_to_mean(anterior * posterior, mean))], np.float32
    )


def detect_metastases(chest: Chest, model: Model) -> list[ScoredBox]:
    """Run a detector of the paper recipe, and return its boxes by descending calibrated score."""
    output = model.run("detector", fuse_views(chest.greys)[None])[0]
    if output.ndim == 3:
        # The paper bundles of release 0.1.0 have a centre-point head.
        return [(candidate.box, candidate.score) for candidate in decode_maps(output, model.thresholds).candidates]
    slope, intercept = model.thresholds.calibration
    # Each anchor has a box (centre x, centre y, width, height) and a probability for each class.
    boxes = [
        (Box.from_centre(x, y, width, height), compute_sigmoid(slope * compute_logit(probability) + intercept))
        for x, y, width, height, probability in output[:5, output[4] >= MIN_SCORE].T.tolist()
    ]
    return _suppress_overlaps(boxes)


def score_chest(case: Case, scan: Scan, model: Model) -> ScanOutcome:
    """Score a model on the chest alone. A whole-body model's detections are mapped into it as the labels are."""
    chest = Chest.from_scan(scan, model)
    if model.card.recipe == "paper":
        detections = detect_metastases(chest, model)
    else:
        detections = chest.merge_boxes([get_scored_boxes(view) for view in analyse_scan(scan, model).views])
    return make_chest_outcome(case, chest, detections, model.thresholds.metastasis)


def make_chest_outcome(case: Case, chest: Chest, detections: Sequence[ScoredBox], threshold: float) -> ScanOutcome:
    score = max((value for _, value in detections), default=0)
    view = ScoredView(score, detections, chest.merge_labels(case))
    return make_outcome(case, [view], score=score, suspicious=score >= threshold)


def _suppress_overlaps(boxes: Sequence[ScoredBox]) -> list[ScoredBox]:
    kept: list[ScoredBox] = []
    for box, value in sorted(boxes, key=lambda scored: -scored[1]):
        if compute_iou(box, [other for other, _ in kept]).max(initial=0) < _NMS_IOU:
            kept.append((box, value))
    return kept


def _centre_body(view: View) -> AffineTransform:
    """Find the body by its projection profiles, and map it to the middle of the frame, oriented as an anterior."""
    whole = AffineTransform.from_view(view)
    counts = cv2.blur(whole.resample(view), (5, 5))
    body = counts > 0.5 * np.mean(counts)
    x, y = (np.flatnonzero(profile > 0.05 * profile.max())[[0, -1]].mean() for profile in (body.sum(0), body.sum(1)))
    mirroring = make_scaling(1 if view.aspect is ViewPosition.ANTERIOR else -1, 1)
    centring = make_translation(_FRAME_SHAPE[1] / 2, _FRAME_SHAPE[0] / 2)
    return whole.compose(centring @ mirroring @ make_translation(-round(x), -round(y)), _FRAME_SHAPE)


def _find_chest_centre(scan: Scan, model: Model) -> tuple[float, float]:
    """Find the centre of the rib cage, in the stored pixels of the anterior view."""
    views = prepare_views(scan)
    rows, columns = np.nonzero(select_sites(segment_skeleton(views, model)[0], Site.RIB, Site.STERNUM, Site.CLAVICLE))
    if not rows.size:
        raise RefusalError(Status.SKIPPED, "no chest was found")
    centre = [CELL * (np.quantile(cells, [0.01, 0.99]).mean() + 0.5) for cells in (columns, rows)]
    x, y = views[0].transform.unmap_points(centre).tolist()
    return x, y


def _scale_to_mean(image: Image, mean: float) -> Image:
    """Scale `image` so that its mean after clipping at 255 is `mean`. Clipping lowers the mean, so this iterates."""
    gain = mean / max(float(image.mean()), 1e-6)
    for _ in range(3):
        gain *= mean / max(float(np.minimum(image * gain, 255).mean()), 1e-6)
    return np.asarray(np.minimum(image * gain, 255), np.float32)
