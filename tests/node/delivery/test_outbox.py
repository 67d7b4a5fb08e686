import socket
import threading
from contextlib import ExitStack
from datetime import timedelta
from io import BytesIO

import psutil
import pytest
from pydicom import Dataset, FileMetaDataset, dcmread
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, generate_uid
from sqlalchemy import select, text, update

from node.config import Config
from node.delivery import outbox
from node.delivery.outbox import Outbox, compute_backoff
from node.dicom.verification import SOP_CLASSES
from node.storage.database import Database
from node.storage.database.base import utc_now
from node.storage.database.scans import DeliveryRow, DeliveryState, ResultObjectRow, ResultRow, ScanRow, ScanState
from sr_templates.result import ObjectType
from tests.certificates import make_self_signed_certificate
from tests.faulty_peers import ABORT, HANG, FaultyPacs
from tests.servers import LOOPBACK, Orthanc, StoreScp, find_free_port, wait_until

RESULT = (ObjectType.SR, ObjectType.GSPS, ObjectType.SC)
GSPS = SOP_CLASSES[ObjectType.GSPS]


def encode_instance(sop_class, uid, size):
    dataset = Dataset()
    dataset.SpecificCharacterSet = "ISO_IR 192"
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class, uid
    dataset.PatientName, dataset.PatientID = "Müller^山田", "1"
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = "1.2.3", generate_uid()
    dataset.EncapsulatedDocument = bytes(size)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.save_as(file := BytesIO(), enforce_file_format=True)
    return file.getvalue()


class OutboxHarness:
    """A data directory with an outbox, and no analysis."""

    def __init__(self, directory, stack):
        self.directory, self.stack = directory, stack
        self.database = Database.open(self.make_config([]))
        stack.callback(self.database.close)

    def make_config(self, peers):
        destinations = [{"name": f"pacs{index or ''}", **peer} for index, peer in enumerate(peers)]
        return Config.model_validate({"node": {"data_dir": self.directory / "data"}, "destinations": destinations})

    def start_outbox(self, *peers):
        self.outbox = Outbox(self.make_config(peers), self.database)
        self.outbox.start()
        self.stack.callback(self.outbox.stop)

    def queue_result(self, types=RESULT, *, to=("pacs",), signed=False, size=2):
        """Add a result, and return its objects' UIDs."""
        objects = []
        for item in types:
            uid, sop_class = generate_uid(), SOP_CLASSES[item]
            (file,) = self.database.directory.write_files("results", [encode_instance(sop_class, uid, size)])
            deliveries = [DeliveryRow(destination=name) for name in to]
            objects.append(
                ResultObjectRow(
                    type=item, sop_class_uid=sop_class, sop_instance_uid=uid, file=file, deliveries=deliveries
                )
            )
        result = ResultRow(number=1, model_id="m", analysis={}, signed=signed, objects=objects)
        with self.database.write() as session:
            session.add(ScanRow(state=ScanState.ANALYSED, study_uid="1.2.3", results=[result]))
        return [item.sop_instance_uid for item in objects]

    def list_deliveries(self, **values):
        with self.database.read() as session:
            return session.scalars(select(DeliveryRow).filter_by(**values).order_by(DeliveryRow.id)).all()

    def wait_for_sent(self, count):
        wait_until(lambda: len(self.list_deliveries(state=DeliveryState.SENT)) == count)

    def wait_for_errors(self, count):
        wait_until(lambda: sum(bool(item.last_error) for item in self.list_deliveries()) == count)
        return {item.last_error for item in self.list_deliveries() if item.last_error}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BACKOFF_SECONDS", 0.2)
    with ExitStack() as stack:
        yield OutboxHarness(tmp_path, stack)


def strip_file_meta(content):
    return content[144 + int.from_bytes(content[140:144], "little") :]


def test_stored_bytes_arrive_unchanged_if_the_peer_prefers_another_syntax(site, tmp_path):
    site.queue_result(size=300_000)
    with StoreScp(tmp_path / "pacs", "--bit-preserving", "--prefer-big") as pacs:
        site.start_outbox(pacs.peer)
        pacs.wait_for_instances(3)
    stored = {strip_file_meta(file.read_bytes()) for file in (site.database.directory / "results").iterdir()}
    assert {strip_file_meta(file.read_bytes()) for file in pacs.list_files()} == stored


