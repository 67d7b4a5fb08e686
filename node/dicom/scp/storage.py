"""The C-STORE handler. It reports success only once the instance is durable, and never parses the data set."""

import functools
import io
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import encode_file_meta
from pynetdicom.pdu import P_DATA_TF
from pynetdicom.pdu_primitives import SOPClassCommonExtendedNegotiation
from pynetdicom.service_class import StorageServiceClass
from sqlalchemy.exc import SQLAlchemyError

from node.config import MEGABYTE
from node.dicom import internals
from node.dicom.connection import Connection
from node.dicom.scp.negotiation import VERIFICATION
from node.errors import NodeError
from node.logs import describe_error

log = logging.getLogger(__name__)

SUCCESS, OUT_OF_RESOURCES, INVALID_SOP_INSTANCE = 0x0000, 0xA700, 0x0117
MAX_COMMAND_BYTES = 65_536
MAX_UID_LENGTH = 64
_MAX_ERROR_COMMENT_LENGTH = 64
_IN_MEMORY_BYTES = 2 * 2**20
_FILE_PREFIX = bytes(128) + b"DICM"


@dataclass(frozen=True, kw_only=True)
class StoreRequest:
    """What is known of an instance before it is parsed."""

    caller: str
    sop_instance_uid: str


StoreCallback = Callable[[Iterable[bytes], StoreRequest], None]
"""Makes a DICOM file, given in chunks, durable. It leaves nothing behind if it raises."""


class _SpooledDataset(io.BytesIO):
    """A size-limited buffer for an incoming data set. pynetdicom requires a `BytesIO`."""

    def __init__(self, max_megabytes: int) -> None:
        self._max_megabytes = max_megabytes
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._error: Exception | None = None

    def write(self, content: Any) -> int:
        """Append `content`, deferring any error: a sender reads the response only after it has sent everything."""
        if not self._error and self._file.tell() + len(content) > self._max_megabytes * MEGABYTE:
            self._error = NodeError(f"larger than node.max_object_megabytes, {self._max_megabytes}")
        if not self._error:
            try:
                self._file.write(content)
            except OSError as error:
                self._error = error
        return len(content)

    def read_chunks(self) -> Iterator[bytes]:
        if self._error:
            raise self._error
        self._file.seek(0)
        return iter(functools.partial(self._file.read, _IN_MEMORY_BYTES), b"")

    def close(self) -> None:
        self._file.close()


class StoreHandler:
    """Serves the C-STORE requests of one association."""

    def __init__(
        self, connection: Connection, store: StoreCallback, max_megabytes: int, on_refusal: Callable[[str], None]
    ) -> None:
        self._connection = connection
        self._store = store
        self._max_megabytes = max_megabytes
        self._on_refusal = on_refusal

    def bind(self, association: Association) -> None:
        association.bind(evt.EVT_SOP_COMMON, _declare_storage_classes)
        association.bind(evt.EVT_PDU_RECV, self._limit_message)
        association.bind(evt.EVT_C_STORE, self._handle_store)

    def _limit_message(self, event: evt.Event) -> None:
        """Bound the memory of the message that pynetdicom is about to add this PDU to."""
        association = event.assoc
        if not isinstance(event.pdu, P_DATA_TF):
            return
        internals.set_dataset_buffer(association, lambda: _SpooledDataset(self._max_megabytes))
        # A caller has at most one request outstanding, so a longer queue is a flood.
        if (
            internals.get_command_size(association) > MAX_COMMAND_BYTES
            or internals.count_queued_requests(association) > 1
        ):
            log.warning("aborted %r: its commands are too long or too many", association.requestor.ae_title)
            association.abort(block=False)

    def _handle_store(self, event: evt.Event) -> int | Dataset:
        request, caller = event.request, event.assoc.requestor.ae_title
        assert isinstance(request, C_STORE) and isinstance(request.DataSet, _SpooledDataset)
        instance_uid = str(request.AffectedSOPInstanceUID)
        self._connection.is_processing = True
        try:
            if len(instance_uid) > MAX_UID_LENGTH:
                reason = f"SOP Instance UID has {len(instance_uid)} characters; the limit is {MAX_UID_LENGTH}"
                return self._refuse(INVALID_SOP_INSTANCE, reason, comment=reason)
            chunks = itertools.chain([_FILE_PREFIX, encode_file_meta(event.file_meta)], request.DataSet.read_chunks())
            self._store(chunks, StoreRequest(caller=caller, sop_instance_uid=instance_uid))
        except (NodeError, OSError, SQLAlchemyError) as error:
            comment = str(error) if isinstance(error, NodeError) else "cannot write to disk or database"
            return self._refuse(OUT_OF_RESOURCES, describe_error(error), comment=comment)
        except Exception:
            # pynetdicom answers with a failure status, but its own log is silenced.
            log.exception("could not store an object from %r", caller)
            raise
        finally:
            request.DataSet.close()
            self._connection.record_activity()
            self._connection.is_processing = False
        return SUCCESS

    def _refuse(self, status: int, reason: str, *, comment: str) -> Dataset:
        self._on_refusal(f"refused an object: {reason}")
        response = Dataset()
        response.Status = status
        response.ErrorComment = comment.encode("ascii", "replace").decode()[:_MAX_ERROR_COMMENT_LENGTH]
        return response


def _declare_storage_classes(event: evt.Event) -> dict[UID, SOPClassCommonExtendedNegotiation]:
    """Assign the accepted classes to the storage service. pynetdicom aborts on one that it does not list."""
    items = {}
    for context in event.assoc.acceptor.supported_contexts:
        if context.abstract_syntax and context.abstract_syntax != VERIFICATION:
            item = items[context.abstract_syntax] = SOPClassCommonExtendedNegotiation()
            item.sop_class_uid, item.service_class_uid = context.abstract_syntax, UID(StorageServiceClass.uid)
    return items
