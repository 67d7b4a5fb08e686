"""The senders that the node has refused since it started, for the log and the operations page."""

import logging
import threading
from dataclasses import dataclass
from datetime import UTC, datetime

log = logging.getLogger(__name__)

MAX_ENTRIES = 50


@dataclass(frozen=True, kw_only=True)
class RejectedSender:
    ae_title: str
    """Empty if the connection failed before an association request."""
    address: str
    reason: str
    count: int
    last_time: datetime


class RejectionLog:
    """Keeps the latest `MAX_ENTRIES` distinct rejections in memory, so that a port scan cannot fill the disk."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str, str], RejectedSender] = {}
        self._lock = threading.Lock()

    def record(self, ae_title: str, address: str, reason: str) -> None:
        log.warning("refused %s at %s: %s", repr(ae_title) if ae_title else "a connection", address, reason)
        key = (ae_title, address, reason)
        with self._lock:
            count = self._entries.pop(key).count + 1 if key in self._entries else 1
            self._entries[key] = RejectedSender(
                ae_title=ae_title, address=address, reason=reason, count=count, last_time=datetime.now(UTC)
            )
            if len(self._entries) > MAX_ENTRIES:
                del self._entries[next(iter(self._entries))]

    def list_recent(self) -> list[RejectedSender]:
        """Return the entries, newest first."""
        with self._lock:
            return list(reversed(self._entries.values()))
