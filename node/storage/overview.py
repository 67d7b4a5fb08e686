"""Counts of the queue and of the outbox, for `node status` and the console."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from node.config import Config
from node.storage.database.scans import (
    UNSENT_STATES,
    DeliveryRow,
    DeliveryState,
    InstanceRow,
    ResultObjectRow,
    ScanRow,
    ScanState,
    Withdrawal,
)
from sr_templates.result import ObjectType


@dataclass(frozen=True)
class DeliveryProblem:
    """The pending objects of one type that failed with the same error."""

    type: ObjectType
    error: str
    count: int


@dataclass(frozen=True, kw_only=True)
class DestinationState:
    name: str
    configured: bool
    """False for a destination that was removed or renamed while it had unsent objects."""
    sent: int
    pending: int
    held: int
    oldest_pending_at: datetime | None
    problems: tuple[DeliveryProblem, ...]


def count_scans_by_state(session: Session) -> dict[ScanState, int]:
    """Return a count for every state, including the empty ones."""
    counts = session.execute(select(ScanRow.state, func.count()).group_by(ScanRow.state))
    return dict.fromkeys(ScanState, 0) | dict(counts.all())


def count_unassigned_instances(session: Session) -> int:
    """Count the instances that are acknowledged and not yet read."""
    return session.scalar(select(func.count()).select_from(InstanceRow).filter_by(assigned=False)) or 0


def list_destination_names(config: Config, object_type: ObjectType, *, signed: bool = True) -> list[str]:
    """Return the names of the destinations that get `object_type` of a signed or an unsigned result."""
    return [
        destination.name
        for destination in config.destinations
        if object_type in destination.objects and (signed or not destination.signed_only)
    ]


def build_manual_removal_filter(config: Config) -> ColumnElement[bool]:
    """Match the retracted objects that a destination may hold and that no rejection note will name."""
    gets_no_notes = DeliveryRow.destination.not_in(list_destination_names(config, ObjectType.REJECTION))
    is_confirmed = DeliveryRow.sent_at.is_not(None)
    cannot_be_noted = (is_confirmed & gets_no_notes) | (~is_confirmed & DeliveryRow.unconfirmed)
    is_retracted = DeliveryRow.withdrawal == Withdrawal.REJECTION
    return (DeliveryRow.withdrawal == Withdrawal.MANUAL) | (is_retracted & cannot_be_noted)


def get_destination_states(session: Session, config: Config) -> list[DestinationState]:
    """Summarise the deliveries of each configured destination, and of any other that has unsent objects."""
    configured = [destination.name for destination in config.destinations]
    with_unsent = session.scalars(
        select(DeliveryRow.destination).where(DeliveryRow.state.in_(UNSENT_STATES)).distinct()
    )
    names = dict.fromkeys([*configured, *with_unsent])
    return [_get_destination_state(session, name, configured=name in configured) for name in names]


def _get_destination_state(session: Session, name: str, *, configured: bool) -> DestinationState:
    deliveries = select(func.count()).select_from(DeliveryRow).filter_by(destination=name)
    groups = session.execute(
        select(ResultObjectRow.type, DeliveryRow.last_error, func.count(), func.min(DeliveryRow.created_at))
        .join_from(DeliveryRow, ResultObjectRow)
        .where(DeliveryRow.state == DeliveryState.PENDING, DeliveryRow.destination == name)
        .group_by(ResultObjectRow.type, DeliveryRow.last_error)
    ).all()
    return DestinationState(
        name=name,
        configured=configured,
        sent=session.scalar(deliveries.filter_by(state=DeliveryState.SENT)) or 0,
        pending=sum(count for _, _, count, _ in groups),
        held=session.scalar(deliveries.filter_by(state=DeliveryState.HELD)) or 0,
        oldest_pending_at=min((oldest for *_, oldest in groups), default=None),
        problems=tuple(DeliveryProblem(type, error, count) for type, error, count, _ in groups if error),
    )
