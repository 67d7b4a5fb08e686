"""Turns a batch into the detector's input, as other patients on other cameras would look."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.inference.detector import STRIDE
from pipeline.inference.skeleton import CELL
from pipeline.preprocessing.canvas import MAX_UPTAKE
from training.detector.disease import Scene, add_catheters, add_confluent_disease, add_focal_spots, amplify_uptake
from training.detector.samples import HEIGHT, INTENSITY_SCALE, WIDTH, Batch
from training.detector.tensors import RandomTensors, blur_images, make_pixel_centres, resize_images

WHOLE_BODY_ROWS = 800
_COLUMNS = 256


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    rows: int = 256
    """The height of a crop, a multiple of 32. A band costs a third of `WHOLE_BODY_ROWS`, which suits a CPU."""
    focal_probability: float = 0.18
    confluent_probability: float = 0.17
    """The chances that a patient with a labelled view gets synthetic disease of each kind."""


class Crops(NamedTuple):
    inputs: Tensor
    """(2 * patients, channels, rows, columns), with each patient's anterior first."""
    scene: Scene
    rightward: Tensor
    """For each patient and output cell, the unaugmented distance from the axis towards the patient's right."""
    is_synthetic: Tensor


def augment_batch(batch: Batch, augmentation: Augmentation, random: RandomTensors) -> Crops:
    count = len(batch.intensity)
    original, rightward = _warp_batch(batch, augmentation.rows, random)
    # Synthetic lesions would satisfy a patient-level label in place of the real ones.
    is_host = (batch.weights.amax(1) > 0) & ~batch.is_positive
    is_focal = is_host & random.draw_flags(augmentation.focal_probability, count)
    is_confluent = is_host & random.draw_flags(augmentation.confluent_probability, count)
    tier = random.draw_uniform(0, 1, count)
    spot_counts = torch.where(tier < 0.62, random.draw_uniform(1, 4, count), random.draw_log_uniform(4, 240, count))
    spot_counts = (spot_counts * min(1, augmentation.rows / 400)).ceil().long() * is_focal

    scene = amplify_uptake(original, random)
    scene = add_confluent_disease(scene, is_confluent, random)
    scene = add_focal_spots(scene, spot_counts, random)
    scene = add_catheters(scene, random.draw_flags(0.06, count), random)
    # Widespread disease raises the percentile that a view is divided by, which dims all the rest.
    diseased_fraction = (scene.extent - original.extent).sum((1, 2, 3)) * STRIDE**2 / (2 * 60_000)
    dimming = (-diseased_fraction * random.draw_uniform(0, 4, count)).exp().clamp_min(0.25)
    intensity = _simulate_camera(scene.counts * dimming.view(-1, 1, 1, 1), random)
    has_view = batch.intensity.amax((2, 3), keepdim=True) > 0
    heights = scene.heights + random.draw_normal(0.012, count, 1)
    inputs = stack_channels(intensity * has_view, heights, has_opposite=random.draw_flags(0.95, count, 2, 1, 1))
    return Crops(inputs, scene, rightward, is_focal | is_confluent)


def stack_channels(intensity: Tensor, heights: Tensor, has_opposite: Tensor | bool = True) -> Tensor:
    """Build `pipeline.inference.detector.make_input` for both views of each patient."""
    x, _ = make_pixel_centres(intensity)
    channels = (
        intensity,
        intensity.flip(1) * has_opposite,
        intensity.flip(3),
        2 * heights[:, None, :, None] - 1,
        (x - len(x) / 2).abs() / 64 - 1,
        intensity.new_tensor([0.5, -0.5]).view(1, 2, 1, 1),
    )
    return torch.stack([channel.expand_as(intensity) for channel in channels], -1).flatten(0, 1).permute(0, 3, 1, 2)


