"""The default recipe: the whole body, with the network, augmentation and losses of the shipped detector."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.inference.bundle import DetectorDescription
from pipeline.inference.detector import CHANNEL_COUNT, detect_hot_spots
from pipeline.inference.model import Model
from pipeline.measurement.anatomy import map_anatomy
from pipeline.preprocessing.canvas import prepare_views
from pipeline.scan import Box, Image, ViewPosition
from training.data.cases import Case
from training.detector.augmentation import Augmentation
from training.detector.loop import LossFunction
from training.detector.losses import DetectionLoss
from training.detector.network import Detector
from training.detector.samples import (
    WIDTH,
    Request,
    Sample,
    Source,
    Spot,
    get_view_index,
    label_sample,
    make_sample,
    make_unlabelled_sample,
)
from training.evaluation.scoring import ScanOutcome, score_case
from training.evaluation.thresholds import compute_sigmoid
from training.recipes.examples import Annotations, Arrays, Example, ExampleSource, ScoredSpot
from training.recipes.recipe import Recipe

_BATCH_SIZE = 4
_CROP_ROWS = 128
"""A crop must cover the network's receptive field."""
_MIN_STORED_SCORE = 0.05
"""Fainter candidates teach nothing, and an archive has very many."""


class LeanRecipe(Recipe):
    name = "lean"
    channel_count = CHANNEL_COUNT

    def prepare_scan(self, case: Case, model: Model) -> tuple[Arrays, Annotations]:
        views = prepare_views(case.read())
        sample = make_sample(map_anatomy(views, model))
        arrays: dict[str, NDArray[Any]] = {
            "intensity": sample.intensity,
            "bones": sample.bones,
            "geometry": sample.geometry,
        }
        labels, detections = {}, {}
        for view, detection in zip(views, detect_hot_spots(views, model), strict=True):
            position = view.view.aspect
            if position in case.labels:
                labels[position] = [
                    Spot.from_class(label.kind, view.transform.map_box(label.box)) for label in case.labels[position]
                ]
            detections[position] = [
                ScoredSpot(Spot(candidate.box, compute_sigmoid(candidate.logit), candidate.benign), candidate.score)
                for candidate in detection.candidates
                if candidate.marked or candidate.score >= _MIN_STORED_SCORE
            ]
            if detection.extent is not None:
                arrays[f"{position} extent"] = detection.extent.astype(np.float16)
        return arrays, Annotations(labels=labels, detections=detections)

    def make_network(self, description: DetectorDescription) -> torch.nn.Module:
        return Detector(description=description)

    def make_loss(self, sources: Sequence[ExampleSource]) -> LossFunction:
        requests = [Source(source.weight, list(map(_make_request, source.examples))) for source in sources]
        return DetectionLoss(sources=requests, augmentation=Augmentation(rows=_CROP_ROWS), batch_size=_BATCH_SIZE)

    def score_case(self, case: Case, model: Model) -> ScanOutcome:
        return score_case(case, model)

    def locate_box(self, arrays: Arrays, position: ViewPosition, box: Box) -> tuple[Image, Box]:
        index = get_view_index(position)
        counts = np.square(arrays["intensity"][index, :, :: 1 - 2 * index], dtype=np.float32)
        x_offset = (WIDTH - float(arrays["geometry"][2])) / 2
        return counts, box._replace(x0=box.x0 + x_offset, x1=box.x1 + x_offset)


def _make_request(example: Example) -> Request:
    return Request(partial(_load_sample, example), [spot.box.centre[1] for spot in example.focus], example.is_positive)


def _load_sample(example: Example) -> Sample:
    arrays = example.scan.load_arrays()
    sample = make_unlabelled_sample(arrays["intensity"], arrays["bones"], arrays["geometry"])
    extents = {
        position: arrays[key].astype(np.float32)
        for position in example.targets
        if example.is_model_labelled and (key := f"{position} extent") in arrays
    }
    return label_sample(sample, example.targets, extents)
