"""JPEG images for the reports: a whole scan with its marks, and a crop around one box."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import Analysis, Finding, LesionClass
from pipeline.scan import Box, Image, Scan, View

_SCAN_PIXEL_MM = 4.5
_CROP_SIZE = 72
"""In pixels of the source image. The crop is shown at twice that size."""
_COLOURS_BGR = {LesionClass.METASTASIS: (40, 40, 220), LesionClass.EQUIVOCAL: (0, 170, 230)}
_JPEG_QUALITY = 80


def render_scan(scan: Scan, analysis: Analysis | None = None) -> bytes:
    """Render the views side by side, with the metastasis marks in red and the equivocal marks in yellow."""
    findings = {view.aspect: view.findings for view in analysis.views} if analysis else {}
    images = [_render_view(view, findings.get(view.aspect, ())) for view in scan.views]
    height = max(map(len, images))
    padded = [np.pad(image, ((0, height - len(image)), (0, 0), (0, 0)), constant_values=255) for image in images]
    return _encode_jpeg(np.hstack(padded))


def render_crop(counts: Image, box: Box) -> bytes:
    """Render the surroundings of `box`, which is in the pixels of `counts`, with the box in red."""
    x, y = box.centre
    crop = cv2.getRectSubPix(counts, (_CROP_SIZE, _CROP_SIZE), (x - 0.5, y - 0.5))
    enlarged = np.asarray(cv2.resize(cv2.GaussianBlur(crop, (0, 0), 0.8), None, fx=2, fy=2), np.float32)
    image = _convert_to_bgr(enlarged, black_level=float(np.quantile(enlarged, 0.999)))
    half_width, half_height = round(box.width) + 4, round(box.height) + 4
    corners = (_CROP_SIZE - half_width, _CROP_SIZE - half_height), (_CROP_SIZE + half_width, _CROP_SIZE + half_height)
    cv2.rectangle(image, *corners, _COLOURS_BGR[LesionClass.METASTASIS])
    return _encode_jpeg(image)


def _render_view(view: View, findings: Sequence[Finding]) -> NDArray[np.uint8]:
    y_scale, x_scale = (spacing / _SCAN_PIXEL_MM for spacing in view.spacing_mm)
    resized = cv2.resize(view.counts, None, fx=x_scale, fy=y_scale, interpolation=cv2.INTER_AREA)
    # A multiple of the body's median keeps the skeleton visible beside an intense lesion or bladder.
    image = _convert_to_bgr(np.asarray(resized), black_level=4.5 * float(np.median(resized[resized >= resized.mean()])))
    for finding in findings:
        if finding.kind in _COLOURS_BGR:
            x0, x1 = (round((x - view.first_column) * x_scale) for x in (finding.box.x0, finding.box.x1))
            y0, y1 = (round(y * y_scale) for y in (finding.box.y0, finding.box.y1))
            cv2.rectangle(image, (x0 - 2, y0 - 2), (x1 + 2, y1 + 2), _COLOURS_BGR[finding.kind])
    return image[:, ::-1] if view.mirrored else image


def _convert_to_bgr(counts: Image, *, black_level: float) -> NDArray[np.uint8]:
    """Map counts to an inverted grey scale that saturates at `black_level`."""
    grey = (255 - 255 * np.clip(counts / max(black_level, 1e-6), 0, 1) ** 0.75).astype(np.uint8)
    return np.asarray(cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR), np.uint8)


def _encode_jpeg(image: NDArray[np.uint8]) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()
