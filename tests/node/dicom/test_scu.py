import select
import socket
import struct

import pytest
from pydicom import Dataset, FileMetaDataset, uid

from node.config import NodeSection, Peer
from node.dicom.connection import wrap_socket
from node.dicom.scu import services
from node.dicom.scu.association import AssociationError, PeerAssociation
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.faulty_peers import FaultyArchive, FaultyPacs, run_slow_link
from tests.servers import LOOPBACK, TIMEOUT_SECONDS, StoreScp


def store_instance(directory, peer, size=2):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    dataset.EncapsulatedDocument = bytes(size)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.save_as(path := directory / "instance.dcm", enforce_file_format=True)
    contexts = services.make_storage_contexts([dataset.SOPClassUID])
    with PeerAssociation(NodeSection(), Peer(**peer), contexts) as association:
        services.send_store(association, path)


def test_send_store_outlasts_the_timeout_on_a_slow_steady_link(tmp_path):
    with StoreScp(tmp_path / "pacs") as pacs, run_slow_link(pacs.port, 800_000) as port:
        store_instance(tmp_path, pacs.peer | {"port": port, "timeout_seconds": 2}, size=3_000_000)
        assert len(pacs.wait_for_instances(1)) == 1


def test_send_store_counts_the_duplicate_status_as_success(tmp_path):
    with FaultyPacs(lambda dataset: 0x0111).serve() as pacs:
        store_instance(tmp_path, pacs.peer)
    assert len(pacs.received_uids) == 1


def test_association_reports_a_reset_right_after_connecting(tmp_path, monkeypatch):
    def reset_then_wrap(raw_socket, *arguments, **options):
        with listener.accept()[0] as accepted:
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        select.select([raw_socket], [], [], TIMEOUT_SECONDS)
        return wrap_socket(raw_socket, *arguments, **options)

    monkeypatch.setattr("node.dicom.scu.association.wrap_socket", reset_then_wrap)
    with socket.create_server((LOOPBACK, 0)) as listener, pytest.raises(AssociationError, match="cannot send"):
        store_instance(tmp_path, {"ae_title": "PACS", "host": LOOPBACK, "port": listener.getsockname()[1]})


def test_send_get_disconnects_on_an_oversized_instance():
    dataset = make_nm_dataset(make_phantom())
    identifier = Dataset()
    identifier.StudyInstanceUID = dataset.StudyInstanceUID
    contexts = [services.GET, services.GET._replace(sop_class=dataset.SOPClassUID, as_scp=True)]
    dataset.EncapsulatedDocument = bytes(2_000_000)
    with FaultyArchive([dataset]).serve() as archive:
        association = PeerAssociation(NodeSection(max_object_megabytes=1), Peer(**archive.peer), contexts)
        with pytest.raises(AssociationError, match="max_object_megabytes"):
            services.send_get(association, identifier, lambda chunks: pytest.fail("the instance was accepted"))
