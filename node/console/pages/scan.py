"""The scan page, its pixel data, and the verdicts and signatures that it sends."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field, StringConstraints

from node.console.auth import CurrentUser
from node.console.context import AppContext, Context, ScanId, get_scan
from node.console.lesion_table import serialize_prior_marks
from node.console.pixels import encode_scan
from node.console.rendering import TEMPLATES, render_page
from node.console.review_panel import MAX_COMMENT_LENGTH, build_review_panel
from node.processing.results import get_result_model
from node.processing.tasks import call_with_model
from node.review.prior import get_result_prior
from node.review.record import MAX_MARKS, ConflictError, ReviewUpdate, load_snapshot, save_update
from node.review.signing import sign_review
from node.storage.database.scans import ResultRow, ScanState
from node.storage.identity import get_scan_header
from pipeline.analysis import Analysis, Label, LesionClass, RefusalError, Site
from pipeline.scan import Box, ViewPosition

router = APIRouter(prefix="/scans/{scan_id}")

_CHANGED_MESSAGE = "This scan changed after you opened it."
Comment = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_COMMENT_LENGTH, pattern=r"^\P{Cc}*$")]


class _Verdict(BaseModel, allow_inf_nan=False):
    aspect: ViewPosition
    kind: LesionClass
    box: tuple[float, float, float, float]
    site: Site | None = None
    comment: Comment = ""


class ReviewRequest(BaseModel):
    version: str
    marks: Annotated[list[_Verdict], Field(max_length=MAX_MARKS)]
    superscan: bool | None = None
    excluded: bool | None = None

    def to_update(self) -> ReviewUpdate:
        boxes: dict[ViewPosition, list[Label]] = {}
        for mark in self.marks:
            boxes.setdefault(mark.aspect, []).append(Label(mark.kind, Box(*mark.box), mark.site, mark.comment))
        return ReviewUpdate(version=self.version, boxes=boxes, superscan=self.superscan, excluded=self.excluded)


@router.get("")
def show_scan(request: Request, context: Context, actor: CurrentUser, scan_id: ScanId) -> Response:
    try:
        panel = build_review_panel(context, scan_id)
    except ConflictError:
        panel = build_review_panel(context, scan_id)
    with context.database.write() as session:
        scan = get_scan(session, scan_id)
        actor.log(session, "viewed", scan=scan)
        blind = request.state.user.first_look and panel.snapshot.aspects and not panel.snapshot.signed_at
        return render_page(request, "scan.html", scan=scan, header=get_scan_header(scan), panel=panel, blind=blind)


@router.get("/pixels")
def get_pixels(context: Context, actor: CurrentUser, scan_id: ScanId, inputs: str) -> Response:
    with context.database.write() as session:
        scan = get_scan(session, scan_id)
        if scan.state is not ScanState.ANALYSED or inputs != str(scan.view_version):
            raise ConflictError(_CHANGED_MESSAGE)
        actor.log(session, "viewed the images", scan=scan)
        paths, result = [context.database.directory / row.file for row in scan.inputs], scan.results[-1]
    return _encode_pixels(context, result, paths, [])


@router.get("/prior")
def get_prior_pixels(context: Context, actor: CurrentUser, scan_id: ScanId, result_count: int = 0) -> Response:
    """Return the prior of the scan's latest result. `result_count` is the number of results that the page saw."""
    prior = None
    with context.database.read() as session:
        results = get_scan(session, scan_id).results
    if results and not (prior := get_result_prior(context.config, context.database, scan_id)):
        raise HTTPException(HTTPStatus.NOT_FOUND, f"The prior of scan {scan_id} is unavailable, or it has none.")
    with context.database.write() as session:
        scan = get_scan(session, scan_id)
        # A signature adds a result with the same prior, and any other new result may have another.
        if not prior or any(not result.signed for result in scan.results[result_count or len(results) :]):
            raise ConflictError(_CHANGED_MESSAGE)
        actor.log(session, "viewed the prior", scan=scan)
    marks = serialize_prior_marks(Analysis.from_dict(results[-1].analysis), prior.reported)
    return _encode_pixels(context, results[-1], prior.paths, marks)


@router.get("/deliveries")
def show_deliveries(context: Context, scan_id: ScanId) -> Response:
    """Return the page's delivery states, which its script polls while any is pending."""
    with context.database.read() as session:
        return HTMLResponse(TEMPLATES.get_template("deliveries.html").render(scan=get_scan(session, scan_id)))


@router.post("/verdicts")
def save_verdicts(context: Context, actor: CurrentUser, scan_id: ScanId, body: ReviewRequest) -> dict[str, Any]:
    with context.database.write() as session:
        scan = get_scan(session, scan_id)
        save_update(session, scan, body.to_update(), actor)
        version = load_snapshot(session, scan).version
    panel = build_review_panel(context, scan_id, version)
    return {"state": panel.state, "html": panel.html}


@router.post("/signature")
def sign_scan(context: Context, actor: CurrentUser, scan_id: ScanId, body: ReviewRequest) -> dict[str, Any]:
    with context.database.read() as session:
        get_scan(session, scan_id)
    sent = sign_review(context.config, context.database, scan_id, body.to_update(), actor, run=context.workers.run)
    panel = build_review_panel(context, scan_id)
    # The page replaces only its panel, so it must not adopt the version of a later change to the images or the prior.
    if panel.snapshot.amended or not panel.snapshot.signed_at or (sent and not panel.snapshot.aspects):
        raise ConflictError("You signed this scan, and it has changed since.")
    return {"state": panel.state, "html": panel.html, "sent": sent}


def _encode_pixels(
    context: AppContext, result: ResultRow, paths: Sequence[Path], marks: list[dict[str, Any]]
) -> Response:
    try:
        content = context.workers.run(
            call_with_model, get_result_model(context.config, result), encode_scan, paths, marks
        )
    except RefusalError as error:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, f"The images cannot be shown: {error.reason}.") from error
    return Response(content, media_type="application/json")
