"""Builds the part of the scan page that follows each verdict: the analysis that a signature would send."""

import logging
from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

from node.console.charts import Chart, Sample, build_chart
from node.console.context import AppContext, get_scan
from node.console.lesion_table import build_rows, serialize_prior_marks, serialize_rows
from node.console.rendering import TEMPLATES
from node.errors import NodeError
from node.processing.priors import find_earlier_scans
from node.review.record import ConflictError, ReviewSnapshot, load_snapshot
from node.review.signing import preview_review
from node.storage.database.scans import ScanRow
from pipeline.analysis import Analysis, Site
from pipeline.inference.bundle import BundleError

log = logging.getLogger(__name__)

MAX_COMMENT_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class ReviewPanel:
    html: str
    state: dict[str, Any]
    """What the page's script keeps, and sends back with the next change."""
    snapshot: ReviewSnapshot
    view_version: int
    result_count: int
    has_prior: bool


def build_review_panel(context: AppContext, scan_id: int, version: str | None = None) -> ReviewPanel:
    """Render the review of `scan_id` as it stands.

    Raises `ConflictError` if it is not at `version`, or changes while its analysis is computed.
    """
    with context.database.read() as session:
        scan = get_scan(session, scan_id)
        snapshot = load_snapshot(session, scan)
        result = scan.results[-1] if snapshot.aspects else None
    analysis, preview_error = Analysis.from_dict(result.analysis) if result else None, None
    if analysis:
        try:
            analysis = preview_review(context.config, context.database, scan_id, snapshot, run=context.workers.run)
        except ConflictError:
            raise
        except (NodeError, BundleError) as error:
            log.warning("scan %d: no preview of its review: %s", scan_id, error)
            preview_error = str(error)

    rows = build_rows(snapshot.marks, analysis) if analysis else []
    with context.database.read() as session:
        scan = get_scan(session, scan_id)
        if {version or snapshot.version, load_snapshot(session, scan).version} != {snapshot.version}:
            raise ConflictError("This scan or its review changed while the page was loading.")
        html = TEMPLATES.get_template("review.html").render(
            scan=scan,
            snapshot=snapshot,
            analysis=analysis,
            preview_error=preview_error,
            rows=rows,
            sites=list(Site),
            max_comment_length=MAX_COMMENT_LENGTH,
            burden_chart=_plot_burden(session, scan, analysis) if analysis and not preview_error else None,
        )
        state = {
            "version": snapshot.version,
            "marks": serialize_rows(rows, snapshot.marks),
            "priorMarks": serialize_prior_marks(analysis) if analysis else [],
            "superscan": snapshot.superscan,
            "excluded": snapshot.excluded,
            "signable": preview_error is None,
        }
        return ReviewPanel(
            html=html,
            state=state,
            snapshot=snapshot,
            view_version=scan.view_version,
            result_count=len(scan.results),
            has_prior=bool(analysis and analysis.comparison),
        )


def _plot_burden(session: Session, scan: ScanRow, analysis: Analysis) -> Chart | None:
    """Plot the involvement in `analysis`, and in the latest result of each of the patient's earlier scans."""
    history = [(scan.acquired_on, analysis, "this scan")]
    for earlier_scan in find_earlier_scans(session, scan):
        result = earlier_scan.results[-1]
        source = "signed" if result.signed else f"model {result.model_id}"
        history.append((earlier_scan.acquired_on, Analysis.from_dict(result.analysis), source))
    samples = [
        Sample(day, item.burden.involvement_percent, f"{day}: {item.burden.involvement_percent:.2f}%, {source}")
        for day, item, source in reversed(history)
        # A superscan's involvement omits its diffuse uptake, and would plot as an improvement.
        if day and item.burden and not item.superscan
    ]
    return build_chart({"involvement": samples}, unit="%", date_format="%Y-%m-%d") if len(samples) > 1 else None
