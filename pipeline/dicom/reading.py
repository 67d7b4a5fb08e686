"""Reads the instances of one acquisition into a `Scan`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from pydicom import Dataset
from pydicom.uid import JPEGBaseline8Bit, JPEGExtended12Bit, JPEGLSNearLossless

from pipeline.analysis import RefusalError, Status
from pipeline.dicom import layout, pixels
from pipeline.dicom.attributes import get_date_candidates, get_text
from pipeline.dicom.eligibility import get_ages_in_years, is_labelled_whole_body
from pipeline.dicom.header import Header, Processing
from pipeline.dicom.identity import find_identity_conflict
from pipeline.dicom.layout import FrameTags
from pipeline.dicom.usability import BodySize, check_view, format_spacing, is_saturated
from pipeline.inference.model import Model
from pipeline.inference.screening import screen_view
from pipeline.preprocessing.orientation import ScreenedView, orient_views
from pipeline.scan import Scan, View, ViewPosition

MIN_SPACING_MM, MAX_SPACING_MM = 0.5, 10
MAX_FRAME_SIDE_MM = 6000


def read_scan(datasets: Sequence[Dataset], model: Model) -> Scan:
    """Decode, screen and orient the instances of one `Acquisition`. Raises `RefusalError` if no view is usable.

    A view that is not usable is left out with a warning, as long as another is.
    """
    headers = [Header.from_dataset(dataset) for dataset in datasets]
    _check_headers(headers)
    views: list[ScreenedView] = []
    refusals: list[RefusalError] = []
    for dataset, header in zip(datasets, headers, strict=True):
        try:
            for view, tags in _decode_views(dataset, header):
                views.append(ScreenedView(view=view, tags=tags, screening=screen_view(view, model)))
        except RefusalError as error:
            refusals.append(error)
    is_lossy, is_whole_body = any(map(_is_lossy, datasets)), any(map(is_labelled_whole_body, datasets))
    usable_views = []
    for screened in views:
        if refusal := check_view(screened, views, model, is_lossy=is_lossy, is_whole_body=is_whole_body):
            refusals.append(refusal)
        else:
            usable_views.append(screened)
    if not usable_views:
        # A scan is skipped only if all of its views are.
        raise min(refusals, key=lambda refusal: refusal.status is Status.SKIPPED)
    scan = orient_views(headers[0].study_uid, usable_views)
    left_out = [f"A view was left out: {refusal.reason}." for refusal in refusals if len(scan.views) < 2]
    warnings = [*left_out, *scan.warnings, *_generate_warnings(scan, datasets, headers)]
    return replace(scan, warnings=tuple(dict.fromkeys(warnings)))


def _check_headers(headers: Sequence[Header]) -> None:
    for header in headers:
        if header.skip_reason:
            raise RefusalError(Status.SKIPPED, header.skip_reason)
        if not header.study_uid or not header.sop_instance_uid:
            raise RefusalError(Status.FAILED, "the instance has no study or instance UID; it may be truncated")
    for first, second in combinations(headers, 2):
        if first.study_uid != second.study_uid:
            raise RefusalError(Status.FAILED, "the instances are not of one study")
        if conflict := find_identity_conflict(first.patient, second.patient, same_study=True):
            raise RefusalError(Status.FAILED, f"the instances are not of one patient: {conflict}")


def _decode_views(dataset: Dataset, header: Header) -> Iterator[tuple[View, FrameTags]]:
    """Yield the views in the photopeak frames. Their `aspect` is provisional."""
    frames = layout.find_photopeak_frames(dataset)
    images = pixels.decode_frames(dataset, [tags.frame for tags in frames])
    _check_spacing(header)
    for tags, counts in zip(frames, images, strict=True):
        view = View(
            aspect=tags.position or ViewPosition.ANTERIOR,
            counts=counts,
            spacing_mm=header.spacing_mm,
            sop_instance_uid=header.sop_instance_uid,
            frame=tags.frame,
        )
        if pixels.has_width_for_two_views(dataset) and pixels.shows_two_bodies(counts):
            # The frame's tags cannot describe both halves.
            untagged = FrameTags(frame=tags.frame, detector=tags.detector)
            left, right = map(np.ascontiguousarray, np.array_split(counts, 2, axis=1))
            yield replace(view, counts=left), untagged
            yield replace(view, counts=right, first_column=left.shape[1]), untagged
        else:
            yield view, tags


def _check_spacing(header: Header) -> None:
    spacing_mm = header.spacing_mm
    side_mm = max(header.rows * spacing_mm[0], header.columns * spacing_mm[1])
    if min(spacing_mm) < MIN_SPACING_MM or max(spacing_mm) > MAX_SPACING_MM or side_mm > MAX_FRAME_SIDE_MM:
        matrix = f"{header.columns} by {header.rows} pixels of {format_spacing(spacing_mm)}"
        raise RefusalError(Status.NOT_ASSESSABLE, f"the pixel size is wrong: no camera makes {matrix}")


def _is_lossy(dataset: Dataset) -> bool:
    is_lossy_syntax = pixels.get_transfer_syntax(dataset) in (JPEGBaseline8Bit, JPEGExtended12Bit, JPEGLSNearLossless)
    return is_lossy_syntax or get_text(dataset, "LossyImageCompression") == "01"


def _generate_warnings(scan: Scan, datasets: Sequence[Dataset], headers: Sequence[Header]) -> Iterator[str]:
    if not any(map(get_ages_in_years, datasets)):
        yield "The patient's age is not stated. An adult is assumed: a child's growth plates look like lesions."
    for dataset, header in zip(datasets, headers, strict=True):
        if _is_lossy(dataset):
            yield "The scan was compressed with loss, which can hide faint lesions."
        if header.processing is Processing.ENHANCED:
            yield "The scan was enhanced on a workstation, and the model knows only raw counts."
        if not layout.get_stated_spacing_mm(dataset):
            yield f"The pixel size is not stated, or is invalid; sizes assume {format_spacing(header.spacing_mm)}."
        if not header.study_date and get_date_candidates(dataset, "StudyDate"):
            yield f"The study date {get_text(dataset, 'StudyDate')} is ambiguous, so no prior scan can be looked up."
    if any(map(is_saturated, scan.views)):
        yield "The pixel values are saturated, which hides intense lesions; send the camera's counts."
    sizes = [BodySize.from_view(view) for view in scan.views]
    if not any(size.is_plausible for size in sizes):
        yield f"The body is {sizes[0]}, which is implausible for an adult: the pixel size may be wrong."
