"""Tells which boxes show the same spot: on the two views of one scan, or on two scans that were aligned."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.scan import Box

_MIN_REACH = 7.0
"""Canvas pixels: more than the usual error of alignment, and less than from one rib to the next."""


def compute_distances(first: Sequence[Box], second: Sequence[Box]) -> NDArray[np.float32]:
    """Return the distance between each two centres; under 1 within `_MIN_REACH` or the larger box's ellipse."""
    a, b = (np.array(boxes, np.float32).reshape(-1, 4) for boxes in (first, second))
    squares = np.zeros((len(a), len(b)), np.float32)
    for start, stop in ((0, 2), (1, 3)):
        reach = np.maximum.outer(a[:, stop] - a[:, start], b[:, stop] - b[:, start]) / 2
        offsets = np.subtract.outer(a[:, start] + a[:, stop], b[:, start] + b[:, stop]) / 2
        squares += (offsets / np.maximum(reach, _MIN_REACH)) ** 2
    return np.sqrt(squares)


def match_boxes(first: Sequence[Box], second: Sequence[Box]) -> dict[int, int]:
    """Map indexes of `first` to the same spot's index in `second`: one to one, the closest first."""
    distances = compute_distances(first, second)
    close = np.argwhere(distances < 1)
    matches: dict[int, int] = {}
    used = set()
    for one, other in close[distances[distances < 1].argsort(kind="stable")].tolist():
        if one not in matches and other not in used:
            matches[one] = other
            used.add(other)
    return matches
