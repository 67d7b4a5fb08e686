"""The audit log, newest entry first."""

from datetime import date, datetime, time
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import Select, and_, select, true

from node.console.auth import Administrator
from node.console.context import EMPTY_AS_NONE, MAX_ROW_ID, PAGE_SIZE, Context, OptionalDate, PageNumber, SearchText
from node.console.rendering import render_csv, render_page
from node.console.search import match_substring, split_words
from node.storage.database.accounts import AuditRow, UserRow
from node.storage.database.scans import ScanRow

router = APIRouter()

MAX_EXPORTED_ROWS = 100_000


class AuditFilters(BaseModel):
    user: SearchText = ""
    """Part of a user name or of a user's full name."""
    patient: SearchText = ""
    """A patient ID, or part of a patient's name."""
    action: SearchText = ""
    scan: Annotated[Annotated[int, Field(ge=1, le=MAX_ROW_ID)] | None, EMPTY_AS_NONE] = None
    since: OptionalDate = None
    until: OptionalDate = None
    page: PageNumber = 1

    def build_query(self) -> Select[Any]:
        query = select(AuditRow.__table__).order_by(AuditRow.id.desc())
        for word in split_words(self.user):
            # Matching the few distinct names first lets the index on `user` serve the query.
            logged_names = select(AuditRow.user).distinct().subquery()
            by_name = select(logged_names).where(match_substring(logged_names.c.user, word))
            by_full_name = select(UserRow.name).where(match_substring(UserRow.full_name, word))
            query = query.where(AuditRow.user.in_(by_name.union(by_full_name)))
        if words := split_words(self.patient):
            is_named = and_(true(), *(match_substring(ScanRow.patient_name, word) for word in words))
            named_scans = select(ScanRow.id).where(is_named)
            query = query.where((AuditRow.patient_id == self.patient.strip()) | AuditRow.scan_id.in_(named_scans))
        if self.action:
            query = query.where(AuditRow.action == self.action)
        if self.scan:
            query = query.where(AuditRow.scan_id == self.scan)
        if self.since:
            query = query.where(AuditRow.at >= _to_local_time(self.since, time.min))
        if self.until:
            query = query.where(AuditRow.at <= _to_local_time(self.until, time.max))
        return query


@router.get("/audit")
def show_audit_log(request: Request, context: Context, filters: Annotated[AuditFilters, Query()]) -> Response:
    with context.database.read() as session:
        rows = session.execute(filters.build_query().limit(PAGE_SIZE + 1).offset((filters.page - 1) * PAGE_SIZE)).all()
        actions = session.scalars(select(AuditRow.action).distinct().order_by(AuditRow.action)).all()
    return render_page(
        request,
        "audit.html",
        rows=rows[:PAGE_SIZE],
        has_next_page=len(rows) > PAGE_SIZE,
        filters=filters,
        actions=actions,
        max_exported_rows=MAX_EXPORTED_ROWS,
    )


@router.get("/audit.csv")
def export_audit_log(context: Context, actor: Administrator, filters: Annotated[AuditFilters, Query()]) -> Response:
    with context.database.write() as session:
        actor.log(session, "exported the audit log")
    with context.database.read() as session:
        rows = session.execute(filters.build_query().limit(MAX_EXPORTED_ROWS).execution_options(yield_per=1000))
        return render_csv("audit", list(rows.keys()), rows)


def _to_local_time(day: date, time_of_day: time) -> datetime:
    # A time zone conversion overflows in the years 1 and 9999.
    return datetime.combine(min(max(day, date(1900, 1, 1)), date(9000, 1, 1)), time_of_day).astimezone()