def _warp_batch(batch: Batch, rows: int, random: RandomTensors) -> tuple[Scene, Tensor]:
    """Scale, shear, mirror and crop each patient. Also return `Crops.rightward`."""
    count = len(batch.intensity)
    top, bottom = batch.geometry[:, :1], batch.geometry[:, 1:2]
    size = random.draw_uniform(-0.15, 0.13, count, 1)
    scale_y = (size + random.draw_uniform(-0.04, 0.04, count, 1)).exp()
    scale_x = (size + random.draw_uniform(-0.1, 0.1, count, 1)).exp() * (
        1 - 2 * random.draw_flags(0.5, count, 1).float()
    )
    shear, shift_x = random.draw_normal(0.012, count, 1), random.draw_normal(1, count, 1)
    # Without a focus, two crops in three lie on the trunk, where most lesions are.
    height = random.draw_uniform(0, 1, count, 1) * torch.where(random.draw_flags(0.5, count, 1), 0.55, 1)
    focus = torch.where(batch.focus_rows.isnan()[:, None], top + height * (bottom - top), batch.focus_rows[:, None])
    first_row = focus - random.draw_uniform(0.2, 0.8, count, 1) * rows / scale_y
    highest = top - random.draw_uniform(0, 32, count, 1)
    first_row = highest if rows >= WHOLE_BODY_ROWS else first_row.minimum(bottom + 16 - rows / scale_y).maximum(highest)

    x, y = make_pixel_centres(batch.geometry.new_empty(rows, _COLUMNS))
    source_y = first_row + y / scale_y
    source_x = (x - _COLUMNS / 2 - (shear * (y - rows / 2) + shift_x)[..., None]) / scale_x[..., None]
    grid = torch.stack([source_x / (WIDTH / 2), (source_y / (HEIGHT / 2) - 1)[..., None].expand_as(source_x)], 1)

    def warp_maps(maps: Tensor, stride: int, mode: str) -> Tensor:
        points = functional.avg_pool2d(grid, stride).permute(0, 2, 3, 1)
        return functional.grid_sample(maps.float(), points, mode=mode, align_corners=False)

    spots = batch.spots[:, :, : max(1, int(batch.spots[..., 4:].any(3).sum(2).max()))].clone()
    spots[..., 1] = (spots[..., 1] - first_row[..., None]) * scale_y[..., None]
    spots[..., 0] = (spots[..., 0] - WIDTH / 2) * scale_x[..., None] + _COLUMNS / 2 + shift_x[..., None]
    spots[..., 0] += shear[..., None] * (spots[..., 1] - rows / 2)
    spots[..., 2:4] *= torch.stack([scale_x.abs(), scale_y], -1)[:, None]
    extent = warp_maps(batch.extent, STRIDE, "bilinear") / 255
    scene = Scene(
        counts=(warp_maps(batch.intensity, 1, "bicubic").clamp_min(0) / INTENSITY_SCALE).square(),
        bones=warp_maps(batch.bones, CELL, "nearest").byte(),
        heights=(source_y - top) / (bottom - top),
        spots=spots,
        extent=extent,
        confluent=(functional.avg_pool2d(extent, 5, 1, 2) > 0.7).float(),
    )
    return scene, -source_x[:, STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE]


def _simulate_camera(counts: Tensor, random: RandomTensors) -> Tensor:
    """Vary the soft tissue, the point spread, the contrast, the noise and the field's width. Return intensities."""
    count = len(counts)
    shape = count, 1, 1, 1
    body = resize_images(blur_images(functional.avg_pool2d(counts.clamp(max=0.35), 4), 1.0) / 0.35, counts)
    soft_tissue = random.draw_flags(0.5, *shape) * random.draw_uniform(-0.08, 0.6, *shape)
    counts = ((counts + body * soft_tissue) / (1 + soft_tissue)).clamp_min(0)
    blurring = random.draw_flags(0.4, *shape) * random.draw_uniform(-0.3, 1, *shape)
    counts = torch.lerp(counts, blur_images(counts, 1.3), blurring).clamp_min(1e-6)
    counts = counts * (random.draw_normal(0.12, *shape) + random.draw_normal(0.03, count, 2, 1, 1)).exp()
    intensity = counts ** (random.draw_normal(0.08, *shape).exp() / 2)
    white = random.draw_normal(1, *counts.shape)
    noise = torch.lerp(blur_images(white, 0.8) / 0.35, white, 0.12)
    noise_level = 0.012 + random.draw_flags(0.35, *shape) * random.draw_uniform(0, 0.06, *shape)
    intensity = intensity + noise * noise_level * (intensity / 0.3).clamp(max=1)
    x, _ = make_pixel_centres(counts)
    is_in_field = (x - len(x) / 2 - random.draw_normal(4, *shape)).abs() < random.draw_uniform(105, 200, *shape)
    return intensity.clamp(0, MAX_UPTAKE**0.5) * is_in_field
