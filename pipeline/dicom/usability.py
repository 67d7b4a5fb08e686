"""Decides from a view's pixels whether it can be analysed, and otherwise whether it is skipped or not assessable."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import cv2
import numpy as np

from pipeline.analysis import RefusalError, Status
from pipeline.dicom.pixels import is_inverted, shows_two_bodies
from pipeline.inference.model import Model
from pipeline.inference.screening import THUMBNAIL_MM, downsample_to_thumbnail, screen_view
from pipeline.preprocessing.orientation import ScreenedView
from pipeline.scan import View

MIN_COUNTS = 100_000
"""In a view: under a tenth of what a bone scan collects."""
SKELETON_LOGIT, NO_SKELETON_LOGIT = 2.0, -2.0
"""Thresholds on the screening network's output. Between them a scan may be of bone, so it is not assessable."""
CONFIDENT_LOGIT = 4.0
"""The magnitude from which a view is classified without regard to its partner."""
TYPICAL_BODY_MM = 1600
MIN_BODY_MM = 600
"""Less of a body than this is one detector's length."""


@dataclass(frozen=True)
class BodySize:
    """The extent of the body at the stated pixel spacing. Adults measure 135 to 205 by 35 to 55 cm."""

    length_mm: float
    width_mm: float
    spacing_mm: tuple[float, float]

    @classmethod
    def from_view(cls, view: View) -> Self:
        counts = np.asarray(cv2.GaussianBlur(downsample_to_thumbnail(view.counts, view.spacing_mm), (0, 0), 1))
        # Quantiles, so that neither intense disease nor a background moves the body's outline.
        background, level = np.quantile(counts, 0.1), np.quantile(counts[counts >= 0.01 * counts.mean()], 0.85)
        rows, columns = np.nonzero(counts >= background + 0.15 * (level - background))
        length, width = np.ptp(np.quantile(rows, [0.001, 0.999])), np.ptp(np.quantile(columns, [0.01, 0.99]))
        return cls(float(length) * THUMBNAIL_MM, float(width) * THUMBNAIL_MM, view.spacing_mm)

    @property
    def is_plausible(self) -> bool:
        """Length alone does not decide: a shortened sweep is short but wide, and raised arms are long but narrow."""
        is_small = self.width_mm < 300 or (self.width_mm < 370 and 2.8 * self.width_mm < self.length_mm < 1250)
        return not is_small and self.length_mm < (2150 if self.width_mm > 520 else 2400)

    @property
    def is_analysable(self) -> bool:
        """Whether the size is near enough to an adult's for the networks."""
        return (1000 if self.width_mm < 280 else MIN_BODY_MM) < self.length_mm < 2700

    def __str__(self) -> str:
        size = f"{self.length_mm / 10:.0f} cm long and {self.width_mm / 10:.0f} cm wide"
        return f"{size} at a pixel size of {format_spacing(self.spacing_mm)}"


def format_spacing(spacing_mm: tuple[float, float]) -> str:
    return " by ".join(dict.fromkeys(f"{value:g}" for value in spacing_mm)) + " mm"


def is_saturated(view: View) -> bool:
    """Return whether solid regions of the body have the maximum value, as after a display window is applied."""
    at_maximum = cv2.erode((view.counts == view.counts.max()).view(np.uint8), np.ones((7, 7), np.uint8))
    # A full bladder covers less, and a uniform frame more.
    return bool(0.02 < at_maximum.mean() < 0.6)


