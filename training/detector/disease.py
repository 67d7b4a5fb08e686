"""Adds synthetic disease to real skeletons: faint to intense, focal to confluent and crowded.

Nearly all that is very hot in the published data is a bladder or an injection site, so a network that learns from it
alone takes an intense lesion for benign. Counts are in multiples of the view's level, and lengths in canvas pixels.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.analysis import Site
from pipeline.inference.detector import STRIDE
from pipeline.inference.skeleton import BONES, CELL, LABEL
from training.detector.samples import JOINT_LABEL
from training.detector.tensors import (
    Blobs,
    RandomTensors,
    blur_images,
    dilate_images,
    make_pixel_centres,
    resize_images,
)


class Scene(NamedTuple):
    """A batch of crops with their labels, as in `Sample`."""

    counts: Tensor
    bones: Tensor
    heights: Tensor
    """For each patient and row, from 0 at the crown to 1 at the soles."""
    spots: Tensor
    extent: Tensor
    confluent: Tensor
    """The part of `extent` that has no `spots`."""


class _SiteRow(NamedTuple):
    density: float
    """Lesions per unit of area, relative to the other sites."""
    min_transmission: float
    max_transmission: float
    """The fraction of a lesion's counts that reaches the opposite view."""
    elongation_x: float = 0
    elongation_y: float = 0


_SITES = {
    Site.OUTSIDE_SKELETON: _SiteRow(0.03, 0.1, 0.9),
    Site.SKULL: _SiteRow(1.2, 0.15, 0.6),
    Site.CERVICAL_SPINE: _SiteRow(0.8, 0.2, 0.7),
    Site.THORACIC_SPINE: _SiteRow(4.5, 0.05, 0.4),
    Site.RIB: _SiteRow(2.0, 0.0, 0.3, elongation_x=0.6),
    Site.STERNUM: _SiteRow(3.0, 0.0, 0.15),
    Site.CLAVICLE: _SiteRow(0.8, 0.05, 0.3, elongation_x=0.5),
    Site.SCAPULA: _SiteRow(1.0, 0.1, 0.5),
    Site.HUMERUS: _SiteRow(1.4, 0.4, 0.9, elongation_y=1),
    Site.LUMBAR_SPINE: _SiteRow(2.5, 0.15, 0.6),
    Site.SACRUM: _SiteRow(2.5, 0.1, 0.5),
    Site.PELVIS: _SiteRow(2.5, 0.2, 0.7),
    Site.FEMUR: _SiteRow(1.3, 0.4, 0.9, elongation_y=1),
    Site.FOREARM_OR_HAND: _SiteRow(0.15, 0.5, 0.9, elongation_y=1.5),
    Site.LOWER_LEG_OR_FOOT: _SiteRow(0.9, 0.4, 0.9, elongation_y=1),
}
_TABLE = torch.tensor([*(_SITES[site] for site in sorted(_SITES, key=LABEL.__getitem__)), _SiteRow(0.1, 0.4, 0.9)])
"""A row for each label. The last is the joints', whose spots are arthritis."""
_FACE_HEIGHTS = 0.06, 0.135
_MAX_NORMAL_UPTAKE = 3.5
_REGION_COUNT = 4


def amplify_uptake(scene: Scene, random: RandomTensors) -> Scene:
    """Make some patients' labelled lesions hotter, and other patients' hottest pixels, whatever their class."""
    counts, spots, count = scene.counts, scene.spots.clone(), len(scene.counts)
    gains = random.draw_flags(0.15, count, 1, 1) * random.draw_log_uniform(0.6, 10, count, 1, 1) * (spots[..., 4] > 0.6)
    blobs = Blobs.from_centres(spots[..., :2], spots[..., 2:4].clamp_min(4) / 3.6, 2.5, counts)
    smoothed = blur_images(counts, 1.2)
    peak_gains = random.draw_flags(0.3, count, 1, 1, 1) * random.draw_uniform(0, 5, count, 1, 1, 1)
    spots[..., 4] = torch.where(gains > 0, 1, spots[..., 4])
    counts = counts + blobs.render_sum(gains) * smoothed + (smoothed - 4).clamp_min(0) * peak_gains
    return scene._replace(counts=counts, spots=spots)


