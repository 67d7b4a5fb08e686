"""Retracts a scan that was filed under the wrong patient, and tracks what must be removed by hand."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from node.accounts.audit import Actor
from node.config import Config
from node.processing.priors import requeue_later_scans
from node.storage.database.scans import DeliveryRow, ResultRow, ResultState, ScanRow, ScanState, Withdrawal
from node.storage.identity import find_study_scans, is_replaced_under_same_identity, load_headers
from node.storage.overview import build_manual_removal_filter, list_destination_names
from sr_templates.result import ObjectType

_REQUEUED_STATES = (ScanState.QUEUED, ScanState.ANALYSED, ScanState.NOT_ASSESSABLE, ScanState.FAILED)


def retract_scan(session: Session, scan: ScanRow, reason: str, actor: Actor) -> list[ScanRow]:
    """Retract `scan`, the other bone scans of its study and identity, and the results that compare with any of them.

    Return the scans that were not retracted before.
    """
    retracted = [other for other in find_retraction_group(session, scan) if other.state is not ScanState.RETRACTED]
    for other in retracted:
        other.set_state(ScanState.RETRACTED, reason if other is scan else f"in the study of retracted scan {scan.id}")
        actor.log(session, "retracted", other.reason or "", scan=other)
        for result in other.results:
            result.retract()
    for other in retracted:
        for result in _find_dependent_results(session, other):
            was_in_use = result.state in (ResultState.CURRENT, ResultState.DRAFT)
            result.retract()
            actor.log(session, "withdrew", f"result {result.number}: its prior was retracted", scan=result.scan)
            if was_in_use and result.scan.state in _REQUEUED_STATES:
                result.scan.enqueue()
        requeue_later_scans(session, other)
    return retracted


def find_retraction_group(session: Session, scan: ScanRow) -> list[ScanRow]:
    """Return `scan` and the scans that could be reported in its place, under the same study and identity."""
    headers = load_headers(scan.instances[:1])
    if not headers or is_replaced_under_same_identity(session, scan):
        return [scan]
    others = find_study_scans(session, headers[0])
    bone_scans = [other for other in others if not all(header.skip_reason for header in load_headers(other.instances))]
    return list(dict.fromkeys([scan, *bone_scans]))


def format_retraction_report(session: Session, config: Config, scan: ScanRow) -> list[str]:
    """List what destinations hold of the retracted `scan`, and of the results that were compared with it."""
    lines = list(_format_deliveries(config, f"Scan {scan.id} is retracted.", scan.deliveries))
    dependents = defaultdict(list)
    for result in _find_dependent_results(session, scan):
        dependents[result.scan].append(result)
    for later, results in dependents.items():
        if later.state is not ScanState.RETRACTED:
            next_step = "returns to its reader" if any(result.signed for result in results) else "is analysed again"
            deliveries = [delivery for result in results for delivery in result.deliveries]
            lines += _format_deliveries(config, f"Scan {later.id} was compared with it, and {next_step}.", deliveries)
    return lines


def format_delivery(delivery: DeliveryRow) -> str:
    return f"{delivery.destination}: {delivery.object.type.upper()} {delivery.object.sop_instance_uid}"


def find_manual_removals(session: Session, config: Config) -> dict[ScanRow, list[DeliveryRow]]:
    """Return, by scan and oldest first, the objects that nobody has confirmed removing from their destinations."""
    removals = defaultdict(list)
    deliveries = session.scalars(select(DeliveryRow).where(build_manual_removal_filter(config)))
    for delivery in sorted(deliveries, key=lambda delivery: delivery.id):
        removals[delivery.object.result.scan].append(delivery)
    return dict(removals)


def confirm_manual_removal(session: Session, config: Config, scan: ScanRow, actor: Actor) -> int:
    """Record that `actor` has removed the objects of `scan` by hand, and return their number."""
    deliveries = find_manual_removals(session, config).get(scan, [])
    for delivery in deliveries:
        delivery.withdrawal = None
    if deliveries:
        actor.log(session, "confirmed removal", "; ".join(map(format_delivery, deliveries)), scan=scan)
    return len(deliveries)


def _find_dependent_results(session: Session, prior: ScanRow) -> list[ResultRow]:
    """Return the results that state a change since `prior`, or since the archive's copy of its study."""
    same_study = select(ResultRow).filter_by(prior_study_uid=prior.study_uid).order_by(ResultRow.id)
    results = session.scalars(same_study.join(ResultRow.scan).filter_by(patient_id=prior.patient_id))
    return [result for result in results if result.analysis["comparison"] and result.prior_scan_id in (prior.id, None)]


def _format_deliveries(config: Config, heading: str, deliveries: Sequence[DeliveryRow]) -> Iterator[str]:
    confirmed = [delivery for delivery in deliveries if delivery.sent_at]
    yield f"{heading} {'Delivered already:' if confirmed else 'No delivery of it was confirmed.'}"
    note_destinations = list_destination_names(config, ObjectType.REJECTION)
    for delivery in confirmed:
        gets_note = delivery.destination in note_destinations and delivery.withdrawal is not Withdrawal.MANUAL
        yield f"  {format_delivery(delivery)} ({'gets a rejection note' if gets_note else 'remove it there by hand'})"
    if unconfirmed := [delivery for delivery in deliveries if delivery.unconfirmed and not delivery.sent_at]:
        yield "These may have arrived without an answer. Look for them, and remove them by hand:"
        yield from (f"  {format_delivery(delivery)}" for delivery in unconfirmed)
