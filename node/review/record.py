"""Loads and updates a scan's review, with optimistic concurrency control."""

from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from node.accounts.audit import Actor
from node.errors import NodeError
from node.review.marks import (
    Mark,
    apply_verdicts,
    describe_changes,
    deserialize_marks,
    get_labels,
    get_proposed_marks,
    has_double_count,
    serialize_marks,
)
from node.storage.database.base import utc_now
from node.storage.database.reviews import CURRENT_REVIEW, REVIEWABLE_STATES, ReviewRow
from node.storage.database.scans import ReviewState, ScanRow, ScanState
from pipeline.analysis import Analysis, Label, Labels
from pipeline.scan import Box, ViewPosition

MAX_MARKS = 1000
_MIN_BOX_PIXELS = 1


class ReviewError(NodeError):
    """The update was refused, and nothing was saved."""


class ConflictError(ReviewError):
    """The scan or its review has changed since the reader loaded it."""


@dataclass(frozen=True, kw_only=True)
class ReviewUpdate:
    """The complete set of verdicts that replaces a review's current ones."""

    version: str
    """The version of the `ReviewSnapshot` that the reader saw."""
    boxes: Labels
    """A label whose box equals a mark's is the verdict on that mark; any other adds a drawn mark."""
    superscan: bool | None = None
    excluded: bool | None = None
    """Excluded from training. None leaves `superscan` or `excluded` unchanged."""


@dataclass(frozen=True, kw_only=True)
class ReviewSnapshot:
    """The current state of a scan's review; the model's proposals if nobody has begun one."""

    version: str
    """Changes with every change to the scan or its review."""
    aspects: tuple[ViewPosition, ...]
    marks: tuple[Mark, ...]
    superscan: bool
    excluded: bool
    signed_by: str | None = None
    signed_at: datetime | None = None
    amended: bool = False
    """Whether it differs from the scan's latest result."""

    @property
    def labels(self) -> Labels:
        """The labels to report, in which a hot spot that is marked twice counts once."""
        return get_labels(self.marks, self.aspects)

    @property
    def confirmed_labels(self) -> Labels:
        """A verdict for every mark in its current class, which is what a signature records."""
        return {aspect: [mark.label for mark in self.marks if mark.aspect is aspect] for aspect in self.aspects}


def get_analysed_views(scan: ScanRow) -> tuple[ViewPosition, ...]:
    """Return the views of the scan's latest result, or none if the scan is not analysed."""
    views = scan.results[-1].analysis["views"] if scan.state is ScanState.ANALYSED else ()
    return tuple(ViewPosition(view["view"]) for view in views)


def load_snapshot(session: Session, scan: ScanRow) -> ReviewSnapshot:
    row = session.get(ReviewRow, scan.id)
    analysis = Analysis.from_dict(scan.results[-1].analysis) if scan.state is ScanState.ANALYSED else None
    unreviewed = ReviewSnapshot(
        version=_get_version(scan, row),
        aspects=get_analysed_views(scan),
        marks=get_proposed_marks(analysis) if analysis else (),
        superscan=bool(analysis and analysis.superscan),
        excluded=bool(row and row.excluded),
    )
    if not (row := find_current_review(session, scan.id)):
        return unreviewed
    marks = deserialize_marks(row.marks) if analysis else ()
    return replace(
        unreviewed,
        marks=marks,
        superscan=bool(analysis) and row.superscan,
        signed_by=row.signed_by,
        signed_at=row.signed_at,
        amended=row.amended or bool(analysis and scan.results[-1].signed and has_double_count(marks, analysis)),
    )


def find_current_review(session: Session, scan_id: int) -> ReviewRow | None:
    return session.scalar(select(ReviewRow).join(ScanRow, CURRENT_REVIEW).where(ReviewRow.scan_id == scan_id))


def check_version(session: Session, scan: ScanRow, version: str) -> None:
    """Raise `ConflictError` unless `version` is that of the scan's current snapshot."""
    row = session.get(ReviewRow, scan.id)
    if version == _get_version(scan, row):
        return
    if scan.state is ScanState.RETRACTED:
        raise ConflictError("This scan was retracted after you opened it.")
    if row and version.split("-")[:2] == _get_version(scan, row).split("-")[:2] and scan.state in REVIEWABLE_STATES:
        raise ConflictError(f"This review was changed by {row.changed_by} after you opened it.")
    raise ConflictError("This scan's images, its prior or its analysis changed after you opened it.")


