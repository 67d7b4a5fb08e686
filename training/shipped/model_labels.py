"""Labels the views that have no published boxes with an ensemble of networks, corrected by BS-80K's rib labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.inference.bundle import Thresholds
from pipeline.inference.detector import STRIDE, Output, decode_maps
from pipeline.scan import Box, Image, ViewPosition
from training.detector.augmentation import stack_channels
from training.detector.loop import get_device, has_bfloat16
from training.detector.losses import is_in_right_ribs
from training.detector.samples import HEIGHT, INTENSITY_SCALE, WIDTH, Sample, Spot, get_view_index, label_sample
from training.shipped.dataset import Record

_RAW_THRESHOLDS = Thresholds(equivocal=0.2, benign=0.2)
_MIN_SCORE = 0.08
_MIN_EXTENT = 0.04


def write_model_labels(networks: Sequence[torch.nn.Module], scans: Sequence[tuple[Record, Sample]], path: Path) -> None:
    """Save the ensemble's spots and lesion extents for every view."""
    networks = [network.to(get_device()).eval() for network in networks]
    arrays = {}
    for record, sample in scans:
        for aspect, maps in zip(ViewPosition, predict_maps(networks, sample), strict=True):
            candidates = decode_maps(maps[: Output.EXTENT], _RAW_THRESHOLDS).candidates
            rows = [
                (*candidate.box, candidate.score, candidate.benign)
                for candidate in candidates
                if candidate.marked or candidate.score > _MIN_SCORE
            ]
            extent = torch.from_numpy(maps[Output.EXTENT]).sigmoid().numpy()
            arrays[f"{record.name} {aspect} spots"] = np.array(rows, np.float32).reshape(-1, 6)
            arrays[f"{record.name} {aspect} extent"] = np.rint(255 * extent * (extent > _MIN_EXTENT)).astype(np.uint8)
    np.savez_compressed(path, allow_pickle=False, **arrays)


def apply_model_labels(scans: Sequence[tuple[Record, Sample]], path: Path) -> list[Sample]:
    """Return the samples, with model labels on each view that has no published boxes."""
    samples = []
    with np.load(path) as arrays:
        for record, sample in scans:
            spots, extents = {}, {}
            for aspect in (position for position in ViewPosition if position not in record.spots):
                rows = arrays[f"{record.name} {aspect} spots"]
                spots[aspect] = _correct_ribs([Spot(Box(*row[:4]), *row[4:]) for row in rows.tolist()], record, aspect)
                extents[aspect] = arrays[f"{record.name} {aspect} extent"] / np.float32(255)
            samples.append(label_sample(sample, spots, extents))
    return samples


@torch.no_grad()
def predict_maps(networks: Sequence[torch.nn.Module], sample: Sample) -> Image:
    """Average the networks' maps, on the scan and on its mirror image. Each view's are as its detector sees it."""
    device, (top, bottom, _) = get_device(), sample.geometry.tolist()
    # One size suits a GPU, which tunes its kernels for each.
    row_count = HEIGHT if device.type == "cuda" else min(HEIGHT, 32 * int(bottom / 32 + 1))
    intensity = torch.from_numpy(sample.intensity[None, :, :row_count]).to(device) / INTENSITY_SCALE
    inputs = stack_channels(intensity, ((torch.arange(row_count, device=device) - top) / (bottom - top))[None])
    with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
        pairs = [network(torch.cat([inputs, inputs.flip(3)])).float().chunk(2) for network in networks]
    outputs = [maps for plain, mirrored in pairs for maps in (plain, _mirror_maps(mirrored))]
    boxes = torch.stack([maps[:, :4] for maps in outputs]).mean(0)
    classes = torch.stack([maps[:, 4 : Output.EXTENT].sigmoid() for maps in outputs]).mean(0)
    extent = torch.stack([maps[:, Output.EXTENT :].sigmoid() for maps in outputs if maps.shape[1] > Output.EXTENT])
    anterior, posterior = torch.cat([boxes, classes.logit(1e-6), extent.mean(0).logit(1e-6)], 1).chunk(2)
    maps = torch.cat([anterior, _mirror_maps(posterior)]).cpu().numpy()
    assert maps.shape[3] * STRIDE == WIDTH
    return maps


def _mirror_maps(maps: Tensor) -> Tensor:
    return torch.cat([-maps[:, :1], maps[:, 1:]], 1).flip(3)


def _correct_ribs(spots: list[Spot], record: Record, aspect: ViewPosition) -> list[Spot]:
    """Weaken the spots on ribs that are labelled normal, and strengthen those on abnormal ones."""
    if aspect not in record.right_ribs or not spots:
        return spots
    x, y = torch.tensor([spot.box.centre for spot in spots]).T
    rightward = (WIDTH / 2 - x) * (1 - 2 * get_view_index(aspect))
    indexes = is_in_right_ribs(rightward, (y - record.top) / (record.bottom - record.top)).nonzero().flatten().tolist()
    for index in indexes:
        score = spots[index].metastasis
        if not record.right_ribs[aspect]:
            score *= 0.3
        elif index == indexes[0] and score > 0.15:
            # Spots come strongest first, and the strongest on abnormal ribs is taken to be the label's reason.
            score = max(score**0.6, 0.8)
        elif score > 0.3:
            score **= 0.6
        spots[index] = spots[index]._replace(metastasis=score)
    return spots
