"""The worklist, its CSV export, and the step from one of its scans to the next."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Query, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Row, Select, case, exists, func, or_, select, true

from node.console.auth import CurrentUser
from node.console.context import MAX_ROW_ID, PAGE_SIZE, Context, OptionalDate, PageNumber, ScanId, SearchText
from node.console.rendering import format_person_name, redirect_to, render_csv, render_page
from node.console.search import match_substring, split_words
from node.storage.database.accounts import UserRow
from node.storage.database.base import utc_now
from node.storage.database.reviews import CURRENT_REVIEW, ReviewRow
from node.storage.database.scans import (
    UNFINISHED_STATES,
    DeliveryRow,
    DeliveryState,
    ResultObjectRow,
    ResultRow,
    ReviewState,
    ScanRow,
    ScanState,
)

router = APIRouter()

_IS_ANALYSED = ScanRow.state == ScanState.ANALYSED
_IS_UNASSESSED = ScanRow.state.in_((ScanState.NOT_ASSESSABLE, ScanState.FAILED))
_IS_INACTIVE = ScanRow.state.in_((ScanState.SKIPPED, ScanState.RETRACTED))
_IS_SIGNED = ScanRow.review.in_((ReviewState.SIGNED, ReviewState.AMENDED))
_NEEDS_REVIEW = ScanRow.review.in_((ReviewState.NONE, ReviewState.BEGUN, ReviewState.AMENDED)) & ~_IS_INACTIVE
_SUSPICIOUS = func.coalesce(
    select(ReviewRow.signed_suspicious).where(CURRENT_REVIEW).correlate(ScanRow).scalar_subquery(),
    ScanRow.suspicious,
)
"""The signed result if there is one, and otherwise the model's."""
_LIST_CONDITIONS = {"open": _NEEDS_REVIEW, "signed": _IS_SIGNED, "all": true()}
_RESULT_FILTERS: dict[str, tuple[str, ColumnElement[bool]]] = {
    "suspicious": ("Suspicious", _IS_ANALYSED & _SUSPICIOUS.is_(True)),
    "unjudged": ("Not assessable or failed", _IS_UNASSESSED),
    "unmarked": ("Nothing suspicious marked", _IS_ANALYSED & _SUSPICIOUS.is_(False)),
    "unfinished": ("Not yet analysed", ScanRow.state.in_(UNFINISHED_STATES)),
    "aside": ("Skipped or retracted", _IS_INACTIVE),
}
_COLUMNS = (
    ScanRow.id,
    ScanRow.patient_name,
    ScanRow.patient_id,
    ScanRow.accession_number,
    ScanRow.acquired_on,
    ScanRow.received_at,
    ScanRow.camera,
    ScanRow.state,
    ScanRow.reason,
    ScanRow.score,
    _SUSPICIOUS.label("suspicious"),
    ScanRow.review,
    ReviewRow.changed_by,
    ReviewRow.signed_by,
    ReviewRow.signed_at,
    ReviewRow.signed_suspicious,
    ReviewRow.excluded,
)
_ADDED_CSV_COLUMNS = ("result", "lesion_count", "involvement_percent", "model_suspicious")
_FINDING_COLUMNS = ("score", "suspicious", "signed_suspicious", *_ADDED_CSV_COLUMNS[1:])
_LATEST_BURDEN = (
    select(ResultRow.analysis["burden"])
    .where(ResultRow.scan_id == ScanRow.id)
    .order_by(ResultRow.number.desc())
    .limit(1)
    .scalar_subquery()
)
_PENDING_DELIVERY_COUNT = (
    select(func.count())
    .select_from(ResultRow)
    .join(ResultRow.objects)
    .join(ResultObjectRow.deliveries)
    # `not_in` keeps SQLite on the indexes of one scan's rows, however long the outbox is.
    .where(ResultRow.scan_id == ScanRow.id, DeliveryRow.state.not_in((DeliveryState.SENT, DeliveryState.CANCELLED)))
    .scalar_subquery()
)


