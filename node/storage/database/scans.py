"""The tables of scans: received instances, numbered results, and a delivery for each result object and destination."""

from collections.abc import Collection
from datetime import date, datetime, timedelta
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from node.storage.database.base import Base, utc_now
from sr_templates.result import ObjectType


class ScanState(StrEnum):
    WAITING = "waiting"
    """For another view until `wait_until`, or for its instances to be read again after a retry."""
    QUEUED = "queued"
    """Until its result is committed, so a crash leaves nothing to undo."""
    ANALYSED = "analysed"
    SKIPPED = "skipped"
    NOT_ASSESSABLE = "not_assessable"
    FAILED = "failed"
    RETRACTED = "retracted"
    """Filed under the wrong patient. It is never sent, and is neither a prior nor a training label."""


class ReviewState(StrEnum):
    NONE = "none"
    BEGUN = "begun"
    SIGNED = "signed"
    AMENDED = "amended"
    """The verdicts or the prior have changed since the signature."""


class ArchiveState(StrEnum):
    """The progress of the archive query for a queued scan's prior."""

    NOT_REQUESTED = "not_requested"
    REQUESTED = "requested"
    ANSWERED = "answered"
    FAILED = "failed"


class ResultState(StrEnum):
    CURRENT = "current"
    """The only result of its scan that may be sent."""
    DRAFT = "draft"
    """Made while a signed result is current. The reader sees it, and it is never sent."""
    SUPERSEDED = "superseded"
    RETRACTED = "retracted"
    """Its scan or its prior was retracted."""


class DeliveryState(StrEnum):
    PENDING = "pending"
    HELD = "held"
    """Restored from a backup, and not sent until an administrator releases it."""
    SENT = "sent"
    CANCELLED = "cancelled"


class Withdrawal(StrEnum):
    """What remains to be done if the destination holds an obsolete object."""

    SUPERSESSION = "supersession"
    """Send a rejection note for quality reasons."""
    REJECTION = "rejection"
    """Send a rejection note for patient safety reasons if possible; otherwise it is removed by hand."""
    MANUAL = "manual"
    """It is removed by hand, because its rejection note could not be built or was cancelled."""


UNFINISHED_STATES = (ScanState.WAITING, ScanState.QUEUED)
UNSENT_STATES = (DeliveryState.PENDING, DeliveryState.HELD)
NOTE_TYPES = (ObjectType.REJECTION, ObjectType.SUPERSESSION)


