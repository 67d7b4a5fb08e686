"""End-to-end tests of one real node: DCMTK sends, and DCMTK and Orthanc receive."""

import contextlib
import copy
import functools
import json
import shutil
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pydicom
import pytest
from pydicom import dcmread, uid
from sqlalchemy import select

from node.delivery.retry import resend_result
from node.models.registry import ModelRegistry
from node.storage.database.accounts import AuditRow
from node.storage.database.scans import DeliveryState, ScanState
from pipeline.inference.bundle import Bundle
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import LEFT_FEMUR, LEFT_RIB, LUMBAR_SPINE, make_phantom
from tests.running_node import NODE_COMMAND, RunningNode
from tests.scans import SHARED, map_counts, needs_shared, read_real_scans
from tests.servers import LOOPBACK, Orthanc, StoreScp, find_free_port, find_program, wait_until

SR, GSPS, SC, NOTE = "SR", "PR", "SC", "KO"
RESULT = Counter([SR, GSPS, SC])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    with StoreScp(directory / "pacs") as pacs, Orthanc(directory / "orthanc", ae_title="ORTHANC") as orthanc:
        destinations = [
            {"name": "down", **pacs.peer, "port": find_free_port(), "objects": ["sr"]},
            {"name": "pacs", **pacs.peer, "objects": ["sr", "gsps", "sc", "rejection"]},
            {"name": "orthanc", **orthanc.peer},
        ]
        settings = {"pair_wait_seconds": 3, "skip_descriptions": ["MIBI"]}
        with RunningNode(directory / "node", node=settings, destinations=destinations) as node:
            yield SimpleNamespace(node=node, pacs=pacs, orthanc=orthanc)


@functools.cache
def read_header(file):
    return dcmread(file, stop_before_pixels=True)


def get_object_kind(dataset):
    return SC if "Rows" in dataset else dataset.Modality


def list_study_objects(server, source):
    return [item for item in map(read_header, server.list_files()) if item.StudyInstanceUID == source.StudyInstanceUID]


def wait_for_results(site, source):
    """Wait until nothing of the study of `source` is pending, and return what the PACS holds of it."""

    def is_everything_sent():
        rows = [
            row for scan in site.node.wait_until_processed(source) for result in scan.results for row in result.objects
        ]
        states = [item.state for row in rows for item in row.deliveries if item.destination != "down"]
        return DeliveryState.PENDING not in states and len(list_study_objects(site.pacs, source)) >= len(rows)

    wait_until(is_everything_sent)
    return list_study_objects(site.pacs, source)


def count_kinds(datasets):
    return Counter(map(get_object_kind, datasets))


def list_reports(datasets):
    return [item for item in datasets if get_object_kind(item) == SR]


def get_predecessor(report):
    return report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]


def list_overlay_boxes(overlay):
    return sorted(
        (
            annotation.ReferencedImageSequence[0].ReferencedFrameNumber,
            *graphic.GraphicData[:2],
            *graphic.GraphicData[4:6],
        )
        for annotation in overlay.GraphicAnnotationSequence
        for graphic in annotation.get("GraphicObjectSequence", [])
    )


def get_lesion_changes(result):
    return {lesion["site"]: lesion["change"] for lesion in result.analysis["lesions"] if lesion["class"] != "benign"}


@pytest.mark.parametrize(
    "scans",
    [
        pytest.param(lambda: [make_phantom()], id="phantom"),
        pytest.param(lambda: read_real_scans(4), id="real", marks=needs_shared),
    ],
)
def test_results_arrive_once_with_the_boxes_of_node_analyse(site, scans, tmp_path):
    sources = [make_nm_dataset(scan, PatientName="Müller^Zoë") for scan in scans()]
    files = [tmp_path / f"{number}.dcm" for number in range(len(sources))]
    for source, file in zip(sources, files, strict=True):
        source.save_as(file)
    site.node.send(*files)
    printed = subprocess.run([*NODE_COMMAND, "analyse", "--json", *files], capture_output=True, check=True).stdout
    lines = {line["study_uid"]: line for line in map(json.loads, printed.splitlines())}

    compared = 0
    for source, file in zip(sources, files, strict=True):
        received = wait_for_results(site, source)
        assert count_kinds(received) == count_kinds(list_study_objects(site.orthanc, source)) == RESULT
        assert {str(item.PatientName) for item in received} == {"Müller^Zoë"}
        [overlay] = [item for item in received if get_object_kind(item) == GSPS]
        views = lines[source.StudyInstanceUID]["views"]
        boxes = sorted(
            (view["frame"], *finding["box"])
            for view in views
            for finding in view["findings"]
            if finding["class"] != "benign"
        )
        assert list_overlay_boxes(overlay) == [pytest.approx(box, abs=0.01) for box in boxes]
        compared += len(boxes)
        subprocess.run([find_program("dcmp2pgm"), "-p", overlay.filename, file, tmp_path / "shown.pgm"], check=True)
    assert compared


