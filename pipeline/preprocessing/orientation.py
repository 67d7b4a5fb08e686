"""Determines the position of each view, and which side of it is the patient's left, from its tags and its pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.dicom.layout import FrameTags
from pipeline.inference.screening import Screening, correlate_asymmetry
from pipeline.scan import Scan, View, ViewPosition

TAG_LOGIT = 3.0
"""The weight of a view's tags, added to the screening network's `posterior_logit`."""
MIN_POSITION_LOGIT = 2.0
"""The magnitude from which a view position is certain enough to name a side."""
MIN_AGREEING_CORRELATION, MAX_MIRRORED_CORRELATION = 0.2, -0.4
"""Thresholds on `correlate_asymmetry`. Between them, two views neither agree nor are mirror images."""
MIN_UNTAGGED_MIRROR_LOGIT, MIN_TAGGED_MIRROR_LOGIT = 3.0, -1.0
"""The evidence from the pixels that the mirrored view is the posterior, needed without and with tags that say so."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ScreenedView:
    """A decoded view whose position is not yet determined."""

    view: View
    tags: FrameTags
    screening: Screening

    @property
    def posterior_logit(self) -> float:
        """The evidence of the pixels and the tags together."""
        sign = {ViewPosition.POSTERIOR: 1, ViewPosition.ANTERIOR: -1, None: 0}[self.tags.position]
        return self.screening.posterior_logit + sign * TAG_LOGIT

    def is_tagged_mirrored(self, position: ViewPosition) -> bool:
        """Return whether the tags suggest mirroring. Tags that name another position than `position` are ignored."""
        is_reversed = self.tags.oriented_as not in (None, position)
        return self.tags.position in (None, position) and (self.tags.has_mirror_flag or is_reversed)


def orient_views(study_uid: str, views: Sequence[ScreenedView]) -> Scan:
    """Make a scan with at most one of `views` for each position, and name its sides only if they are certain."""
    selected, is_certain = _select_views(views)
    unknown = None, "neither tags nor pixels tell front from back"
    mirrored, doubt = _find_mirrored_view(selected) if is_certain else unknown
    warnings = [
        f"The view tagged {screened.tags.position} was read as the {position}, which its pixels show."
        for position, screened in selected.items()
        if screened.tags.position not in (None, position)
    ]
    if len(views) > len(selected):
        warnings.append("A view was stored more than once; only the copy with the most counts was assessed.")
    if doubt:
        warnings.append(f"The patient's left and right are not known, so no side is named: {doubt}.")
    elif mirrored:
        warnings.append(f"The {mirrored} view is stored mirrored, and was read so.")
    oriented = (
        replace(screened.view, aspect=position, mirrored=position is mirrored)
        for position, screened in selected.items()
    )
    return Scan(study_uid=study_uid, views=tuple(oriented), sides_known=not doubt, warnings=tuple(warnings))


def _select_views(views: Sequence[ScreenedView]) -> tuple[dict[ViewPosition, ScreenedView], bool]:
    """Return the view with the most counts for each position, the anterior first, and whether both are certain."""
    logits = {screened: screened.posterior_logit for screened in views}
    lowest, highest = min(logits.values()), max(logits.values())
    if len(views) == 2 and lowest < MIN_POSITION_LOGIT and highest > -MIN_POSITION_LOGIT:
        # Two views are opposite unless they are clearly the same position, so their difference decides.
        logits = {screened: logit - (lowest + highest) / 2 for screened, logit in logits.items()}
    selected = {}
    for position in ViewPosition:
        if candidates := [view for view in views if (logits[view] > 0) == (position is ViewPosition.POSTERIOR)]:
            selected[position] = max(candidates, key=lambda screened: float(screened.view.counts.sum()))
    return selected, all(abs(logits[screened]) >= MIN_POSITION_LOGIT for screened in selected.values())


def _find_mirrored_view(views: dict[ViewPosition, ScreenedView]) -> tuple[ViewPosition | None, str | None]:
    """Return the position of the view to read as mirrored, and the reason if the sides are unknown."""
    tagged = [position for position, screened in views.items() if screened.is_tagged_mirrored(position)]
    screenings = [screened.screening for screened in views.values()]
    correlation = correlate_asymmetry(*screenings) if len(views) == 2 else 1
    if correlation >= MIN_AGREEING_CORRELATION:
        # Views that agree are both mirrored or neither is. Some cameras give one orientation to both detectors.
        return None, "the tags say that the scan may be stored mirrored" if len(tagged) == len(views) else None
    if correlation > MAX_MIRRORED_CORRELATION:
        return None, "the two views do not lie on each other"
    # Workstations mirror the posterior to overlay it on the anterior, but a side needs evidence that this one did.
    anterior, posterior = screenings
    min_logit = MIN_TAGGED_MIRROR_LOGIT if tagged else MIN_UNTAGGED_MIRROR_LOGIT
    if ViewPosition.ANTERIOR in tagged or posterior.mirrored_logit - anterior.mirrored_logit < min_logit:
        return ViewPosition.POSTERIOR, "one view is stored mirrored, and it may be either"
    return ViewPosition.POSTERIOR, None
