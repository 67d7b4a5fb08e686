"""DICOM peers with injectable faults that no real server shows on demand."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from socketserver import TCPServer

from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, NuclearMedicineImageStorage
from pynetdicom import AE, evt
from pynetdicom.sop_class import (
    StudyRootQueryRetrieveInformationModelFind,
    StudyRootQueryRetrieveInformationModelGet,
    StudyRootQueryRetrieveInformationModelMove,
    Verification,
)

from node.dicom.verification import SOP_CLASSES
from tests.servers import LOOPBACK, find_free_port

HANG, ABORT = "hang", "abort"


@contextmanager
def run_slow_link(target_port, bytes_per_second):
    """Forward connections to `target_port` at a steady rate in each direction, and yield the port to connect to."""

    def forward(source, sink):
        with suppress(OSError):
            while chunk := source.recv(8192):
                sink.sendall(chunk)
                time.sleep(len(chunk) / bytes_per_second)
            sink.shutdown(socket.SHUT_WR)

    def accept_connections():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection((LOOPBACK, target_port))
                connections.extend(ends)
                for direction in (ends, ends[::-1]):
                    threading.Thread(target=forward, args=direction, daemon=True).start()

    connections = []
    with socket.create_server((LOOPBACK, 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)
    for connection in connections:
        connection.close()


class FaultyPeer:
    def __init__(self):
        self.port = find_free_port()
        self.peer = {"ae_title": "PACS", "host": LOOPBACK, "port": self.port}
        self.association_count = 0
        self.released = threading.Event()
        """Set it to end every `HANG`."""

    @contextmanager
    def run_server(self, ae, *handlers):
        ae.add_supported_context(Verification)
        handlers = [(evt.EVT_ACCEPTED, self._count_association), *handlers]
        server = ae.make_server((LOOPBACK, self.port), evt_handlers=handlers)
        server.service_actions = lambda: None  # It would run the garbage collector every sixty polls.
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield self
        finally:
            self.released.set()
            TCPServer.shutdown(server)
            server.server_close()
            ae.shutdown()

    def inject_fault(self, fault, event):
        if fault == HANG:
            self.released.wait()
        elif fault == ABORT:
            event.assoc.abort()

    def _count_association(self, _event):
        self.association_count += 1


class FaultyPacs(FaultyPeer):
    """A storage SCP. `get_response(dataset)` returns a status, `HANG` or `ABORT`, and may be replaced at any time."""

    def __init__(self, get_response=lambda dataset: 0):
        super().__init__()
        self.get_response = get_response
        self.received_uids, self.stored_uids = [], []

    def serve(self, *, rejected_class=None):
        ae = AE()
        for sop_class in set(SOP_CLASSES.values()) - {rejected_class}:
            ae.add_supported_context(sop_class)
        return self.run_server(ae, (evt.EVT_C_STORE, self._handle_store))

    def _handle_store(self, event):
        self.received_uids.append(event.dataset.SOPInstanceUID)
        response = self.get_response(event.dataset)
        if response in (HANG, ABORT):
            self.inject_fault(response, event)
            return 0xC000
        if response in (0, 0xB000):
            self.stored_uids.append(event.dataset.SOPInstanceUID)
        return response


class FaultyArchive(FaultyPeer):
    """A query/retrieve SCP with one instance a study. `faults` maps an accession number to its next C-GETs' faults."""

    def __init__(self, datasets, *, faults=None, store_ae_title="PACS", move_port=None):
        super().__init__()
        self.datasets = datasets
        self.faults = faults or {}
        self.store_ae_title = store_ae_title
        self.move_port = move_port
        self.retrieved_accessions = []

    def serve(self, *, supports_get=True, grants_storage_role=True):
        ae = AE(self.store_ae_title)
        ae.add_supported_context(StudyRootQueryRetrieveInformationModelFind)
        ae.add_supported_context(StudyRootQueryRetrieveInformationModelMove)
        if supports_get:
            ae.add_supported_context(StudyRootQueryRetrieveInformationModelGet)
        roles = {"scu_role": False, "scp_role": True} if grants_storage_role else {}
        ae.add_supported_context(NuclearMedicineImageStorage, ExplicitVRLittleEndian, **roles)
        ae.add_requested_context(NuclearMedicineImageStorage, ExplicitVRLittleEndian)
        return self.run_server(
            ae,
            (evt.EVT_C_FIND, self._handle_find),
            (evt.EVT_C_GET, self._handle_get),
            (evt.EVT_C_MOVE, self._handle_move),
        )

    def _find_matches(self, event):
        keys = [key for key in ("AccessionNumber", "StudyInstanceUID") if event.identifier.get(key)]
        return [item for item in self.datasets if all(item.get(key) == event.identifier.get(key) for key in keys)]

    def _handle_find(self, event):
        for dataset in self._find_matches(event):
            match = Dataset()
            match.update({key.keyword: dataset.get(key.keyword) for key in event.identifier})
            yield 0xFF00, match

    def _handle_get(self, event):
        (dataset,) = self._find_matches(event)
        self.retrieved_accessions.append(dataset.AccessionNumber)
        yield 1
        faults = self.faults.get(dataset.AccessionNumber)
        if not faults:
            yield 0xFF00, dataset
        elif isinstance(fault := faults.pop(0), int):
            yield fault, None
        else:
            self.inject_fault(fault, event)

    def _handle_move(self, event):
        yield LOOPBACK, self.move_port
        yield from self._handle_get(event)