@needs_shared
def test_compressed_camera_file_is_analysed(site):
    file = SHARED / "dicom/bone-scan/ge-millennium-anterior-j2k-lossless.dcm"
    site.node.send(file, options=["--propose-j2k-lossless"])
    assert count_kinds(wait_for_results(site, dcmread(file))) == RESULT


def test_separate_views_make_one_result_and_duplicates_make_none(site):
    views = make_view_datasets(make_phantom())
    site.node.send(*views)
    sent = wait_for_results(site, views[0])
    site.node.send(*views, *(Path(item.filename) for item in sent), caller="PACS")
    site.node.send(*views, caller="PACS", options=["--propose-implicit"])
    assert count_kinds(wait_for_results(site, views[0])) == RESULT
    [scan] = site.node.get_scans(*views)
    assert (len(scan.instances), len(scan.results[0].analysis["views"])) == (2, 2)


def test_lone_view_gets_a_warning_and_its_late_partner_makes_the_next_result(site):
    anterior, posterior = make_view_datasets(make_phantom())
    site.node.send(anterior)
    [first] = list_reports(wait_for_results(site, anterior))
    site.node.send(posterior)
    received = wait_for_results(site, anterior)
    assert count_kinds(received) == RESULT + RESULT
    assert len({item.SOPInstanceUID for item in received}) == len(received)
    assert get_predecessor(list_reports(received)[1]).ReferencedSOPInstanceUID == first.SOPInstanceUID
    lone, paired = site.node.get_scans(anterior)[0].results
    assert "posterior" in " ".join(set(lone.analysis["warnings"]) - set(paired.analysis["warnings"]))


def test_refused_scans_have_a_reason_and_only_bone_scans_send_a_report(site):
    private = make_nm_dataset(make_phantom(), SOPClassUID=uid.EncapsulatedPDFStorage, AccessionNumber="\x1b[2J[bold]")
    excluded = make_nm_dataset(make_phantom(), StudyDescription="Whole body MIBI")
    low_count = make_nm_dataset(make_phantom(counts=15_000))
    truncated = make_nm_dataset(make_phantom())
    truncated.PixelData = truncated.PixelData[:1000]
    site.node.send(private, excluded, low_count, truncated)
    sent = [count_kinds(wait_for_results(site, item)) for item in (private, excluded, low_count, truncated)]
    assert sent == [{}, {}, {SR: 1}, {SR: 1}]
    scans = site.node.get_scans(private, excluded, low_count, truncated)
    assert [scan.state for scan in scans] == ["skipped", "skipped", "not_assessable", "failed"]

    status = site.node.run_command("status").stdout
    assert all(scan.reason in status for scan in scans)
    assert "?[2J[bold]" in status
    assert "down: 0 sent" in status

    site.node.run_command("retry", scans[-1].id, check=True)
    with site.node.database.read() as session:
        assert session.scalar(select(AuditRow.action).filter_by(scan_id=scans[-1].id)) == "retried"
    assert count_kinds(wait_for_results(site, truncated)) == {SR: 1}


def test_resend_sends_the_same_bytes(site):
    source = make_nm_dataset(make_phantom())
    site.node.send(source)
    wait_for_results(site, source)
    with site.node.database.write() as session:
        resend_result(session, site.node.config, session.merge(site.node.get_scans(source)[0]))
    site.node.database.directory.wake_service()
    wait_until(lambda: len(list_study_objects(site.pacs, source)) == 6)
    assert set(
        Counter(Path(item.filename).read_bytes() for item in list_study_objects(site.pacs, source)).values()
    ) == {2}


def test_prior_is_compared_until_it_is_retracted(site):
    def make_visit(day, lesions, **attributes):
        scan = make_phantom(lesions=lesions, seed=int(day))
        return make_nm_dataset(scan, **{"PatientID": "RETURNING", "StudyDate": day} | attributes)

    prior = make_visit("20250301", [LUMBAR_SPINE])
    namesake = make_visit("20250601", [LEFT_RIB], PatientBirthDate="19500505")
    current = make_visit("20260301", [LUMBAR_SPINE, LEFT_FEMUR])
    site.node.send(prior, namesake, current)
    wait_for_results(site, current)
    earlier, _, later = site.node.wait_until_processed(prior, namesake, current)
    assert later.results[0].prior_scan_id == earlier.id
    assert get_lesion_changes(later.results[0]).items() >= {"lumbar spine": "persistent", "femur": "new"}.items()

    sent = {item.SOPInstanceUID for item in wait_for_results(site, prior)}
    listed = site.node.run_command("retract", prior.StudyInstanceUID, check=True).stdout
    assert all(listed.count(item) == 2 for item in sent)
    with site.node.database.read() as session:
        assert session.scalar(select(AuditRow.action).filter_by(scan_id=earlier.id)) == "retracted"
    [note] = wait_until(
        lambda: [item for item in list_study_objects(site.pacs, prior) if get_object_kind(item) == NOTE]
    )
    assert {item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in note.ContentSequence} == sent
    earlier, later = site.node.wait_until_processed(prior, current)
    assert [item.state for item in earlier.deliveries if item.destination == "down"] == [DeliveryState.CANCELLED]
    assert later.results[-1].analysis["comparison"] is None
    assert [item.destination for item in earlier.results[0].objects[-1].deliveries] == ["pacs"]


