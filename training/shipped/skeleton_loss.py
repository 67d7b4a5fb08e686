"""The loss that makes the skeleton network robust: it must label a diseased skeleton as it labels the healthy one."""

from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from pipeline.inference.skeleton import BONES, CELL
from training.detector.augmentation import WHOLE_BODY_ROWS, Augmentation
from training.detector.loop import LossFunction
from training.detector.losses import DetectionLoss
from training.detector.samples import INTENSITY_SCALE, Request, Sample, Source
from training.detector.tensors import blur_images, make_pixel_centres
from training.shipped.dataset import read_pack
from training.skeleton.network import compute_balanced_loss

_ROW_COUNT = 320
"""Cells from the top of a crop to below the knees."""
_MAX_HOT_CELLS = 150


def make_skeleton_loss(pack: Path, batch_size: int) -> LossFunction:
    hosts = [sample for record, sample in read_pack(pack) if record.split != "validation" and _is_reliable(sample)]
    requests = [Request.from_sample(sample._replace(weights=np.ones(2, np.float32))) for sample in hosts]
    augmentation = Augmentation(rows=WHOLE_BODY_ROWS, focal_probability=0.5, confluent_probability=0.7)
    batches = DetectionLoss(sources=[Source(1, requests)], augmentation=augmentation, batch_size=batch_size)

    def compute_loss(network: torch.nn.Module, random: np.random.Generator) -> torch.Tensor:
        _, crops = batches.draw_crops(random, next(network.parameters()).device)
        counts = functional.avg_pool2d(crops.inputs[:, :2].square(), CELL)[:, :, :_ROW_COUNT]
        labels = crops.scene.bones.flatten(0, 1)[:, :_ROW_COUNT].long()
        x, y = make_pixel_centres(counts)
        top = (crops.scene.heights < 0).sum(1).repeat_interleave(2).view(-1, 1, 1) / CELL
        # One view in seven is cut off at the top, and another at the bottom.
        cuts = counts.new_tensor(random.random((4, len(counts), 1, 1)))
        first_row = (top + 50 * cuts[0]) * (cuts[1] < 0.14)
        is_shown = (y[:, None] > first_row) & ((y[:, None] < 150 + 170 * cuts[2]) | (cuts[3] > 0.14))
        intensity = blur_images(counts, 0.7).float().clamp_min(0).sqrt() * is_shown[:, None]
        positions = (y[:, None] - 0.5 - top.maximum(first_row)) / 128 - 1, (x - len(x) / 2).abs() / 32
        channels = (*intensity.unbind(1), *positions, crops.inputs[:, 5, :1, :1])
        logits = network(torch.stack([channel.expand_as(labels) for channel in channels], -1).permute(0, 3, 1, 2))
        return compute_balanced_loss(logits, labels * (is_shown & (labels <= len(BONES))))

    return compute_loss


def _is_reliable(sample: Sample) -> bool:
    """Tell whether the packed labels can be trusted: little of the bone is very hot, and the two views agree."""
    bones = np.where(sample.bones <= len(BONES), sample.bones, 0)
    is_hot = sample.intensity[:, ::CELL, ::CELL] > INTENSITY_SCALE * 6**0.5
    overlap = (bones > 0).all(0).sum() / max((bones > 0).any(0).sum(), 1)
    return bool((is_hot & (bones > 0)).sum() < _MAX_HOT_CELLS and overlap > 0.72)
