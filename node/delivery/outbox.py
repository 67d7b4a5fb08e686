"""Sends each destination's pending deliveries on a thread of its own, and retries them indefinitely."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

from sqlalchemy import ColumnElement, bindparam, or_, select, update

from node.background import BackgroundTask, stop_tasks
from node.config import Config, Destination, NodeSection
from node.dicom.scu import services
from node.dicom.scu.association import AssociationError, PeerAssociation, RequestFailedError
from node.storage.database import Database
from node.storage.database.base import utc_now
from node.storage.database.scans import (
    NOTE_TYPES,
    UNSENT_STATES,
    DeliveryRow,
    DeliveryState,
    ResultObjectRow,
    ResultRow,
    ResultState,
    Withdrawal,
)
from sr_templates.result import ObjectType

log = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 15
"""A hung request and two back-offs stay under 90 s after a destination returns."""
_STOP_TIMEOUT_SECONDS = 5
_BATCH_SIZE = 100
_MAX_CONSECUTIVE_FAILURES = 5
"""After these, a SOP class is suspended for the rest of the round."""

# These run for every result, and building a statement costs more than executing it.
_IS_PENDING = DeliveryRow.state == DeliveryState.PENDING
_PENDING_DELIVERIES = (
    select(
        DeliveryRow.id,
        DeliveryRow.attempts,
        DeliveryRow.unconfirmed,
        ResultObjectRow.result_id,
        ResultObjectRow.sop_class_uid,
        ResultObjectRow.file,
    )
    .join(ResultObjectRow)
    .where(_IS_PENDING, DeliveryRow.destination == bindparam("name"))
    .where(ResultObjectRow.sop_class_uid.not_in(bindparam("suspended_classes", expanding=True)))
    .limit(_BATCH_SIZE)
)
_FIRST_ATTEMPTS = _PENDING_DELIVERIES.where(DeliveryRow.attempts == 0).order_by(DeliveryRow.id.desc())
_DUE_RETRIES = _PENDING_DELIVERIES.order_by(DeliveryRow.attempts).where(
    or_(
        DeliveryRow.next_attempt_at.is_(None),
        DeliveryRow.next_attempt_at <= bindparam("round_start"),
        # No back-off is this long, so the clock has been stepped back.
        DeliveryRow.next_attempt_at > bindparam("max_backoff_end"),
    )
)
_STILL_PENDING = select(DeliveryRow.id).where(DeliveryRow.id == bindparam("delivery_id"), _IS_PENDING)
_UPDATE_DELIVERY = update(DeliveryRow).where(DeliveryRow.id == bindparam("delivery_id"))
_MARK_UNCONFIRMED = _UPDATE_DELIVERY.where(_IS_PENDING).values(unconfirmed=True)


class Outbox:
    """The senders of all destinations. `on_sent` is called after each commit of a confirmed delivery."""

    def __init__(self, config: Config, database: Database, on_sent: Callable[[], None] = lambda: None) -> None:
        self.senders = [DestinationSender(config.node, item, database, on_sent) for item in config.destinations]

    def start(self) -> None:
        for sender in self.senders:
            sender.cancel_unwanted_deliveries()
            sender.task.start()

    def wake(self) -> None:
        """Make the senders look for newly committed deliveries."""
        for sender in self.senders:
            sender.wake()

    def stop(self) -> None:
        """Let objects in flight finish. Those of a hung destination stay pending and unconfirmed."""
        stop_tasks((sender.task for sender in self.senders), _STOP_TIMEOUT_SECONDS)
        for sender in self.senders:
            sender.close()


def compute_backoff(failure_count: int) -> float:
    """Return the seconds to wait: 1, 2, 4, 8, and then `MAX_BACKOFF_SECONDS`."""
    return float(min(2 ** min(failure_count - 1, 10), MAX_BACKOFF_SECONDS))


@dataclass(frozen=True)
class _Delivery:
    id: int
    attempts: int
    unconfirmed: bool
    result_id: int
    sop_class: str
    file: str


class DestinationSender:
    """Works in rounds. A round attempts each due delivery once, and a new result cuts the pause after it short."""

    def __init__(
        self, node: NodeSection, destination: Destination, database: Database, on_sent: Callable[[], None]
    ) -> None:
        self.task = BackgroundTask(f"outbox for {destination.name}", self.run_round)
        self._node = node
        self._destination = destination
        self._database = database
        self._on_sent = on_sent
        self._round_lock = threading.Lock()
        self._has_new_deliveries = threading.Event()
        self._idle_round_count = 0
        self._failure_counts: Counter[str] = Counter()
        self._association: PeerAssociation | None = None
        self._proposed_classes: set[str] = set()
        self._uncommitted_updates: dict[int, dict[str, Any]] = {}

    def wake(self) -> None:
        self._has_new_deliveries.set()
        self.task.wake()

    def close(self) -> None:
        """Release the association, unless a round is still using it."""
        if not self._round_lock.locked():
            self._close_association(PeerAssociation.release)

    def cancel_unwanted_deliveries(self) -> None:
        """Cancel what was queued before the configuration narrowed what this destination gets."""
        is_unwanted: ColumnElement[bool] = ResultObjectRow.type.not_in(self._destination.objects)
        if self._destination.signed_only:
            is_unwanted |= ~ResultRow.signed & ResultObjectRow.type.not_in(NOTE_TYPES)
        unsent = select(DeliveryRow).filter_by(destination=self._destination.name)
        unsent = unsent.where(DeliveryRow.state.in_(UNSENT_STATES)).join(DeliveryRow.object).join(ResultRow)
        with self._database.write() as session:
            for delivery in session.scalars(unsent.where(is_unwanted)).all():
                delivery.cancel()
                if delivery.object.type is ObjectType.REJECTION:
                    _require_manual_removal(delivery)

    def run_round(self) -> float:
        """Attempt the due deliveries, and return the seconds until the next round."""
        with self._round_lock:
            self._idle_round_count += 1
            self._failure_counts.clear()
            self._commit_updates()
            self._send_due_deliveries(utc_now())
            # The association outlasts only the first pause, because some archives serve one client at a time.
            if self._idle_round_count > 1:
                self._close_association(PeerAssociation.release)
        return compute_backoff(self._idle_round_count)

    def _send_due_deliveries(self, round_start: datetime) -> None:
        while not self.task.is_stopping and (batch := self._load_due_deliveries(round_start)):
            for _, group in groupby(batch, key=lambda delivery: delivery.result_id):
                if deliveries := [delivery for delivery in group if not self._is_suspended(delivery.sop_class)]:
                    if not self._ensure_association({delivery.sop_class for delivery in batch}):
                        return
                    self._send_result(deliveries)
                if self._has_new_deliveries.is_set() or self.task.is_stopping:
                    break

    def _load_due_deliveries(self, round_start: datetime) -> list[_Delivery]:
        """Return first attempts, newest first to pass a backlog, or else retries, least attempted first."""
        if self._has_new_deliveries.is_set():
            self._has_new_deliveries.clear()
            self._idle_round_count = 1
        parameters = {
            "name": self._destination.name,
            "suspended_classes": list(filter(self._is_suspended, self._failure_counts)),
            "round_start": round_start,
            "max_backoff_end": utc_now() + timedelta(seconds=MAX_BACKOFF_SECONDS),
        }
        with self._database.read() as session:
            rows = session.execute(_FIRST_ATTEMPTS, parameters).all() or session.execute(_DUE_RETRIES, parameters).all()
        return sorted((_Delivery(*row) for row in rows), key=lambda item: (item.attempts, -item.result_id, item.id))

    def _is_suspended(self, sop_class: str) -> bool:
        return self._failure_counts[sop_class] >= _MAX_CONSECUTIVE_FAILURES

    def _ensure_association(self, sop_classes: set[str]) -> bool:
        """Return whether an association for `sop_classes` is open. If not, note the error on all pending deliveries."""
        if self._association and not self._association.is_open():
            self._close_association(PeerAssociation.abort)
        if not sop_classes <= self._proposed_classes:
            self._proposed_classes |= sop_classes
            self._close_association(PeerAssociation.release)
        try:
            self._association = self._association or PeerAssociation(
                self._node, self._destination, services.make_storage_contexts(self._proposed_classes)
            )
        except AssociationError as error:
            pending = update(DeliveryRow).where(_IS_PENDING, DeliveryRow.destination == self._destination.name)
            outdated = pending.where(DeliveryRow.last_error.is_distinct_from(str(error)))
            with self._database.write() as session:
                if session.connection().execute(outdated.values(last_error=str(error))).rowcount:
                    log.warning("destination %s: %s", self._destination.name, error)
        return self._association is not None

    def _send_result(self, deliveries: list[_Delivery]) -> None:
        """Send the objects of one result, with one commit before the first and one for all the outcomes."""
        # A retraction, even after a crash, must know that these may have arrived.
        with self._database.write() as session:
            session.connection().execute(_MARK_UNCONFIRMED, [{"delivery_id": delivery.id} for delivery in deliveries])
        for delivery in deliveries:
            self._uncommitted_updates[delivery.id] = {"unconfirmed": delivery.unconfirmed}
        for delivery in deliveries:
            with self._database.read() as session:
                is_pending = session.scalar(_STILL_PENDING, {"delivery_id": delivery.id})
            is_blocked = self.task.is_stopping or self._is_suspended(delivery.sop_class)
            if is_pending and self._association and not is_blocked:
                self._uncommitted_updates[delivery.id] = {"unconfirmed": True}
                self._uncommitted_updates[delivery.id] = self._send_object(delivery, self._association)
        self._commit_updates()

    def _send_object(self, delivery: _Delivery, association: PeerAssociation) -> dict[str, Any]:
        """Send one object, and return the new values of its delivery's columns."""
        attempts = delivery.attempts + 1
        try:
            services.send_store(association, self._database.directory / delivery.file)
        except AssociationError as error:
            self._close_association(PeerAssociation.abort)
            # Each further attempt of this class could hang for as long again, while the other classes wait.
            self._failure_counts[delivery.sop_class] = _MAX_CONSECUTIVE_FAILURES
            failure, unconfirmed = str(error), True
        except RequestFailedError as error:
            self._failure_counts[delivery.sop_class] += 1
            failure, unconfirmed = str(error), delivery.unconfirmed
        else:
            self._failure_counts[delivery.sop_class], self._idle_round_count = 0, 1
            # Even if it was cancelled in flight: the destination holds it, and may need a rejection note.
            sent = {"state": DeliveryState.SENT, "sent_at": utc_now()}
            return sent | {"attempts": attempts, "last_error": None, "unconfirmed": False}
        # Logged at doubling intervals, or a refused class would flood the log.
        if attempts.bit_count() == 1:
            name = self._destination.name
            log.warning("destination %s: delivery %d, attempt %d: %s", name, delivery.id, attempts, failure)
        retry_at = utc_now() + timedelta(seconds=compute_backoff(attempts))
        return {"attempts": attempts, "last_error": failure, "unconfirmed": unconfirmed, "next_attempt_at": retry_at}

    def _commit_updates(self) -> None:
        """Commit the outcomes. They are kept if that fails, so that a full disk does not cause repeated sends."""
        if not self._uncommitted_updates:
            return
        with self._database.write() as session:
            for delivery_id, values in self._uncommitted_updates.items():
                session.connection().execute(_UPDATE_DELIVERY, {"delivery_id": delivery_id, **values})
        updates, self._uncommitted_updates = self._uncommitted_updates, {}
        if any("sent_at" in values for values in updates.values()):
            self._on_sent()

    def _close_association(self, close: Callable[[PeerAssociation], None]) -> None:
        if self._association:
            close(self._association)
        self._association = None


def _require_manual_removal(note: DeliveryRow) -> None:
    """Reopen the withdrawal of the objects that the cancelled rejection `note` would have named."""
    for result in note.object.result.scan.results:
        for delivery in result.deliveries if result.state is ResultState.RETRACTED else ():
            if delivery.destination == note.destination and delivery.sent_at:
                delivery.withdrawal = Withdrawal.MANUAL
