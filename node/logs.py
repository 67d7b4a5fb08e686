"""The service's log, on standard error. It names scans by their number, and never a patient."""

import logging
import sys
import threading
import traceback
from typing import Any

from node.errors import NodeError
from pipeline.inference.bundle import BundleError

_QUIET_LIBRARIES = ("pydicom", "pynetdicom", "highdicom", "py.warnings")
"""These quote the values of attributes, and the identifiers of queries."""


def describe_error(error: BaseException) -> str:
    """Return the message of `error` if that cannot quote patient data, or else the name of its type."""
    # SQLAlchemy wraps the driver's error. PostgreSQL quotes values from its second line on.
    if original := getattr(error, "orig", None):
        return f"database error: {str(original).partition(chr(10))[0]}"
    if isinstance(error, NodeError | BundleError | OSError):
        return str(error)
    return type(error).__name__


class _RedactingFormatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return "".join(traceback.format_tb(ei[2])) + describe_error(ei[1])


def configure_logging() -> None:
    """Log to standard error, and silence the libraries that would quote patient data."""
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("node").setLevel(logging.INFO)
    logging.captureWarnings(True)
    for library in _QUIET_LIBRARIES:
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
    sys.excepthook = _log_uncaught_exception
    threading.excepthook = _log_thread_error


def _log_thread_error(raised: threading.ExceptHookArgs) -> None:
    # pynetdicom's state machine raises on some malformed messages. The association's end is logged with its peer.
    if not type(raised.thread).__module__.startswith("pynetdicom"):
        _log_uncaught_exception(raised.exc_type, raised.exc_value, raised.exc_traceback)


def _log_uncaught_exception(*exc_info: Any) -> None:
    logging.getLogger(__name__).critical("unexpected error", exc_info=exc_info)
