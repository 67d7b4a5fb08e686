"""The tables of console users and of the audit log."""

from datetime import datetime
from enum import StrEnum

from sqlalchemy.orm import Mapped, mapped_column

from node.storage.database.base import Base, utc_now


class Role(StrEnum):
    READER = "reader"
    ADMINISTRATOR = "administrator"


class UserRow(Base):
    __tablename__ = "users"

    name: Mapped[str] = mapped_column(primary_key=True)
    full_name: Mapped[str]
    """The name in signed reports."""
    role: Mapped[Role]
    password_hash: Mapped[str]
    session_stamp: Mapped[str]
    """Each session holds a copy, so replacing it ends all sessions of the user."""
    first_look: Mapped[bool] = mapped_column(default=False)
    """Whether unsigned scans open without their marks."""


class AuditRow(Base):
    """An append-only entry. It has no foreign key, so that it outlives users and scans."""

    __tablename__ = "audit"

    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime] = mapped_column(default=utc_now, index=True)
    user: Mapped[str] = mapped_column(index=True)
    address: Mapped[str]
    action: Mapped[str] = mapped_column(index=True)
    scan_id: Mapped[int | None] = mapped_column(index=True)
    patient_id: Mapped[str] = mapped_column(index=True)
    detail: Mapped[str]