def add_confluent_disease(scene: Scene, is_chosen: Tensor, random: RandomTensors) -> Scene:
    """Multiply the uptake in whole parts of bones, by 2.5 to 17, in the patients of `is_chosen`."""
    counts, count = scene.counts, len(scene.counts)
    smoothed = blur_images(counts, 1.5)
    masks = _draw_confluent_masks(scene, random) * is_chosen.view(-1, 1, 1, 1)
    sharp = resize_images(masks, counts)
    masks = torch.lerp(blur_images(sharp, 1.0), blur_images(sharp, 2.5), random.draw_uniform(0, 1, count, 1, 1, 1))
    gains = random.draw_log_uniform(1.5, 16, count, 1, 1, 1)
    mottle = (random.draw_field(counts, 7) * random.draw_uniform(-0.15, 0.35, count, 1, 1, 1).clamp_min(0)).exp()
    soft_tissue = resize_images(blur_images(-dilate_images(-functional.avg_pool2d(smoothed, 4), 3), 1.5), counts)
    bone = torch.lerp(smoothed, counts, random.draw_uniform(0, 1, count, 1, 1, 1))
    bone = (bone - soft_tissue * random.draw_uniform(-0.7, 0.8, count, 1, 1, 1).clamp_min(0)).clamp(
        0, _MAX_NORMAL_UPTAKE
    )
    near = masks * bone
    # From behind, the lesion is either a dimmed copy of itself, or the same factor on that view's own bone.
    dimmed = blur_images(near, 1.0).flip(1) * random.draw_uniform(0.1, 0.8, count, 1, 1, 1)
    far = torch.where(random.draw_flags(0.5, count, 1, 1, 1), dimmed, masks.flip(1) * bone)
    added = gains * mottle * torch.maximum(near, far)
    inside = ((torch.maximum(masks, masks.flip(1)) - 0.35) / 0.3).clamp(0, 1)
    contrast = blur_images(added, 2.0) / (blur_images(smoothed, 2.0) + 0.02)
    extent = functional.avg_pool2d(inside * ((contrast - 0.35) / 0.35).clamp(0, 1), STRIDE)
    confluent = torch.maximum(scene.confluent, functional.avg_pool2d(inside, STRIDE))
    return scene._replace(counts=counts + added, extent=torch.maximum(scene.extent, extent), confluent=confluent)


