import contextlib
import errno
import random
import socket
import struct
import subprocess
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydicom import Dataset, FileMetaDataset, dcmread, uid
from pynetdicom import AE, sop_class
from pynetdicom.dsutils import encode_file_meta

from node.config import NodeSection
from node.dicom.rejections import MAX_ENTRIES, RejectionLog
from node.dicom.scp import server
from node.dicom.scp.server import StorageScp
from node.dicom.scp.storage import StoreRequest
from node.errors import NodeError
from node.storage.directory import OBJECTS, DataDirectory
from pipeline.dicom.objects import TRANSFER_SYNTAXES
from tests.certificates import make_self_signed_certificate
from tests.servers import LOOPBACK, TIMEOUT_SECONDS, find_free_port, find_program, wait_until

NM = uid.NuclearMedicineImageStorage
XELERIS_PRIVATE = "1.2.840.113619.4.27"
ASSOCIATE_AC, DATA, ABORT = 2, 4, 7


class ScpFixture:
    """A storage SCP that only writes files."""

    def __init__(self, path, **keys):
        self.path = path
        self.port = find_free_port()
        self.directory = DataDirectory(path / "data")
        self.directory.create()
        self.rejections = RejectionLog()
        self.is_disk_full = False
        self.requests = []
        node = NodeSection.model_validate({"port": self.port, "allowed_callers": ["XELERIS"]} | keys)
        self.scp = StorageScp(node, self.store, self.rejections)
        self.scp.start()

    def store(self, content, request):
        self.requests.append(request)
        if self.is_disk_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        self.directory.write_files(OBJECTS, content)

    def list_files(self):
        return list((self.directory / OBJECTS).iterdir())

    def run_dcmtk(self, name, *options, files=(), caller="XELERIS", called="BONESCAN"):
        command = [find_program(name), "-v", "-aet", caller, "-aec", called, *options, LOOPBACK, str(self.port), *files]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def write_instance(self, size=1000):
        dataset = make_instance(size)
        dataset.save_as(path := self.path / dataset.SOPInstanceUID, enforce_file_format=True)
        return path

    @contextlib.contextmanager
    def associate(self, *contexts):
        entity = AE("XELERIS")
        for context in contexts:
            entity.add_requested_context(*context)
        association = entity.associate(LOOPBACK, self.port, ae_title="BONESCAN")
        yield association
        association.release()

    def connect(self):
        return socket.create_connection((LOOPBACK, self.port), TIMEOUT_SECONDS)

    def open_raw_association(self):
        connection = self.connect()
        connection.sendall(encode_association_request())
        assert read_pdu(connection)[0] == ASSOCIATE_AC
        return connection


@pytest.fixture
def start_scp(tmp_path):
    with contextlib.ExitStack() as stack:

        def start_scp(**keys):
            site = ScpFixture(tmp_path, **keys)
            stack.callback(site.scp.stop)
            return site

        yield start_scp


def make_instance(size=1000, sop_class_uid=NM):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class_uid, uid.generate_uid()
    dataset.EncapsulatedDocument = random.Random(size).randbytes(size)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def encode_pdu(type_code, body):
    return struct.pack(">BxL", type_code, len(body)) + body


def encode_item(type_code, content):
    return struct.pack(">BxH", type_code, len(content)) + content


def encode_association_request():
    context = b"\1\0\0\0" + encode_item(0x30, NM.encode()) + encode_item(0x40, uid.ExplicitVRLittleEndian.encode())
    titles = struct.pack(">H2x16s16s32x", 1, b"BONESCAN".ljust(16), b"XELERIS".ljust(16))
    user = encode_item(0x51, struct.pack(">L", 16384)) + encode_item(0x52, b"1.2.3")
    return encode_pdu(
        1, titles + encode_item(0x10, b"1.2.840.10008.3.1.1.1") + encode_item(0x20, context) + encode_item(0x50, user)
    )


def encode_fragment(flags, content):
    return encode_pdu(DATA, struct.pack(">LBB", len(content) + 2, 1, flags) + content)


def encode_store_command(instance_uid=b"1.2.34"):
    values = {
        0x2: NM.encode() + b"\0",
        0x100: b"\1\0",
        0x110: b"\1\0",
        0x700: bytes(2),
        0x800: b"\1\0",
        0x1000: instance_uid,
    }
    return encode_fragment(
        3, b"".join(struct.pack("<HHL", 0, tag, len(value)) + value for tag, value in values.items())
    )


def read_pdu(connection):
    """Return the type and body of a PDU that is small enough to arrive in one segment."""
    type_code, length = struct.unpack(">BxL", connection.recv(6))
    return type_code, connection.recv(length)


