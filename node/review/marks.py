"""The marks of a review: the model's findings with the readers' verdicts, and the boxes that readers drew."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pydantic import TypeAdapter

from pipeline.analysis import Analysis, Label, Labels, LesionClass, Site
from pipeline.scan import Box, ViewPosition

MarkKey = tuple[ViewPosition, Box]
_MAX_REJECTED_AREA_RATIO = 2
_BOX_TOLERANCE_PIXELS = 1


@dataclass(frozen=True, kw_only=True)
class Mark:
    """One box on one view. The field names are the keys of the stored JSON."""

    aspect: ViewPosition
    box: Box
    """In the stored pixels of its frame."""
    kind: LesionClass
    proposed: LesionClass | None = None
    """The model's class; None for a box that a reader drew."""
    score: float | None = None
    lesion: int | None = None
    """The lesion number in the model's result."""
    site: Site | None = None
    """The reader's correction of the measured site."""
    comment: str = ""
    reader: str | None = None
    decided_at: datetime | None = None
    """`reader` and `decided_at` are None until the mark has a verdict."""

    @property
    def key(self) -> MarkKey:
        return self.aspect, self.box

    @property
    def label(self) -> Label:
        return Label(self.kind, self.box, self.site, self.comment)

    def __str__(self) -> str:
        x, y = self.box.centre
        return f"{self.aspect} {x:.0f}, {y:.0f}"


_ADAPTER = TypeAdapter(tuple[Mark, ...])


def serialize_marks(marks: tuple[Mark, ...]) -> list[dict[str, Any]]:
    """Convert `marks` to JSON types."""
    records: list[dict[str, Any]] = _ADAPTER.dump_python(marks, mode="json")
    return records


def deserialize_marks(records: list[dict[str, Any]]) -> tuple[Mark, ...]:
    """Parse the output of `serialize_marks`."""
    return _ADAPTER.validate_python(records)


def get_proposed_marks(analysis: Analysis) -> tuple[Mark, ...]:
    """Return a mark without a verdict for each finding of `analysis`.

    A mark takes its lesion's class, because a stored result may class the two views of a lesion differently.
    """
    classes: dict[int | None, LesionClass] = {lesion.number: lesion.kind for lesion in analysis.lesions}
    return tuple(
        Mark(aspect=view.aspect, box=finding.box, kind=kind, proposed=kind, score=finding.score, lesion=finding.lesion)
        for view in analysis.views
        for finding in view.findings
        for kind in [classes.get(finding.lesion, finding.kind)]
    )


def apply_verdicts(marks: Sequence[Mark], verdicts: Labels, reader: str, decided_at: datetime) -> tuple[Mark, ...]:
    """Replace all verdicts on `marks` with `verdicts`.

    A verdict whose box equals a mark's applies to that mark, and any other adds a drawn mark. Without a verdict, a
    model's mark reverts to its proposal and a drawn mark is removed. An unchanged verdict keeps its reader and time.
    """
    labels = {(aspect, label.box): label for aspect, view_labels in verdicts.items() for label in view_labels}
    drawn = {key: Mark(aspect=key[0], box=label.box, kind=label.kind) for key, label in labels.items()}
    known = {mark.key: mark for mark in marks}
    updated = []
    for mark in (known | drawn | known).values():
        label = labels.get(mark.key)
        if label and mark.reader and label == mark.label:
            updated.append(mark)
        elif label:
            updated.append(replace(mark, **label._asdict(), reader=reader, decided_at=decided_at))
        elif mark.proposed:
            updated.append(replace(mark, kind=mark.proposed, site=None, comment="", reader=None, decided_at=None))
    return tuple(updated)


def carry_over_marks(marks: Sequence[Mark], analysis: Analysis) -> tuple[Mark, ...]:
    """Combine the verdicts in `marks` with the proposals of a new model result for the same pixels.

    A mark with a verdict that `analysis` does not propose again becomes a drawn mark.
    """
    views = {view.aspect for view in analysis.views}
    proposals = {mark.key: mark for mark in get_proposed_marks(analysis)}
    for mark in marks:
        if mark.reader and mark.aspect in views:
            proposal = proposals.get(mark.key, Mark(aspect=mark.aspect, box=mark.box, kind=mark.kind))
            proposals[mark.key] = replace(
                mark, proposed=proposal.proposed, score=proposal.score, lesion=proposal.lesion
            )
    return tuple(proposals.values())


