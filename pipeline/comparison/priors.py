"""Compares a scan with an earlier one: which lesions are new, which persist, and which are no longer seen."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from pipeline.analysis import Analysis, Change, Comparison, Labels, LesionClass, PriorMark, RefusalError, Status
from pipeline.comparison.alignment import Alignment
from pipeline.comparison.body_size import are_different_bodies
from pipeline.inference.detector import Detection
from pipeline.measurement.anatomy import Anatomy
from pipeline.measurement.coverage import Coverage
from pipeline.measurement.lesions import LocalizedLesion
from pipeline.measurement.marks import Mark
from pipeline.measurement.matching import compute_distances, match_boxes
from pipeline.measurement.measurements import ScanMeasurements
from pipeline.scan import Box, Scan

_MIN_TRACE_SCORE = 0.1
"""The focal score from which a candidate shows that the spot was there, however faint."""
_MIN_BRIGHTNESS_RATIO = 1.35
_MIN_BRIGHTNESS_RATIO_TO_CANDIDATE = 1.8
"""A spot differs from the same point of the other scan when it is this many times as bright, and by more than noise."""
_NOISE = 0.2
"""Three standard deviations of the root of smoothed uptake, in a view whose level is one count."""
_MIN_VISIBLE_FRACTION = 0.1
"""With less than this fraction of the counts around a spot, that point was shielded or blanked in the other scan."""

_Matches = dict[LocalizedLesion, LocalizedLesion]


@dataclass(frozen=True)
class Prior:
    """An earlier scan of the same patient."""

    scan: Scan
    date: datetime.date | None = None
    boxes: Labels | None = None
    """What a reader signed, which replaces the detector's marks."""
    reported: Analysis | None = None
    """Its last result, whose tracking UIDs are carried on."""

    @property
    def signed_superscan(self) -> bool | None:
        return self.reported.superscan if self.reported and self.boxes is not None else None


def compare_scans(
    current: ScanMeasurements, earlier: ScanMeasurements, prior: Prior
) -> tuple[ScanMeasurements, Comparison]:
    """Return `current` with each lesion's change, and what became of the earlier lesions. Raises `RefusalError`."""
    backward, forward = (
        Alignment.from_scans(current.views, earlier.views),
        Alignment.from_scans(earlier.views, current.views),
    )
    if are_different_bodies(current.views, earlier.views):
        raise RefusalError(
            Status.NOT_ASSESSABLE, "its skeleton differs in size or build, so it may be another patient's"
        )
    earlier_lesions = _restore_tracking_uids(earlier, prior.reported) if prior.reported else earlier.lesions
    matches = _match_lesions(current.lesions, earlier_lesions, backward)
    # A superscan's diffuse uptake hides focal lesions, so their absence from it proves nothing. Without known sides,
    # one scan may be the mirror image of the other.
    has_sides = current.scan.sides_known and earlier.scan.sides_known
    appeared = Change.NEW if has_sides and not earlier.superscan else Change.NOT_COMPARABLE
    vanished = Change.NO_LONGER_SEEN if has_sides and not current.superscan else Change.NOT_COMPARABLE

    lesions = []
    for localized in current.lesions:
        match, change = matches.get(localized), None
        if localized.lesion.kind is not LesionClass.BENIGN:
            change = (
                Change.PERSISTENT if match else _classify_unmatched(localized, earlier, backward, if_absent=appeared)
            )
        if match:
            localized = localized.update_lesion(
                tracking_uid=match.lesion.tracking_uid,
                prior_area_mm2=match.lesion.area_mm2,
                prior_uptake_ratio=match.lesion.uptake_ratio,
            )
        lesions.append(localized.update_lesion(change=change))

    numbers = {match: localized.lesion.number for localized, match in matches.items()}
    unmatched = [
        replace(localized.lesion, change=_classify_unmatched(localized, current, forward, if_absent=vanished))
        for localized in earlier_lesions
        if localized.lesion.kind is LesionClass.METASTASIS and localized not in numbers
    ]
    before, after = earlier.burden.involvement_percent, current.burden.involvement_percent
    is_comparable = not (current.superscan or earlier.superscan)
    return replace(current, lesions=tuple(lesions)), Comparison(
        prior_study_uid=earlier.scan.study_uid,
        prior_date=prior.date,
        prior_involvement_percent=before if is_comparable else None,
        involvement_change_percent=round(after - before, 2) if is_comparable else None,
        no_longer_seen=tuple(lesion for lesion in unmatched if lesion.change is Change.NO_LONGER_SEEN),
        not_marked_now=tuple(lesion for lesion in unmatched if lesion.change is not Change.NO_LONGER_SEEN),
        prior_marks=tuple(
            PriorMark(
                view=mark.anatomy.aspect, lesion=numbers.get(localized), kind=localized.lesion.kind, box=mark.stored_box
            )
            for localized in earlier_lesions
            if localized.lesion.kind is not LesionClass.BENIGN
            for mark in localized.marks
        ),
    )


