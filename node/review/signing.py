"""Previews and signs a review. Both compute the same result, from the inputs of the result that the reader sees."""

from collections.abc import Sequence
from dataclasses import replace

from node.accounts.audit import Actor
from node.config import Config
from node.models.registry import is_intact
from node.processing.pool import TaskRunner
from node.processing.results import ResultPlan, plan_reviewed_result, record_result
from node.processing.tasks import Review, StoredResult, process_and_store_job
from node.review.marks import Mark, deserialize_marks, find_lesion_numbers
from node.review.prior import restore_missing_prior
from node.review.record import (
    ConflictError,
    ReviewError,
    ReviewSnapshot,
    ReviewUpdate,
    apply_update,
    check_version,
    is_signed_as_shown,
    save_update,
)
from node.storage.database import Database
from node.storage.database.base import utc_now
from node.storage.database.reviews import ReviewRow
from node.storage.database.scans import ReviewState, ScanRow, ScanState
from pipeline.analysis import Analysis, LesionClass, Status
from sr_templates.result import Signature


def preview_review(
    config: Config, database: Database, scan_id: int, snapshot: ReviewSnapshot, *, run: TaskRunner
) -> Analysis:
    """Return the analysis that destinations hold once `snapshot` is signed. Raise `ConflictError` if it is stale."""
    restore_missing_prior(config, database, scan_id)
    with database.read() as session:
        scan = session.get_one(ScanRow, scan_id)
        check_version(session, scan, snapshot.version)
        if scan.state is not ScanState.ANALYSED:
            raise ReviewError(f"This scan is {scan.state}, so it has no analysis.")
        if is_signed_as_shown(session, scan, snapshot):
            return Analysis.from_dict(scan.results[-1].analysis)
        plan = plan_reviewed_result(session, config, scan, Review(boxes=snapshot.labels, superscan=snapshot.superscan))
    return _run_plan(database, scan_id, replace(plan, job=replace(plan.job, with_objects=False)), run).analysis


def sign_review(
    config: Config, database: Database, scan_id: int, update: ReviewUpdate, reader: Actor, *, run: TaskRunner
) -> bool:
    """Save `update`, confirm the marks that have no verdict, and queue the verified result, all or nothing.

    Return whether a result was made. None is made for a scan without an analysis, which is only marked as seen, or
    for a review that is signed already and unchanged.
    """
    restore_missing_prior(config, database, scan_id)
    organization = config.web.organization or config.node.ae_title
    signature = Signature(reader=reader.full_name or reader.name, organization=organization, time=utc_now())
    with database.write() as session:
        scan = session.get_one(ScanRow, scan_id)
        snapshot = apply_update(session, scan, update, reader)
        update = replace(update, boxes=snapshot.confirmed_labels)
        if scan.state is not ScanState.ANALYSED:
            _set_signed(scan, save_update(session, scan, update, reader), reader, signature)
            reader.log(session, "acknowledged", scan.state, scan=scan)
            return False
        if is_signed_as_shown(session, scan, snapshot):
            save_update(session, scan, update, reader)
            return False
        review = Review(boxes=snapshot.labels, superscan=snapshot.superscan, signature=signature)
        plan = plan_reviewed_result(session, config, scan, review)

    stored = _run_plan(database, scan_id, plan, run)
    with database.write_with_files(stored.files) as session:
        scan = session.get_one(ScanRow, scan_id)
        # This checks the version again, because the scan may have changed while the job ran.
        row = save_update(session, scan, update, reader)
        result = record_result(session, config, scan, plan, stored)
        _set_signed(scan, row, reader, signature)
        row.result_number, row.signed_marks, row.signed_superscan = result.number, row.marks, row.superscan
        row.signed_suspicious = stored.analysis.suspicious
        row.rejected, row.added = _count_disagreements(deserialize_marks(row.marks), stored.analysis)
        reader.log(session, "signed", f"result {result.number}", scan=scan)
    database.directory.wake_service()
    return True


def _run_plan(database: Database, scan_id: int, plan: ResultPlan, run: TaskRunner) -> StoredResult:
    """Run the job of `plan`, and raise unless it gives an analysis."""
    stored = run(process_and_store_job, database.directory, plan.job)
    if stored.analysis.status is Status.ANALYSED:
        return stored
    database.directory.remove_files(stored.files)
    if is_intact(plan.job.model.directory):
        raise ReviewError(f"The report could not be made: {stored.analysis.reason}")
    with database.write() as session:
        scan = session.get_one(ScanRow, scan_id)
        if scan.state is ScanState.ANALYSED:
            scan.enqueue()
    database.directory.wake_service()
    raise ConflictError(f"Model {plan.job.model_id} is missing or damaged, so this scan is being analysed again.")


def _set_signed(scan: ScanRow, row: ReviewRow, reader: Actor, signature: Signature) -> None:
    scan.review, scan.reopened_reason = ReviewState.SIGNED, None
    row.signed_by, row.signed_at, row.amended = reader.name, signature.time, False


def _count_disagreements(marks: Sequence[Mark], signed: Analysis) -> tuple[int, int]:
    """Count the lesions that the reader rejected, and those that the reader added. Two views of one count once."""
    proposed = {mark.lesion for mark in marks if mark.proposed is LesionClass.METASTASIS}
    upheld = {mark.lesion for mark in marks if mark.kind is not LesionClass.BENIGN}
    numbers = find_lesion_numbers(marks, signed)
    from_model = {number for mark, number in zip(marks, numbers, strict=True) if mark.lesion in proposed}
    suspicious = {lesion.number for lesion in signed.lesions if lesion.kind is LesionClass.METASTASIS}
    return len(proposed - upheld), len(suspicious - from_model)