def resolve_labels(marks: Sequence[Mark]) -> dict[MarkKey, Label]:
    """Map each mark to the label under which it is reported.

    A drawn mark and the marks that it duplicates share one label: the drawn mark's verdict on the largest of their
    boxes. So a hot spot counts once, and a click on a large lesion does not shrink it.
    """
    labels: dict[MarkKey, Label] = {}
    for drawn in reversed([mark for mark in marks if not mark.proposed]):
        if drawn.key not in labels:
            duplicates = [mark for mark in marks if mark.key not in labels and _is_duplicate(mark, drawn)]
            boxes = [drawn.box, *(mark.box for mark in duplicates if mark.kind is not LesionClass.BENIGN)]
            label = drawn.label._replace(box=max(boxes, key=_get_area))
            labels |= dict.fromkeys((mark.key for mark in duplicates), label)
    return {mark.key: labels.get(mark.key, mark.label) for mark in marks}


def get_labels(marks: Sequence[Mark], aspects: Sequence[ViewPosition]) -> dict[ViewPosition, tuple[Label, ...]]:
    """Return the labels of each view in `aspects`. An empty entry means that the view was read and has no mark."""
    unique = dict.fromkeys((aspect, label) for (aspect, _), label in resolve_labels(marks).items())
    return {aspect: tuple(label for view, label in unique if view is aspect) for aspect in aspects}


def find_lesion_numbers(marks: Sequence[Mark], analysis: Analysis) -> list[int | None]:
    """Return the number of each mark's lesion in `analysis`, or None for a mark that it lacks."""
    numbers = {(view.aspect, finding.box): finding.lesion for view in analysis.views for finding in view.findings}

    def find_number(aspect: ViewPosition, box: Box) -> int | None:
        if (aspect, box) in numbers:
            return numbers[aspect, box]
        # An analysis rounds a box, and clips it to its view.
        distances = {math.dist(box, other): other for view, other in numbers if view is aspect}
        distance = min(distances, default=math.inf)
        return numbers[aspect, distances[distance]] if distance <= _BOX_TOLERANCE_PIXELS else None

    labels = resolve_labels(marks)
    return [find_number(mark.aspect, labels[mark.key].box) for mark in marks]


def has_double_count(marks: Sequence[Mark], analysis: Analysis) -> bool:
    """Return whether `analysis` reports a duplicate mark as a finding of its own, as release 0.1.0 did."""
    findings = {(view.aspect, finding.box) for view in analysis.views for finding in view.findings}
    return any(key in findings and label.box != key[1] for key, label in resolve_labels(marks).items())


def describe_changes(before: Sequence[Mark], after: Sequence[Mark]) -> list[str]:
    """Describe each mark that differs between `before` and `after`, for the audit log."""
    remaining = {mark.key for mark in after}
    erased = [f"{mark}: erased" for mark in before if mark.key not in remaining]
    return erased + [f"{mark}: {_describe_verdict(mark)}" for mark in after if mark not in before]


def _is_duplicate(mark: Mark, drawn: Mark) -> bool:
    """Return whether `mark` is on the hot spot that `drawn` marks."""
    if mark.aspect is not drawn.aspect or not (mark.proposed or mark.kind is drawn.kind):
        return False
    # The rejection of a small box, carried over from another model, says nothing about a large lesion around it.
    if drawn.kind is LesionClass.BENIGN and _get_area(mark.box) > _MAX_REJECTED_AREA_RATIO * _get_area(drawn.box):
        return False
    # A lesion drawn inside a larger benign mark, such as the bladder's, is a separate hot spot.
    encloses_drawn = mark.kind is not LesionClass.BENIGN and _contains(mark.box, *drawn.box.centre)
    return encloses_drawn or _contains(drawn.box, *mark.box.centre)


def _get_area(box: Box) -> float:
    return box.width * box.height


def _contains(box: Box, x: float, y: float) -> bool:
    return box.x0 <= x <= box.x1 and box.y0 <= y <= box.y1


def _describe_verdict(mark: Mark) -> str:
    if not mark.reader:
        return "verdict taken back"
    origin = f"proposed as {mark.proposed}" if mark.proposed else "drawn"
    details = [mark.kind, origin, mark.site and f"site {mark.site}", mark.comment and f"comment {mark.comment!r}"]
    return ", ".join(filter(None, details))
