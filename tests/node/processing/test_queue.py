"""The order of the queue, and the selection of priors."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from node.review.prior import get_result_prior
from node.storage.database.scans import ScanState
from node.storage.directory import RETRIEVED
from tests.node.in_process import copy_dataset, make_visit
from tests.servers import LOOPBACK, TIMEOUT_SECONDS, DcmQrScp

WAITING, QUEUED, ANALYSED = ScanState.WAITING, ScanState.QUEUED, ScanState.ANALYSED


def get_analysis(node, scan_id):
    return node.inspect_scan(scan_id, lambda scan: scan.results[-1].analysis)


def test_live_scan_passes_a_bulk_import_together_with_its_prior(stub_node):
    bulk = [make_visit(2024, patient_id) for patient_id in ("A", "B", "LIVE", "C")]
    stub_node.receive(*bulk, make_visit(2025, "LIVE"))
    for _ in range(3):
        stub_node.queue.process_next()
    assert stub_node.receive() == [ANALYSED, QUEUED, ANALYSED, QUEUED, ANALYSED]
    assert stub_node.inspect_scan(5, lambda scan: [result.prior_scan_id for result in scan.results]) == [3]


def test_scan_awaits_a_prior_that_waits_for_its_other_view(stub_node):
    stub_node.restart(node={"pair_wait_seconds": 600})
    anterior, posterior = make_visit(2024, separate_views=True)
    assert stub_node.process(anterior, make_visit(2025)) == [WAITING, QUEUED]
    assert stub_node.process(posterior) == [ANALYSED, ANALYSED]
    assert get_analysis(stub_node, 2)["comparison"]["prior_study_uid"] == anterior.StudyInstanceUID


@pytest.mark.parametrize(
    ("attributes", "conflict"),
    [({"IssuerOfPatientID": "HOSPITAL", "PatientName": "döe^john^a"}, None), ({"PatientSex": "F"}, "male")],
)
def test_prior_follows_the_identity_rule_and_a_conflict_gives_a_warning(stub_node, attributes, conflict):
    identity = {"PatientName": "DOE^JOHN", "PatientSex": "M"}
    stub_node.process(make_visit(2024, **identity | attributes), make_visit(2025, **identity))
    stub_node.sign(2)
    analysis = get_analysis(stub_node, 2)
    assert bool(analysis["comparison"]) == (conflict is None)
    assert [conflict in warning for warning in analysis["warnings"]] == ([True] if conflict else [])


def test_stalled_archive_occupies_no_worker_and_times_out_once(stub_node):
    stub_node.process(make_visit(2024, "KNOWN"))
    with socket.create_server((LOOPBACK, 0)) as server, ThreadPoolExecutor() as threads:
        server.settimeout(TIMEOUT_SECONDS)
        stub_node.restart(archive={"ae_title": "PACS", "host": LOOPBACK, "port": server.getsockname()[1]})
        stub_node.receive(*(make_visit(2025, patient_id) for patient_id in ("A", "B", "KNOWN")))
        while stub_node.queue.process_next() == 0:
            pass
        assert stub_node.receive() == [ANALYSED, QUEUED, QUEUED, ANALYSED]
        query = threads.submit(stub_node.queue.fetch_next_prior)
        server.accept()[0].close()
        query.result()
    assert stub_node.queue.fetch_next_prior() is None
    assert stub_node.process() == [ANALYSED] * 4
    assert get_analysis(stub_node, 2)["warnings"] == ["The archive could not be asked for a prior scan."]


def test_archive_prior_is_kept_for_signing_until_its_study_is_retracted(stub_node, tmp_path):
    earlier = make_visit(2024)
    with DcmQrScp(tmp_path / "archive") as archive:
        archive.store(earlier)
        stub_node.restart(archive=archive.peer)
        stub_node.process(make_visit(2025))
        # Release 0.1.0 kept no copy, so the prior of such a result is fetched when it is needed.
        with stub_node.database.write() as session:
            session.execute(text("DELETE FROM archive_priors"))
            session.execute(text("UPDATE scans SET archive_state = 'not_requested'"))
        assert get_result_prior(stub_node.config, stub_node.database, 1)
    shutil.rmtree(stub_node.database.directory / RETRIEVED)
    stub_node.sign(1)
    assert get_analysis(stub_node, 1)["comparison"]["prior_study_uid"] == earlier.StudyInstanceUID
    stub_node.process(earlier, copy_dataset(earlier, PatientID="RIGHT"))
    assert stub_node.inspect_scan(1, lambda scan: scan.current_result.analysis["comparison"]) is None


def test_archive_prior_with_an_identity_conflict_gives_a_warning(stub_node, tmp_path):
    matching = make_visit(2023, PatientSex="M")
    with DcmQrScp(tmp_path / "archive") as archive:
        archive.store(matching, make_visit(2024, PatientSex="F"), make_visit(2024, "P2", PatientSex="F"))
        stub_node.restart(archive=archive.peer)
        stub_node.process(make_visit(2025, PatientSex="M"), make_visit(2025, "P2", PatientSex="M"))
    expected = "An earlier scan with this patient ID was not compared: one patient is male and the other female."
    assert [get_analysis(stub_node, scan_id)["warnings"] for scan_id in (1, 2)] == [[expected]] * 2
    assert get_analysis(stub_node, 1)["comparison"]["prior_study_uid"] == matching.StudyInstanceUID
    assert get_analysis(stub_node, 2)["comparison"] is None
