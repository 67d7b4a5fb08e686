"""Queues the rejection notes that withdraw retracted and superseded results from the destinations that take them."""

import logging

from sqlalchemy import select

from node.config import Config
from node.errors import NodeError
from node.logs import describe_error
from node.processing.pool import TaskRunner, WorkerError
from node.processing.results import make_object_row
from node.processing.tasks import store_rejection_note
from node.storage.database import Database
from node.storage.database.scans import (
    NOTE_TYPES,
    UNSENT_STATES,
    DeliveryRow,
    ResultObjectRow,
    ResultRow,
    ScanRow,
    Withdrawal,
)
from node.storage.overview import list_destination_names
from sr_templates.result import ObjectType

log = logging.getLogger(__name__)


def queue_rejection_notes(config: Config, database: Database, run: TaskRunner) -> None:
    """Queue each note that is due: one for each scan, destination and reason, naming what was delivered there."""
    for note_type in NOTE_TYPES:
        if not (destinations := list_destination_names(config, note_type)):
            continue
        groups = (
            select(ResultRow.scan_id, DeliveryRow.destination)
            .join_from(DeliveryRow, ResultObjectRow)
            .join(ResultObjectRow.result)
            .where(DeliveryRow.withdrawal == Withdrawal(note_type), DeliveryRow.sent_at.is_not(None))
            .where(DeliveryRow.destination.in_(destinations))
        )
        with database.read() as session:
            due = session.execute(groups.distinct().order_by(ResultRow.scan_id)).all()
        for scan_id, destination in due:
            _queue_note(database, run, scan_id, destination, note_type)


def _queue_note(database: Database, run: TaskRunner, scan_id: int, destination: str, note_type: ObjectType) -> None:
    with database.read() as session:
        scan = session.get_one(ScanRow, scan_id)
        if note_type is ObjectType.SUPERSESSION and not _holds_current_result(scan, destination):
            return
        files = [delivery.object.file for delivery in _list_obsolete_deliveries(scan, destination, note_type)]
    try:
        note, omitted_files = run(store_rejection_note, database.directory, files, note_type)
    except Exception as error:
        # A full disk or a stopping pool is temporary. Any other fault must not block the notes of other scans.
        if isinstance(error, OSError | NodeError) and not isinstance(error, WorkerError):
            raise
        log.error("scan %d: a %s note could not be built: %s", scan_id, note_type, describe_error(error))
        note, omitted_files = None, files
    fallback = Withdrawal.MANUAL if note_type is ObjectType.REJECTION else None
    with database.write_with_files([note.file] if note else []) as session:
        scan = session.get_one(ScanRow, scan_id)
        for delivery in _list_obsolete_deliveries(scan, destination, note_type):
            if delivery.object.file in files:
                delivery.withdrawal = fallback if delivery.object.file in omitted_files else None
        if note:
            last_rejected = next(row for result in scan.results for row in result.objects if row.file == files[-1])
            last_rejected.result.objects.append(make_object_row(note, [destination]))
    if omitted_files:
        log.warning("scan %d: no %s note to %s names %d objects", scan_id, note_type, destination, len(omitted_files))
    if note:
        log.info("scan %d: queued a %s note to %s", scan_id, note_type, destination)
        database.directory.wake_service()


def _list_obsolete_deliveries(scan: ScanRow, destination: str, note_type: ObjectType) -> list[DeliveryRow]:
    return [
        delivery
        for delivery in scan.deliveries
        if delivery.destination == destination and delivery.sent_at and delivery.withdrawal is Withdrawal(note_type)
    ]


def _holds_current_result(scan: ScanRow, destination: str) -> bool:
    """Return whether `destination` has confirmed every object that it gets of the scan's current result."""
    result = scan.current_result
    deliveries = [delivery for delivery in result.deliveries if delivery.destination == destination] if result else []
    outstanding = [delivery for delivery in deliveries if delivery.state in UNSENT_STATES and not delivery.sent_at]
    return any(delivery.sent_at for delivery in deliveries) and not outstanding
