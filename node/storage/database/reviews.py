"""The table of readers' reviews."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from node.storage.database.base import Base
from node.storage.database.scans import ReviewState, ScanRow, ScanState

REVIEWABLE_STATES = (ScanState.ANALYSED, ScanState.NOT_ASSESSABLE, ScanState.FAILED)


class ReviewRow(Base):
    """The one review of a scan, which all readers share. The audit log has its history."""

    __tablename__ = "reviews"

    scan_id: Mapped[int] = mapped_column(ForeignKey("scans.id", ondelete="CASCADE"), primary_key=True)
    revision: Mapped[int]
    changed_by: Mapped[str]
    changed_at: Mapped[datetime]
    excluded: Mapped[bool]
    """Excluded from training."""
    superscan: Mapped[bool]
    amended: Mapped[bool]
    """It differs from what was signed or, before a signature, from the model's result."""
    marks: Mapped[list[dict[str, Any]]] = mapped_column(JSON)
    """The latest marks, signed or not."""
    result_number: Mapped[int | None]
    """The result whose views `marks` are on."""
    signed_by: Mapped[str | None]
    signed_at: Mapped[datetime | None]
    signed_marks: Mapped[list[dict[str, Any]] | None] = mapped_column(JSON(none_as_null=True))
    """None also if a reader only acknowledged that the scan has no analysis."""
    signed_suspicious: Mapped[bool | None]
    signed_superscan: Mapped[bool | None]
    rejected: Mapped[int | None]
    """The number of the model's suspicious lesions that were signed as benign."""
    added: Mapped[int | None]
    """The number of lesions signed as suspicious that the model had not classed so."""

    def clear_signature(self) -> None:
        """Make the review unsigned. What was signed remains in the result that it made."""
        self.signed_by = self.signed_at = self.signed_marks = self.signed_suspicious = self.signed_superscan = None
        self.rejected = self.added = None


CURRENT_REVIEW = (ReviewRow.scan_id == ScanRow.id) & (ScanRow.review != ReviewState.NONE)
"""Joins a scan to its review, unless no verdict of that applies to the scan as it is now."""