def check_view(
    screened: ScreenedView, scan_views: Sequence[ScreenedView], model: Model, *, is_lossy: bool, is_whole_body: bool
) -> RefusalError | None:
    """Return why `screened`, one of `scan_views`, cannot be analysed, or None if it can.

    It is skipped only if it clearly shows no skeleton, even after every known storage fault is undone, or if it shows
    part of one and its header does not label it whole-body.
    """
    total_counts = screened.view.counts.sum()
    if total_counts == 0:
        return RefusalError(Status.NOT_ASSESSABLE, "the frame is empty")
    if total_counts < MIN_COUNTS:
        reason = f"too few counts ({total_counts:,.0f} in a view; {MIN_COUNTS:,} needed)"
        return RefusalError(Status.NOT_ASSESSABLE, reason)
    logit = screened.screening.skeleton_logit
    if abs(logit) <= CONFIDENT_LOGIT:
        # An empty frame shows no skeleton whatever the tracer, so it is no evidence about its partner.
        logit = fmean(other.screening.skeleton_logit for other in scan_views if other.view.counts.sum() >= MIN_COUNTS)
    if logit > SKELETON_LOGIT:
        return _check_size(BodySize.from_view(screened.view), is_whole_body=is_whole_body)
    # Such a view is not analysed as repaired: its values may be no counts, and a rotation leaves its sides unknown.
    for repaired, faults in _generate_repairs(screened.view):
        if faults and screen_view(repaired, model).skeleton_logit > SKELETON_LOGIT:
            return RefusalError(Status.NOT_ASSESSABLE, "; ".join(faults))
    if is_saturated(screened.view) and BodySize.from_view(screened.view).is_plausible:
        return RefusalError(Status.NOT_ASSESSABLE, "the pixel values are saturated; send the camera's counts")
    if is_lossy:
        return RefusalError(Status.NOT_ASSESSABLE, "no skeleton can be made out, perhaps because of lossy compression")
    if logit > NO_SKELETON_LOGIT:
        return RefusalError(Status.NOT_ASSESSABLE, "no whole skeleton can be made out; it may not be a bone scan")
    return RefusalError(Status.SKIPPED, "not a bone scan (the pixels show no whole skeleton)")


def _check_size(size: BodySize, *, is_whole_body: bool) -> RefusalError | None:
    if size.is_analysable:
        return None
    if not is_whole_body and size.length_mm <= MIN_BODY_MM and size.length_mm < 2 * size.width_mm:
        return RefusalError(Status.SKIPPED, f"not a whole-body scan (the body is {size})")
    reason = f"the body is {size}; the pixel size is wrong, or the image shows only part of the body"
    return RefusalError(Status.NOT_ASSESSABLE, reason)


def _generate_repairs(view: View) -> Iterator[tuple[View, list[str]]]:
    """Yield versions of `view` with possible storage faults undone, each with those faults, the fewest first."""
    counts, faults = view.counts, []
    if is_inverted(counts):
        counts = counts.max() - counts
        faults.append("the pixel values are inverted, with air brighter than bone; send the camera's counts")
    elif (offset := float(np.quantile(counts, 0.1))) > 0.3 * counts.mean():
        counts = np.maximum(counts - offset, 0)
        faults.append(f"air has pixel values of about {offset:,.0f}, which no Rescale Intercept removes")
    if shows_two_bodies(counts):
        counts = counts[:, : counts.shape[1] // 2]
    view = replace(view, counts=counts)
    size = BodySize.from_view(view)
    upside_down = ["the skeleton is stored upside down; send it with the head on top"]
    if size.width_mm > 1.5 * size.length_mm:
        view, upside_down = replace(view, counts=counts.T, spacing_mm=view.spacing_mm[::-1]), []
        size = BodySize.from_view(view)
        faults.append("the skeleton is stored on its side; send it with the head on top")
    candidates = [(view, faults)]
    length_pixels = size.length_mm / view.spacing_mm[0]
    if not size.is_plausible and length_pixels > max(counts.shape) / 4:
        rescaled = replace(view, spacing_mm=(TYPICAL_BODY_MM / length_pixels,) * 2)
        candidates.append((rescaled, [*faults, f"the body is {size}, so the pixel size is wrong"]))
    for candidate, candidate_faults in candidates:
        yield candidate, candidate_faults
        yield replace(candidate, counts=np.flipud(candidate.counts)), candidate_faults + upside_down