class WorklistFilters(BaseModel):
    show: Literal["open", "signed", "all"] = "open"
    search: SearchText = ""
    result: Literal["", "suspicious", "unjudged", "unmarked", "unfinished", "aside"] = ""
    since: OptionalDate = None
    until: OptionalDate = None
    page: PageNumber = 1

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.model_dump(exclude_defaults=True).items())

    def build_query(self, user: UserRow, *columns: Any) -> Select[*tuple[Any, ...]]:
        """Select `columns` of the matching scans, in no order."""
        conditions = [_LIST_CONDITIONS[self.show], *map(_match_word, split_words(self.search))]
        if self.result:
            conditions.append(_RESULT_FILTERS[self.result][1])
        if user.first_look and self.result in ("suspicious", "unmarked"):
            conditions.append(_IS_SIGNED)
        if self.since:
            conditions.append(ScanRow.acquired_on >= self.since)
        if self.until:
            conditions.append(ScanRow.acquired_on <= self.until)
        return select(*columns).select_from(ScanRow).where(*conditions)

    def get_priority(self, user: UserRow) -> ColumnElement[int]:
        """Return the first sort key: 0 for a scan that is urgent to review, and otherwise 1."""
        # The position in the list would reveal the model's result to a reader in First look.
        is_urgent = _IS_UNASSESSED if user.first_look else _IS_UNASSESSED | ScanRow.suspicious
        # In the list to review, a scan that has just been signed keeps its position for `go_to_next_scan`.
        return case((is_urgent if self.show == "open" else is_urgent & _NEEDS_REVIEW, 0), else_=1)

    def build_sorted_query(self, user: UserRow, *columns: Any) -> Select[*tuple[Any, ...]]:
        return self.build_query(user, *columns).order_by(self.get_priority(user), ScanRow.id.desc())

    def make_scan_url(self, scan_id: int, priority: int, listed_at: int) -> str:
        """Return the URL of a scan's page, with the `ListPosition` from which its Next button continues."""
        parameters = self.model_dump(exclude_defaults=True, exclude={"page"})
        if self.show != "open":
            parameters |= {"priority": priority, "listed_at": listed_at}
        return f"/scans/{scan_id}?{urlencode(parameters)}".rstrip("?")


class ListPosition(WorklistFilters):
    """The list that a reader came from. In one that keeps signed scans, a signature changes the order."""

    priority: Annotated[int, Field(ge=0, le=1)] | None = None
    """The scan's priority when the reader reached it."""
    listed_at: Annotated[int, Field(ge=0, le=2**45)] = 0
    """When the list was displayed, in milliseconds since the epoch."""


@router.get("/")
def show_worklist(
    request: Request, context: Context, actor: CurrentUser, filters: Annotated[WorklistFilters, Query()]
) -> Response:
    user, listed_at = request.state.user, int(1000 * utc_now().timestamp())
    # Sorting only the IDs reads one narrow index. Whole rows are fetched for the current page alone.
    page_query = filters.build_sorted_query(user, ScanRow.id).limit(PAGE_SIZE).offset((filters.page - 1) * PAGE_SIZE)
    details = select(
        *_COLUMNS, ScanRow.flag, filters.get_priority(user).label("priority"), _PENDING_DELIVERY_COUNT.label("pending")
    ).outerjoin(ReviewRow, CURRENT_REVIEW)
    with context.database.read() as session:
        total = session.scalar(filters.build_query(user, func.count()))
        scan_ids = session.scalars(page_query).all()
        rows = sorted(session.execute(details.where(ScanRow.id.in_(scan_ids))), key=lambda row: scan_ids.index(row.id))
    with context.database.write() as session:
        actor.log(session, "viewed the worklist", str(filters))
    return render_page(
        request,
        "worklist.html",
        rows=[
            _describe_row(row, user) | {"url": filters.make_scan_url(row.id, row.priority, listed_at)} for row in rows
        ],
        total=total,
        filters=filters,
        result_filters=_RESULT_FILTERS,
        page_size=PAGE_SIZE,
    )


