"""Assigns an instance to a scan, and keeps a study's scans consistent with the pairing of its instances."""

from dataclasses import asdict

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session, contains_eager

from node.accounts.audit import Actor
from node.config import NodeSection
from node.delivery.retraction import retract_scan
from node.ingest.duplicates import Duplicate, DuplicateKind
from node.ingest.received import ReceivedInstance
from node.processing.results import skip_scan
from node.storage.database.scans import InstanceRow, ScanRow, ScanState
from node.storage.identity import MAX_TEXT_LENGTH, find_blocking_scan, is_same_study_identity, load_headers
from pipeline.dicom.header import Header
from pipeline.dicom.pairing import Acquisition, pair_instances

_PAIRABLE_INSTANCES = (
    select(InstanceRow)
    .join(InstanceRow.scan)
    .options(contains_eager(InstanceRow.scan))
    .where(ScanRow.study_uid == bindparam("study_uid"), ScanRow.state != ScanState.RETRACTED)
    .where(InstanceRow.assigned, ~InstanceRow.superseded, ~InstanceRow.damaged)
    .where(InstanceRow.header["skip_reason"].as_string().is_(None))
)


def assign_to_scan(
    session: Session, node: NodeSection, received: ReceivedInstance, duplicate: Duplicate | None
) -> list[ScanRow]:
    """Assign `received` to a scan, and queue each scan whose inputs change. Return the scans that this retracts."""
    row, header = session.get_one(InstanceRow, received.id), received.header
    row.assigned, row.damaged = True, not received.is_complete
    row.rejection_note = asdict(received.rejection_note) if received.rejection_note else None
    if header:
        row.sop_instance_uid, row.header = header.sop_instance_uid[:MAX_TEXT_LENGTH], header.to_dict()
    # An instance has a scan already only after a retry, which keeps the scan's number.
    retried_scan, retracted = row.scan, []
    if retried_scan and header:
        _copy_header(header, retried_scan)
    # Retention may have removed the stored version since the comparison.
    if duplicate and (stored := session.get(InstanceRow, duplicate.stored.id)):
        retracted = _assign_new_version(session, node, received, row, duplicate, stored)
    elif header and not header.skip_reason and (blocker := find_blocking_scan(session, header)):
        reason = f"its study was retracted under this patient, as scan {blocker.id}"
        (row.scan or _create_scan(session, row, header)).set_state(ScanState.RETRACTED, reason)
    else:
        _assign_instance(session, node, received, row)
    if retried_scan:
        skip_if_empty(session, retried_scan)
    return retracted


def assign_to_failed_scan(session: Session, instance_id: int, header: Header | None, reason: str) -> None:
    """Record that an instance could not be assigned. Until a retry, it is neither paired nor compared with others."""
    row = session.get_one(InstanceRow, instance_id)
    row.assigned, row.header = True, None
    failed_scan = row.scan or _create_scan(session, row, header)
    failed_scan.set_state(ScanState.FAILED, reason)
    if header and header.sop_instance_uid:
        _flag_possible_correction(session, header, failed_scan)


def skip_if_empty(session: Session, scan: ScanRow) -> None:
    """Skip a scan that has lost all its inputs. Its row remains, because the audit log may refer to it."""
    if not scan.inputs and scan.state not in (ScanState.SKIPPED, ScanState.RETRACTED):
        skip_scan(session, scan, "its objects are now part of another scan of the study")


def _flag_possible_correction(session: Session, header: Header, failed_scan: ScanRow) -> None:
    """Flag each scan that has the UID of `header` under another identity. A reused UID alone must not retract it."""
    same_uid = select(InstanceRow).filter_by(sop_instance_uid=header.sop_instance_uid[:MAX_TEXT_LENGTH])
    for row in session.scalars(same_uid.filter_by(superseded=False)).all():
        has_conflict = any(not is_same_study_identity(header, stored) for stored in load_headers([row]))
        if has_conflict and row.scan and row.scan.state is not ScanState.RETRACTED:
            row.scan.flag = (
                f"This scan may be filed under the wrong patient: scan {failed_scan.id} has one of its UIDs under "
                "another identity, and their images could not be compared on arrival."
            )


def _assign_new_version(
    session: Session,
    node: NodeSection,
    received: ReceivedInstance,
    row: InstanceRow,
    duplicate: Duplicate,
    stored: InstanceRow,
) -> list[ScanRow]:
    stored_scan = stored.scan
    assert stored_scan
    if duplicate.kind is DuplicateKind.DAMAGED:
        row.damaged = row.superseded = True
        scan = row.scan or _create_scan(session, row, received.header)
        skip_scan(session, scan, f"a damaged copy of an object of scan {stored_scan.id}")
        return []
    stored.superseded = True
    if duplicate.has_same_pixels:
        row.pixel_source_id = stored.pixel_source_id or stored.id
    if duplicate.kind is DuplicateKind.CHANGED:
        row.scan = stored_scan
        if stored_scan.state is not ScanState.RETRACTED:
            _assign_instance(session, node, received, row)
        return []
    sender = Actor(row.caller, "DICOM")
    retracted = retract_scan(session, stored_scan, "it was sent again with a corrected identity", sender)
    scan = _assign_instance(session, node, received, row)
    scan.replaces_id = scan.replaces_id or stored_scan.id
    return retracted


