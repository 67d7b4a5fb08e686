"""Applies incoming rejection notes (IHE Imaging Object Change Management) to the scans whose instances they name."""

from dataclasses import dataclass
from typing import Self

from pydicom import Dataset
from pydicom.uid import KeyObjectSelectionDocumentStorage
from sqlalchemy import select
from sqlalchemy.orm import Session

from node.accounts.audit import Actor
from node.delivery.retraction import retract_scan
from node.storage.database.scans import InstanceRow, ScanRow, ScanState
from node.storage.identity import load_headers
from pipeline.dicom.attributes import get_items, get_text
from pipeline.dicom.identity import is_same_patient

_QUALITY_CODE = "113001"
_REASONS = {
    _QUALITY_CODE: "quality reasons",
    "113037": "patient safety reasons",
    "113038": "an incorrect modality worklist entry",
}
"""The document titles that have an effect. DCM 113039, an expired retention period, says nothing against a scan."""


@dataclass(frozen=True)
class RejectionNote:
    code: str
    instance_uids: list[str]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self | None:
        """Return None unless `dataset` is a rejection note with a title that has an effect."""
        if get_text(dataset, "SOPClassUID") != KeyObjectSelectionDocumentStorage:
            return None
        titles = get_items(dataset, "ConceptNameCodeSequence")
        codes = [get_text(title, "CodeValue") for title in titles if get_text(title, "CodingSchemeDesignator") == "DCM"]
        if not codes or codes[0] not in _REASONS:
            return None
        studies = get_items(dataset, "CurrentRequestedProcedureEvidenceSequence")
        series = [item for study in studies for item in get_items(study, "ReferencedSeriesSequence")]
        instance_uids = {
            get_text(reference, "ReferencedSOPInstanceUID")
            for item in (*series, *get_items(dataset, "ContentSequence"))
            for reference in get_items(item, "ReferencedSOPSequence")
        }
        return cls(codes[0], sorted(instance_uids - {""}))

    def __str__(self) -> str:
        return f"a rejection note for {_REASONS[self.code]} (DCM {self.code})"


def apply_rejection_notes(session: Session, instance: InstanceRow) -> list[ScanRow]:
    """Apply `instance` if it is a note, or else the earlier notes of its study. Return the scans that they retract."""
    if instance.rejection_note:
        return _apply_note(session, instance, require_same_patient=False)
    if not instance.scan or instance.scan.state is ScanState.SKIPPED:
        return []
    in_study = select(InstanceRow).join(InstanceRow.scan).filter_by(study_uid=instance.scan.study_uid)
    notes = session.scalars(in_study.where(InstanceRow.rejection_note.is_not(None))).all()
    # An instance that follows its note under another identity is the corrected version.
    return [scan for note in notes for scan in _apply_note(session, note, require_same_patient=True)]


def _apply_note(session: Session, note_row: InstanceRow, *, require_same_patient: bool) -> list[ScanRow]:
    note, [note_header] = RejectionNote(**(note_row.rejection_note or {})), load_headers([note_row])
    named_uids = set(note.instance_uids)
    in_study = select(InstanceRow).join(InstanceRow.scan).filter_by(study_uid=note_header.study_uid)
    # A note about the study's CT or a screen save, which are skipped, says nothing against its bone scan.
    candidates = session.scalars(in_study.where(ScanRow.state != ScanState.SKIPPED)).all()
    named = [row for row in candidates if row.sop_instance_uid in named_uids]
    # After a correction the node holds a UID under two identities, and the note is about the one that it names.
    same_patient = [
        row
        for row in named
        if any(is_same_patient(note_header.patient, header.patient, same_study=True) for header in load_headers([row]))
    ]
    sender, retracted = Actor(note_row.caller, "DICOM"), []
    for scan in (row.scan for row in (same_patient if same_patient or require_same_patient else named)):
        if not scan or scan.state is ScanState.RETRACTED:
            continue
        if note.code != _QUALITY_CODE:
            retracted += retract_scan(session, scan, f"{sender.name} sent {note}", sender)
        elif not scan.flag:
            scan.flag = f"{sender.name} sent {note} that names an image of this scan."
            sender.log(session, "flagged", str(note), scan=scan)
    return retracted
