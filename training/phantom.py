"""Rebuilds the phantom's average image: `python -m training.phantom ../shared/bs80k`."""

import sys
from pathlib import Path

import cv2
import numpy as np

from pipeline.analysis import LesionClass
from pipeline.preprocessing.canvas import compute_intensity, prepare_views
from pipeline.preprocessing.transform import make_scaling, make_translation
from pipeline.scan import Image, Scan
from pipeline.synthetic.phantom import AVERAGE
from training.data.bs80k import read_cases

ROWS, COLUMNS = 1024, 256
TOP_ROW, BOTTOM_ROW = 60, 820
CANDIDATE_COUNT, PATIENT_COUNT = 600, 240


def build_average(directory: Path) -> Image:
    """Average the normal scans. Returns both views side by side, in multiples of the body's level."""
    cases = [
        case
        for case in read_cases(directory)
        if case.split != "validation"
        and all(label.kind is LesionClass.BENIGN for labels in case.labels.values() for label in labels)
    ]
    bodies = _select_typical([_normalise_pose(case.read()) for case in cases[:CANDIDATE_COUNT]])
    average: Image = sum(bodies[1:], bodies[0]) / np.float32(len(bodies))
    # A plain average blurs the ribs. Each round registers the bodies to the last average, which sharpens it.
    for patient_count in (60, 60, 60, PATIENT_COUNT):
        average = _average_registered(bodies[:patient_count], reference=average)
    # An unsharp mask undoes the residual misregistration of about 1.5 pixels.
    return np.maximum(average + 0.7 * (average - cv2.GaussianBlur(average, (0, 0), 2.0)), 0)


def _normalise_pose(scan: Scan) -> Image:
    """Return both views side by side, upright, centred and scaled to one height."""
    images = []
    for view in prepare_views(scan):
        scale = (BOTTOM_ROW - TOP_ROW) / (view.bottom - view.top)
        matrix = (
            make_translation(COLUMNS / 2, TOP_ROW)
            @ make_scaling(scale, scale)
            @ make_translation(-view.counts.shape[1] / 2, -view.top)
        )
        images.append(view.transform.compose(matrix, (ROWS, COLUMNS)).warp(view.view.counts) / view.level)
    return np.hstack(images)


def _select_typical(bodies: list[Image]) -> list[Image]:
    """Select the bodies nearest to the median, which excludes raised arms and widespread disease."""
    thumbnails = np.stack([cv2.resize(compute_intensity(body, 1), None, fx=0.25, fy=0.25) for body in bodies])
    distances = np.square(thumbnails - np.median(thumbnails, axis=0)).sum((1, 2))
    return [bodies[index] for index in np.argsort(distances)[:PATIENT_COUNT]]


def _average_registered(bodies: list[Image], *, reference: Image) -> Image:
    """Register each body to `reference` by optical flow, and average them."""
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow.setPatchSize(12)
    flow.setPatchStride(4)
    grid = np.dstack(np.meshgrid(np.arange(2 * COLUMNS), np.arange(ROWS))).astype(np.float32)
    target, total = _convert_to_uint8(reference), np.zeros_like(reference)
    # One patient's hot spot must not be visible in the average.
    ceiling = 3 * cv2.dilate(reference, np.ones((7, 7))) + 1
    for body in bodies:
        displacement = cv2.GaussianBlur(flow.calc(target, _convert_to_uint8(body), np.empty(0)), (0, 0), 2.0)
        total += np.minimum(cv2.remap(body, grid + displacement, np.empty(0), cv2.INTER_CUBIC), ceiling)
    return np.maximum(total / len(bodies), 0)


def _convert_to_uint8(image: Image) -> cv2.typing.MatLike:
    return cv2.convertScaleAbs(cv2.GaussianBlur(compute_intensity(image, 1), (0, 0), 1.0), alpha=110)


if __name__ == "__main__":
    roots = np.sqrt(build_average(Path(sys.argv[1])))
    cv2.imwrite(str(AVERAGE), np.rint(255 * roots / roots.max()).astype(np.uint8))
