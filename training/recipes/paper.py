"""The recipe of Cheng et al. (2021): a YOLO on fused chests, with Ultralytics' `Detect` head and detection loss."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from pipeline.inference.bundle import DetectorDescription
from pipeline.inference.model import Model
from pipeline.preprocessing.transform import AffineTransform, make_rotation, make_scaling, make_translation
from pipeline.scan import Box, Image, ViewPosition
from training.data.cases import Case
from training.detector.loop import LossFunction
from training.detector.network import build_yolo
from training.detector.samples import Spot, draw_weighted
from training.evaluation.scoring import ScanOutcome
from training.recipes.chest import CHEST_MEANS, CHEST_SIZE, Chest, detect_metastases, fuse_views, score_chest
from training.recipes.examples import Annotations, Arrays, Example, ExampleSource, ScoredSpot
from training.recipes.recipe import Recipe

FUSED_VIEW = ViewPosition.ANTERIOR
"""The key under which the fused image's boxes are stored."""
_BATCH_SIZE = 12
_CHANNEL_COUNT = 3
_METASTASIS, _BENIGN, _EQUIVOCAL = _CLASSES = range(3)

# Lesions are about 10 pixels wide, so the head reads strides 4 and 8 in place of the usual 8 to 32.
_BACKBONE = [
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Conv", [32, 3, 2]],
    [-1, 1, "C2f", [32, True]],
    [-1, 1, "Conv", [64, 3, 2]],
    [-1, 1, "C2f", [64, True]],
    [-1, 1, "Conv", [96, 3, 2]],
    [-1, 1, "SPPF", [96, 5]],
]
_HEAD = [
    [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
    [[-1, 4], 1, "Concat", [1]],
    [-1, 1, "C2f", [48]],
    [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
    [[-1, 2], 1, "Concat", [1]],
    [-1, 1, "Conv", [24, 1, 1]],
    [[12, 9], 1, "Detect", ["nc"]],
]


class YoloDetector(torch.nn.Module):
    """Maps fused chests to the anchors that `detect_metastases` reads."""

    def __init__(self) -> None:
        super().__init__()
        self.yolo = build_yolo(_BACKBONE, _HEAD, channel_count=_CHANNEL_COUNT, box_bin_count=6)
        # The exported graph then computes its anchor grid from the input's size.
        self.yolo.model[-1].dynamic = True  # type: ignore[index, union-attr]

    def forward(self, channels: torch.Tensor) -> torch.Tensor:
        anchors: torch.Tensor = self.yolo(channels)[0]
        return anchors


class PaperRecipe(Recipe):
    name = "paper"
    channel_count = _CHANNEL_COUNT

    def prepare_scan(self, case: Case, model: Model) -> tuple[Arrays, Annotations]:
        chest = Chest.from_scan(case.read(), model)
        labels = chest.merge_labels(case)
        # Before the first stage, `model` is the whole-body parent, which only finds the chest.
        detections = detect_metastases(chest, model) if model.card.recipe == self.name else []
        annotations = Annotations(
            labels={} if labels is None else {FUSED_VIEW: [Spot.from_class(label.kind, label.box) for label in labels]},
            detections={FUSED_VIEW: [ScoredSpot(Spot(box, score), score) for box, score in detections]},
        )
        return {"greys": chest.greys.astype(np.float16)}, annotations

    def make_network(self, description: DetectorDescription) -> torch.nn.Module:
        return YoloDetector()

    def make_loss(self, sources: Sequence[ExampleSource]) -> LossFunction:
        return partial(_compute_loss, sources)

    def score_case(self, case: Case, model: Model) -> ScanOutcome:
        return score_chest(case, case.read(), model)

    def locate_box(self, arrays: Arrays, position: ViewPosition, box: Box) -> tuple[Image, Box]:
        return arrays["greys"].sum(0, dtype=np.float32), box


def augment_chest(example: Example, random: np.random.Generator) -> tuple[Image, list[Spot]]:
    """Fuse the chest at one of six intensities, randomly flipped, and slightly scaled and rotated."""
    scale, middle = random.uniform(0.9, 1.1), CHEST_SIZE / 2
    pose = make_rotation(random.normal(0, 0.04)) @ make_scaling(scale * random.choice([-1, 1]), scale)
    matrix = make_translation(middle, middle) @ pose @ make_translation(-middle, -middle)
    transform = AffineTransform(matrix, (CHEST_SIZE, CHEST_SIZE))
    greys = np.array([transform.warp(view) for view in example.scan.load_arrays()["greys"]])
    spots = [spot._replace(box=transform.map_box(spot.box)) for spot in example.targets[FUSED_VIEW]]
    visible_spots = [spot for spot in spots if all(0 <= coordinate < CHEST_SIZE for coordinate in spot.box.centre)]
    return fuse_views(greys, random.choice(CHEST_MEANS)), visible_spots


def _compute_loss(
    sources: Sequence[ExampleSource], network: torch.nn.Module, random: np.random.Generator
) -> torch.Tensor:
    """Compute Ultralytics' `v8DetectionLoss` on an augmented batch, per image."""
    assert isinstance(network, YoloDetector)
    crops = [augment_chest(example, random) for example in draw_weighted(sources, _BATCH_SIZE, random)]
    rows = [
        (index, _get_class(spot), *spot.box.centre, spot.box.width, spot.box.height)
        for index, (_, spots) in enumerate(crops)
        for spot in spots
    ]
    device = next(network.parameters()).device
    targets = torch.tensor(rows, dtype=torch.float32, device=device).reshape(-1, 6)
    images = torch.from_numpy(np.stack([image for image, _ in crops])).to(device, memory_format=torch.channels_last)
    batch = {"img": images, "batch_idx": targets[:, 0], "cls": targets[:, 1], "bboxes": targets[:, 2:] / CHEST_SIZE}
    components: torch.Tensor = network.yolo.loss(batch)[0]
    return components.sum() / _BATCH_SIZE


def _get_class(spot: Spot) -> int:
    return _EQUIVOCAL if spot.equivocal else _METASTASIS if spot.metastasis else _BENIGN
