"""Selects each scan's prior among the stored scans and those fetched from the archive."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import islice

from sqlalchemy import select
from sqlalchemy.orm import Session, aliased

from node.processing.tasks import PriorFiles, Review, find_scan_conflict
from node.storage.database.scans import UNFINISHED_STATES, ArchiveState, InstanceRow, ResultRow, ScanRow, ScanState
from node.storage.directory import DataDirectory
from node.storage.identity import find_blocking_scan, load_headers
from pipeline.analysis import Analysis
from pipeline.dicom.header import Header
from sr_templates.result import BurdenPoint

_MAX_EARLIER_SCANS = 50
_MAX_HISTORY_POINTS = 10

_EARLIER = aliased(ScanRow)
AWAITS_PRIOR = (
    select(_EARLIER.id)
    .where(
        ScanRow.patient_id != "",
        _EARLIER.patient_id == ScanRow.patient_id,
        _EARLIER.acquired_on < ScanRow.acquired_on,
        # With `in_`, SQLite may search the whole queue instead of one patient's scans.
        _EARLIER.state.not_in([state for state in ScanState if state not in UNFINISHED_STATES]),
    )
    .exists()
)
"""Matches a scan whose patient ID has an earlier scan that is still waiting or queued."""


@dataclass(frozen=True)
class PriorReference:
    """Identifies a prior: a stored result, or else the scan's own copy of a study from the archive."""

    study_uid: str
    result_id: int | None = None


def find_earlier_scans(session: Session, scan: ScanRow) -> Iterator[ScanRow]:
    """Yield the same patient's analysed scans from earlier days, latest first."""
    return (other for other, conflict in _find_candidates(session, scan) if not conflict)


def select_prior(session: Session, scan: ScanRow) -> tuple[PriorReference | None, tuple[str, ...]]:
    """Return the patient's latest earlier scan, and warnings about any that may have been missed."""
    prior, prior_date, conflicts = None, date.min, []
    for other, conflict in _find_candidates(session, scan):
        if not conflict:
            prior, prior_date = PriorReference(other.study_uid, other.results[-1].id), other.acquired_on or date.min
            break
        conflicts.append(conflict)
    for header in (Header.from_dict(row.header) for row in scan.archive_priors):
        if header.study_date and header.study_date > prior_date and not find_blocking_scan(session, header):
            if conflict := find_scan_conflict(load_headers(scan.inputs), [header]):
                conflicts.append(conflict)
            else:
                prior, prior_date = PriorReference(header.study_uid), header.study_date
    warnings = [f"An earlier scan with this patient ID was not compared: {conflict}." for conflict in conflicts]
    if not prior and scan.archive_state is ArchiveState.FAILED:
        warnings.append("The archive could not be asked for a prior scan.")
    return prior, tuple(dict.fromkeys(warnings))


def get_used_prior(result: ResultRow) -> PriorReference | None:
    """Return the prior that `result` was computed with."""
    return PriorReference(result.prior_study_uid, result.prior_result_id) if result.prior_study_uid else None


def load_prior_files(
    session: Session, directory: DataDirectory, scan: ScanRow, prior: PriorReference | None
) -> PriorFiles | None:
    """Resolve the `prior` of `scan`. Return None if there is none, or if retention has removed it."""
    if not prior:
        return None
    if not prior.result_id:
        paths = tuple(directory / row.file for row in scan.archive_priors if row.header["study_uid"] == prior.study_uid)
        return PriorFiles(paths=paths) if paths else None
    result = session.get_one(ResultRow, prior.result_id)
    paths = tuple(directory / instance.file for instance in load_result_instances(session, result))
    if not paths:
        return None
    return PriorFiles(
        paths=paths,
        boxes=Review.from_dict(result.review).boxes if result.review else None,
        reported=Analysis.from_dict(result.analysis),
        history=tuple(islice(_iterate_burdens(session, scan, before=result.scan), _MAX_HISTORY_POINTS))[::-1],
    )


def load_result_instances(session: Session, result: ResultRow) -> Sequence[InstanceRow]:
    """Return the instances that `result` was computed from, which may have been superseded since."""
    return session.scalars(
        select(InstanceRow).where(InstanceRow.id.in_(result.instance_ids)).order_by(InstanceRow.id)
    ).all()


def requeue_later_scans(session: Session, changed: ScanRow) -> None:
    """Queue each later scan of the patient whose prior differs now that the scan `changed` has changed."""
    if not (changed.patient_id and changed.acquired_on):
        return
    # A scan that awaits another prior is checked when that one finishes.
    later = select(ScanRow).where(
        ScanRow.patient_id == changed.patient_id,
        ScanRow.acquired_on > changed.acquired_on,
        ScanRow.state == ScanState.ANALYSED,
        ~AWAITS_PRIOR,
    )
    for scan in session.scalars(later).all():
        selected, used = select_prior(session, scan)[0], get_used_prior(scan.results[-1])
        if selected != used and _summarise_prior(session, selected) != _summarise_prior(session, used):
            scan.enqueue()


def _summarise_prior(session: Session, prior: PriorReference | None) -> object:
    """Reduce `prior` to what a comparison depends on, so that signing it unchanged does not count as a change."""
    if not (prior and prior.result_id):
        return prior
    result = session.get_one(ResultRow, prior.result_id)
    analysis = Analysis.from_dict(result.analysis)
    marks = {(view.aspect, item.kind, item.box, item.site) for view in analysis.views for item in view.findings}
    return result.instance_ids, marks, analysis.superscan


def _find_candidates(session: Session, scan: ScanRow) -> Iterator[tuple[ScanRow, str | None]]:
    """Yield each earlier analysed scan with the patient ID of `scan`, latest first, with any identity conflict."""
    if not (scan.patient_id and scan.acquired_on):
        return
    earlier = select(ScanRow).where(
        ScanRow.patient_id == scan.patient_id,
        ScanRow.acquired_on < scan.acquired_on,
        ScanRow.study_uid != scan.study_uid,
        ScanRow.state == ScanState.ANALYSED,
    )
    latest_first = earlier.order_by(ScanRow.acquired_on.desc(), ScanRow.id.desc()).limit(_MAX_EARLIER_SCANS)
    for other in session.scalars(latest_first).all():
        yield other, find_scan_conflict(load_headers(scan.inputs), load_headers(other.inputs))


def _iterate_burdens(session: Session, scan: ScanRow, *, before: ScanRow) -> Iterator[BurdenPoint]:
    """Yield the reported burden of each of the patient's scans earlier than `before`, latest first."""
    for other in find_earlier_scans(session, scan):
        analysis = other.results[-1].analysis
        if other.acquired_on and other.acquired_on < (before.acquired_on or date.min) and not analysis["superscan"]:
            yield BurdenPoint(other.acquired_on, analysis["burden"]["involvement_percent"], analysis["model"])
