"""Returns a scan to its reader after a new unsigned result, keeping every verdict whose pixels are unchanged."""

from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from node.processing.priors import load_result_instances
from node.review.marks import Mark, carry_over_marks, deserialize_marks, serialize_marks
from node.storage.database.reviews import ReviewRow
from node.storage.database.scans import InstanceRow, ResultRow, ResultState, ReviewState, ScanRow, ScanState
from pipeline.analysis import Analysis
from pipeline.scan import ViewPosition


def reopen_review(session: Session, scan: ScanRow) -> None:
    """Bring the review of `scan` up to date with its new, unsigned result."""
    result, row = scan.results[-1], session.get(ReviewRow, scan.id)
    if row and len(scan.results) > 1:
        previous = scan.results[-2]
        is_same_refusal = scan.state is not ScanState.ANALYSED and previous.analysis["status"] == scan.state
        if is_same_refusal and previous.instance_ids == result.instance_ids:
            return
        row.revision += 1
        if row.signed_by and scan.review is not ReviewState.NONE:
            scan.reopened_reason = _describe_reopening(scan, row)
        if result.review and scan.state is ScanState.ANALYSED:
            # Only the prior has changed, so the marks and the signed labels remain valid.
            scan.review = ReviewState.AMENDED if row.signed_marks is not None else ReviewState.BEGUN
            if row.signed_marks is None:
                row.clear_signature()
            row.amended = True
            return
        row.clear_signature()
    scan.review = ReviewState.NONE
    if scan.state is ScanState.ANALYSED:
        _carry_over_verdicts(session, scan, row)


def _describe_reopening(scan: ScanRow, row: ReviewRow) -> str:
    if row.signed_marks is None:
        return f"This scan changed after {row.signed_by} marked it as seen."
    signed = next(result for result in reversed(scan.results) if result.signed)
    if signed.state is ResultState.RETRACTED:
        return f"This scan's prior was retracted after {row.signed_by} signed it, so the signed report is withdrawn."
    what = "images" if signed.instance_ids != scan.input_ids else "prior" if scan.results[-1].review else "analysis"
    return f"This scan's {what} changed after {row.signed_by} signed it. That report stands until it is signed again."


def _carry_over_verdicts(session: Session, scan: ScanRow, row: ReviewRow | None) -> None:
    """Combine the model's new marks with the verdicts on the same pixels, from this scan or from one that had them."""
    result = scan.results[-1]
    analysis = Analysis.from_dict(result.analysis)
    sources = _find_source_reviews(session, scan)
    if not sources:
        return
    remaining_views = _get_pixel_keys(session, result)
    verdicts: list[Mark] = []
    origin, superscan = None, bool(analysis.superscan)
    for source in sources:
        reviewed = session.get_one(ScanRow, source.scan_id).results[(source.result_number or 0) - 1]
        for view, key in _get_pixel_keys(session, reviewed).items():
            # A second view can change which position the first is taken for. Two side by side share a key.
            targets = [target for target, target_key in remaining_views.items() if target_key == key]
            if not targets:
                continue
            target = view if view in targets else targets[0]
            del remaining_views[target]
            marks = deserialize_marks(source.marks)
            verdicts += [replace(mark, aspect=target) for mark in marks if mark.reader and mark.aspect is view]
            origin = origin or source
            if source.superscan != reviewed.analysis["superscan"] or (source.superscan and reviewed.review):
                superscan = source.superscan
    if not row:
        if not origin:
            return
        row = ReviewRow(
            scan_id=scan.id,
            revision=1,
            changed_by=origin.changed_by,
            changed_at=origin.changed_at,
            excluded=origin.excluded,
        )
        session.add(row)
    row.marks, row.result_number = serialize_marks(carry_over_marks(verdicts, analysis)), result.number
    row.superscan, row.amended = superscan, bool(verdicts) or superscan != analysis.superscan
    scan.review = ReviewState.BEGUN if row.amended else ReviewState.NONE


def _find_source_reviews(session: Session, scan: ScanRow) -> list[ReviewRow]:
    """Return the reviews of the scans that may share pixels with `scan`: its own first, and then the latest."""
    with_same_uid = select(InstanceRow.scan_id).where(
        InstanceRow.sop_instance_uid.in_([instance.sop_instance_uid for instance in scan.inputs])
    )
    related = with_same_uid.union(select(ScanRow.id).filter_by(study_uid=scan.study_uid))
    reviews = select(ReviewRow).where(ReviewRow.scan_id.in_(related), ReviewRow.result_number.is_not(None))
    return sorted(session.scalars(reviews), key=lambda review: (review.scan_id != scan.id, -review.scan_id))


def _get_pixel_keys(session: Session, result: ResultRow) -> dict[ViewPosition, tuple[int, int]]:
    """Map each view of `result` to a key that is equal for frames with the same pixels."""
    pixel_ids = {row.sop_instance_uid: row.pixel_source_id or row.id for row in load_result_instances(session, result)}
    return {
        ViewPosition(view["view"]): (pixel_ids[view["sop_instance_uid"]], view["frame"])
        for view in result.analysis["views"]
        if view["sop_instance_uid"] in pixel_ids
    }
