"""Lays out the marks' labels in a margin, where they hide neither uptake nor each other."""

from collections.abc import Sequence

import numpy as np


def spread_labels(anchor_rows: Sequence[float], label_height: float, height: float) -> list[tuple[float, float]]:
    """Return the top and bottom of a label for each of `anchor_rows`, near that row and between 0 and `height`.

    Labels never overlap: they are smaller than `label_height` if `height` cannot hold them otherwise.
    """
    count = len(anchor_rows)
    pitch = min(label_height, height / max(1, count))
    order = np.argsort(anchor_rows, kind="stable")
    offsets = pitch * np.arange(count)
    # Without their offsets, the tops must not decrease. Average the solutions that only push down and only push up.
    tops = np.array(anchor_rows, float)[order] - pitch / 2 - offsets
    tops = (np.maximum.accumulate(tops) + np.minimum.accumulate(tops[::-1])[::-1]) / 2
    tops = np.maximum(np.minimum(tops, height - pitch * count), 0) + offsets
    return [(top, top + pitch) for top in tops[np.argsort(order)].tolist()]