def read_to_end(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass


def encode_status(value):
    return struct.pack("<HHLH", 0, 0x900, 2, value)


def test_store_writes_the_instance_as_sent(start_scp):
    site = start_scp()
    sent = site.write_instance(size=700_000)
    assert site.run_dcmtk("echoscu").returncode == 0
    assert "Response (Success)" in site.run_dcmtk("storescu", files=[sent]).stdout
    [stored] = map(dcmread, site.list_files())
    assert stored == dcmread(sent)
    assert stored.file_meta.MediaStorageSOPInstanceUID == stored.SOPInstanceUID
    assert site.list_files()[0].read_bytes()[132:].startswith(encode_file_meta(stored.file_meta))


def test_store_numbers_instances_per_association(start_scp):
    site = start_scp()
    files = [site.write_instance() for _ in range(3)]
    site.run_dcmtk("storescu", files=files[:2])
    site.run_dcmtk("storescu", files=files[2:])
    assert site.requests == [StoreRequest(caller="XELERIS", sop_instance_uid=file.name) for file in files]


@pytest.mark.parametrize(
    ("titles", "caller_message", "log_message"),
    [
        ({"caller": "STRANGER"}, "Calling AE Title Not Recognized", "not in node.allowed_callers"),
        ({"caller": "FAR"}, "Calling AE Title Not Recognized", "another address"),
        ({"called": "OTHER"}, "Called AE Title Not Recognized", "it called 'OTHER'"),
    ],
)
def test_rejection_reason_reaches_the_caller_and_the_log(start_scp, caplog, titles, caller_message, log_message):
    near, far = {"ae_title": "XELERIS", "address": "127.0.0.0/8"}, {"ae_title": "FAR", "address": "192.0.2.7"}
    site = start_scp(allowed_callers=[near, far])
    assert caller_message in site.run_dcmtk("echoscu", **titles).stdout
    assert log_message in caplog.text
    site.run_dcmtk("echoscu", **titles)
    (rejection,) = site.rejections.list_recent()
    assert (rejection.ae_title, rejection.address) == (titles.get("caller", "XELERIS"), LOOPBACK)
    assert log_message in rejection.reason and rejection.count == 2
    assert site.run_dcmtk("echoscu").returncode == 0


def test_negotiation_accepts_exactly_the_decodable_syntaxes(start_scp):
    with start_scp().associate(*[(NM, syntax) for syntax in (*TRANSFER_SYNTAXES, uid.MPEG2MPML)]) as association:
        assert [context.transfer_syntax[0] for context in association.accepted_contexts] == list(TRANSFER_SYNTAXES)


def test_negotiation_prefers_lossless_explicit_vr(start_scp):
    offer = [uid.JPEG2000, uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian]
    with start_scp().associate((NM, offer)) as association:
        assert association.accepted_contexts[0].transfer_syntax == [uid.ExplicitVRLittleEndian]


def test_negotiation_accepts_any_storage_class_but_not_commitment(start_scp):
    site = start_scp()
    curve = "1.2.840.10008.5.1.4.1.1.9"
    stored = [XELERIS_PRIVATE, curve, uid.EncapsulatedPDFStorage, uid.CTImageStorage, uid.HangingProtocolStorage]
    declined = [sop_class.StorageCommitmentPushModel, "1.2.840.10008.1.20.2", sop_class.ModalityWorklistInformationFind]
    with site.associate(*[(class_uid, uid.ExplicitVRLittleEndian) for class_uid in stored + declined]) as association:
        assert [context.abstract_syntax for context in association.accepted_contexts] == stored
        assert association.send_c_store(make_instance(sop_class_uid=XELERIS_PRIVATE)).Status == 0


def test_store_never_uses_the_uid_as_file_name(start_scp, tmp_path):
    site = start_scp()
    with site.open_raw_association() as connection:
        connection.sendall(encode_store_command(b"../../escaped\xff") + encode_fragment(2, b"data"))
        assert encode_status(0) in read_pdu(connection)[1]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == site.list_files() != []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_store_refuses_an_overlong_uid_with_its_cause_and_accepts_the_next(start_scp):
    site = start_scp()
    with site.open_raw_association() as connection:
        connection.sendall(encode_store_command(b"1." * 34 + b"23") + encode_fragment(2, b"data"))
        _, response = read_pdu(connection)
        assert encode_status(0x0117) in response and b"UID has 70 characters" in response
        assert not site.list_files()
        connection.sendall(encode_store_command() + encode_fragment(2, b"data"))
        assert encode_status(0) in read_pdu(connection)[1]
    assert "70 characters" in site.rejections.list_recent()[0].reason


def test_rejection_log_keeps_only_the_latest_entries():
    rejections = RejectionLog()
    for index in (*range(MAX_ENTRIES), 0, MAX_ENTRIES):
        rejections.record(f"AE{index}", LOOPBACK, "unknown")
    titles = [entry.ae_title for entry in rejections.list_recent()]
    assert titles[:2] == [f"AE{MAX_ENTRIES}", "AE0"] and len(titles) == MAX_ENTRIES and "AE1" not in titles


def test_store_refuses_an_oversized_instance_in_bounded_memory(start_scp):
    site = start_scp(max_object_megabytes=1)
    part = encode_fragment(0, bytes(2**17))
    with site.open_raw_association() as connection:
        tracemalloc.start()
        for content in (encode_store_command(), *[part] * 500, encode_fragment(2, b"data")):
            connection.sendall(content)
        assert encode_status(0xA700) in read_pdu(connection)[1]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 4 * 2**20
        assert not site.list_files()
        connection.sendall(encode_store_command() + encode_fragment(2, b"data"))
        assert encode_status(0) in read_pdu(connection)[1]


def test_store_refuses_on_a_write_error(start_scp):
    site = start_scp()
    site.is_disk_full = True
    assert "OutOfResources" in site.run_dcmtk("storescu", files=[site.write_instance(size=300_000)]).stdout


def test_scp_leaks_nothing_after_a_dropped_or_idle_sender(start_scp):
    site = start_scp(idle_timeout_seconds=3)
    threads = threading.active_count()
    with (
        site.open_raw_association() as dropped,
        site.open_raw_association() as silent,
        site.open_raw_association() as stalled,
        site.connect() as unused,
    ):
        for connection in (dropped, silent):
            connection.sendall(encode_store_command() + encode_fragment(0, bytes(1000)))
        stalled.sendall(encode_store_command()[:10])
        dropped.close()
        for connection in (silent, stalled, unused):
            read_to_end(connection)
    wait_until(lambda: threading.active_count() <= threads)
    assert not site.list_files()


def test_scp_evicts_the_oldest_pending_connection(start_scp, monkeypatch):
    monkeypatch.setattr(server, "MAX_PENDING_CONNECTIONS", 5)
    site = start_scp()
    with contextlib.ExitStack() as stack:
        first, *_ = [stack.enter_context(site.connect()) for _ in range(20)]
        assert site.run_dcmtk("echoscu").returncode == 0
        assert first.recv(1) == b""


def test_scp_rejects_transiently_past_the_association_limit(start_scp, monkeypatch):
    monkeypatch.setattr(server, "MAX_ASSOCIATIONS", 1)
    site = start_scp()
    with site.associate((NM,)):
        assert "Local Limit Exceeded" in site.run_dcmtk("echoscu").stdout
    wait_until(lambda: site.run_dcmtk("echoscu").returncode == 0)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_scp_survives_corrupted_pdus(start_scp):
    site = start_scp()
    threads = threading.active_count()

    def send_corrupted(seed):
        rng, corrupts_request = random.Random(seed), seed % 2
        content = bytearray(
            encode_association_request() if corrupts_request else encode_store_command() + encode_fragment(2, b"data")
        )
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(len(content))] = rng.choice([0, 1, 255, rng.randrange(256)])
        with site.connect() if corrupts_request else site.open_raw_association() as connection:
            connection.sendall(content)
            # The node may have reset the connection already.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            read_to_end(connection)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send_corrupted, range(120)))
    wait_until(lambda: threading.active_count() <= threads)
    assert site.run_dcmtk("echoscu").returncode == 0


