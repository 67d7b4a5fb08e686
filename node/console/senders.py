"""Finds when each sender last sent a scan, which reveals a camera that has stopped sending."""

from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from node.config import Config
from node.storage.database.scans import ScanRow


def get_last_scan_times(session: Session, config: Config) -> dict[str, datetime | None]:
    """Return the times by AE title, with None for an allowed caller from which the node holds no scan."""
    latest = session.execute(select(ScanRow.caller, func.max(ScanRow.received_at)).group_by(ScanRow.caller))
    allowed = dict.fromkeys(caller.ae_title for caller in config.node.allowed_callers)
    return allowed | dict(latest.all())
