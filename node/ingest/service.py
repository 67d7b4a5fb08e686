"""Makes each received instance durable, and then reads the instances in order of arrival."""

import logging
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta

from sqlalchemy import func, insert, select, update
from sqlalchemy.exc import OperationalError

from node.background import BackgroundTask
from node.config import Config
from node.delivery.retraction import format_retraction_report
from node.dicom.scp.storage import StoreRequest
from node.errors import NodeError
from node.ingest.assignment import assign_to_failed_scan, assign_to_scan, skip_if_empty
from node.ingest.duplicates import DuplicateKind, classify_duplicate
from node.ingest.received import ReceivedInstance
from node.ingest.rejection_notes import apply_rejection_notes
from node.logs import describe_error
from node.processing.pool import TaskRunner, WorkerError
from node.storage.database import Database
from node.storage.database.base import utc_now
from node.storage.database.scans import InstanceRow, ScanRow, ScanState
from node.storage.directory import OBJECTS

log = logging.getLogger(__name__)

# These run for every instance, and building a statement costs more than executing it.
_INSERT_INSTANCE = insert(InstanceRow)
_NEXT_INSTANCE = select(InstanceRow).filter_by(assigned=False).order_by(InstanceRow.id).limit(1)
_IS_WAITING = ScanRow.state == ScanState.WAITING
_DEADLINE_RANGE = select(func.min(ScanRow.wait_until), func.max(ScanRow.wait_until)).where(_IS_WAITING)


class IngestService:
    """`on_queued` is called after each commit that may have queued a scan."""

    def __init__(self, config: Config, database: Database, run: TaskRunner, on_queued: Callable[[], None]) -> None:
        self._config = config
        self._database = database
        self._run = run
        self._on_queued = on_queued
        self.task = BackgroundTask("ingest", self.process_next)

    def store_instance(self, chunks: Iterable[bytes], request: StoreRequest) -> None:
        """Write the file and its row to disk, which is all that a sender waits for."""
        files = self._database.directory.write_files(OBJECTS, chunks)
        # PostgreSQL cannot store NUL.
        sop_instance_uid = request.sop_instance_uid.replace("\0", "")
        with self._database.write_with_files(files) as session:
            values = {"file": files[0], "caller": request.caller, "sop_instance_uid": sop_instance_uid}
            session.connection().execute(_INSERT_INSTANCE, values)
        self.task.wake()

    def process_next(self) -> float | None:
        """Assign the oldest unread instance or end expired waits, and return the seconds until there is more to do."""
        with self._database.read() as session:
            first_deadline, last_deadline = session.execute(_DEADLINE_RANGE).one()
            now = utc_now()
            row = session.scalar(_NEXT_INSTANCE)
        # A view that arrived in time is read before its partner's wait ends.
        cutoff = min(now, row.received_at) if row else now
        latest_valid_deadline = now + timedelta(seconds=self._config.node.pair_wait_seconds)
        if first_deadline and last_deadline and (first_deadline <= cutoff or last_deadline > latest_valid_deadline):
            self._update_waits(cutoff, latest_valid_deadline)
        elif row:
            self._process_instance(row)
        else:
            return (first_deadline - now).total_seconds() if first_deadline else None
        return 0

    def _update_waits(self, cutoff: datetime, latest_valid_deadline: datetime) -> None:
        """Queue the scans whose wait ended by `cutoff`, and shorten waits that a clock stepped back has prolonged."""
        with self._database.write() as session:
            prolonged = update(ScanRow).where(_IS_WAITING, ScanRow.wait_until > latest_valid_deadline)
            session.execute(prolonged.values(wait_until=latest_valid_deadline))
            for scan in session.scalars(select(ScanRow).where(_IS_WAITING, ScanRow.wait_until <= cutoff)).all():
                scan.enqueue()
        self._on_queued()

    def _process_instance(self, row: InstanceRow) -> None:
        """Assign the instance. A fault of the instance fails it; a fault of the disk or the database raises."""
        header = None
        try:
            received = ReceivedInstance.from_row(row, self._database.directory)
            header = received.header
            self._assign_instance(row, received)
            return
        except WorkerError as error:
            reason = f"it could not be compared with the stored object that has its UID: {error}"
        except (OperationalError, OSError, NodeError):
            raise
        except Exception as error:
            log.exception("object %d could not be assigned to a scan", row.id)
            reason = f"internal error: {describe_error(error)}"
        with self._database.write() as session:
            assign_to_failed_scan(session, row.id, header, reason)
        log.warning("an object from %r has failed: %s", row.caller, reason)
        self._on_queued()

    def _assign_instance(self, row: InstanceRow, received: ReceivedInstance) -> None:
        if received.header and received.header.own_result:
            self._discard_instance(row, "is one of the node's own results")
            return
        duplicate = classify_duplicate(received, self._database, self._run)
        if duplicate and duplicate.kind is DuplicateKind.IDENTICAL:
            self._discard_instance(row, f"is a duplicate of one of scan {duplicate.stored.scan_id}")
            return
        with self._database.write() as session:
            row = session.get_one(InstanceRow, row.id)
            retracted = assign_to_scan(session, self._config.node, received, duplicate)
            retracted += apply_rejection_notes(session, row)
            report = [line for scan in retracted for line in format_retraction_report(session, self._config, scan)]
            scan = row.scan
        assert scan
        self._on_queued()
        log.info("an object from %r is in scan %d: %s", row.caller, scan.id, scan.reason or scan.state)
        for line in report:
            log.warning("%s", line)
        if retracted:
            self._database.directory.wake_service()

    def _discard_instance(self, row: InstanceRow, reason: str) -> None:
        with self._database.write() as session:
            row = session.get_one(InstanceRow, row.id)
            if retried_scan := row.scan:
                row.scan = None
                skip_if_empty(session, retried_scan)
            session.delete(row)
        self._database.directory.remove_files([row.file])
        log.info("an object from %r %s, and changes nothing", row.caller, reason)
        if retried_scan:
            self._on_queued()