def test_implicit_vr_peer_gets_the_same_objects(site, tmp_path):
    site.queue_result()
    with StoreScp(tmp_path / "pacs", "--implicit") as pacs:
        site.start_outbox(pacs.peer)
        received = pacs.wait_for_instances(3)
    stored = [dcmread(file) for file in (site.database.directory / "results").iterdir()]
    assert {item.file_meta.TransferSyntaxUID for item in received} == {ImplicitVRLittleEndian}
    assert {(item.SOPInstanceUID, str(item.PatientName)) for item in received} == {
        (item.SOPInstanceUID, "Müller^山田") for item in stored
    }


def test_silent_destination_delays_no_other(site, tmp_path):
    with socket.create_server((LOOPBACK, find_free_port())) as silent, Orthanc(tmp_path / "orthanc") as orthanc:
        site.start_outbox(orthanc.peer | {"port": silent.getsockname()[1], "timeout_seconds": 3600}, orthanc.peer)
        uids = site.queue_result(to=["pacs", "pacs1"])
        site.outbox.wake()
        assert {item.SOPInstanceUID for item in orthanc.wait_for_instances(3)} == set(uids)
        assert not site.list_deliveries(destination="pacs", state=DeliveryState.SENT)


def test_results_survive_an_outage_and_a_restart_and_arrive_once(site, tmp_path):
    pacs = StoreScp(tmp_path / "pacs")
    uids = site.queue_result() + site.queue_result()
    site.start_outbox(pacs.peer)
    assert site.wait_for_errors(6) == {f"cannot connect to {LOOPBACK}:{pacs.port}: Connection refused"}
    site.outbox.stop()
    site.start_outbox(pacs.peer)
    with pacs:
        site.wait_for_sent(6)
        assert sorted(item.SOPInstanceUID for item in pacs.wait_for_instances(6)) == sorted(uids)
    assert not any(item.last_error for item in site.list_deliveries())


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (0xA700, "A700 (Refused: Out of Resources)"),
        (0xC123, "C123"),
        (ABORT, "aborted"),
        (HANG, "no answer within 2 s"),
    ],
)
def test_fault_on_one_sop_class_does_not_block_the_others(site, fault, error):
    site.queue_result(), site.queue_result()
    with FaultyPacs(lambda dataset: fault if dataset.SOPClassUID == GSPS else 0).serve() as pacs:
        site.start_outbox(pacs.peer | {"timeout_seconds": 2})
        site.wait_for_sent(4)
        waiting = wait_until(lambda: [item for item in site.list_deliveries() if item.last_error])
        assert waiting[0].state is DeliveryState.PENDING
        assert error in waiting[0].last_error
        pacs.get_response = lambda dataset: 0
        site.wait_for_sent(6)


def test_rejected_sop_class_stays_pending_until_it_is_accepted(site):
    site.queue_result()
    pacs = FaultyPacs()
    with pacs.serve(rejected_class=GSPS):
        site.start_outbox(pacs.peer)
        site.wait_for_sent(2)
        assert site.wait_for_errors(1) == {"the peer does not accept Grayscale Softcopy Presentation State Storage"}
    with pacs.serve():
        site.wait_for_sent(3)


def test_rejection_of_all_contexts_is_the_recorded_error(site):
    site.queue_result([ObjectType.GSPS])
    with FaultyPacs().serve(rejected_class=GSPS) as pacs:
        site.start_outbox(pacs.peer)
        assert "does not accept" in site.wait_for_errors(1).pop()


def test_failed_associations_leak_no_thread_or_socket(site, tmp_path):
    site.queue_result([ObjectType.SR])
    with StoreScp(tmp_path / "pacs", "--abort-after") as pacs:
        threads, sockets = set(threading.enumerate()), len(psutil.Process().net_connections("all"))
        site.start_outbox(pacs.peer)
        wait_until(lambda: site.list_deliveries()[0].attempts >= 3)
        site.outbox.stop()
    assert set(threading.enumerate()) <= threads
    assert len(psutil.Process().net_connections("all")) <= sockets


def test_warning_status_counts_as_sent(site):
    uids = site.queue_result()
    with FaultyPacs(lambda dataset: 0xB000).serve() as pacs:
        site.start_outbox(pacs.peer)
        site.wait_for_sent(3)
    assert pacs.received_uids == uids


def test_failing_objects_do_not_block_their_sop_class(site):
    good = site.queue_result([ObjectType.SR])
    bad = site.queue_result([ObjectType.SR] * 12)
    with FaultyPacs(lambda dataset: 0xA900 if dataset.SOPInstanceUID in bad else 0).serve() as pacs:
        site.start_outbox(pacs.peer)
        site.wait_for_sent(1)
    assert pacs.stored_uids == good