def is_signed_as_shown(session: Session, scan: ScanRow, snapshot: ReviewSnapshot) -> bool:
    """Return whether the scan's latest result is signed and current, with the labels of `snapshot`."""
    row = find_current_review(session, scan.id)
    return bool(row and row.signed_marks is not None and not _differs_from_result(snapshot, row, scan))


def apply_update(session: Session, scan: ScanRow, update: ReviewUpdate, reader: Actor) -> ReviewSnapshot:
    """Validate `update`, and return the resulting snapshot without saving it."""
    check_version(session, scan, update.version)
    snapshot = load_snapshot(session, scan)
    if scan.state not in REVIEWABLE_STATES:
        raise ReviewError(f"This scan is {scan.state}, so it cannot be reviewed.")
    marks = apply_verdicts(snapshot.marks, update.boxes, reader.name, utc_now())
    _validate_marks(marks, snapshot, scan)
    superscan = snapshot.superscan if update.superscan is None else update.superscan
    excluded = snapshot.excluded if update.excluded is None else update.excluded
    return replace(snapshot, marks=marks, superscan=superscan, excluded=excluded)


def save_update(session: Session, scan: ScanRow, update: ReviewUpdate, reader: Actor) -> ReviewRow:
    """Save `update` unsigned. `session` must be a write transaction, which makes the version check atomic."""
    before, after = load_snapshot(session, scan), apply_update(session, scan, update, reader)
    row = session.get(ReviewRow, scan.id) or ReviewRow(scan_id=scan.id, revision=0, marks=[], superscan=False)
    if scan.review is ReviewState.NONE:
        row.clear_signature()
    # A failed analysis has no views, and the marks of the result before it are kept for the next.
    if after.aspects:
        row.marks, row.superscan = serialize_marks(after.marks), after.superscan
        row.result_number = scan.results[-1].number
    row.excluded = after.excluded
    row.revision, row.changed_by, row.changed_at = row.revision + 1, reader.name, utc_now()
    row.amended = _differs_from_result(after, row, scan)
    scan.review = ReviewState.BEGUN if not row.signed_at else ReviewState.AMENDED if row.amended else ReviewState.SIGNED
    session.add(row)
    changes = describe_changes(before.marks, after.marks)
    if after.superscan != before.superscan:
        changes.append("a superscan" if after.superscan else "no superscan")
    if after.excluded != before.excluded:
        changes.append("excluded from training" if after.excluded else "included in training")
    if changes:
        reader.log(session, "reviewed", "; ".join(changes), scan=scan)
    return row


def _get_version(scan: ScanRow, row: ReviewRow | None) -> str:
    """Join the versions of all inputs of a signed result. Retention can remove a prior without queueing the scan."""
    prior_result_id = scan.results[-1].prior_result_id if scan.results else None
    return f"{scan.input_version}-{prior_result_id}-{scan.state}-{row.revision if row else 0}"


def _differs_from_result(snapshot: ReviewSnapshot, row: ReviewRow, scan: ScanRow) -> bool:
    if row.signed_marks is None:
        measured = bool(snapshot.aspects and scan.results[-1].analysis["superscan"])
        return snapshot.superscan != measured or any(
            mark.label != Label(mark.proposed, mark.box) if mark.proposed else True for mark in snapshot.marks
        )
    if not (scan.results[-1].signed and scan.results[-1] is scan.current_result):
        return True
    signed_marks = deserialize_marks(row.signed_marks)
    if has_double_count(signed_marks, Analysis.from_dict(scan.results[-1].analysis)):
        return True
    signed = get_labels(signed_marks, snapshot.aspects)
    return (snapshot.labels, snapshot.superscan) != (signed, row.signed_superscan)


def _validate_marks(marks: tuple[Mark, ...], snapshot: ReviewSnapshot, scan: ScanRow) -> None:
    if len(marks) > MAX_MARKS:
        raise ReviewError(f"A review holds at most {MAX_MARKS} marks, and this one has {len(marks)}.")
    headers = [row.header for row in scan.inputs if row.header]
    for mark in marks:
        if mark.aspect not in snapshot.aspects:
            raise ReviewError(f"This scan has no analysed {mark.aspect} view.")
        if not mark.proposed and not any(
            _is_inside_frame(mark.box, header["columns"], header["rows"]) for header in headers
        ):
            raise ReviewError(
                f"The drawn box {tuple(mark.box)} must lie inside the image and be at least 1 pixel in size."
            )


def _is_inside_frame(box: Box, columns: int, rows: int) -> bool:
    inside = box.x0 >= 0 and box.y0 >= 0 and box.x1 <= columns and box.y1 <= rows
    return inside and box.width >= _MIN_BOX_PIXELS and box.height >= _MIN_BOX_PIXELS
