"""Encodes a scan's counts for the viewer. It runs in a worker, so that the service never decodes an image."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.scan import View

if TYPE_CHECKING:
    from pipeline.inference.model import Model

_MAX_VALUE = 65_535
_TAIL_FRACTION = 0.0005
"""The fraction of the counts that may lie above the body's extent, and below it."""
_MARGIN_MM = 50


def encode_scan(model: "Model", paths: Sequence[Path], marks: list[dict[str, Any]]) -> bytes:
    """Read the scan in `paths`, and return its views as JSON, with `marks` included unchanged."""
    from pipeline.dicom.header import Header
    from pipeline.dicom.objects import read_instance
    from pipeline.dicom.reading import read_scan

    datasets = [read_instance(path) for path in paths]
    scan = read_scan(datasets, model)
    study_date = Header.from_dataset(datasets[0]).study_date
    tops, bottoms = zip(*map(_measure_body_extent_mm, scan.views), strict=True)
    views = [_encode_view(view) | {"body": (min(tops), max(bottoms))} for view in scan.views]
    record = {
        "date": study_date and study_date.isoformat(),
        "sidesKnown": scan.sides_known,
        "views": views,
        "marks": marks,
    }
    return json.dumps(record).encode()


def _measure_body_extent_mm(view: View) -> tuple[float, float]:
    """Return the body's top and bottom in the frame, by which the viewer fits a scan and aligns its prior."""
    cumulative_counts = np.cumsum(view.counts.sum(axis=1), dtype=np.float64)
    top, bottom = (
        np.searchsorted(cumulative_counts, cumulative_counts[-1] * np.array([_TAIL_FRACTION, 1 - _TAIL_FRACTION]))
        * view.spacing_mm[0]
    )
    return float(top - _MARGIN_MM), float(bottom + _MARGIN_MM)


def _encode_view(view: View) -> dict[str, Any]:
    from sr_templates.rendering.window import compute_white_level

    white_level = compute_white_level(view.counts)
    gain = _MAX_VALUE / max(white_level, float(view.counts.max()))
    return {
        "aspect": view.aspect,
        "rows": view.counts.shape[0],
        "columns": view.counts.shape[1],
        "spacing": view.spacing_mm,
        "firstColumn": view.first_column,
        "mirrored": view.mirrored,
        "white": white_level * gain,
        "counts": base64.b64encode(np.rint(view.counts * gain).astype("<u2").tobytes()).decode(),
    }