def _restore_tracking_uids(earlier: ScanMeasurements, reported: Analysis) -> tuple[LocalizedLesion, ...]:
    """Give its lesions the tracking UIDs that were sent, which may come from another model or an older scan."""
    views = {view.aspect: view for view in earlier.views}
    boxes = {
        finding.lesion: anatomy.mirror_to_anterior(anatomy.view.transform.map_box(finding.box))
        for view in reported.views
        if (anatomy := views.get(view.aspect)) is not None
        for finding in view.findings
    }
    sent = [lesion for lesion in reported.lesions if lesion.number in boxes]
    matches = match_boxes(
        [localized.anterior_box for localized in earlier.lesions], [boxes[lesion.number] for lesion in sent]
    )
    return tuple(
        localized.update_lesion(tracking_uid=sent[matches[index]].tracking_uid) if index in matches else localized
        for index, localized in enumerate(earlier.lesions)
    )


def _match_lesions(
    current: Sequence[LocalizedLesion], earlier: Sequence[LocalizedLesion], backward: Alignment
) -> _Matches:
    """Benign spots match only each other: last year's bladder is not this year's lesion in the sacrum."""
    matches: _Matches = {}
    for is_benign in (False, True):
        ours, theirs = (
            [localized for localized in lesions if (localized.lesion.kind is LesionClass.BENIGN) == is_benign]
            for lesions in (current, earlier)
        )
        indexes = match_boxes(
            [backward.warp_box(localized.anterior_box) for localized in ours],
            [localized.anterior_box for localized in theirs],
        )
        matches |= {ours[one]: theirs[other] for one, other in indexes.items()}
    return matches


def _classify_unmatched(
    lesion: LocalizedLesion, other: ScanMeasurements, alignment: Alignment, *, if_absent: Change
) -> Change:
    """Judge a lesion without a match by the same point of the other scan, on the clearest view that shows it."""
    views = {
        coverage.anatomy.aspect: (coverage, found)
        for coverage, found in zip(other.coverage, other.detections, strict=True)
    }
    for mark in (mark for mark in lesion.marks if mark.anatomy.aspect in views):
        coverage, detection = views[mark.anatomy.aspect]
        box = coverage.anatomy.mirror_to_anterior(alignment.warp_box(mark.anterior_box))
        if not _is_visible(mark, coverage, box):
            continue
        if _is_present(mark, coverage.anatomy, detection, box):
            return Change.PERSISTENT
        # The flow moves a point out of a blank into the nearest body, so it must also be visible without the flow.
        if _is_visible(mark, coverage, coverage.anatomy.mirror_to_anterior(alignment.translate_box(mark.anterior_box))):
            return if_absent
    return Change.NOT_COMPARABLE


def _is_visible(mark: Mark, coverage: Coverage, box: Box) -> bool:
    min_uptake = _MIN_VISIBLE_FRACTION * mark.outline.surroundings
    return coverage.is_visible(box.centre) and _get_peak_uptake(coverage.anatomy, box) >= min_uptake


def _is_present(mark: Mark, view: Anatomy, detection: Detection, box: Box) -> bool:
    """The more the detector saw at `box` in the other scan, the fainter the spot may be there."""
    (distances,) = compute_distances([box], [candidate.box for candidate in detection.candidates])
    scores = [detection.candidates[index].score for index in np.flatnonzero(distances < 1)]
    if max(scores, default=0) >= _MIN_TRACE_SCORE:
        return True
    own, other = _get_peak_uptake(mark.anatomy, mark.candidate.box), _get_peak_uptake(view, box)
    noise = _NOISE * sqrt(1 / mark.anatomy.view.level + 1 / view.view.level)
    min_ratio = _MIN_BRIGHTNESS_RATIO_TO_CANDIDATE if scores else _MIN_BRIGHTNESS_RATIO
    return own < other * min_ratio or sqrt(own) - sqrt(other) < noise


def _get_peak_uptake(view: Anatomy, box: Box) -> float:
    """Return the peak near the centre of `box`, or anywhere in a large lesion, whose centre may lie off its bone."""
    reach = max(4, box.width / 2 - 12), max(4, box.height / 2 - 12)
    return float(view.uptake[view.get_window(Box.from_centre(*box.centre, *reach))].max())
