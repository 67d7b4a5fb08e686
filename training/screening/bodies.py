"""Synthesises whole-body images for the screening network from real bone scans, with or without their skeleton."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from pipeline.inference.screening import downsample_to_thumbnail
from pipeline.scan import Image, View, ViewPosition


class Ellipse(NamedTuple):
    """Part of an organ, in body heights. `x` runs to the patient's left from the midline, `y` down from the vertex."""

    x: float
    y: float
    radius_x: float
    radius_y: float


KIDNEYS = (Ellipse(0.04, 0.335, 0.016, 0.028), Ellipse(-0.04, 0.345, 0.016, 0.028))
BLADDER = (Ellipse(0, 0.485, 0.022, 0.018),)
LIVER = (Ellipse(-0.035, 0.295, 0.048, 0.036), Ellipse(0.01, 0.285, 0.035, 0.015))
HEART = (Ellipse(0.018, 0.24, 0.031, 0.028),)
SPLEEN = (Ellipse(0.06, 0.29, 0.018, 0.026),)
BOWEL = (Ellipse(0.02, 0.38, 0.04, 0.012), Ellipse(-0.05, 0.41, 0.012, 0.035), Ellipse(0.05, 0.42, 0.012, 0.03))
GLANDS = (Ellipse(0.03, 0.09, 0.008, 0.012), Ellipse(-0.03, 0.09, 0.008, 0.012), Ellipse(0, 0.145, 0.015, 0.012))
BRAIN = (Ellipse(0, 0.045, 0.036, 0.034),)
LUNGS = (Ellipse(0.042, 0.22, 0.028, 0.055), Ellipse(-0.042, 0.22, 0.03, 0.055))
VESSELS = (Ellipse(0, 0.29, 0.008, 0.16), Ellipse(0.033, 0.56, 0.005, 0.12), Ellipse(-0.033, 0.56, 0.005, 0.12))


@dataclass(frozen=True, eq=False, kw_only=True)
class Body:
    """A real view at the thumbnail's pixel size, scaled so that normal bone is about 1."""

    counts: Image
    position: ViewPosition
    midline_column: float
    top_row: int
    height: int

    @classmethod
    def from_view(cls, view: View) -> Self:
        counts = downsample_to_thumbnail(view.counts, view.spacing_mm)
        counts /= np.percentile(counts[counts > counts.mean()], 60)
        rows, columns = np.nonzero(counts > 0.2)
        top, bottom = np.quantile(rows, [0.002, 0.998]).astype(int).tolist()
        return cls(
            counts=counts, position=view.aspect, midline_column=float(columns.mean()), top_row=top, height=bottom - top
        )

    def get_row(self, fraction: float) -> int:
        """Return the row at `fraction` of the body's height below the vertex."""
        return self.top_row + int(fraction * self.height)


def make_bone_scan(body: Body, rng: Generator) -> Image:
    """Vary the uptake as disease and physiology do. The most advanced disease must still be accepted."""
    image = body.counts.copy()
    if rng.random() < 0.25:  # Towards a superscan.
        image = np.asarray(np.minimum(image, 4) ** rng.uniform(1, 2.2), np.float32)
    elif rng.random() < 0.5:  # Poor clearance, or obesity.
        image += rng.uniform(0, 1.2) * _make_soft_tissue(body, rng)
    if rng.random() < 0.25:  # Focal metastases.
        lesions = _make_spots(body.counts > 0.6, rng.integers(1, 150), rng.uniform(0.5, 1.5), rng)
        image += 25 ** rng.random() * lesions
    if rng.random() < 0.25:  # Confluent metastases.
        field = blur(rng.standard_normal(image.shape, np.float32), rng.uniform(2, 10))
        diseased = (field > rng.uniform(-0.5, 1.8) * field.std()) & (body.counts > rng.uniform(0.6, 1.2))
        image *= 1 + 20 ** rng.random() * blur(diseased.astype(np.float32), 0.7)
    for organ, probability, max_uptake in ((KIDNEYS, 0.15, 8), (BLADDER, 0.3, 150), (LIVER, 0.08, 0.8)):
        if rng.random() < probability:
            image += max_uptake * rng.random() ** 2 * _make_organ(body, organ, rng)
    if rng.random() < 0.15:  # An injection site, or urine.
        image += rng.uniform(5, 200) * _make_spots(body.counts > 0.1, 1, rng.uniform(0.6, 1.6), rng)
    if rng.random() < 0.05:  # Exported with a display window.
        image = np.minimum(image, np.quantile(image, rng.uniform(0.85, 0.99)))
    return blur(image, rng.uniform(0.3, 0.8)) if rng.random() < 0.4 else image


def make_other_tracer(body: Body, rng: Generator) -> Image:
    """Replace the skeleton with soft tissue and organs, as in the blood pool or with MIBI, MIBG, iodine or gallium."""
    tissue = _make_soft_tissue(body, rng)
    image = tissue + rng.choice([0, 0, rng.uniform(0, 0.12)]) * np.minimum(body.counts, 4)
    max_uptake = rng.choice([0, 1, 2, 4, 10, 25])
    for organ in (KIDNEYS, BLADDER, LIVER, HEART, SPLEEN, BOWEL, GLANDS, BRAIN, LUNGS, VESSELS):
        if rng.random() < (0.15 if organ in (BRAIN, LUNGS) else 0.6):
            image += max_uptake * rng.uniform(0.1, 1) * _make_organ(body, organ, rng)
    if rng.random() < 0.4:
        image += rng.uniform(1, 12) * _make_spots(tissue > 0.5, rng.integers(1, 9), rng.uniform(0.7, 4), rng)
    return np.asarray(image, np.float32)


