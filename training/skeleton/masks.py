"""Reads the views that have a skeleton mask, samples training crops from them, and measures Dice on them."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.inference.model import Model
from pipeline.inference.skeleton import BONES, CELL, downsample_counts, make_input, segment_skeleton
from pipeline.preprocessing.canvas import PreparedView, prepare_views
from pipeline.preprocessing.transform import AffineTransform, make_rotation, make_scaling, make_translation
from pipeline.scan import Image, ViewPosition
from pipeline.synthetic.insertion import HotSpot
from training.data.bs80k import read_cases
from training.data.cases import Case

Mask = NDArray[np.uint8]

_CROP_SHAPE = (256, 112)
"""From the vertex to the knees."""


def read_masked_cases(directory: Path, *, held_out: bool) -> Iterator[tuple[Case, dict[ViewPosition, Mask]]]:
    """Yield the cases that have masks. Few validation patients do, so a tenth of the unlabelled is also held out."""
    for case in read_cases(directory):
        is_in_held_out_tenth = case.split == "unlabelled" and zlib.crc32(case.patient.encode()) % 10 == 0
        if (case.split == "validation" or is_in_held_out_tenth) != held_out:
            continue
        paths = {aspect: directory / "skeleton" / f"{case.patient}_{aspect}.png" for aspect in ViewPosition}
        masks = {
            aspect: np.asarray(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), np.uint8)
            for aspect, path in paths.items()
            if path.exists()
        }
        if masks:
            yield case, masks


def compute_dice_scores(data: Path, model: Model) -> dict[str, float]:
    """Return each bone's Dice with the masks, pooled over the held-out views, and their mean."""
    label_count = len(BONES) + 1
    confusion = np.zeros(label_count**2, np.int64)
    for case, masks in read_masked_cases(data, held_out=True):
        views = prepare_views(case.read())
        for view, cells in zip(views, segment_skeleton(views, model), strict=True):
            if view.view.aspect in masks:
                mask = view.transform.warp(masks[view.view.aspect], is_label_map=True).astype(int)
                predicted = cells.repeat(CELL, 0).repeat(CELL, 1)
                confusion += np.bincount((label_count * mask + predicted).ravel(), minlength=label_count**2)
    table = confusion.reshape(label_count, label_count)
    dice = (2 * table.diagonal() / (table.sum(0) + table.sum(1)))[1:]
    return dict(zip([*map(str, BONES), "mean"], np.append(dice, dice.mean()).round(3).tolist(), strict=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class SkeletonExample:
    """One masked view at the network's resolution."""

    aspect: ViewPosition
    counts: Image
    opposite: Image
    """Mirrored, so that it overlays `counts`."""
    top: float
    mask: Mask
    """On the canvas, at twice the resolution of `counts`."""

    @classmethod
    def from_views(cls, view: PreparedView, opposite: PreparedView, mask: Mask) -> "SkeletonExample":
        return cls(
            aspect=view.view.aspect,
            counts=downsample_counts(view),
            opposite=downsample_counts(opposite)[:, ::-1].copy(),
            top=view.top / CELL,
            mask=view.transform.warp(mask, is_label_map=True).astype(np.uint8),
        )

    def sample_crop(self, rng: np.random.Generator) -> tuple[Image, Mask]:
        """Return input channels and labels, with a random build, pose, uptake, counts and field of view."""
        top = rng.uniform(0, 12) if rng.random() < 0.85 else rng.uniform(-160, 12)
        scale = np.exp(rng.normal(0, 0.05))
        transform = AffineTransform(
            make_translation(_CROP_SHAPE[1] / 2 + rng.normal(0, 1), top)
            @ make_rotation(rng.normal(0, 0.012))
            @ make_scaling(rng.choice([-1, 1]) * scale * np.exp(rng.normal(0, 0.04)), scale)
            @ make_translation(-self.counts.shape[1] / 2, -self.top),
            _CROP_SHAPE,
        )
        labels = AffineTransform(transform.matrix @ make_scaling(1 / CELL, 1 / CELL), _CROP_SHAPE).warp(
            self.mask, is_label_map=True
        )
        counts, opposite = _augment_uptake(
            [transform.warp(self.counts), transform.warp(self.opposite)], labels > 0, rng
        )
        if rng.random() < 0.15:
            first_row = round(max(top, 0) + rng.uniform(0, 50)) if rng.random() < 0.5 else 0
            last_row = _CROP_SHAPE[0] if first_row else rng.integers(150, _CROP_SHAPE[0])
            top = first_row or top
            for image in (counts, opposite, labels):
                image[:first_row] = image[last_row:] = 0
        is_lone_view = rng.random() < 0.15
        return make_input(counts, None if is_lone_view else opposite[:, ::-1], top, self.aspect), labels.astype(
            np.uint8
        )


def _augment_uptake(images: list[Image], bone: NDArray[np.bool_], rng: np.random.Generator) -> list[Image]:
    contrast, gain = np.exp(rng.normal(0, 0.15, 2)).tolist()
    images = [np.float32(gain) * image ** np.float32(contrast) for image in images]
    bone_pixels = np.argwhere(bone)
    for row, column in rng.choice(bone_pixels, rng.choice([0, 0, 2, 8])) if len(bone_pixels) else ():
        sigma = rng.uniform(1, 3)
        spot = HotSpot(centre=(column, row), peak=rng.uniform(1, 10), sigma=(sigma, sigma))
        images = [spot.add_to(image) if rng.random() < 0.7 else image for image in images]
    if rng.random() < 0.2:
        level = rng.uniform(8, 60)
        images = [(rng.poisson(level * image) / level).astype(np.float32) for image in images]
    return images
