"""Chooses the display window for a skeleton."""

import cv2
import numpy as np

from pipeline.scan import Image

_BLOCK_SIZE = 4
_HEADROOM = 1.25
_MAX_BONE_TO_MEDIAN = 5.0
"""A normal spine has about 4 times the median. The cap keeps widespread disease from fading the other bones."""


def compute_white_level(counts: Image) -> float:
    """Return the count at the top of the window, which is a little above the normal spine's."""
    median, spine = _compute_weighted_quantiles(counts, 0.5, 0.97)
    return max(1.0, _HEADROOM * min(spine, _MAX_BONE_TO_MEDIAN * median))


def match_white_level(counts: Image, reference: Image) -> float:
    """Return the white level that shows `counts` in the window of `reference`, whatever their doses and scan times."""
    [median], [reference_median] = (_compute_weighted_quantiles(image, 0.5) for image in (counts, reference))
    return max(1.0, compute_white_level(reference) * median / max(reference_median, 1e-3))


def _compute_weighted_quantiles(counts: Image, *quantiles: float) -> list[float]:
    """Weight each pixel by the root of its count, so that neither padding nor a full bladder moves the result."""
    binned = cv2.resize(counts, None, fx=1 / _BLOCK_SIZE, fy=1 / _BLOCK_SIZE, interpolation=cv2.INTER_AREA)
    values = np.sort(binned, axis=None)
    cumulative_weights = np.cumsum(np.sqrt(values), dtype=np.float64)
    return [float(values[np.searchsorted(cumulative_weights, cumulative_weights[-1] * q)]) for q in quantiles]