@router.get("/worklist.csv")
def export_worklist(
    request: Request, context: Context, actor: CurrentUser, filters: Annotated[WorklistFilters, Query()]
) -> Response:
    user = request.state.user
    names = [*(column.key for column in _COLUMNS), *_ADDED_CSV_COLUMNS]
    query = filters.build_sorted_query(
        user, *_COLUMNS, ScanRow.suspicious.label("model_suspicious"), _LATEST_BURDEN.label("burden")
    ).outerjoin(ReviewRow, CURRENT_REVIEW)

    def get_cells(row: Row[*tuple[Any, ...]]) -> Iterator[object]:
        values = _describe_row(row, user)
        return (values.get(name) for name in names)

    with context.database.write() as session:
        actor.log(session, "exported the worklist", str(filters))
    with context.database.read() as session:
        return render_csv("worklist", names, map(get_cells, session.execute(query.execution_options(yield_per=1000))))


@router.get("/scans/{scan_id}/next")
def go_to_next_scan(
    request: Request, context: Context, scan_id: ScanId, position: Annotated[ListPosition, Query()]
) -> Response:
    """Redirect to the scan that follows `scan_id` in the reader's list, even if `scan_id` has left that list."""
    user = request.state.user
    priority = position.get_priority(user)
    query = position.build_sorted_query(user, ScanRow.id, priority)
    if position.result != "unfinished":
        query = query.where(ScanRow.state.not_in(UNFINISHED_STATES))
    if position.listed_at:
        # An urgent scan that was signed since then has moved down the list, where the reader would meet it again.
        listed_at = datetime.fromtimestamp(position.listed_at / 1000, UTC)
        query = query.where(~exists().where(CURRENT_REVIEW, ReviewRow.signed_at >= listed_at))
    with context.database.read() as session:
        current = position.priority
        if current is None:
            current = session.scalar(select(priority).where(ScanRow.id == scan_id)) or 0
        is_after = (priority > current) | ((priority == current) & (ScanRow.id < scan_id))
        next_row = session.execute(query.where(is_after).limit(1)).first()
    if next_row:
        return redirect_to(request, position.make_scan_url(next_row[0], next_row[1], position.listed_at))
    list_query = urlencode(position.model_dump(exclude_defaults=True, exclude={"priority", "listed_at"}))
    return redirect_to(request, f"/?{list_query}".rstrip("?"), "That was the last scan in the list.")


@router.post("/first-look")
def set_first_look(request: Request, context: Context, actor: CurrentUser, on: Annotated[bool, Form()]) -> Response:
    with context.database.write() as session:
        session.get_one(UserRow, actor.name).first_look = on
        actor.log(session, "chose a first look without marks" if on else "chose to see marks at once")
    return redirect_to(request, "/")


def _match_word(word: str) -> ColumnElement[bool]:
    """Return the condition that `word` is the scan's number, or part of its name, patient ID or accession number."""
    condition = match_substring(ScanRow.patient_name + " " + ScanRow.patient_id + " " + ScanRow.accession_number, word)
    digits = word.removeprefix("#")
    return or_(condition, ScanRow.id == int(digits)) if digits.isdecimal() and int(digits) <= MAX_ROW_ID else condition


def _describe_row(row: Row[*tuple[Any, ...]], user: UserRow) -> dict[str, Any]:
    """Return the values of `row` that `user` may see, for both the page and the CSV export."""
    values: dict[str, Any] = row._asdict() | {"patient_name": format_person_name(row.patient_name)}
    if burden := values.pop("burden", None):
        values["lesion_count"] = sum(burden["lesions_by_site"].values())
        values["involvement_percent"] = burden["involvement_percent"]
    if row.state is not ScanState.ANALYSED:
        return values | dict.fromkeys(_FINDING_COLUMNS) | {"result": row.state.replace("_", " ").capitalize()}
    if user.first_look and row.review not in (ReviewState.SIGNED, ReviewState.AMENDED):
        return values | dict.fromkeys(_FINDING_COLUMNS) | {"result": "Hidden until you look"}
    return values | {"result": _RESULT_FILTERS["suspicious" if row.suspicious else "unmarked"][0]}
