"""Resolves the scan arguments of commands."""

import re
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from node.errors import NodeError
from node.storage.database.scans import ScanRow, ScanState


def find_scans(session: Session, name: str) -> Sequence[ScanRow]:
    """Find scans by scan number or study UID. An accession number could be mistaken for another scan's number."""
    condition = ScanRow.id == int(name) if re.fullmatch("[0-9]{1,9}", name) else ScanRow.study_uid == name
    scans = session.scalars(select(ScanRow).where(condition).order_by(ScanRow.id)).all() if name else []
    if not scans:
        raise NodeError(f"there is no scan or study {name!r}; `node status --find ID` gives a scan's number")
    if len({scan.patient_id for scan in scans}) > 1:
        numbers = ", ".join(str(scan.id) for scan in scans)
        raise NodeError(f"that study has scans of several patients ({numbers}); give one scan's number")
    return scans


def find_scans_to_retry(session: Session, name: str | None) -> Sequence[ScanRow]:
    """Return all failed scans, or of those that `name` finds the failed ones, or else the skipped ones."""
    if name is None:
        return session.scalars(select(ScanRow).filter_by(state=ScanState.FAILED)).all()
    scans = find_scans(session, name)
    failed = [scan for scan in scans if scan.state is ScanState.FAILED]
    return failed or [scan for scan in scans if scan.state is ScanState.SKIPPED and scan.instances] or scans