def test_object_is_not_resent_while_its_commit_fails(site, caplog):
    uids = site.queue_result()
    with site.database.write() as session:
        trigger = "CREATE TRIGGER full BEFORE UPDATE OF sent_at ON deliveries BEGIN SELECT RAISE(FAIL, 'full'); END"
        session.execute(text(trigger))
    with FaultyPacs().serve() as pacs:
        site.start_outbox(pacs.peer)
        wait_until(lambda: "tries again" in caplog.text)
        with site.database.write() as session:
            session.execute(text("DROP TRIGGER full"))
        site.wait_for_sent(3)
    assert pacs.received_uids == uids


def test_missing_file_fails_alone(site):
    site.queue_result()
    next((site.database.directory / "results").iterdir()).unlink()
    with FaultyPacs().serve() as pacs:
        site.start_outbox(pacs.peer)
        site.wait_for_sent(2)
        assert "missing or damaged" in site.wait_for_errors(1).pop()


def test_new_result_passes_the_backlog_on_the_same_association(site):
    backlog = [uid for uids in reversed([site.queue_result() for _ in range(10)]) for uid in uids]
    gate = threading.Event()
    with FaultyPacs(lambda dataset: 0 if gate.wait() else HANG).serve() as pacs:
        site.start_outbox(pacs.peer)
        wait_until(lambda: pacs.received_uids)
        new = site.queue_result()
        site.outbox.wake()
        gate.set()
        site.wait_for_sent(33)
    assert pacs.stored_uids == backlog[:3] + new + backlog[3:]
    assert pacs.association_count == 1


def test_cancelled_delivery_is_not_sent_and_one_in_flight_is_recorded(site):
    uids = site.queue_result()
    gate = threading.Event()
    with FaultyPacs(lambda dataset: 0 if gate.wait() else HANG).serve() as pacs:
        site.start_outbox(pacs.peer)
        wait_until(lambda: pacs.received_uids)
        with site.database.write() as session:
            session.execute(update(DeliveryRow).values(state=DeliveryState.CANCELLED))
        later = site.queue_result([ObjectType.SR])
        gate.set()
        site.wait_for_sent(2)
    assert pacs.received_uids == uids[:1] + later


def test_narrowed_destination_does_not_get_what_was_queued_before(site):
    site.queue_result()
    signed = site.queue_result(signed=True)
    with FaultyPacs().serve() as pacs:
        site.start_outbox(pacs.peer | {"signed_only": True, "objects": ["sr"]})
        site.wait_for_sent(1)
    assert pacs.received_uids == signed[:1]
    assert len(site.list_deliveries(state=DeliveryState.CANCELLED)) == 5


def test_peer_that_stops_reading_times_out(site, tmp_path):
    site.queue_result([ObjectType.SC], size=30_000_000)
    with StoreScp(tmp_path / "pacs", "--sleep-during", "600") as pacs:
        site.start_outbox(pacs.peer | {"timeout_seconds": 2})
        assert site.wait_for_errors(1) <= {"cannot send: timed out", "no answer within 2 s"}


def test_tls_with_a_client_certificate(site, tmp_path):
    (pacs_certificate, pacs_key), (node_certificate, node_key) = (
        make_self_signed_certificate(tmp_path, "pacs"),
        make_self_signed_certificate(tmp_path, "node"),
    )
    site.queue_result()
    with StoreScp(
        tmp_path / "pacs", "--enable-tls", pacs_key, pacs_certificate, "--add-cert-file", node_certificate
    ) as pacs:
        site.start_outbox(pacs.peer | {"tls": {"ca": pacs_certificate}})
        wait_until(lambda: any(item.last_error for item in site.list_deliveries()))
        site.outbox.stop()
        assert pacs.count_instances() == 0
        site.start_outbox(
            pacs.peer | {"tls": {"ca": pacs_certificate, "certificate": node_certificate, "key": node_key}}
        )
        assert len(pacs.wait_for_instances(3)) == 3


def test_retry_is_not_delayed_by_a_clock_stepped_back(site):
    site.queue_result()
    with site.database.write() as session:
        session.execute(update(DeliveryRow).values(attempts=1, next_attempt_at=utc_now() + timedelta(hours=1)))
    with FaultyPacs().serve() as pacs:
        site.start_outbox(pacs.peer)
        site.wait_for_sent(3)


def test_compute_backoff_doubles_up_to_its_limit():
    assert [compute_backoff(failures) for failures in (1, 2, 3, 4, 5, 10**6)] == [1, 2, 4, 8, 15, 15]
