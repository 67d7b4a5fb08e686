"""Warns of what limits a reading: a missing view, low counts, a truncated body, hidden bone."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.analysis import Site
from pipeline.inference.skeleton import CELL
from pipeline.measurement.coverage import Coverage, Truncation
from pipeline.scan import ViewPosition

MIN_COUNTS = 700_000
"""In a view. The published error of the bone scan index triples between 1.5 million counts and 0.5 million."""

_HIDING_UPTAKE = 6.0
"""Multiples of the view's level: three times normal pelvic bone, through which a lesion no longer shows."""
_MIN_HIDDEN_PELVIS_CELLS = 100
_MIN_INJECTION_CELLS = 150
"""About 20 and 30 cm²."""


def list_quality_warnings(views: Sequence[Coverage], *, sides_known: bool) -> tuple[str, ...]:
    warnings = (
        *_check_views(views),
        *_check_counts(views),
        *_check_field(views),
        *_check_hidden_bone(views, sides_known),
    )
    return tuple(dict.fromkeys(warnings))


def _check_views(views: Sequence[Coverage]) -> Iterator[str]:
    for aspect in set(ViewPosition) - {coverage.anatomy.aspect for coverage in views}:
        yield f"The {aspect} view is missing: lesions that show only on it were not assessed."


def _check_counts(views: Sequence[Coverage]) -> Iterator[str]:
    counts = min(float(coverage.anatomy.view.view.counts.sum()) for coverage in views)
    if counts < MIN_COUNTS:
        yield f"Low counts ({counts / 1e6:.2f} million in a view): lesions may be missed, and the burden is less exact."


def _check_field(views: Sequence[Coverage]) -> Iterator[str]:
    if truncations := set().union(*(coverage.find_truncations() for coverage in views)):
        edges = " and ".join(edge for edge in Truncation if edge in truncations)
        yield f"The body is cut off at the {edges}: bone outside the picture was not assessed."


def _check_hidden_bone(views: Sequence[Coverage], sides_known: bool) -> Iterator[str]:
    for coverage in views:
        view = coverage.anatomy
        if (
            coverage.under_bladder & (view.bones > 0) & (view.uptake > _HIDING_UPTAKE)
        ).sum() >= _MIN_HIDDEN_PELVIS_CELLS:
            yield "Intense activity in the bladder region may hide pelvic bone."
        is_left_half = np.arange(view.bones.shape[1]) < view.bones.shape[1] // 2
        for half in (is_left_half, ~is_left_half):
            cells = np.argwhere(coverage.under_injection & half)
            if len(cells) >= _MIN_INJECTION_CELLS:
                y, x = (CELL * cells.mean(0)).tolist()
                side = view.get_side((x, y), Site.FOREARM_OR_HAND) if sides_known else None
                arm = f"the {side} arm" if side else "an arm"
                yield f"Intense activity in {arm}, possibly the injection site, may hide bone."
