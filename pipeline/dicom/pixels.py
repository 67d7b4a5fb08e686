"""Decodes an instance's frames into counts, within size limits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import as_pixel_options

from pipeline.analysis import RefusalError, Status
from pipeline.dicom.attributes import get_integer, get_numbers, get_text
from pipeline.dicom.codestream import validate_codestream
from pipeline.dicom.layout import MAX_FRAMES, get_frame_count, get_spacing_mm
from pipeline.dicom.objects import TRANSFER_SYNTAXES
from pipeline.scan import Image

MAX_PIXELS = 2**24
"""In all frames of an instance: eight times those of two views with pixels of half the usual size."""
MAX_RESCALE = 1e12
"""Of a slope or an intercept. A larger one would overflow the sums of counts."""
MIN_TWO_VIEW_WIDTH_MM = 900


def get_transfer_syntax(dataset: Dataset) -> uid.UID:
    return uid.UID(get_text(getattr(dataset, "file_meta", dataset), "TransferSyntaxUID") or uid.ImplicitVRLittleEndian)


def get_rescale(dataset: Dataset) -> tuple[float, float]:
    """Return the slope and intercept that convert stored values to counts. A slope of zero means none."""
    slopes, intercepts = (get_numbers(dataset, keyword) for keyword in ("RescaleSlope", "RescaleIntercept"))
    return next(iter(slopes), 1) or 1, next(iter(intercepts), 0)


def decode_frames(dataset: Dataset, frames: Sequence[int]) -> list[Image]:
    """Return the counts of the frames with these numbers, which start at 1. Raises `RefusalError`."""
    if reason := _check_decodable(dataset):
        raise RefusalError(Status.FAILED, reason)
    try:
        stored_frames = _decode_stored_values(dataset, frames)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Each decoder has its own types, and the RLE decoder's panic is no `Exception`.
        reason = f"the pixel data is damaged or truncated ({get_transfer_syntax(dataset).name})"
        raise RefusalError(Status.FAILED, reason) from error
    return [_convert_to_counts(frame, dataset) for frame in stored_frames]


def has_width_for_two_views(dataset: Dataset) -> bool:
    return get_integer(dataset, "Columns") * get_spacing_mm(dataset)[1] >= MIN_TWO_VIEW_WIDTH_MM


def shows_two_bodies(counts: Image) -> bool:
    """Return whether a frame has a body in each half with a gap between them, and not one body and padding."""
    if counts.shape[1] < 2:
        return False
    profile = np.sqrt(counts).sum(0)
    lower_peak, higher_peak = sorted(half.max() for half in np.array_split(profile, 2))
    return bool(profile[len(profile) // 2] < 0.35 * lower_peak and lower_peak > 0.6 * higher_peak)


def _check_decodable(dataset: Dataset) -> str | None:
    frame_count, rows, columns = get_frame_count(dataset), get_integer(dataset, "Rows"), get_integer(dataset, "Columns")
    slope, intercept = get_rescale(dataset)
    if frame_count > MAX_FRAMES:
        return f"the instance has {frame_count} frames; the limit is {MAX_FRAMES}"
    if frame_count * rows * columns > MAX_PIXELS:
        return f"the instance has {frame_count * rows * columns:,} pixels; the limit is {MAX_PIXELS:,}"
    if "PixelData" not in dataset or min(rows, columns) < 1:
        return "the instance has no pixel data; it may be truncated"
    if max(abs(slope), abs(intercept)) > MAX_RESCALE:
        return f"the rescale slope is {slope:g} and the intercept {intercept:g}; the limit is {MAX_RESCALE:g}"
    if (syntax := get_transfer_syntax(dataset)) not in TRANSFER_SYNTAXES:
        return f"the transfer syntax cannot be decoded ({syntax.name if syntax.is_valid else 'an invalid UID'})"
    return None


def _decode_stored_values(dataset: Dataset, frames: Sequence[int]) -> list[NDArray[Any]]:
    syntax, frame_count = get_transfer_syntax(dataset), get_frame_count(dataset)
    decoder = get_decoder(syntax)
    options = as_pixel_options(
        dataset, number_of_frames=frame_count, pixel_keyword="PixelData", pixel_vr=dataset["PixelData"].VR
    )
    if not syntax.is_compressed:
        return [decoder.as_array(dataset.PixelData, index=frame - 1, **options)[0] for frame in frames]
    offsets = options.pop("extended_offsets", None)
    streams = list(generate_frames(dataset.PixelData, number_of_frames=frame_count, extended_offsets=offsets))
    if len(streams) != frame_count:
        raise ValueError(f"the pixel data holds {len(streams)} frames, and Number of Frames is {frame_count}")
    options["number_of_frames"] = 1
    validated = (validate_codestream(streams[frame - 1], syntax, dataset.Rows, dataset.Columns) for frame in frames)
    return [decoder.as_array(encapsulate([stream]), **options)[0] for stream in validated]


def _convert_to_counts(stored: NDArray[Any], dataset: Dataset) -> Image:
    """Apply the rescale. A palette only colours the counts, so it is ignored."""
    slope, intercept = get_rescale(dataset)
    counts: Image = stored.astype(np.float32) * np.float32(slope) + np.float32(intercept)
    # MONOCHROME1 may display true counts dark on white, or inverted ones bright on black.
    if get_text(dataset, "PhotometricInterpretation") == "MONOCHROME1" and is_inverted(counts):
        counts = counts.max() - counts
    # Lossy compression rings below zero.
    return np.maximum(counts, 0, out=counts)


def is_inverted(counts: Image) -> bool:
    """Return whether air, which is most of a frame, has the high values."""
    return bool(np.median(counts) > (counts.min() + counts.max()) / 2)
