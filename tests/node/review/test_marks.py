from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from node.review.marks import (
    Mark,
    apply_verdicts,
    carry_over_marks,
    deserialize_marks,
    get_labels,
    get_proposed_marks,
    serialize_marks,
)
from pipeline.analysis import Analysis, Finding, Label, Lesion, LesionClass, Site, Status, ViewAnalysis
from pipeline.scan import Box, ViewPosition

MORNING = datetime(2026, 3, 1, 9, tzinfo=UTC)
boxes = st.integers(0, 5).map(lambda step: Box(10.1 * step, 20, 10.1 * step + 8, 31.7))
kinds = st.dictionaries(st.tuples(st.sampled_from(ViewPosition), boxes), st.sampled_from(LesionClass))


def make_verdicts(classes):
    return {
        aspect: [Label(kind, box) for (view, box), kind in classes.items() if view is aspect] for aspect in ViewPosition
    }


@settings(derandomize=True, max_examples=60, deadline=None)
@given(proposed=kinds, first=kinds, second=kinds)
def test_apply_verdicts_replaces_verdicts_and_keeps_every_proposed_mark(proposed, first, second):
    marks = [Mark(aspect=aspect, box=box, kind=kind, proposed=kind) for (aspect, box), kind in proposed.items()]
    marks = apply_verdicts(marks, make_verdicts(first), "ada", MORNING)
    marks = apply_verdicts(
        deserialize_marks(serialize_marks(marks)), make_verdicts(second), "ben", MORNING + timedelta(hours=1)
    )

    assert {mark.key: mark.kind for mark in marks} == proposed | second
    for mark in marks:
        key = mark.aspect, mark.box
        author = None if key not in second else "ada" if first.get(key) is second[key] else "ben"
        assert (mark.proposed, mark.reader) == (proposed.get(key), author)
        assert (mark.decided_at == MORNING) == (author == "ada")


METASTASIS, EQUIVOCAL, BENIGN = LesionClass
ANTERIOR, POSTERIOR = ViewPosition
SMALL, LARGE, ADJACENT = Box(20, 20, 30, 30), Box(10, 10, 60, 60), Box(28, 20, 38, 30)


@pytest.mark.parametrize(
    ("proposed", "drawn", "expected"),
    [
        (Label(METASTASIS, SMALL), LARGE, [Label(METASTASIS, LARGE)]),
        (Label(EQUIVOCAL, LARGE), SMALL, [Label(METASTASIS, LARGE)]),
        (Label(BENIGN, SMALL), LARGE, [Label(METASTASIS, LARGE)]),
        (Label(BENIGN, LARGE), SMALL, [Label(BENIGN, LARGE), Label(METASTASIS, SMALL)]),
        (Label(METASTASIS, SMALL), ADJACENT, [Label(METASTASIS, SMALL), Label(METASTASIS, ADJACENT)]),
    ],
)
def test_get_labels_reports_drawn_and_proposed_mark_of_one_hot_spot_once(proposed, drawn, expected):
    marks = [
        Mark(aspect=aspect, box=proposed.box, kind=proposed.kind, proposed=proposed.kind) for aspect in ViewPosition
    ]
    marks = apply_verdicts(marks, {ANTERIOR: [Label(METASTASIS, drawn)]}, "ada", MORNING)
    assert get_labels(marks, list(ViewPosition)) == {ANTERIOR: tuple(expected), POSTERIOR: (proposed,)}


def make_analysis(box, classes):
    """Build an analysis of one suspicious lesion, marked at `box` in the class that `classes` gives for each view."""
    views = tuple(
        ViewAnalysis(
            aspect=aspect,
            sop_instance_uid="1",
            frame=1,
            score=1,
            findings=(Finding(lesion=1, kind=kind, score=1, certainty=1, box=box),),
        )
        for aspect, kind in zip(ViewPosition, classes, strict=True)
    )
    lesion = Lesion(
        number=1, tracking_uid="1", kind=METASTASIS, score=1, site=Site.RIB, side=None, area_mm2=1, uptake_ratio=1
    )
    return Analysis(study_uid="1", status=Status.ANALYSED, model="a", views=views, lesions=(lesion,))


def test_get_proposed_marks_gives_both_views_class_of_lesion():
    assert [mark.kind for mark in get_proposed_marks(make_analysis(SMALL, [EQUIVOCAL, METASTASIS]))] == [METASTASIS] * 2


def test_carry_over_marks_keeps_rejection_for_shifted_box_but_not_for_much_larger_one():
    verdicts = {aspect: [Label(BENIGN, SMALL, Site.STERNUM, "fracture")] for aspect in ViewPosition}
    marks = apply_verdicts(get_proposed_marks(make_analysis(SMALL, [METASTASIS] * 2)), verdicts, "ada", MORNING)
    marks = carry_over_marks(marks, make_analysis(Box(21, 21, 30, 30), [METASTASIS] * 2))
    assert get_labels(marks, list(ViewPosition)) == {aspect: tuple(labels) for aspect, labels in verdicts.items()}
    marks = carry_over_marks(marks, make_analysis(LARGE, [METASTASIS] * 2))
    assert Label(METASTASIS, LARGE) in get_labels(marks, list(ViewPosition))[ANTERIOR]