def test_scp_disconnects_on_an_oversized_pdu_or_command(start_scp):
    site = start_scp(idle_timeout_seconds=10 * TIMEOUT_SECONDS)
    with site.connect() as connection:
        connection.sendall(struct.pack(">BxL", 1, 2**31))
        assert connection.recv(1) == b""
    with site.open_raw_association() as connection:
        connection.sendall(encode_fragment(1, bytes(70_000)) + encode_fragment(1, b"more"))
        assert read_pdu(connection)[0] == ABORT


def test_tls_requires_a_trusted_certificate_and_a_silent_client_blocks_no_other(start_scp, tmp_path, caplog):
    node_identity, camera, stranger = (
        make_self_signed_certificate(tmp_path, name) for name in ("node", "camera", "stranger")
    )
    site = start_scp(tls={"certificate": node_identity[0], "key": node_identity[1], "client_ca": camera[0]})

    def store(*options):
        return site.run_dcmtk("storescu", *options, files=[site.write_instance(size=300_000)]).returncode

    with site.connect():
        assert store() != 0
        assert store("+tla", "+cf", node_identity[0]) != 0
        assert store("+tls", stranger[1], stranger[0], "+cf", node_identity[0]) != 0
        assert not site.list_files()
        assert store("+tls", camera[1], camera[0], "+cf", node_identity[0]) == 0
    assert len(site.list_files()) == 1
    wait_until(lambda: caplog.text.count("TLS failed") == 3)


def test_tls_without_client_ca_requests_no_certificate(start_scp, tmp_path):
    certificate, key = make_self_signed_certificate(tmp_path, "node")
    assert (
        start_scp(tls={"certificate": certificate, "key": key})
        .run_dcmtk("echoscu", "+tla", "+cf", certificate)
        .returncode
        == 0
    )


def test_scp_errors_name_a_busy_port_and_a_mismatched_key(start_scp, tmp_path):
    with pytest.raises(NodeError, match=r"node\.port"):
        start_scp(port=start_scp().port)
    with pytest.raises(NodeError, match=r"node\.tls"):
        start_scp(
            tls={
                "certificate": make_self_signed_certificate(tmp_path, "one")[0],
                "key": make_self_signed_certificate(tmp_path, "other")[1],
            }
        )
