"""Removes scans by age and for disk space. It never removes a file that the database does not name."""

import logging
import shutil
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import ColumnElement, delete, select, true, union_all
from sqlalchemy.orm import Session

from node.config import MEGABYTE, Retention
from node.storage.database import Database
from node.storage.database.base import utc_now
from node.storage.database.reviews import ReviewRow
from node.storage.database.scans import (
    UNFINISHED_STATES,
    UNSENT_STATES,
    ArchivePriorRow,
    DeliveryRow,
    InstanceRow,
    ResultObjectRow,
    ResultRow,
    ScanRow,
    ScanState,
    Withdrawal,
)
from node.storage.directory import OBJECTS, RESULTS, RETRIEVED

log = logging.getLogger(__name__)

MIN_AGE = timedelta(days=1)
"""A newer scan is not removed for space: it may be unread, and a resend of it must be recognised as a duplicate."""
_BATCH_SIZE = 20

_NEEDS_WITHDRAWAL = DeliveryRow.withdrawal.in_((Withdrawal.REJECTION, Withdrawal.MANUAL)) & (
    DeliveryRow.sent_at.is_not(None) | DeliveryRow.unconfirmed
)
_SCANS_WITH_OPEN_DELIVERIES = (
    select(ResultRow.scan_id)
    .join(ResultRow.objects)
    .join(ResultObjectRow.deliveries)
    .where(DeliveryRow.state.in_(UNSENT_STATES) | _NEEDS_WITHDRAWAL)
)
_IS_REMOVABLE = (
    # A retracted scan's row is what blocks its study, from a sender or from the archive.
    ScanRow.state.not_in([*UNFINISHED_STATES, ScanState.RETRACTED])
    & ScanRow.id.not_in(_SCANS_WITH_OPEN_DELIVERIES)
    & ScanRow.id.not_in(select(ReviewRow.scan_id))
)


def apply_retention(policy: Retention, database: Database) -> None:
    """Remove what is older than `policy.days`, and then the oldest data until `policy.min_free_megabytes` is free."""
    if policy.days:
        expiry = utc_now() - timedelta(days=policy.days)
        for directory in _list_cached_studies(database, used_before=expiry):
            shutil.rmtree(directory, ignore_errors=True)
        while _remove_oldest_scans(database, ScanRow.changed_at < expiry, "they were older than retention.days"):
            pass

    def is_space_low() -> bool:
        return database.directory.get_free_bytes() < policy.min_free_megabytes * MEGABYTE

    if not is_space_low():
        return
    # First what the archive can send again, then what was never analysed.
    for directory in _list_cached_studies(database, used_before=utc_now() - MIN_AGE):
        if is_space_low():
            shutil.rmtree(directory, ignore_errors=True)
    is_old = ScanRow.changed_at < utc_now() - MIN_AGE
    for condition in (is_old & (ScanRow.state == ScanState.SKIPPED), is_old):
        while is_space_low() and _remove_oldest_scans(database, condition, "disk space was low"):
            pass
    if is_space_low():
        log.warning("less than retention.min_free_megabytes is free, and nothing more may be removed")


def list_referenced_files(session: Session, scan_ids: list[int] | None = None) -> list[str]:
    """Return the names of the files of the scans `scan_ids`, or of all files that the database names."""
    queries = [
        (select(InstanceRow.file), InstanceRow.scan_id),
        (select(ArchivePriorRow.file), ArchivePriorRow.scan_id),
        (select(ResultObjectRow.file).join(ResultObjectRow.result), ResultRow.scan_id),
    ]
    filtered = [query.where(true() if scan_ids is None else scan_id.in_(scan_ids)) for query, scan_id in queries]
    return list(session.scalars(union_all(*filtered)))


def log_orphaned_files(database: Database) -> None:
    """Warn of files that the database does not name. Call it before anything writes to the data directory."""
    present = {
        f"{subdirectory}/{path.name}"
        for subdirectory in (OBJECTS, RESULTS)
        for path in (database.directory / subdirectory).iterdir()
    }
    with database.read() as session:
        orphaned_files = present.difference(list_referenced_files(session))
    if orphaned_files:
        log.warning(
            "the database does not name %d of the %d files in %s, such as %s; they are kept. "
            "A crash can leave a few; many mean that this is the wrong database",
            len(orphaned_files),
            len(present),
            database.directory.path,
            min(orphaned_files),
        )


def _list_cached_studies(database: Database, *, used_before: datetime) -> list[Path]:
    """Return the directories of studies from the archive, least recently used first."""
    studies = sorted((directory.stat().st_mtime, directory) for directory in (database.directory / RETRIEVED).glob("*"))
    return [directory for used_at, directory in studies if used_at < used_before.timestamp()]


def _remove_oldest_scans(database: Database, condition: ColumnElement[bool], reason: str) -> int:
    """Remove one batch of removable scans that match `condition`, and return its size."""
    with database.write() as session:
        oldest_first = select(ScanRow.id).where(condition, _IS_REMOVABLE).order_by(ScanRow.received_at)
        scan_ids = list(session.scalars(oldest_first.limit(_BATCH_SIZE)))
        files = list_referenced_files(session, scan_ids)
        session.execute(delete(ScanRow).where(ScanRow.id.in_(scan_ids)))
    database.directory.remove_files(files)
    if scan_ids:
        log.info("removed scans %s: %s", ", ".join(map(str, scan_ids)), reason)
    return len(scan_ids)
