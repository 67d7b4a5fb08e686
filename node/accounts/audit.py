"""The audit log: who viewed or changed what."""

import getpass
import os
from dataclasses import dataclass
from typing import Self

from sqlalchemy.orm import Session

from node.storage.database.accounts import AuditRow
from node.storage.database.scans import ScanRow


@dataclass(frozen=True)
class Actor:
    """The user or process that performs an audited action."""

    name: str
    address: str = ""
    """The client's IP address."""
    full_name: str = ""

    @classmethod
    def from_command_line(cls) -> Self:
        """Return the operating system user who runs this process."""
        try:
            return cls(getpass.getuser(), "command line")
        except (KeyError, OSError):
            # A container may run under a UID that has no account.
            return cls(f"uid {os.getuid()}", "command line")

    def log(self, session: Session, action: str, detail: str = "", *, scan: ScanRow | None = None) -> None:
        """Add an audit entry. Pass the `session` that makes the change, so that both commit together."""
        session.add(
            AuditRow(
                user=self.name,
                address=self.address,
                action=action,
                scan_id=scan.id if scan else None,
                patient_id=scan.patient_id if scan else "",
                detail=detail,
            )
        )
