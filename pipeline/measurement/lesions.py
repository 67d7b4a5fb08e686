"""Joins the marks of both views into lesions, and numbers them."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.analysis import Lesion, LesionClass, Site, Subsite
from pipeline.measurement.marks import Mark
from pipeline.measurement.matching import match_boxes
from pipeline.preprocessing.transform import CANVAS_MM
from pipeline.scan import Box, Scan

_SEVERITY_RANK = {LesionClass.METASTASIS: 0, LesionClass.EQUIVOCAL: 1, LesionClass.BENIGN: 2}
_URINE = (Subsite.BLADDER, Subsite.KIDNEY, Subsite.CATHETER)


@dataclass(frozen=True, eq=False)
class LocalizedLesion:
    """A lesion, with the marks that show it."""

    lesion: Lesion
    marks: tuple[Mark, ...]
    """The clearest first."""

    @property
    def anterior_box(self) -> Box:
        return self.marks[0].anterior_box

    def update_lesion(self, **changes: Any) -> "LocalizedLesion":
        return LocalizedLesion(replace(self.lesion, **changes), self.marks)


def group_marks(scan: Scan, marks: Sequence[Mark], *, is_reviewed: bool) -> tuple[LocalizedLesion, ...]:
    """Group marks into lesions: the most severe class first, and each class from head to foot.

    The model's marks of one lesion take its class and score. A reader's keep the classes that the reader gave.
    """
    # The bladder lies in front of the sacrum, and is not the other view of a lesion there.
    urine = [mark for mark in marks if mark.subsite in _URINE and mark.candidate.kind is LesionClass.BENIGN]
    groups = [*_pair_views(urine), *_pair_views([mark for mark in marks if mark not in urine])]
    groups = [sorted(group, key=_rank_by_clarity) for group in groups]
    if not is_reviewed:
        groups = [_unify_class(group) for group in groups]
    groups.sort(key=lambda group: (_SEVERITY_RANK[group[0].candidate.kind], group[0].anterior_box.centre[::-1]))
    return tuple(LocalizedLesion(_make_lesion(scan, n, group), tuple(group)) for n, group in enumerate(groups, 1))


def _pair_views(marks: Sequence[Mark]) -> list[list[Mark]]:
    first = [mark for mark in marks if mark.anatomy is marks[0].anatomy]
    second = [mark for mark in marks if mark.anatomy is not marks[0].anatomy]
    matches = match_boxes([mark.anterior_box for mark in first], [mark.anterior_box for mark in second])
    used = set(matches.values())
    groups = [[mark, second[matches[index]]] if index in matches else [mark] for index, mark in enumerate(first)]
    return groups + [[mark] for index, mark in enumerate(second) if index not in used]


def _rank_by_clarity(mark: Mark) -> tuple[int, float]:
    """The body dims a spot from its far side, so the brighter view tells the sternum from the spine behind it."""
    return _SEVERITY_RANK[mark.candidate.kind], mark.outline.surroundings - mark.outline.mean


def _unify_class(marks: list[Mark]) -> list[Mark]:
    """Give the marks the first one's class. A benign mark behind a lesion is only its shine-through, and is dropped."""
    marks = [
        mark
        for mark in marks
        if marks[0].candidate.kind is mark.candidate.kind or mark.candidate.kind is not LesionClass.BENIGN
    ]
    clearest, score = marks[0].candidate, max(mark.score for mark in marks)
    return [
        replace(mark, score=score, candidate=replace(mark.candidate, kind=clearest.kind, certainty=clearest.certainty))
        for mark in marks
    ]


def _make_lesion(scan: Scan, number: int, marks: Sequence[Mark]) -> Lesion:
    clearest = marks[0]
    in_bone = [mark for mark in marks if mark.site is not Site.OUTSIDE_SKELETON]
    located = in_bone[0] if in_bone and clearest.candidate.kind is not LesionClass.BENIGN else clearest
    site = next((mark.candidate.site for mark in marks if mark.candidate.site), located.site)
    return Lesion(
        number=number,
        tracking_uid=_make_tracking_uid(scan, marks),
        kind=clearest.candidate.kind,
        score=max(mark.score for mark in marks),
        site=site,
        subsite=located.subsite if site is located.site else None,
        side=located.anatomy.get_side(located.outline.centre, site) if scan.sides_known else None,
        area_mm2=round(clearest.outline.area * CANVAS_MM**2, 1),
        uptake_ratio=round(located.uptake_ratio, 2),
        comment=" ".join(dict.fromkeys(mark.candidate.comment for mark in marks if mark.candidate.comment)),
    )


def _make_tracking_uid(scan: Scan, marks: Sequence[Mark]) -> str:
    """Derive it from where the lesion is stored, so that a repeated or a signed analysis gives the same one."""
    mark = min(marks, key=lambda mark: mark.anatomy.aspect)
    stored = mark.anatomy.view.view
    name = f"{scan.study_uid} {stored.sop_instance_uid} {stored.aspect} {tuple(mark.stored_box)}"
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, name).int}"
