"""Groups a review's marks into the rows of the lesion table, and describes them for the viewer's script."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from node.review.marks import Mark, find_lesion_numbers, resolve_labels
from pipeline.analysis import Analysis, Change, Lesion, LesionClass, PriorMark
from pipeline.scan import ViewPosition


@dataclass(frozen=True)
class LesionRow:
    """One lesion with all its marks. A verdict on the row applies to each of them."""

    marks: tuple[Mark, ...]
    lesion: Lesion | None
    """None only if the analysis of the marks is unavailable."""

    @property
    def label(self) -> str:
        return str(self.lesion.number) if self.lesion else "+"

    @property
    def kind(self) -> LesionClass:
        return self.lesion.kind if self.lesion else self.marks[0].kind

    @property
    def minor(self) -> bool:
        """Whether both the model and the reader class it as benign, as a bladder. The page collapses these rows."""
        return all(mark.proposed is mark.kind is LesionClass.BENIGN and not mark.comment for mark in self.marks)

    @property
    def score(self) -> float | None:
        return max((mark.score for mark in self.marks if mark.score is not None), default=None)

    @property
    def view_classes(self) -> dict[ViewPosition, LesionClass]:
        """The class that is reported on each view."""
        return {aspect: label.kind for (aspect, _), label in sorted(resolve_labels(self.marks).items())}

    @property
    def last_decided(self) -> Mark | None:
        """The mark with the latest verdict."""
        decided = [(mark.decided_at, mark) for mark in self.marks if mark.decided_at]
        return max(decided, key=lambda pair: pair[0])[1] if decided else None

    @property
    def drawn(self) -> bool:
        return any(not mark.proposed for mark in self.marks)


def build_rows(marks: Sequence[Mark], analysis: Analysis) -> list[LesionRow]:
    """Group `marks` by their lesion in `analysis`."""
    lesions: dict[Hashable, Lesion] = {lesion.number: lesion for lesion in analysis.lesions}
    groups: dict[Hashable, list[Mark]] = defaultdict(list)
    for mark, number in zip(marks, find_lesion_numbers(marks, analysis), strict=True):
        groups[number or mark].append(mark)
    rows = [LesionRow(tuple(group), lesions.get(key)) for key, group in groups.items()]
    # The order depends only on the model's proposal, so that a verdict never moves a row from under the pointer.
    return sorted(
        rows,
        key=lambda row: (
            all(mark.proposed is LesionClass.BENIGN for mark in row.marks),
            min(mark.lesion or math.inf for mark in row.marks),
        ),
    )


def serialize_rows(rows: Sequence[LesionRow], marks: Sequence[Mark]) -> list[dict[str, Any]]:
    """Describe each mark of `rows`. `marks` are the same marks, in the review's order."""
    labels = resolve_labels(marks)
    return [
        {
            "aspect": mark.aspect,
            "box": mark.box,
            "kind": mark.kind,
            "site": mark.site,
            "comment": mark.comment,
            "decided": mark.reader is not None,
            "drawn": mark.proposed is None,
            "merged": labels[mark.key].box != mark.box,
            "reportedKind": labels[mark.key].kind,
            "minor": row.minor,
            "new": bool(row.lesion and row.lesion.change is Change.NEW),
            "row": index,
            "rowKind": row.kind,
            "label": row.label,
        }
        for index, row in enumerate(rows)
        for mark in row.marks
    ]


def serialize_prior_marks(analysis: Analysis, prior_analysis: Analysis | None = None) -> list[dict[str, Any]]:
    """Describe the prior's marks, each labelled with the number of the same lesion in `analysis`, if it has one."""
    marks = analysis.comparison.prior_marks if analysis.comparison else ()
    if prior_analysis and not marks:
        # A result stored by an earlier release links its lesions to the prior's only by tracking UID.
        numbers = {lesion.tracking_uid: lesion.number for lesion in analysis.lesions}
        uids: dict[int | None, str] = {lesion.number: lesion.tracking_uid for lesion in prior_analysis.lesions}
        marks = tuple(
            PriorMark(view=view.aspect, lesion=numbers.get(uids[finding.lesion]), kind=finding.kind, box=finding.box)
            for view in prior_analysis.views
            for finding in view.findings
            if finding.kind is not LesionClass.BENIGN
        )
    return [
        {"aspect": mark.view, "box": mark.box, "kind": mark.kind, "label": str(mark.lesion or "")} for mark in marks
    ]