def test_corrected_identity_withdraws_the_result_and_makes_the_next(site):
    wrong = make_nm_dataset(make_phantom(), PatientID="WRONG")
    right = copy.deepcopy(wrong)
    right.PatientID = "RIGHT"
    site.node.send(wrong)
    [first] = list_reports(wait_for_results(site, wrong))
    site.node.send(right)
    wait_until(lambda: NOTE in count_kinds(list_study_objects(site.pacs, wrong)))
    received = wait_for_results(site, wrong)
    assert count_kinds(item for item in received if item.PatientID == "WRONG") == RESULT + Counter([NOTE])
    assert count_kinds(item for item in received if item.PatientID == "RIGHT") == RESULT
    assert get_predecessor(list_reports(received)[1]).ReferencedSOPInstanceUID == first.SOPInstanceUID
    assert [scan.state for scan in site.node.get_scans(wrong)] == [ScanState.RETRACTED, ScanState.ANALYSED]
    assert f"pacs: SR {first.SOPInstanceUID} (gets a rejection note)" in site.node.log


def test_promotion_applies_from_the_next_scan_and_makes_no_result(site, tmp_path):
    before, after = make_nm_dataset(make_phantom()), make_nm_dataset(make_phantom())
    site.node.send(before)
    site.node.wait_until_processed()
    registry = ModelRegistry(site.node.config.node.data_dir)
    old = registry.get_active_directory()
    thresholds = Bundle.open(shutil.copytree(old, tmp_path / "model")).card.thresholds
    new = registry.add(
        Bundle.write_card(tmp_path / "model", thresholds=thresholds.model_copy(update={"benign": 0.987})).directory
    )
    registry.promote(new.id)
    site.node.send(before, after)
    scans = site.node.wait_until_processed(before, after)
    registry.rollback()
    assert [[result.model_id for result in scan.results] for scan in scans] == [[old.name], [new.id]]


def test_fifty_concurrent_senders_are_served(site):
    small = map_counts(make_phantom(), lambda counts: counts[:8, :8])
    sources = [make_nm_dataset(small, StudyInstanceUID=uid.generate_uid()) for _ in range(50)]
    with ThreadPoolExecutor(len(sources)) as pool:
        list(pool.map(site.node.send, sources))
    assert len(site.node.wait_until_processed(*sources)) == len(sources)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_idle_connections_and_a_path_in_a_uid_have_no_effect(site):
    with pydicom.config.disable_value_validation():
        source = make_nm_dataset(make_phantom(), SOPInstanceUID="../../escaped")
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection((LOOPBACK, site.node.port))) for _ in range(20)]
        for dropped in connections[::2]:
            dropped.sendall(b"\x01\x00\x00")
            dropped.close()
        site.node.send(source)
    assert count_kinds(wait_for_results(site, source)) == RESULT
    assert not list(site.node.directory.parent.rglob("escaped*"))


def test_other_pixels_under_a_known_uid_make_the_next_result(site):
    first = make_nm_dataset(make_phantom(lesions=[]))
    second = copy.deepcopy(first)
    second.PixelData = make_nm_dataset(make_phantom()).PixelData
    site.node.send(first)
    wait_for_results(site, first)
    site.node.send(second)
    assert count_kinds(wait_for_results(site, first)) == RESULT + RESULT
    assert site.node.get_scans(first)[0].suspicious


def test_second_node_on_a_data_directory_refuses_to_start(site, tmp_path):
    second = RunningNode(tmp_path, node={"data_dir": site.node.config.node.data_dir}).run_command("serve")
    assert second.returncode == 1
    assert "already running" in second.stderr


def test_data_directory_is_private(site):
    site.node.send(make_nm_dataset(make_phantom()))
    site.node.wait_until_processed()
    directory = site.node.config.node.data_dir
    assert [path for path in (directory, *directory.rglob("*")) if path.stat().st_mode & 0o077] == []


def test_service_loads_no_model_and_no_process_loads_torch(site):
    site.node.send(make_nm_dataset(make_phantom()))
    site.node.wait_until_processed()
    [worker] = site.node.list_workers()
    service, worker = (" ".join(item.path for item in process.memory_maps()) for process in (worker.parent(), worker))
    assert "onnxruntime" in worker
    assert "libtorch" not in worker + service
    assert "onnxruntime" not in service
