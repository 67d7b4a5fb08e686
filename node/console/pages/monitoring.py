"""`/health` and `/metrics`. They need no sign-in, so they hold no patient data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from node.config import MEGABYTE
from node.console.context import AppContext, Context
from node.console.senders import get_last_scan_times
from node.errors import NodeError
from node.models.registry import RegistryError, open_verified_bundle
from node.storage import overview
from node.storage.database.base import utc_now
from node.storage.database.scans import ScanRow, ScanState

router = APIRouter()

_MAX_QUEUE_AGE_SECONDS = 120


@router.api_route("/health", methods=["GET", "HEAD"])
def get_health(context: Context) -> Response:
    """Report the node's own problems. An unreachable destination is none, since a restart would not fix it."""
    problems = list(_find_problems(context))
    status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
    return JSONResponse({"status": "failing" if problems else "ok", "problems": problems}, status)


@router.get("/metrics")
def get_metrics(context: Context) -> Response:
    registry = CollectorRegistry()
    registry.register(_NodeCollector(context))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def _find_problems(context: AppContext) -> Iterator[str]:
    try:
        with context.database.read() as session:
            oldest = _get_oldest_queued_time(session)
    except DBAPIError:
        yield "the database does not answer"
    except NodeError as error:
        yield str(error)
    else:
        if not context.workers.is_ready and _get_age_seconds(oldest) > _MAX_QUEUE_AGE_SECONDS:
            yield "scans are waiting, and no analysis worker runs"
    if context.database.directory.get_free_bytes() < context.config.retention.min_free_megabytes * MEGABYTE / 2:
        yield "the disk is nearly full"
    try:
        open_verified_bundle(context.registry.get_active_directory())
    except (RegistryError, OSError):
        yield "the active model is damaged"


@dataclass(frozen=True, eq=False)
class _NodeCollector:
    context: AppContext

    def collect(self) -> Iterator[Metric]:
        context = self.context
        with context.database.read() as session:
            scans = overview.count_scans_by_state(session)
            unread = overview.count_unassigned_instances(session)
            oldest = _get_oldest_queued_time(session)
            destinations = overview.get_destination_states(session, context.config)
            senders = get_last_scan_times(session, context.config)
        yield _make_gauge("scans", "Scans that the node holds.", "state", {str(state): n for state, n in scans.items()})
        yield GaugeMetricFamily("bonescan_objects_unread", "Objects received and not yet part of a scan.", unread)
        yield GaugeMetricFamily(
            "bonescan_queue_age_seconds", "How long the first in the queue has waited.", _get_age_seconds(oldest)
        )
        pending = {state.name: state.pending for state in destinations}
        yield _make_gauge("deliveries_pending", "Result objects not yet delivered.", "destination", pending)
        ages = {state.name: _get_age_seconds(state.oldest_pending_at) for state in destinations}
        yield _make_gauge("delivery_age_seconds", "How long the oldest of them has waited.", "destination", ages)
        times = {caller: time.timestamp() for caller, time in senders.items() if time}
        yield _make_gauge("last_scan_timestamp_seconds", "When the sender last sent a scan.", "sender", times)
        yield GaugeMetricFamily("bonescan_worker_ready", "Whether an analysis worker runs.", context.workers.is_ready)
        yield GaugeMetricFamily(
            "bonescan_free_bytes", "Space left for data.", context.database.directory.get_free_bytes()
        )
        yield InfoMetricFamily("bonescan_model", "The active model.", {"id": context.registry.get_active_id()})


def _make_gauge(name: str, documentation: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"bonescan_{name}", documentation, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _get_oldest_queued_time(session: Session) -> datetime | None:
    return session.scalar(select(func.min(ScanRow.queued_at)).where(ScanRow.state == ScanState.QUEUED))


def _get_age_seconds(time: datetime | None) -> float:
    return (utc_now() - time).total_seconds() if time else 0
