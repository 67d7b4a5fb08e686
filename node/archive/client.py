"""Study Root queries and retrievals, on an association that is re-established whenever it is lost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from pydicom import DataElement, Dataset
from pydicom.config import IGNORE
from pydicom.datadict import dictionary_VR
from pydicom.uid import NuclearMedicineImageStorage

from node.config import Archive, Caller, MoveReceiver, NodeSection
from node.dicom.scp.negotiation import ANALYSED_CLASSES
from node.dicom.scp.server import StorageScp
from node.dicom.scu import services
from node.dicom.scu.association import AssociationError, PeerAssociation, RequestedContext, RequestFailedError
from node.dicom.scu.services import FileCallback
from node.errors import NodeError
from pipeline.dicom.attributes import get_text
from pipeline.dicom.objects import TRANSFER_SYNTAXES

MODALITIES = ("NM", "OT")
"""Xeleris may send a scan as OT."""
_STUDY_KEYS = {
    "uid": "StudyInstanceUID",
    "accession": "AccessionNumber",
    "patient_id": "PatientID",
    "date": "StudyDate",
    "time": "StudyTime",
    "instances": "NumberOfStudyRelatedInstances",
}
"""The C-FIND return key of each field of `StudyRecord`."""
_PORT_POLL_SECONDS = 0.02


class ArchiveUnavailableError(AssociationError):
    """No study can be retrieved at present, so the remaining ones need not be requested."""


@dataclass(frozen=True, kw_only=True)
class StudyRecord:
    """A study-level C-FIND match. Any field but `uid` may be empty."""

    uid: str
    accession: str
    patient_id: str
    date: str
    time: str
    instances: str


class ArchiveClient:
    def __init__(self, node: NodeSection, archive: Archive, deadline: float) -> None:
        self._node = node
        self._archive = archive
        self._deadline = deadline
        self._association: PeerAssociation | None = None

    def find_studies(self, **keys: str) -> tuple[list[StudyRecord], bool]:
        """Return the studies that match `keys`, and whether the archive reported that the list is incomplete."""
        query = _make_identifier("STUDY", dict.fromkeys(_STUDY_KEYS.values(), "") | keys)
        with self._use_association() as association:
            matches, is_truncated = services.send_find(association, query)
        records = (
            StudyRecord(**{field: get_text(match, keyword) for field, keyword in _STUDY_KEYS.items()})
            for match in matches
        )
        return list({record.uid: record for record in records if record.uid}.values()), is_truncated

    def find_series(self, study_uid: str) -> list[str]:
        """Return the UIDs of the series that could hold a bone scan, which leaves out the CT of a SPECT/CT."""
        query = _make_identifier("SERIES", {"StudyInstanceUID": study_uid, "SeriesInstanceUID": "", "Modality": ""})
        with self._use_association() as association:
            matches, is_truncated = services.send_find(association, query)
            if is_truncated:
                matches += _find_series_by_modality(association, query)
            modalities = {get_text(match, "SeriesInstanceUID"): get_text(match, "Modality") for match in matches}
            return [
                uid
                for uid, modality in modalities.items()
                if modality == "NM" or (modality in ("", "OT") and _may_hold_nm_images(association, study_uid, uid))
            ]

    def retrieve_series(self, study_uid: str, series_uid: str, store_file: FileCallback) -> None:
        """Pass each instance of a series to `store_file`, by C-MOVE if it is configured and otherwise by C-GET."""
        identifier = _make_identifier("SERIES", {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid})
        with self._use_association() as association:
            if not (move := self._archive.move):
                services.send_get(association, identifier, store_file)
                return
            scp = self._bind_move_port(move, store_file)
            scp.start(_PORT_POLL_SECONDS)
            try:
                services.send_move(association, identifier, move.ae_title, scp.is_receiving)
            except RequestFailedError as error:
                raise RequestFailedError(
                    f"{error}; the archive must know {move.ae_title} at port {move.port}, "
                    "and the AE title that it stores under must be in node.allowed_callers"
                ) from error
            finally:
                scp.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._association:
            self._association.release()
            self._association = None

    @contextmanager
    def _use_association(self) -> Iterator[PeerAssociation]:
        association, self._association = self._association, None
        if association and not association.is_open():
            association.abort()
            association = None
        association = association or self._associate()
        try:
            yield association
        except RequestFailedError:
            self._association = association
            raise
        except BaseException:
            association.abort()
            raise
        self._association = association

    def _associate(self) -> PeerAssociation:
        contexts = make_archive_contexts(self._archive)
        try:
            association = PeerAssociation(self._node, self._archive, contexts, deadline=self._deadline)
        except AssociationError as error:
            raise ArchiveUnavailableError(str(error)) from error
        if problem := describe_missing_service(association, self._archive):
            association.release()
            raise ArchiveUnavailableError(problem)
        return association

    def _bind_move_port(self, move: MoveReceiver, store_file: FileCallback) -> StorageScp:
        """Wait for the port, which training and a running node each hold for one series at a time."""
        # Some archives store under another AE title than the one that answers queries.
        callers = (*self._node.allowed_callers, Caller(ae_title=self._archive.ae_title))
        overrides = {"allowed_callers": callers, "idle_timeout_seconds": self._archive.timeout_seconds}
        settings = self._node.model_copy(update=dict(move) | overrides)
        deadline = min(time.monotonic() + self._archive.timeout_seconds, self._deadline)
        while True:
            try:
                return StorageScp(settings, lambda chunks, _request: store_file(chunks))
            except NodeError as error:
                if time.monotonic() >= deadline:
                    raise ArchiveUnavailableError(str(error).replace("node.", "archive.move.", 2)) from error
                time.sleep(_PORT_POLL_SECONDS)


def make_archive_contexts(archive: Archive) -> list[RequestedContext]:
    """List the presentation contexts that queries and retrievals need."""
    if archive.move:
        return [services.FIND, services.MOVE]
    # An archive sends an instance as it is stored, so each transfer syntax needs a context of its own.
    syntaxes = dict.fromkeys((*services.UNCOMPRESSED_SYNTAXES, *TRANSFER_SYNTAXES))
    storage = [RequestedContext(uid, [syntax], as_scp=True) for uid in ANALYSED_CLASSES for syntax in syntaxes]
    return [services.FIND, services.GET, *storage]


def describe_missing_service(association: PeerAssociation, archive: Archive) -> str | None:
    """Name what retrieval needs and the archive did not accept, if anything."""
    if not association.accepts(services.FIND.sop_class):
        return "the archive does not offer Study Root C-FIND"
    if archive.move:
        if not association.accepts(services.MOVE.sop_class):
            return "the archive does not offer C-MOVE; without [archive.move], C-GET is used"
    elif not association.accepts(services.GET.sop_class):
        return "the archive does not offer C-GET; with [archive.move], C-MOVE is used"
    elif not association.accepts(NuclearMedicineImageStorage, as_scp=True):
        return (
            "the archive refuses the node the storage SCP role for NM images, which C-GET needs; "
            "with [archive.move], C-MOVE is used"
        )
    return None


def _find_series_by_modality(association: PeerAssociation, query: Dataset) -> list[Dataset]:
    """Query once for each modality, for a study with more series than the archive lists at once."""
    matches = []
    for modality in MODALITIES:
        query.Modality = modality
        result = services.send_find(association, query)
        if result.is_truncated:
            raise RequestFailedError("the study has more series than the archive will list")
        matches += result.matches
    return matches


def _may_hold_nm_images(association: PeerAssociation, study_uid: str, series_uid: str) -> bool:
    """Check the SOP classes of a series of modality OT, since most of those are scanned documents."""
    keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid, "SOPInstanceUID": "", "SOPClassUID": ""}
    images = services.send_find(association, _make_identifier("IMAGE", keys)).matches
    return any(get_text(image, "SOPClassUID") in ("", NuclearMedicineImageStorage) for image in images)


def _make_identifier(level: str, keys: dict[str, str]) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in keys.items():
        # pydicom's warning about an invalid value would print it, and it may be a patient ID.
        identifier.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=IGNORE))
    return identifier
