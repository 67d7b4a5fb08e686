"""Renders HTML pages and CSV files, escaping the text that senders and users supply."""

import csv
import io
from collections.abc import Iterable, Sequence
from datetime import datetime
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from node.console.auth import get_csrf_token, is_background_refresh
from node.storage.database.base import utc_now
from pipeline.impression import format_location
from sr_templates.rendering.style import CLASS_NAMES

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_SECONDS_PER_UNIT = (("day", 86_400), ("hour", 3600), ("minute", 60))


def format_person_name(name: str) -> str:
    """Format DICOM's `Family^Given^Middle` as `Family, Given Middle`."""
    family, *others = next(filter(None, name.split("=")), "").split("^")
    return ", ".join(filter(None, [family, " ".join(filter(None, others))]))


def format_local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_age(time: datetime) -> str:
    seconds = int((utc_now() - time).total_seconds())
    return next(
        (f"{format_count(seconds // size, unit)} ago" for unit, size in _SECONDS_PER_UNIT if seconds >= size),
        "just now",
    )


TEMPLATES = Environment(
    loader=PackageLoader("node.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters.update(
    person_name=format_person_name,
    local_time=format_local_time,
    format_count=format_count,
    age=format_age,
    thousands="{:,}".format,
)
TEMPLATES.globals.update(class_names=CLASS_NAMES, format_location=format_location)


def render_page(request: Request, template: str, *, status: HTTPStatus = HTTPStatus.OK, **values: Any) -> Response:
    user = getattr(request.state, "user", None)
    page = TEMPLATES.get_template(template).render(
        url=request.url,
        user=user,
        upgrade_notice=user and request.app.state.context.registry.get_upgrade_notice(),
        token=get_csrf_token(request),
        notice=None if is_background_refresh(request) else request.session.pop("notice", None),
        **values,
    )
    return HTMLResponse(page, status)


def redirect_to(request: Request, path: str, notice: str | None = None) -> Response:
    """Redirect to `path`, whose page shows `notice`. The notice is stored in the cookie, so it must name no patient."""
    if notice:
        request.session["notice"] = notice
    return RedirectResponse(path, HTTPStatus.SEE_OTHER)


def render_csv(name: str, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> Response:
    """Return `rows` as the download `name`.csv."""
    # Without the byte order mark, Excel reads UTF-8 in the machine's own code page.
    file = io.TextIOWrapper(content := io.BytesIO(), encoding="utf-8-sig", newline="")
    # Every cell is quoted, since a semicolon starts a new one where that is the separator.
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)
    writer.writerow(columns)
    writer.writerows(map(_format_cell, row) for row in rows)
    file.flush()
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return Response(content.getvalue(), media_type="text/csv", headers=headers)


def _format_cell(value: object) -> object:
    """Format a time as local ISO 8601, and keep text from running as a spreadsheet formula."""
    if isinstance(value, datetime):
        return value.astimezone().isoformat(timespec="seconds")
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES) else value
