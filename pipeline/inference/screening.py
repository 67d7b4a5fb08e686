"""Classifies a view by its pixels alone: whether it is a bone scan, its view position, and whether it is mirrored."""

from dataclasses import dataclass

import cv2
import numpy as np

from pipeline.inference.model import Model
from pipeline.preprocessing.transform import CANVAS_MM, AffineTransform, make_rotation, make_translation
from pipeline.scan import Image, View

THUMBNAIL_MM = 4 * CANVAS_MM
THUMBNAIL_ROWS, THUMBNAIL_COLUMNS = 224, 64
SOFTENING_EXPONENT = 0.6
"""Lowers the contrast of intense disease, which otherwise hides the limbs and the body's outline."""

_TOP_ROW = 4
"""The thumbnail's row at which the body starts."""
_MAX_TILT_RADIANS = 0.25


@dataclass(frozen=True, eq=False, kw_only=True)
class Screening:
    """The screening network's outputs for one view."""

    thumbnails: tuple[Image, Image]
    """At the stored contrast, and softened."""
    skeleton_logit: float
    """That the view shows an upright skeleton, or a part of one."""
    posterior_logit: float
    mirrored_logit: float
    """Weak evidence: a skeleton is nearly symmetric, and only organs distinguish its sides."""


def screen_view(view: View, model: Model) -> Screening:
    """Run the screening network on the view, on its mirror image, and at a lower contrast."""
    counts = downsample_to_thumbnail(view.counts, view.spacing_mm)
    thumbnail, softened = make_thumbnail(counts), make_thumbnail(np.power(counts, SOFTENING_EXPONENT))
    batch = np.stack([thumbnail, thumbnail[:, ::-1], softened])[:, None]
    stored_logits, mirrored_logits, softened_logits = model.run("screening", batch)
    skeleton_logit, posterior_logit, mirrored_logit = ((stored_logits + mirrored_logits * [1, 1, -1]) / 2).tolist()
    return Screening(
        thumbnails=(thumbnail, softened),
        # Lower contrast adds no skeleton to an image that has none.
        skeleton_logit=max(skeleton_logit, float(softened_logits[0])),
        posterior_logit=posterior_logit,
        mirrored_logit=mirrored_logit,
    )


def downsample_to_thumbnail(counts: Image, spacing_mm: tuple[float, float]) -> Image:
    """Resample `counts` to pixels of `THUMBNAIL_MM`, keeping the mean value."""
    rows, columns = (max(1, round(size * mm / THUMBNAIL_MM)) for size, mm in zip(counts.shape, spacing_mm, strict=True))
    return np.asarray(cv2.resize(counts, (columns, rows), interpolation=cv2.INTER_AREA), np.float32)


def make_thumbnail(counts: Image) -> Image:
    """Make the network's input from downsampled `counts`: sqrt(counts) / level, from 0 to 3, with the body aligned."""
    # The level is weighted by root counts and capped, so that neither air, padding nor a full bladder moves it.
    roots = np.sqrt(counts)
    capped = np.minimum(roots, np.sqrt(20 * counts.mean()))
    level = np.square(capped).sum() / max(capped.sum(), 1e-6)
    image = np.minimum(roots / max(level, 1e-6), 3)
    return _align_body(image).warp(image)


def correlate_asymmetry(anterior: Screening, posterior: Screening) -> float:
    """Return from 1 if two views are opposite projections of one body, to -1 if one of them is mirrored.

    Only the asymmetric part of each counts (a bent arm, an injection site, a lesion): the rest agrees either way.
    Misaligned thumbnails correlate weakly, so the contrast that gives the larger magnitude decides.
    """
    correlations = []
    for anterior_image, posterior_image in zip(anterior.thumbnails, posterior.thumbnails, strict=True):
        first, second = _extract_asymmetry(anterior_image), _extract_asymmetry(posterior_image[:, ::-1])
        correlations.append(float((first * second).sum() / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-6)))
    return max(correlations, key=abs)


def _align_body(image: Image) -> AffineTransform:
    """Return the transform that makes the body upright and centred, with its top on `_TOP_ROW`."""
    silhouette = np.clip((image - 0.3) / 0.35, 0, 1).astype(np.float64) + 1e-9
    moments = cv2.moments(silhouette)
    x, y = moments["m10"] / moments["m00"] + 0.5, moments["m01"] / moments["m00"] + 0.5
    tilt = np.arctan2(2 * moments["mu11"], moments["mu02"] - moments["mu20"]) / 2
    top = float(np.searchsorted(np.cumsum(silhouette.sum(1)), 0.004 * silhouette.sum()))
    return AffineTransform(
        make_translation(THUMBNAIL_COLUMNS / 2, _TOP_ROW + y - top)
        @ make_rotation(np.clip(tilt, -_MAX_TILT_RADIANS, _MAX_TILT_RADIANS))
        @ make_translation(-x, -y),
        (THUMBNAIL_ROWS, THUMBNAIL_COLUMNS),
    )


def _extract_asymmetry(image: Image) -> Image:
    smoothed = np.asarray(cv2.GaussianBlur(np.minimum(image, 1.5), (0, 0), 1.0), np.float32)
    return smoothed - smoothed[:, ::-1]
