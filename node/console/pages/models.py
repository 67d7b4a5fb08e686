"""The models page: the registry, the training reports and the drift plots."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Request, Response
from fastapi.responses import FileResponse
from sqlalchemy import func, select

from node.console import drift
from node.console.auth import Administrator, CurrentUser
from node.console.context import Context
from node.console.rendering import redirect_to, render_csv, render_page
from node.models.registry import RegistryError, is_intact
from node.review.training_set import IS_LABEL
from node.storage.database.reviews import CURRENT_REVIEW, ReviewRow
from node.storage.database.scans import ScanRow

router = APIRouter(prefix="/models")

Force = Annotated[bool, Form()]
_REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
"""A report embeds its styles and images, and may neither run a script nor act as the user."""


@router.get("")
def show_models(request: Request, context: Context) -> Response:
    labelled_scans = select(func.count()).select_from(ScanRow).join(ReviewRow, CURRENT_REVIEW).where(IS_LABEL)
    with context.database.read() as session:
        monthly_counts = drift.count_by_month(session)
        labelled_count = session.scalar(labelled_scans)
    return render_page(
        request,
        "models.html",
        entries=context.registry.list_entries()[::-1],
        active_is_intact=is_intact(context.registry.get_active_directory()),
        rollback_target=context.registry.get_rollback_target(),
        charts=drift.build_charts(monthly_counts),
        labelled_count=labelled_count,
    )


@router.get("/drift.csv")
def export_drift(context: Context) -> Response:
    with context.database.read() as session:
        monthly_counts = drift.count_by_month(session)
    columns = "scans", "analysed", "flagged", "refused", "signed", "rejected", "added"
    rows = (
        (f"{month:%Y-%m}", camera, *(getattr(counts, name) for name in columns))
        for (month, camera), counts in monthly_counts.items()
    )
    return render_csv("drift", ("month", "camera", *columns), rows)


@router.get("/{model_id}/report")
def show_training_report(context: Context, actor: CurrentUser, model_id: str) -> Response:
    entry = context.registry.find(model_id)
    if not entry.report:
        raise HTTPException(HTTPStatus.NOT_FOUND, f"Model {entry.id} was not trained here, so it has no report.")
    with context.database.write() as session:
        actor.log(session, "viewed a training report", entry.id)
    return FileResponse(entry.report, headers={"Content-Security-Policy": _REPORT_POLICY})


@router.post("/{model_id}/promote")
def promote_model(
    request: Request, context: Context, actor: Administrator, model_id: str, force: Force = False
) -> Response:
    with context.database.write() as session:
        entry = context.registry.promote(model_id, force=force)
        actor.log(session, "forced a promotion" if force else "promoted a model", entry.id)
    return redirect_to(request, "/models", f"Model {entry.id} is active from the next scan.")


@router.post("/{model_id}/rollback")
def roll_back_model(
    request: Request, context: Context, actor: Administrator, model_id: str, force: Force = False
) -> Response:
    with context.database.write() as session:
        # A second click, or a second administrator, must not undo two promotions.
        if model_id != context.registry.get_active_id():
            raise RegistryError(f"model {model_id} is no longer the active one")
        entry = context.registry.rollback(force=force)
        actor.log(session, "rolled a model back", f"from {model_id} to {entry.id}")
    return redirect_to(request, "/models", f"Model {entry.id} is active again.")