def add_focal_spots(scene: Scene, spot_counts: Tensor, random: RandomTensors) -> Scene:
    """Add `spot_counts` spots to each patient: lesions in bone, and a few benign ones in joints and outside bone."""
    counts = scene.counts
    smoothed = blur_images(counts, 1.5)
    centres, labels, is_active = _draw_sites(scene, smoothed, int(spot_counts.max().clamp_min(1)), random)
    shape = is_active.shape
    is_active = is_active & (torch.arange(shape[2], device=counts.device) < spot_counts.view(-1, 1, 1))
    rows = _TABLE.to(counts.device)[labels]
    crowding = (spot_counts / 20).clamp(max=1).view(-1, 1, 1)
    growth = random.draw_flags(0.2 + 0.15 * crowding, *shape) * random.draw_uniform(0, 1.1, *shape)
    sigmas = (random.draw_log_uniform(1.7, 3.2, *shape) * (1 + growth))[..., None]
    sigmas = sigmas * random.draw_normal(0.18, *shape, 2).exp()
    sigmas = sigmas * (1 + rows[..., 3:] * random.draw_uniform(-1, 1.2, *shape, 1).clamp_min(0))
    power = 2 + random.draw_uniform(-3, 1.5, *shape, 1).clamp_min(0)
    is_lesion = (labels > 0) & (labels != JOINT_LABEL)
    contrast = random.draw_log_uniform(1.1, 6, *shape) * (1 + 0.5 * (rows[..., 4] > 0))
    boost = random.draw_flags(0.22, *shape) * (labels != JOINT_LABEL) * random.draw_uniform(0, 4, *shape)
    indexes = centres[..., 1].long() * counts.shape[3] + centres[..., 0].long()
    own, behind = (view.flatten(2).gather(2, indexes) for view in (smoothed, smoothed.flip(1)))
    near = is_active * contrast * (1 + boost) * (own.clamp(max=_MAX_NORMAL_UPTAKE) + 0.2)
    far = near * random.draw_uniform(rows[..., 1], rows[..., 2], *shape)

    blobs = Blobs.from_centres(centres, sigmas, power, counts)
    mottle = (0.15 * random.draw_field(counts, 7)).exp()
    added = mottle * (blobs.render_sum(near) + blur_images(blobs.render_sum(far), 1.0).flip(1))
    # The faintest are doubtful: real uptake that faint is mostly benign, and real lesions must teach where it is not.
    near_targets = (near / (own + 0.2) - 0.5).clamp(0, 1)
    far_targets = (far / (behind + 0.1) - 0.6).clamp(0, 1)
    sizes = 2 * sigmas * (2 * (2.5 * contrast.sqrt()).clamp_min(3).log())[..., None] ** (1 / power) + 2
    classes = torch.stack([is_lesion, ~is_lesion, torch.zeros_like(is_lesion)], -1)
    near_spots, far_spots = (
        torch.cat([centres, sizes, classes * targets[..., None]], -1) for targets in (near_targets, far_targets)
    )
    near_profile, far_profile = (blobs.render_sum((spots[..., 4] > 0.4).float()) for spots in (near_spots, far_spots))
    # A lesion ends at half its peak, which is the edge of a sharp one after the camera's blur.
    extent = ((torch.maximum(near_profile, far_profile.flip(1)) - 0.4) / 0.2).clamp(0, 1)
    return scene._replace(
        counts=counts + added,
        spots=torch.cat([scene.spots, near_spots, far_spots.flip(1)], 2),
        extent=torch.maximum(scene.extent, functional.avg_pool2d(extent, STRIDE)),
    )


def add_catheters(scene: Scene, is_chosen: Tensor, random: RandomTensors) -> Scene:
    """Add a winding tube with columns of urine in it, from the pelvis to the feet. It is no lesion."""
    count = len(scene.counts)
    x, _ = make_pixel_centres(scene.counts)
    heights = scene.heights[:, None, :, None]
    length = (heights - 0.5).clamp_min(0)

    def draw_wave(min_frequency: float, max_frequency: float) -> Tensor:
        frequency = random.draw_uniform(min_frequency, max_frequency, count, 1, 1, 1)
        return (frequency * length + random.draw_uniform(0, 6.3, count, 1, 1, 1)).sin()

    swing = (length / 0.1).clamp(max=1) * (draw_wave(8, 25) + 0.4 * draw_wave(25, 60))
    path = (
        len(x) / 2
        + swing * random.draw_uniform(4, 22, count, 1, 1, 1)
        + length * random.draw_normal(40, count, 1, 1, 1)
    )
    filling = (0.8 * (draw_wave(10, 60) + draw_wave(60, 200))).exp() * random.draw_log_uniform(0.4, 3, count, 1, 1, 1)
    distances = (x - path) / random.draw_uniform(1.3, 2.4, count, 1, 1, 1)
    tube = (-0.5 * distances.square().clamp(max=40)).exp() * filling * (length > 0) * (heights < 1)
    return scene._replace(
        counts=scene.counts + tube * random.draw_uniform(0.4, 1, count, 2, 1, 1) * is_chosen.view(-1, 1, 1, 1)
    )


