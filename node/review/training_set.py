"""Loads the signed reviews as training labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import selectinload

from node.review.marks import deserialize_marks, get_labels
from node.review.record import get_analysed_views
from node.storage.database import Database
from node.storage.database.reviews import CURRENT_REVIEW, ReviewRow
from node.storage.database.scans import ScanRow, ScanState
from pipeline.analysis import Label
from pipeline.scan import ViewPosition

# A superscan's disease has no boxes, so training would take it for normal bone.
IS_LABEL: ColumnElement[bool] = ReviewRow.signed_superscan.is_(False) & ~ReviewRow.excluded


@dataclass(frozen=True, kw_only=True)
class SignedScan:
    scan_id: int
    patient_id: str
    issuer: str
    accession_number: str
    study_uid: str
    paths: tuple[Path, ...]
    labels: Mapping[ViewPosition, tuple[Label, ...]]
    """An entry for each view that was read, in stored pixels. A rejected mark is a benign label."""


def load_training_set(database: Database) -> list[SignedScan]:
    """Return each scan with its last signed labels, except the excluded, retracted, changed and superscans."""
    signed = (
        select(ScanRow, ReviewRow.signed_marks)
        .join(ReviewRow, CURRENT_REVIEW)
        .where(IS_LABEL, ScanRow.state == ScanState.ANALYSED)
        .order_by(ScanRow.id)
    )
    query = signed.options(selectinload(ScanRow.instances), selectinload(ScanRow.results))
    with database.read() as session:
        return [
            SignedScan(
                scan_id=scan.id,
                patient_id=scan.patient_id,
                issuer=scan.issuer,
                accession_number=scan.accession_number,
                study_uid=scan.study_uid,
                paths=tuple(database.directory / row.file for row in scan.inputs),
                labels=get_labels(deserialize_marks(marks or []), get_analysed_views(scan)),
            )
            for scan, marks in session.execute(query.execution_options(yield_per=200))
        ]