class ScanRow(Base):
    """One acquisition, or one series of skipped instances."""

    __tablename__ = "scans"
    __table_args__ = (
        Index(None, "state", "received_at"),
        Index(None, "review", "state", "suspicious"),
        Index(None, "caller", "received_at"),
        Index(None, "patient_id", "acquired_on"),
        # Scan numbers appear in commands and in the audit log, so they are never reused.
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[ScanState]
    reason: Mapped[str | None]
    received_at: Mapped[datetime] = mapped_column(default=utc_now, index=True)
    changed_at: Mapped[datetime] = mapped_column(default=utc_now)
    """Retention counts the scan's age from this time."""
    wait_until: Mapped[datetime | None]
    queued_at: Mapped[datetime | None]
    input_version: Mapped[int] = mapped_column(server_default="0")
    """Incremented each time the scan is queued. A result computed from an earlier version is discarded."""
    view_version: Mapped[int] = mapped_column(server_default="0")
    """Incremented each time its input instances change."""
    archive_state: Mapped[ArchiveState] = mapped_column(server_default=ArchiveState.NOT_REQUESTED)
    caller: Mapped[str] = mapped_column(default="")
    study_uid: Mapped[str] = mapped_column(index=True)
    accession_number: Mapped[str] = mapped_column(default="", index=True)
    patient_id: Mapped[str] = mapped_column(default="")
    issuer: Mapped[str] = mapped_column(default="")
    patient_name: Mapped[str] = mapped_column(default="")
    acquired_on: Mapped[date | None]
    description: Mapped[str] = mapped_column(default="")
    camera: Mapped[str] = mapped_column(default="")
    score: Mapped[float | None]
    suspicious: Mapped[bool | None]
    """`score` and `suspicious` are copied from the model's latest result, for the worklist."""
    review: Mapped[ReviewState] = mapped_column(default=ReviewState.NONE)
    reopened_reason: Mapped[str | None]
    """Why a signed scan has returned to its reader."""
    flag: Mapped[str | None]
    """A warning for the reader: a sender rejected one of its images for quality reasons, or may have corrected it."""
    replaces_id: Mapped[int | None] = mapped_column(ForeignKey("scans.id", ondelete="SET NULL"), index=True)
    """The scan that this one corrects, whose last SR is the predecessor of this one's first."""

    instances: Mapped[list["InstanceRow"]] = relationship(
        back_populates="scan", order_by="InstanceRow.id", cascade="all, delete", passive_deletes=True
    )
    archive_priors: Mapped[list["ArchivePriorRow"]] = relationship(
        order_by="ArchivePriorRow.id", cascade="all, delete", passive_deletes=True
    )
    results: Mapped[list["ResultRow"]] = relationship(
        back_populates="scan",
        foreign_keys="ResultRow.scan_id",
        order_by="ResultRow.number",
        cascade="all, delete",
        passive_deletes=True,
    )

    def enqueue(self, *, wait_seconds: float = 0) -> None:
        """Queue the scan for its next result, after waiting `wait_seconds` for another view."""
        if wait_seconds:
            self.set_state(ScanState.WAITING, "the other view, or the original, may still come")
            self.wait_until = self.changed_at + timedelta(seconds=wait_seconds)
        else:
            self.set_state(ScanState.QUEUED, None)
            self.queued_at = self.changed_at
        self.input_version += 1
        self.archive_state = ArchiveState.NOT_REQUESTED

    def set_state(self, state: ScanState, reason: str | None) -> None:
        self.state, self.reason, self.changed_at = state, reason, utc_now()
        self.wait_until = self.queued_at = None
        if state is not ScanState.ANALYSED and state not in UNFINISHED_STATES:
            self.score = self.suspicious = None
        if state in (ScanState.SKIPPED, ScanState.RETRACTED):
            self.review, self.reopened_reason = ReviewState.NONE, None

    @property
    def inputs(self) -> list["InstanceRow"]:
        """The instances to analyse."""
        return [instance for instance in self.instances if not instance.superseded]

    @property
    def input_ids(self) -> list[int]:
        return sorted(instance.id for instance in self.inputs)

    @property
    def current_result(self) -> "ResultRow | None":
        return next((result for result in self.results if result.state is ResultState.CURRENT), None)

    @property
    def has_current_signature(self) -> bool:
        return bool(self.current_result and self.current_result.signed)

    @property
    def deliveries(self) -> list["DeliveryRow"]:
        """The deliveries of all its results, without those of rejection notes."""
        return [delivery for result in self.results for delivery in result.deliveries]


class InstanceRow(Base):
    """A DICOM instance as it was received."""

    __tablename__ = "objects"
    __table_args__ = (Index(None, "assigned", "id"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    scan_id: Mapped[int | None] = mapped_column(ForeignKey("scans.id", ondelete="CASCADE"), index=True)
    assigned: Mapped[bool] = mapped_column(default=False)
    """False until ingest has read it, and again after a retry."""
    file: Mapped[str]
    caller: Mapped[str]
    received_at: Mapped[datetime] = mapped_column(default=utc_now)
    sop_instance_uid: Mapped[str] = mapped_column(default="", index=True)
    """That of the C-STORE request, until the instance has been read."""
    header: Mapped[dict[str, Any] | None]
    """`Header.to_dict()`; None if it could not be read or assigned."""
    damaged: Mapped[bool] = mapped_column(default=False)
    """It does not parse or decode completely, so it is never paired."""
    superseded: Mapped[bool] = mapped_column(default=False)
    """Another instance with its UID is used instead."""
    held: Mapped[bool] = mapped_column(default=False)
    """Restored from a backup before its scan's result was delivered. The deliveries of later results are held too."""
    pixel_source_id: Mapped[int | None]
    """The first instance that had the same UID and pixels, if it is not this one."""
    rejection_note: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    """The fields of `RejectionNote`, if the instance is one."""

    scan: Mapped[ScanRow | None] = relationship(back_populates="instances")


class ArchivePriorRow(Base):
    """An instance of a prior that was fetched from the archive. It is kept so that signing compares with the same."""

    __tablename__ = "archive_priors"

    id: Mapped[int] = mapped_column(primary_key=True)
    scan_id: Mapped[int] = mapped_column(ForeignKey("scans.id", ondelete="CASCADE"), index=True)
    file: Mapped[str]
    header: Mapped[dict[str, Any]]


class ResultRow(Base):
    """An analysis and the inputs that it was computed from. Its content never changes."""

    __tablename__ = "results"
    __table_args__ = (UniqueConstraint("scan_id", "number"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    scan_id: Mapped[int] = mapped_column(ForeignKey("scans.id", ondelete="CASCADE"))
    number: Mapped[int]
    state: Mapped[ResultState] = mapped_column(server_default=ResultState.CURRENT)
    created_at: Mapped[datetime] = mapped_column(default=utc_now)
    analysis: Mapped[dict[str, Any]]
    """`Analysis.to_dict()`."""
    signed: Mapped[bool] = mapped_column(default=False)
    model_id: Mapped[str]
    instance_ids: Mapped[list[int]] = mapped_column(JSON, server_default="[]")
    review: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    """`Review.to_dict()`; None if the marks are the model's."""
    prior_study_uid: Mapped[str | None] = mapped_column(index=True)
    prior_result_id: Mapped[int | None] = mapped_column(ForeignKey("results.id", ondelete="SET NULL"), index=True)
    """The prior's result at the time; None for a prior from the archive."""
    prior_scan_id: Mapped[int | None] = mapped_column(ForeignKey("scans.id", ondelete="SET NULL"), index=True)
    """None also if the prior was refused for comparison."""
    prior_warnings: Mapped[list[str]] = mapped_column(JSON, server_default="[]")
    """The warnings from the search for a prior."""

    scan: Mapped[ScanRow] = relationship(back_populates="results", foreign_keys=scan_id)
    objects: Mapped[list["ResultObjectRow"]] = relationship(
        back_populates="result", order_by="ResultObjectRow.id", cascade="all, delete", passive_deletes=True
    )

    @property
    def deliveries(self) -> list["DeliveryRow"]:
        """The deliveries of its objects, without those of rejection notes."""
        return [delivery for row in self.objects if not row.is_note for delivery in row.deliveries]

    def supersede(self, note_destinations: Collection[str] = ()) -> None:
        """Cancel its unsent deliveries, and request a supersession note for each of `note_destinations`."""
        self.state = ResultState.SUPERSEDED
        for delivery in self.deliveries:
            delivery.cancel()
            if delivery.destination in note_destinations:
                delivery.withdrawal = Withdrawal.SUPERSESSION

    def retract(self) -> None:
        """Cancel its unsent deliveries, and request the withdrawal of whatever destinations hold. Idempotent."""
        if self.state is not ResultState.RETRACTED:
            self.state = ResultState.RETRACTED
            for delivery in self.deliveries:
                delivery.cancel()
                delivery.withdrawal = Withdrawal.REJECTION


class ResultObjectRow(Base):
    """A DICOM file that the node made."""

    __tablename__ = "result_objects"

    id: Mapped[int] = mapped_column(primary_key=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id", ondelete="CASCADE"), index=True)
    type: Mapped[ObjectType]
    sop_class_uid: Mapped[str]
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    file: Mapped[str]

    result: Mapped[ResultRow] = relationship(back_populates="objects")
    deliveries: Mapped[list["DeliveryRow"]] = relationship(
        back_populates="object", order_by="DeliveryRow.id", cascade="all, delete", passive_deletes=True
    )

    @property
    def is_note(self) -> bool:
        """Whether it is a rejection note that withdraws its result, and not a part of it."""
        return self.type in NOTE_TYPES


class DeliveryRow(Base):
    """The transfer of one result object to one destination."""

    __tablename__ = "deliveries"
    __table_args__ = (UniqueConstraint("object_id", "destination"), Index(None, "state", "destination"))

    id: Mapped[int] = mapped_column(primary_key=True)
    object_id: Mapped[int] = mapped_column(ForeignKey("result_objects.id", ondelete="CASCADE"))
    destination: Mapped[str]
    """Its name in the configuration."""
    state: Mapped[DeliveryState] = mapped_column(default=DeliveryState.PENDING)
    created_at: Mapped[datetime] = mapped_column(default=utc_now)
    next_attempt_at: Mapped[datetime | None]
    """The end of its back-off; None if it is due."""
    attempts: Mapped[int] = mapped_column(default=0)
    last_error: Mapped[str | None]
    sent_at: Mapped[datetime | None]
    """When the destination last confirmed it."""
    unconfirmed: Mapped[bool] = mapped_column(default=False)
    """A C-STORE may have begun and has no recorded response, so the destination may hold the object."""
    withdrawal: Mapped[Withdrawal | None] = mapped_column(index=True)

    object: Mapped[ResultObjectRow] = relationship(back_populates="deliveries")

    def cancel(self) -> None:
        """Take it out of the outbox. An object that was delivered before a resend stays sent."""
        if self.state in UNSENT_STATES:
            self.state = DeliveryState.SENT if self.sent_at else DeliveryState.CANCELLED
