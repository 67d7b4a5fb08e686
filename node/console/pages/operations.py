"""The operations page: the queue, senders, destinations, failures and manual removals."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from sqlalchemy import select
from sqlalchemy.orm import Session

from node.console.auth import Administrator, is_background_refresh
from node.console.context import Context, ScanId, get_scan
from node.console.rendering import format_count, redirect_to, render_page
from node.console.senders import get_last_scan_times
from node.delivery import retraction
from node.delivery.retry import resend_result, retry_deliveries, retry_scan
from node.storage import overview
from node.storage.database.scans import UNFINISHED_STATES, ScanRow, ScanState

router = APIRouter()

_ROW_COUNT = 10
NonBlankText = Annotated[str, Form(max_length=200, pattern=r"^[^\x00]*[^\s\x00][^\x00]*$")]


@router.get("/operations")
def show_operations(request: Request, context: Context, actor: Administrator) -> Response:
    if not is_background_refresh(request):
        with context.database.write() as session:
            actor.log(session, "viewed operations")
    with context.database.read() as session:
        return render_page(
            request,
            "operations.html",
            counts=overview.count_scans_by_state(session),
            unread_count=overview.count_unassigned_instances(session),
            removals=retraction.find_manual_removals(session, context.config),
            format_delivery=retraction.format_delivery,
            queue=_list_latest_scans(session, *UNFINISHED_STATES),
            failures=_list_latest_scans(session, ScanState.FAILED, ScanState.NOT_ASSESSABLE),
            skipped=_list_latest_scans(session, ScanState.SKIPPED),
            analysed=_list_latest_scans(session, ScanState.ANALYSED),
            senders=get_last_scan_times(session, context.config),
            rejected_senders=context.rejections.list_recent(),
            destinations=overview.get_destination_states(session, context.config),
            worker_ready=context.workers.is_ready,
            free_bytes=context.database.directory.get_free_bytes(),
        )


@router.post("/deliveries/retry")
def retry_destination(request: Request, context: Context, actor: Administrator, destination: NonBlankText) -> Response:
    with context.database.write() as session:
        count = retry_deliveries(session, destination)
        actor.log(session, "retried deliveries", destination)
    context.database.directory.wake_service()
    notice = f"Trying {format_count(count, 'object')} again." if count else f"Nothing is pending for {destination}."
    return redirect_to(request, "/operations", notice)


@router.post("/scans/{scan_id}/retry")
def retry_analysis(request: Request, context: Context, actor: Administrator, scan_id: ScanId) -> Response:
    with context.database.write() as session:
        scan = get_scan(session, scan_id)
        actor.log(session, "retried", scan=scan)
        retry_scan(session, scan)
    context.database.directory.wake_service()
    return redirect_to(request, "/operations", f"Scan {scan_id} will be tried again.")


@router.post("/scans/{scan_id}/resend")
def resend_scan(request: Request, context: Context, actor: Administrator, scan_id: ScanId) -> Response:
    with context.database.write() as session:
        scan = get_scan(session, scan_id)
        objects = format_count(resend_result(session, context.config, scan), "object")
        actor.log(session, "resent", objects, scan=scan)
    context.database.directory.wake_service()
    return redirect_to(request, "/operations", f"Queued {objects} of scan {scan_id}.")


@router.get("/scans/{scan_id}/retract")
def show_retraction(request: Request, context: Context, actor: Administrator, scan_id: ScanId) -> Response:
    with context.database.write() as session:
        scan = get_scan(session, scan_id)
        actor.log(session, "viewed", scan=scan)
        is_retracted = scan.state is ScanState.RETRACTED
        report = retraction.format_retraction_report(session, context.config, scan) if is_retracted else []
        group = retraction.find_retraction_group(session, scan)
        other_scans = [other for other in group if other is not scan and other.state is not ScanState.RETRACTED]
        return render_page(request, "retract.html", scan=scan, report=report, other_scans=other_scans)


@router.post("/scans/{scan_id}/retract")
def submit_retraction(
    request: Request, context: Context, actor: Administrator, scan_id: ScanId, reason: NonBlankText
) -> Response:
    with context.database.write() as session:
        retraction.retract_scan(session, get_scan(session, scan_id), reason, actor)
    context.database.directory.wake_service()
    return redirect_to(request, f"/scans/{scan_id}/retract")


@router.post("/scans/{scan_id}/removal")
def confirm_removal(request: Request, context: Context, actor: Administrator, scan_id: ScanId) -> Response:
    with context.database.write() as session:
        count = retraction.confirm_manual_removal(session, context.config, get_scan(session, scan_id), actor)
    return redirect_to(
        request, "/operations", f"Recorded the removal of {format_count(count, 'object')} of scan {scan_id}."
    )


def _list_latest_scans(session: Session, *states: ScanState) -> list[ScanRow]:
    query = select(ScanRow).where(ScanRow.state.in_(states)).order_by(ScanRow.received_at.desc())
    return list(session.scalars(query.limit(_ROW_COUNT)))
