"""C-ECHO, C-STORE, C-FIND, C-GET and C-MOVE requests. Each raises `RequestFailedError` or `AssociationError`."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pydicom import Dataset, dcmread
from pydicom.errors import InvalidDicomError
from pydicom.filereader import read_file_meta_info
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import evt
from pynetdicom.status import (
    GENERAL_STATUS,
    QR_FIND_SERVICE_CLASS_STATUS,
    QR_GET_SERVICE_CLASS_STATUS,
    QR_MOVE_SERVICE_CLASS_STATUS,
    STATUS_PENDING,
    STATUS_WARNING,
    STORAGE_SERVICE_CLASS_STATUS,
    StatusDictType,
    code_to_category,
)

from node.dicom.scp.negotiation import VERIFICATION
from node.dicom.scp.storage import OUT_OF_RESOURCES, SUCCESS
from node.dicom.scu.association import AssociationError, PeerAssociation, RequestedContext, RequestFailedError

UNCOMPRESSED_SYNTAXES = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)
ECHO = RequestedContext(VERIFICATION, UNCOMPRESSED_SYNTAXES)
# The Study Root query/retrieve information model.
FIND = RequestedContext("1.2.840.10008.5.1.4.1.2.2.1", UNCOMPRESSED_SYNTAXES)
MOVE = RequestedContext("1.2.840.10008.5.1.4.1.2.2.2", UNCOMPRESSED_SYNTAXES)
GET = RequestedContext("1.2.840.10008.5.1.4.1.2.2.3", UNCOMPRESSED_SYNTAXES)
MAX_MATCHES = 50_000
"""For one query."""
_DUPLICATE_SOP_INSTANCE = 0x0111

FileCallback = Callable[[Iterable[bytes]], None]
"""Stores a DICOM file, given in chunks, or raises `OSError`."""


class FindResult(NamedTuple):
    matches: list[Dataset]
    is_truncated: bool
    """The query ended without success. Many archives also cap their matches without saying so."""


def make_storage_contexts(sop_classes: Iterable[str]) -> list[RequestedContext]:
    """Propose each syntax separately, so that a peer that prefers implicit VR still accepts the stored bytes."""
    return [
        RequestedContext(sop_class, [syntax])
        for sop_class in sorted(set(sop_classes))
        for syntax in UNCOMPRESSED_SYNTAXES
    ]


def send_echo(association: PeerAssociation) -> None:
    with association.request(ECHO.sop_class) as requestor:
        _require_success(_get_status(requestor.send_c_echo(), association), GENERAL_STATUS)


def send_store(association: PeerAssociation, path: Path) -> None:
    """Store the file at `path`. A warning, or the status that the peer has the instance already, counts as success."""
    try:
        meta = read_file_meta_info(path)
        sop_class = meta.MediaStorageSOPClassUID
        content = path if association.accepts(sop_class, meta.TransferSyntaxUID) else dcmread(path)
        with association.request(sop_class) as requestor:
            response = requestor.send_c_store(content)
    except (OSError, InvalidDicomError, AttributeError, ValueError) as error:
        raise RequestFailedError(f"the stored file {path.name} is missing or damaged") from error
    status = _get_status(response, association)
    if status != _DUPLICATE_SOP_INSTANCE and code_to_category(status) != STATUS_WARNING:
        _require_success(status, STORAGE_SERVICE_CLASS_STATUS)


def send_find(association: PeerAssociation, query: Dataset) -> FindResult:
    with association.request(FIND.sop_class) as requestor:
        matches, status = _read_responses(requestor.send_c_find(query, FIND.sop_class), association)
    if not matches:
        _require_success(status, QR_FIND_SERVICE_CLASS_STATUS)
    return FindResult(matches, is_truncated=status != SUCCESS)


def send_get(association: PeerAssociation, identifier: Dataset, store_file: FileCallback) -> None:
    """Retrieve instances into `store_file`, and raise unless all of them arrived."""

    def handle_store(event: evt.Event) -> int:
        try:
            store_file([event.encoded_dataset()])
        except OSError:
            return OUT_OF_RESOURCES
        return SUCCESS

    with association.request(GET.sop_class) as requestor:
        requestor.bind(evt.EVT_C_STORE, handle_store)
        _, status = _read_responses(requestor.send_c_get(identifier, GET.sop_class), association)
    _require_success(status, QR_GET_SERVICE_CLASS_STATUS)


def send_move(
    association: PeerAssociation, identifier: Dataset, destination: str, is_receiving: Callable[[], bool]
) -> None:
    """Have instances stored to the AE title `destination`, and raise unless the peer reports that all were.

    The peer may be silent on this association for as long as `is_receiving()` is true.
    """
    with association.request(MOVE.sop_class, is_receiving) as requestor:
        _, status = _read_responses(requestor.send_c_move(identifier, destination, MOVE.sop_class), association)
    _require_success(status, QR_MOVE_SERVICE_CLASS_STATUS)


def _read_responses(
    responses: Iterator[tuple[Dataset, Dataset | None]], association: PeerAssociation
) -> tuple[list[Dataset], int]:
    """Return the identifiers of the pending responses, and the final status."""
    identifiers = []
    for response, identifier in responses:
        status = _get_status(response, association)
        if identifier is not None and code_to_category(status) == STATUS_PENDING:
            identifiers.append(identifier)
        if len(identifiers) > MAX_MATCHES:
            raise AssociationError(f"the peer gave over {MAX_MATCHES:,} answers to one query")
    return identifiers, status


def _get_status(response: Dataset, association: PeerAssociation) -> int:
    if "Status" not in response:
        raise association.abort_with_error()
    return int(response.Status)


def _require_success(status: int, meanings: StatusDictType) -> None:
    if status != SUCCESS:
        # The peer's ErrorComment is left out because it may name the patient.
        _, meaning = meanings.get(status, ("", ""))
        raise RequestFailedError(f"the peer answered {status:04X}" + (f" ({meaning})" if meaning else ""))