def _draw_sites(scene: Scene, smoothed: Tensor, count: int, random: RandomTensors) -> tuple[Tensor, Tensor, Tensor]:
    """Draw `count` points for each patient. Return their centres, their labels, and the view that each belongs to."""
    bones = scene.bones.long()
    uptake = functional.avg_pool2d(smoothed, CELL)
    # Ribs and long bones are narrower than their labels, and show as ridges.
    ridges = (uptake / (blur_images(uptake, 2.5) + 0.01)).clamp(0.3, 1.08) ** 6
    is_near_bone = dilate_images((bones > 0).float(), 6) > 0
    heights = scene.heights[:, None, ::CELL, None]
    is_face = (bones == LABEL[Site.SKULL]) & (heights > _FACE_HEIGHTS[0]) & (heights < _FACE_HEIGHTS[1])
    weights = _TABLE.to(bones.device)[:, 0][bones] * torch.where(bones > 0, ridges * (uptake > 0.05), ~is_near_bone)
    weights = (weights * ~is_face * (uptake < 2 * _MAX_NORMAL_UPTAKE)).flatten(1) + 1e-9
    indexes = torch.multinomial(weights, count, replacement=True, generator=random.generator)
    rows, columns = bones.shape[2:]
    cells = torch.stack([indexes % columns, indexes // columns % rows], -1)
    centres = (cells + random.draw_uniform(0, 0.99, *cells.shape)) * CELL
    is_own_view = (indexes // (rows * columns))[:, None] == torch.arange(2, device=bones.device)[:, None]
    labels = bones.flatten(1).gather(1, indexes)
    return centres[:, None].expand(-1, 2, -1, -1), labels[:, None].expand(-1, 2, -1), is_own_view


def _draw_confluent_masks(scene: Scene, random: RandomTensors) -> Tensor:
    """Draw a few parts of bones, or patches throughout the skeleton. The result is in skeleton cells."""
    bones, count = scene.bones, len(scene.bones)
    shape = count, 1, _REGION_COUNT, 1, 1
    centres, labels, is_own_view = _draw_sites(scene, scene.counts, _REGION_COUNT, random)
    x, y = (CELL * centres for centres in make_pixel_centres(bones))
    centre_x, centre_y = centres[..., None, None, :].unbind(-1)
    radius = random.draw_log_uniform(7, 110, *shape)
    distance_x = (x - centre_x).abs() / (radius * random.draw_uniform(0.7, 1.5, *shape))
    distance_y = (y[:, None] - centre_y).abs() / radius
    is_inside = (
        torch.where(random.draw_flags(0.5, *shape), distance_x.hypot(distance_y), distance_x.maximum(distance_y)) < 1
    )
    axis = CELL * bones.shape[3] / 2
    is_one_sided = random.draw_flags(0.6, *shape) & ((centre_x - axis).abs() > 12)
    is_inside &= ~is_one_sided | ((x - axis) * (centre_x - axis).sign() > random.draw_uniform(0, 10, *shape))
    is_bone = (bones > 0) & ((bones <= len(BONES)) | (bones == LABEL[Site.LOWER_LEG_OR_FOOT]))
    is_inside &= (bones[:, :, None] == labels[..., None, None]) | random.draw_flags(0.2, *shape)
    is_used = torch.arange(_REGION_COUNT, device=bones.device) < random.draw_log_uniform(
        0.5, _REGION_COUNT, count, 1, 1
    )
    parts = (is_inside & (is_own_view & is_used)[..., None, None]).any(2)

    patches = random.draw_field(bones, 14) > random.draw_uniform(-0.3, 1.5, count, 1, 1, 1)
    is_whole = random.draw_flags(0.2, count, JOINT_LABEL + 1).gather(1, bones.long().flatten(1)).view_as(bones)
    # An evenly hot skull is a common normal variant.
    widespread = torch.where(random.draw_flags(0.6, count, 1, 1, 1), patches, is_whole & (bones != LABEL[Site.SKULL]))
    return (is_bone & torch.where(random.draw_flags(0.2, count, 1, 1, 1), widespread, parts)).float()
