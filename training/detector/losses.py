"""The detector's targets and losses: from boxes, from lesion extents, from rib labels and from patient labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.inference.detector import STRIDE, Output
from training.detector.augmentation import Augmentation, Crops, augment_batch
from training.detector.samples import Batch, Source, draw_batch
from training.detector.tensors import RandomTensors, dilate_images, make_pixel_centres

_CLASS_WEIGHTS = (1.0, 0.3, 1.0)
"""Readers box only some of the benign spots, so that class is the noisiest and counts least."""
_WEAK_LABEL_WEIGHT = 3


@dataclass(frozen=True, kw_only=True)
class DetectionLoss:
    """Draws and augments a batch, and returns a network's loss on it. `fit_network` calls it once a step."""

    sources: Sequence[Source]
    augmentation: Augmentation
    batch_size: int = 6
    """In patients, each with two views."""

    def __call__(self, network: torch.nn.Module, random: np.random.Generator) -> Tensor:
        batch, crops = self.draw_crops(random, next(network.parameters()).device)
        maps = network(crops.inputs).float()
        with torch.autocast(maps.device.type, enabled=False):
            return (compute_dense_loss(maps, crops, batch) + compute_weak_loss(maps, crops, batch)) / len(maps)

    def draw_crops(self, random: np.random.Generator, device: torch.device) -> tuple[Batch, Crops]:
        batch = draw_batch(self.sources, self.batch_size, random, device)
        generator = torch.Generator(device).manual_seed(int(random.integers(2**62)))
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return batch, augment_batch(batch, self.augmentation, RandomTensors(generator))


def compute_dense_loss(maps: Tensor, crops: Crops, batch: Batch) -> Tensor:
    """Sum the class, box and segmentation losses over the labelled views."""
    targets, box_weights = make_targets(crops.scene.spots.flatten(0, 1), maps)
    extent, weights = crops.scene.extent.flatten(0, 1)[:, None], batch.weights.flatten()
    # Confluent disease has no centre, so the segmentation alone is held to it.
    is_confluent = dilate_images(crops.scene.confluent, 2).flatten(0, 1)[:, None] > 0.3
    classes = _compute_focal_loss(maps[:, 4:7], targets[:, 4:7]) * (~is_confluent | (targets[:, 4:5] > 0.02))
    boxes = (maps[:, :4] - targets[:, :4]).abs().sum(1) * box_weights
    detection = classes.sum((2, 3)) @ maps.new_tensor(_CLASS_WEIGHTS) + 0.5 * boxes.sum((1, 2))
    # A view with a hundred lesions must not outweigh the rest of the batch.
    loss = detection / (box_weights.sum((1, 2)) / 4).clamp_min(1) ** 0.8
    if maps.shape[1] > Output.EXTENT:
        entropy = functional.binary_cross_entropy_with_logits(maps[:, Output.EXTENT], extent[:, 0], reduction="none")
        loss = loss + 0.08 * entropy.sum((1, 2)) / (extent.sum((1, 2, 3)) / 60).clamp_min(1) ** 0.7
    return (loss * weights).sum()


def compute_weak_loss(maps: Tensor, crops: Crops, batch: Batch) -> Tensor:
    """Sum the losses of labels without boxes: abnormal ribs, and a positive patient, hold a lesion somewhere."""
    logits = maps[:, Output.LESION].unflatten(0, (-1, 2))
    heights = crops.scene.heights[:, STRIDE // 2 :: STRIDE, None]
    inner, outer = (is_in_right_ribs(crops.rightward, heights, margin=margin)[:, None] for margin in (0, 1))
    ribs = torch.where(crops.is_synthetic[:, None], -1, batch.ribs)
    shows_all_ribs = (heights[:, 0] < 0.17) & (heights[:, -1] > 0.37)
    normal_ribs = (_compute_focal_loss(logits, torch.zeros_like(logits)) * inner).sum((2, 3)) * (ribs == 0)
    rib_peaks, scan_peaks = logits.masked_fill(~outer, -30).amax((2, 3)), logits.amax((1, 2, 3))
    abnormal_ribs = _compute_focal_loss(rib_peaks, torch.ones_like(rib_peaks)) * ((ribs == 1) & shows_all_ribs)
    positives = _compute_focal_loss(scan_peaks, torch.ones_like(scan_peaks)) * batch.is_positive
    return normal_ribs.sum() + _WEAK_LABEL_WEIGHT * (abnormal_ribs.sum() + positives.sum())


def is_in_right_ribs(rightward: Tensor, heights: Tensor, *, margin: float = 0) -> Tensor:
    """Tell which points lie where BS-80K's boxes agree with its rib labels. A `margin` of 1 takes in all the ribs."""
    is_lateral = (rightward > 18 - 8 * margin) & (rightward < 70 + 14 * margin)
    return is_lateral & (heights > 0.185 - 0.035 * margin) & (heights < 0.35 + 0.04 * margin)


@torch.no_grad()
def make_targets(spots: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first seven maps for each view's `spots`, and the weight of each cell's box.

    A spot is a Gaussian that peaks at its target. A cell regresses the box of the spot that weighs most there.
    """
    xs, ys = make_pixel_centres(like)
    centres, sizes = spots[..., :2] / STRIDE, spots[..., 2:4].clamp_min(2) / STRIDE
    is_inside = (centres > -1).all(-1) & (centres[..., 0] < len(xs) + 1) & (centres[..., 1] < len(ys) + 1)
    strengths = (spots[..., 4:] * spots.new_tensor(_CLASS_WEIGHTS)).amax(-1) * is_inside
    strengths, order = strengths.topk(max(1, int((strengths > 0).sum(1).max())), 1)
    table = torch.cat([centres, sizes, spots[..., 4:] * is_inside[..., None]], -1)
    table = table.gather(1, order[..., None].expand(-1, -1, table.shape[2]))
    distances = (
        ((cells - table[..., axis, None]).abs() - 0.5).clamp_min(0) / (0.25 + 0.13 * table[..., 2 + axis, None])
        for axis, cells in enumerate((xs, ys))
    )
    along_x, along_y = ((-0.5 * distance.square().clamp(max=40)).exp() for distance in distances)

    def render_bells(peaks: Tensor) -> Tensor:
        return (along_y * peaks[..., None])[..., None] * along_x[:, :, None]

    classes = [render_bells(table[..., column]).amax(1) for column in (4, 5, 6)]
    weights, owners = render_bells(strengths / (along_x.sum(-1) * along_y.sum(-1)).clamp_min(1)).max(1)
    x, y, width, height = (column.gather(1, owners.flatten(1)).view_as(owners) for column in table[..., :4].unbind(-1))
    return torch.stack([x - xs, y - ys[:, None], width.log(), height.log(), *classes], 1), weights


def _compute_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Quality focal loss, which is least where each output equals its soft target."""
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy * (logits.sigmoid() - targets).square()
