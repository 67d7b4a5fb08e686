"""The application context, and the request parameter types that several pages share."""

from dataclasses import dataclass, field
from datetime import date
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Request
from pydantic import BeforeValidator, Field
from sqlalchemy.orm import Session

from node.config import Config
from node.console.rate_limit import RateLimiter
from node.dicom.rejections import RejectionLog
from node.models.registry import ModelRegistry
from node.processing.pool import WorkerPool
from node.storage.database import Database
from node.storage.database.scans import ScanRow

MAX_ROW_ID = 2**31 - 1
PAGE_SIZE = 50


@dataclass(frozen=True)
class AppContext:
    """The parts of the running node that the pages use."""

    config: Config
    database: Database
    workers: WorkerPool
    rejections: RejectionLog
    registry: ModelRegistry
    sign_in_limiter: RateLimiter = field(default_factory=RateLimiter)
    blocked_audit_limiter: RateLimiter = field(default_factory=RateLimiter)
    """Bounds the audit entries that blocked sign-ins write, since the log is never trimmed."""


async def _get_context(request: Request) -> AppContext:
    context: AppContext = request.app.state.context
    return context


Context = Annotated[AppContext, Depends(_get_context)]
ScanId = Annotated[int, Path(ge=1, le=MAX_ROW_ID)]
EMPTY_AS_NONE = BeforeValidator(lambda value: None if value == "" else value)
OptionalDate = Annotated[date | None, EMPTY_AS_NONE]
SearchText = Annotated[str, Field(max_length=100, pattern=r"^[^\x00]*$")]
PageNumber = Annotated[int, Field(ge=1, le=1_000_000)]


def get_scan(session: Session, scan_id: int) -> ScanRow:
    """Return the scan `scan_id`, or raise a 404 error."""
    if not (scan := session.get(ScanRow, scan_id)):
        raise HTTPException(HTTPStatus.NOT_FOUND, f"The node holds no scan {scan_id}.")
    return scan
