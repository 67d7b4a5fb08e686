"""Applies the patient identity rule to stored scans."""

from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from node.storage.database.scans import InstanceRow, ScanRow, ScanState
from pipeline.dicom.header import Header
from pipeline.dicom.identity import is_same_patient

MAX_TEXT_LENGTH = 255
"""Of a header's text in a column: far above what DICOM allows, and within what PostgreSQL can index."""


def load_headers(instances: Iterable[InstanceRow]) -> list[Header]:
    """Return the stored headers of those `instances` that could be read."""
    return [Header.from_dict(instance.header) for instance in instances if instance.header]


def get_scan_header(scan: ScanRow) -> Header | None:
    """Return the header of the scan's first readable input."""
    return next((Header.from_dict(instance.header) for instance in scan.inputs if instance.header), None)


def is_same_study_identity(first: Header, second: Header) -> bool:
    """Return whether both name the same study and patient, with no conflict in the accession number."""
    return (
        first.study_uid == second.study_uid
        and len({first.accession_number, second.accession_number} - {""}) < 2
        and is_same_patient(first.patient, second.patient, same_study=True)
    )


def find_study_scans(session: Session, header: Header, *, state: ScanState | None = None) -> list[ScanRow]:
    """Return the scans that have the study and the identity of `header`, optionally only those in `state`."""
    if not header.study_uid:
        return []
    query = select(ScanRow).filter_by(study_uid=header.study_uid[:MAX_TEXT_LENGTH]).order_by(ScanRow.id)
    return [
        scan
        for scan in session.scalars(query.filter_by(state=state) if state else query).all()
        if (headers := load_headers(scan.instances)) and all(is_same_study_identity(header, other) for other in headers)
    ]


def find_blocking_scan(session: Session, header: Header) -> ScanRow | None:
    """Return a retracted scan with the study and the identity of `header`, which blocks that instance."""
    retracted = find_study_scans(session, header, state=ScanState.RETRACTED)
    return next((scan for scan in retracted if not is_replaced_under_same_identity(session, scan)), None)


def is_replaced_under_same_identity(session: Session, scan: ScanRow) -> bool:
    """Return whether `scan` was retracted by a resend that names the same patient, so its identity was not wrong.

    Release 0.1.0 took any change of the name, such as an added initial, for a correction.
    """
    replacing = select(InstanceRow).join(InstanceRow.scan).filter_by(replaces_id=scan.id)
    new_headers, old_headers = load_headers(session.scalars(replacing)), load_headers(scan.instances)
    return bool(new_headers) and all(is_same_study_identity(new, old) for new in new_headers for old in old_headers)
