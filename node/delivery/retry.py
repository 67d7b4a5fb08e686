"""Retries and resends that a user requests. Call `DataDirectory.wake_service` after the commit."""

from sqlalchemy import update
from sqlalchemy.orm import Session

from node.config import Config
from node.errors import NodeError
from node.storage.database.base import utc_now
from node.storage.database.scans import DeliveryRow, DeliveryState, ScanRow, ScanState
from node.storage.overview import list_destination_names


def retry_scan(session: Session, scan: ScanRow) -> None:
    """Analyse a failed scan again, or read the instances of a skipped or unassigned one again. It keeps its number."""
    if scan.state is ScanState.FAILED and scan.results:
        scan.enqueue()
    elif scan.state in (ScanState.FAILED, ScanState.SKIPPED) and not scan.results and scan.instances:
        # Without inputs, its instance is a copy that was set aside as damaged.
        for instance in scan.inputs or scan.instances[-1:]:
            instance.assigned = instance.superseded = False
        scan.set_state(ScanState.WAITING, "its objects are being read again")
    elif scan.state is ScanState.SKIPPED:
        raise NodeError(f"scan {scan.id} cannot be tried again: {scan.reason}")
    else:
        state = scan.state.replace("_", " ")
        raise NodeError(f"scan {scan.id} is {state}; only a failed or a skipped scan can be tried again")


def retry_deliveries(session: Session, destination: str | None = None) -> int:
    """End the back-off of the pending deliveries to `destination`, or to all, and return their number."""
    pending = update(DeliveryRow).filter_by(state=DeliveryState.PENDING).values(next_attempt_at=None)
    if destination is not None:
        pending = pending.filter_by(destination=destination)
    return session.connection().execute(pending).rowcount


def resend_result(session: Session, config: Config, scan: ScanRow) -> int:
    """Queue the stored objects of the scan's current result for each destination, and return the number queued."""
    result = scan.current_result
    if not result:
        raise NodeError(f"scan {scan.id} has no result that may be sent")
    queued_count = 0
    for row in (row for row in result.objects if not row.is_note):
        existing = {delivery.destination: delivery for delivery in row.deliveries}
        for name in list_destination_names(config, row.type, signed=result.signed):
            delivery = existing.get(name) or DeliveryRow(object_id=row.id, destination=name)
            delivery.state, delivery.created_at = DeliveryState.PENDING, utc_now()
            delivery.last_error = delivery.next_attempt_at = None
            session.add(delivery)
            queued_count += 1
    if not queued_count:
        raise NodeError(f"nothing of scan {scan.id} was queued: {_explain_no_recipient(config, signed=result.signed)}")
    return queued_count


def _explain_no_recipient(config: Config, *, signed: bool) -> str:
    if not config.destinations:
        return "no destination is configured"
    if not signed and all(destination.signed_only for destination in config.destinations):
        return "it is not signed, and every destination takes signed results only"
    return "no destination takes the objects of its result"
