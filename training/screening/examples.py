"""Generates labelled thumbnails for the screening network."""

import string
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from pipeline.inference.screening import SOFTENING_EXPONENT, make_thumbnail
from pipeline.scan import Image, ViewPosition
from training.screening.bodies import (
    Body,
    amputate_limb,
    blur,
    make_bone_scan,
    make_other_tracer,
    raise_arms,
    truncate_sweep,
)


def make_example(body: Body, rng: Generator) -> tuple[Image, tuple[bool, bool, bool]]:
    """Return a thumbnail, and whether it is of an upright bone scan, is a posterior view, and is mirrored."""
    generator = _GENERATORS[rng.integers(len(_GENERATORS))]
    image = generator(body, rng)
    # Both classes get these, so that neither is recognised by its outline.
    for augment, probability in ((amputate_limb, 0.12), (truncate_sweep, 0.25), (raise_arms, 0.1)):
        if rng.random() < probability:
            image = augment(image, body, rng)
    is_mirrored = rng.random() < 0.5
    counts = simulate_acquisition(image[:, ::-1].copy() if is_mirrored else image, rng)
    if rng.random() < 0.2:  # As `screen_view` does.
        counts = np.power(counts, SOFTENING_EXPONENT)
    labels = generator is make_bone_scan, body.position is ViewPosition.POSTERIOR, is_mirrored
    return make_thumbnail(counts), labels


def simulate_acquisition(image: Image, rng: Generator) -> Image:
    """Vary the body's size, width and position, the background and the counts."""
    rows, columns = image.shape
    if rng.random() < 0.8:
        matrix = cv2.getRotationMatrix2D((columns / 2, rows * 0.4), rng.normal(0, 2.5), rng.uniform(0.75, 1.15))
        matrix[0] += np.array([1, 0, -columns / 2]) * rng.uniform(-0.08, 0.45)
        matrix[:, 2] += np.array([rng.normal(0, 2.5), 10])
        image = np.maximum(cv2.warpAffine(image, matrix, (columns, rows), flags=cv2.INTER_CUBIC), 0)
    if rng.random() < 0.4:  # Scatter and septal penetration.
        image = (
            image + rng.uniform(0, 0.3) * cv2.blur(image, (15, 15)) + rng.uniform(0, 0.25) * image.clip(max=3).mean()
        )
    if rng.random() < 0.4:
        return image
    expected_counts = image * (10 ** rng.uniform(4.9, 6.9) / max(np.minimum(image, 20).sum(), 1e-6))
    return rng.poisson(expected_counts).astype(np.float32)


def _make_upside_down(body: Body, rng: Generator) -> Image:
    return make_bone_scan(body, rng)[::-1].copy()


def _make_screen_save(body: Body, rng: Generator) -> Image:
    """Display the body dark on white, perhaps with text."""
    image = 1 - np.minimum(body.counts / rng.uniform(1, 4), 1)
    return np.asarray(image * (1 - _make_text(body, rng)) if rng.random() < 0.5 else image, np.float32)


def _make_text(body: Body, rng: Generator) -> Image:
    rows, columns = body.counts.shape
    page = np.zeros((4 * rows, 4 * columns), np.uint8)
    for row in rng.integers(4 * rows, size=rng.integers(2, 40)).tolist():
        line = "".join(rng.choice(list(string.ascii_letters + string.digits + "     "), rng.integers(4, 30)))
        cv2.putText(page, line, (int(rng.integers(columns)), row), 0, rng.uniform(0.3, 1.2), (255,))
    return np.asarray(cv2.resize(page, (columns, rows), interpolation=cv2.INTER_AREA) / 255, np.float32)


def _make_test_object(body: Body, rng: Generator) -> Image:
    """Draw floods, bars, lines, points and cylinders, or only a mottled background."""
    rows, columns = body.counts.shape
    mottle = blur(rng.random((rows, columns), np.float32) ** rng.uniform(1, 30), rng.uniform(0.3, 6))
    image = mottle * rng.choice([0.01, 1])
    for _ in range(rng.choice([0, 1, 1, 3, 10])):
        centre = rng.normal(columns / 2, 8), rng.uniform(0.1, 0.9) * rows
        size = columns * rng.random() ** 2 + 1, rows * rng.random() + 1
        shape, brightness = (centre, size, rng.choice([0, rng.uniform(0, 180)])), (rng.uniform(0.3, 2),)
        if rng.random() < 0.5:
            cv2.ellipse(image, shape, brightness, cv2.FILLED)
        else:
            cv2.fillConvexPoly(image, cv2.boxPoints(shape).astype(np.int32), brightness)
    if rng.random() < 0.2:
        image[:: rng.integers(2, 9)] = 0
    return blur(image, rng.uniform(0.3, 1.5))


_GENERATORS: list[Callable[[Body, Generator], Image]] = [
    *[make_bone_scan] * 21,
    *[make_other_tracer] * 14,
    *[_make_test_object] * 2,
    _make_upside_down,
    _make_screen_save,
    _make_text,
]
