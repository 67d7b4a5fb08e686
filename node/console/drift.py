"""Counts the model's results and the readers' corrections by month and camera, and plots them."""

from dataclasses import dataclass
from datetime import date

from sqlalchemy import String, case, cast, func, select
from sqlalchemy.orm import Session

from node.console.charts import Chart, Sample, build_chart
from node.storage.database.reviews import CURRENT_REVIEW, REVIEWABLE_STATES, ReviewRow
from node.storage.database.scans import ScanRow, ScanState

PLOTTED_MONTHS = 24


@dataclass(frozen=True)
class DriftCounts:
    scans: int = 0
    analysed: int = 0
    flagged: int = 0
    signed: int = 0
    rejected: int = 0
    added: int = 0

    @property
    def refused(self) -> int:
        return self.scans - self.analysed


MonthlyCounts = dict[tuple[date, str], DriftCounts]
"""Keyed by the first day of the month of acquisition, and the camera."""


def count_by_month(session: Session) -> MonthlyCounts:
    day = func.coalesce(cast(ScanRow.acquired_on, String), cast(ScanRow.received_at, String))
    query = (
        select(
            func.substr(day, 1, len("2026-03")).label("month"),
            ScanRow.camera,
            func.count(),
            func.count(case((ScanRow.state == ScanState.ANALYSED, 1))),
            func.count(case((ScanRow.suspicious.is_(True), 1))),
            func.count(ReviewRow.rejected),
            func.coalesce(func.sum(ReviewRow.rejected), 0),
            func.coalesce(func.sum(ReviewRow.added), 0),
        )
        .outerjoin(ReviewRow, CURRENT_REVIEW)
        # Not `in_`, for which SQLite would go through an index to read nearly every row.
        .where(ScanRow.state.not_in([state for state in ScanState if state not in REVIEWABLE_STATES]))
        .group_by("month", ScanRow.camera)
        .order_by("month", ScanRow.camera)
    )
    return {
        (date.fromisoformat(f"{month}-01"), camera or "unnamed camera"): DriftCounts(*totals)
        for month, camera, *totals in session.execute(query)
    }


def build_charts(monthly_counts: MonthlyCounts) -> dict[str, Chart]:
    """Plot the latest `PLOTTED_MONTHS`. All charts share one time axis, and have every camera in the same order."""
    latest = max((month for month, _ in monthly_counts if month <= date.today()), default=date.today())
    monthly_counts = {
        key: counts
        for key, counts in monthly_counts.items()
        if 0 <= _count_months_between(key[0], latest) < PLOTTED_MONTHS
    }
    cameras = sorted({camera for _, camera in monthly_counts})

    def plot_ratio(numerator: str, denominator: str, scale: int, unit: str = "") -> Chart:
        series: dict[str, list[Sample]] = {camera: [] for camera in cameras}
        for (month, camera), counts in monthly_counts.items():
            count, total = getattr(counts, numerator), getattr(counts, denominator)
            if total:
                tooltip = f"{camera}, {month:%Y-%m}: {count} {numerator} in {total} scans"
                series[camera].append(Sample(month, scale * count / total, tooltip))
        return build_chart(series, axis_days=(month for month, _ in monthly_counts), unit=unit)

    return {
        "Scans flagged, of those analysed": plot_ratio("flagged", "analysed", 100, "%"),
        "Scans refused: not assessable or failed": plot_ratio("refused", "scans", 100, "%"),
        "Marks that readers rejected, per signed scan": plot_ratio("rejected", "signed", 1),
        "Lesions that readers added, per signed scan": plot_ratio("added", "signed", 1),
    }


def _count_months_between(earlier: date, later: date) -> int:
    return 12 * (later.year - earlier.year) + later.month - earlier.month
