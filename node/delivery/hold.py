"""Holds a restored database's deliveries, whose scans may have been retracted after the backup."""

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from node.storage.database.scans import (
    UNFINISHED_STATES,
    UNSENT_STATES,
    DeliveryRow,
    DeliveryState,
    InstanceRow,
    ResultObjectRow,
    ResultRow,
    ScanRow,
)


def hold_deliveries(session: Session) -> int:
    """Hold the pending deliveries, and the future ones of unfinished or undelivered scans. Return the number held."""
    unfinished_scans = select(ScanRow.id).where(ScanRow.state.in_(UNFINISHED_STATES))
    # A late or a retracted prior would otherwise replace a held result with one that is sent at once.
    undelivered_scans = select(ResultRow.scan_id).join(ResultRow.objects).join(ResultObjectRow.deliveries)
    held_scans = unfinished_scans.union(undelivered_scans.where(DeliveryRow.state.in_(UNSENT_STATES)))
    is_held = ~InstanceRow.assigned | InstanceRow.scan_id.in_(held_scans)
    session.execute(update(InstanceRow).where(is_held).values(held=True))
    unsent = update(DeliveryRow).where(DeliveryRow.state.in_(UNSENT_STATES))
    # Each may have been sent after the backup, which a retraction must report.
    return session.connection().execute(unsent.values(state=DeliveryState.HELD, unconfirmed=True)).rowcount


def release_deliveries(session: Session) -> int:
    """Make the held deliveries due now, and return their number."""
    session.execute(update(InstanceRow).filter_by(held=True).values(held=False))
    held = update(DeliveryRow).filter_by(state=DeliveryState.HELD)
    return session.connection().execute(held.values(state=DeliveryState.PENDING, next_attempt_at=None)).rowcount