def amputate_limb(image: Image, body: Body, rng: Generator) -> Image:
    """Remove one leg from a random level, or less often one arm."""
    rows, columns = np.indices(image.shape)
    lateral = rng.choice([-1, 1]) * (columns - body.midline_column) / body.height
    if rng.random() < 0.8:
        removed = (lateral > 0) & (rows > body.get_row(rng.uniform(0.48, 0.85)))
    else:
        removed = (lateral > 0.095) & (rows > body.get_row(rng.uniform(0.17, 0.35))) & (rows < body.get_row(0.6))
    return image * blur((~removed).astype(np.float32), 0.8)


def raise_arms(image: Image, body: Body, rng: Generator) -> Image:
    """Reflect one arm or both about the shoulders, and lean them towards the head. Rows are added on top."""
    margin = int(0.25 * body.height)
    image = np.pad(image, ((margin, 0), (0, 0)))
    shoulder_row, hand_row = margin + body.get_row(0.18), margin + body.get_row(0.58)
    rows, columns = np.indices(image.shape)
    reach, lean = rng.uniform(0.45, 1), rng.uniform(0, 0.25)
    for side in (-1, 1) if rng.random() < 0.8 else (rng.choice([-1, 1]),):
        is_lateral = side * (columns - body.midline_column) > 0.092 * body.height
        arm_mask = np.asarray(is_lateral & (rows > shoulder_row) & (rows < hand_row), np.float32)
        arm = np.asarray(image * blur(arm_mask, 0.6), np.float32)
        reflection = np.array([[1, -side * lean, side * lean * shoulder_row], [0, -reach, (1 + reach) * shoulder_row]])
        image = np.maximum(image - arm, cv2.warpAffine(arm, reflection, image.shape[::-1]))
    return image


def truncate_sweep(image: Image, body: Body, rng: Generator) -> Image:
    """Keep the rows of a shortened sweep, or of one detector length."""
    if rng.random() < 0.25:
        start = rng.uniform(0, 0.5)
        stop = start + rng.uniform(0.18, 0.35)
    else:
        start, stop = rng.choice([0, 0, rng.uniform(0, 0.2)]), rng.uniform(0.5, 1)
    truncated = np.zeros_like(image)
    rows = slice(body.get_row(start), body.get_row(stop))
    truncated[rows] = image[rows]
    return truncated


def blur(image: Image, sigma: float) -> Image:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), np.float32)


def _make_soft_tissue(body: Body, rng: Generator) -> Image:
    """Return the body without its bones, at about 1, by one of several methods so that no artefact is learned."""
    mask = (blur(body.counts, rng.uniform(0.5, 1.5)) > rng.uniform(0.06, 0.2)).astype(np.uint8)
    match rng.integers(5):
        case 0:
            tissue = cv2.distanceTransform(mask, cv2.DIST_L2, 3) ** rng.uniform(0, 0.9)
        case 1:
            tissue = blur(np.minimum(body.counts, rng.uniform(1, 8)), rng.uniform(1.8, 4))
        case 2:
            tissue = blur(body.counts, 1.7 * 4 ** rng.random()) * (mask if rng.random() < 0.5 else 1)
        case 3:
            tissue = blur(np.minimum(body.counts, rng.uniform(0.1, 0.35)), rng.uniform(0.8, 2))
        case _:
            size = rng.integers(4, 8)
            tissue = blur(np.asarray(cv2.morphologyEx(body.counts, cv2.MORPH_OPEN, np.ones((size, size)))), 0.9)
    tissue = blur(np.asarray(tissue, np.float32), rng.uniform(0.3, 1.2))
    return np.asarray(tissue / max(float(np.percentile(tissue, 93)), 1e-6), np.float32)


def _make_organ(body: Body, ellipses: tuple[Ellipse, ...], rng: Generator) -> Image:
    image = np.zeros_like(body.counts)
    left_sign = 1 if body.position is ViewPosition.ANTERIOR else -1
    for ellipse in ellipses:
        x, y = (np.array(ellipse[:2]) + rng.normal(0, (0.003, 0.012))) * body.height
        size = 2 * body.height * np.array(ellipse[2:]) * rng.uniform(0.7, 1.3, 2)
        centre = body.midline_column + left_sign * x, body.top_row + y
        cv2.ellipse(image, (centre, tuple(size), rng.normal(0, 5)), (rng.uniform(0.6, 1),), cv2.FILLED)
    return blur(image, rng.uniform(0.6, 1.8))


def _make_spots(mask: NDArray[np.bool_], spot_count: np.integer | int, sigma: float, rng: Generator) -> Image:
    """Return Gaussian spots with peaks of up to 1, centred on random pixels of `mask`."""
    image = np.zeros(mask.shape, np.float32)
    image.flat[rng.choice(np.flatnonzero(mask), spot_count)] = 2 * np.pi * sigma**2 * rng.uniform(0.3, 1, spot_count)
    return blur(image, sigma)