def _assign_instance(session: Session, node: NodeSection, received: ReceivedInstance, row: InstanceRow) -> ScanRow:
    header = received.header
    if header and header.skip_reason and not row.scan:
        _assign_to_skipped_scan(session, row, header, str(received.rejection_note or header.skip_reason))
    elif header and received.is_complete:
        _StudyGrouper(session, node, row, header).regroup()
    else:
        # A worker determines the fault, and reports it if it can.
        (row.scan or _create_scan(session, row, header)).enqueue()
    assert row.scan
    return row.scan


def _assign_to_skipped_scan(session: Session, row: InstanceRow, header: Header, reason: str) -> None:
    """Share one scan among similar instances, so that the slices of a CT make one line in a list."""
    similar = select(ScanRow).filter_by(
        study_uid=header.study_uid, patient_id=header.patient.id, description=header.description, reason=reason
    )
    if scan := session.scalar(similar.limit(1)):
        row.scan = scan
    else:
        _create_scan(session, row, header).set_state(ScanState.SKIPPED, reason)


class _StudyGrouper:
    """Pairs a study's instances again after one is added, and moves them between its scans to match."""

    def __init__(self, session: Session, node: NodeSection, added: InstanceRow, header: Header) -> None:
        self._session = session
        self._node = node
        self._added = added
        study = {"study_uid": header.study_uid[:MAX_TEXT_LENGTH]}
        others = session.scalars(_PAIRABLE_INSTANCES, study).all() if header.study_uid else []
        self._rows = {Header.from_dict(row.header): row for row in others if row.header} | {header: added}
        self._used_scans: list[ScanRow] = []

    def regroup(self) -> None:
        previous_scans = {row.scan for row in self._rows.values() if row.scan}
        pairing = pair_instances(self._rows, skip_descriptions=self._node.skip_descriptions)
        # Largest first: when a pair is split, its scan stays with the view that has a new partner.
        for acquisition in sorted(pairing.acquisitions, key=lambda acquisition: -len(acquisition.headers)):
            self._assign_acquisition(acquisition)
        for skipped in pairing.skipped:
            self._assign_skipped(skipped.header, skipped.reason)
        for scan in previous_scans.difference(self._used_scans):
            skip_if_empty(self._session, scan)

    def _assign_acquisition(self, acquisition: Acquisition) -> None:
        rows = [self._rows[header] for header in acquisition.headers]
        scans = [self._rows[header].scan for header in (*acquisition.headers, *acquisition.copies)]
        unused = [scan for scan in scans if scan and scan not in self._used_scans]
        # Prefer a scan that has been reported, so that its next result supersedes that one.
        scan = min(unused, key=lambda scan: (not scan.results, scan.id), default=None)
        has_changed = scan is None or self._added in rows or set(scan.inputs) != set(rows)
        scan = scan or _create_scan(self._session, rows[0], acquisition.headers[0])
        self._used_scans.append(scan)
        if has_changed:
            for row in rows:
                row.scan = scan
            scan.view_version += 1
            scan.enqueue(wait_seconds=0 if acquisition.complete else self._node.pair_wait_seconds)

    def _assign_skipped(self, header: Header, reason: str) -> None:
        row = self._rows[header]
        if not row.scan or row.scan in self._used_scans:
            _create_scan(self._session, row, header).set_state(ScanState.SKIPPED, reason)
        elif row is self._added or not row.scan.results:
            skip_scan(self._session, row.scan, reason)


def _create_scan(session: Session, row: InstanceRow, header: Header | None) -> ScanRow:
    scan = ScanRow(state=ScanState.QUEUED, study_uid="", caller=row.caller, received_at=row.received_at)
    if header:
        _copy_header(header, scan)
    session.add(scan)
    row.scan = scan
    session.flush()
    return scan


def _copy_header(header: Header, scan: ScanRow) -> None:
    scan.acquired_on = header.study_date
    texts = {
        "study_uid": header.study_uid,
        "accession_number": header.accession_number,
        "patient_id": header.patient.id,
        "issuer": header.patient.issuer,
        "patient_name": header.patient.name,
        "description": header.description,
        "camera": header.camera,
    }
    for column, text in texts.items():
        setattr(scan, column, text[:MAX_TEXT_LENGTH])
