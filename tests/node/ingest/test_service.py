"""How instances become scans."""

import random
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest
from pydicom import uid

from node.delivery.retry import retry_scan
from node.ingest import assignment
from node.storage.database.base import utc_now
from node.storage.database.scans import ScanState
from node.storage.directory import OBJECTS
from node.storage.overview import count_unassigned_instances
from pipeline.dicom.header import MANUFACTURER, Header
from pipeline.dicom.pairing import pair_instances
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from tests.node.in_process import InProcessNode, copy_dataset, make_small_scan
from tests.scans import encode_dataset

WAITING, QUEUED, ANALYSED = ScanState.WAITING, ScanState.QUEUED, ScanState.ANALYSED
SKIPPED, FAILED, RETRACTED = ScanState.SKIPPED, ScanState.FAILED, ScanState.RETRACTED


@pytest.fixture
def node(tmp_path):
    with closing(InProcessNode(tmp_path)) as node:
        yield node


@pytest.fixture
def scan():
    return make_small_scan()


def get_uids(*datasets):
    return {dataset.SOPInstanceUID for dataset in datasets}


def list_input_uids(node):
    return node.map_scans(lambda scan: {row.sop_instance_uid for row in scan.inputs})


def set_deadline(node, scan_id, deadline):
    node.change_scan(scan_id, lambda _, scan: setattr(scan, "wait_until", deadline))


def process_without_waiting(node):
    for scan_id in node.map_scans(lambda scan: scan.id):
        set_deadline(node, scan_id, utc_now())
    return node.process()


def test_lone_view_waits_until_its_partner_arrives(node, scan):
    anterior, posterior = make_view_datasets(scan)
    assert node.receive(posterior) == [WAITING]
    assert node.receive(anterior) == [QUEUED]
    assert list_input_uids(node) == [get_uids(anterior, posterior)]


def test_views_of_different_patients_or_studies_are_not_paired(node, scan):
    anterior, posterior = make_view_datasets(scan)
    other_study = make_view_datasets(scan, PatientID=anterior.PatientID)[1]
    assert node.receive(anterior, copy_dataset(posterior, PatientID="OTHER"), other_study) == [WAITING] * 3


@pytest.mark.parametrize("attributes", [{"IssuerOfPatientID": "HOSPITAL"}, {"PatientName": "doe^john^a"}])
def test_views_are_paired_when_one_states_more_of_the_identity(node, scan, attributes):
    anterior, posterior = make_view_datasets(scan, PatientName="DOE^JOHN")
    assert node.process(anterior, copy_dataset(posterior, **attributes)) == [ANALYSED]


def test_scans_do_not_depend_on_the_order_of_arrival(node, scan):
    rng = random.Random(0)
    for _ in range(6):
        study = replace(scan, study_uid=uid.generate_uid())
        sweeps = [make_view_datasets(study, AcquisitionTime=time) for time in ("090000", "092000", "130000")]
        sweeps += [make_view_datasets(study, AcquisitionTime="090000", SeriesDescription="Enhanced")]
        datasets = rng.sample([dataset for sweep in sweeps for dataset in sweep], k=rng.randint(4, 8))
        for dataset in datasets:
            node.receive(dataset)
            if rng.random() < 0.5:
                process_without_waiting(node)
        is_active = node.map_scans(lambda row, study=study: row.study_uid == study.study_uid and row.state != SKIPPED)
        actual = [sorted(uids) for uids, active in zip(list_input_uids(node), is_active, strict=True) if active]
        expected = pair_instances(map(Header.from_dataset, datasets)).acquisitions
        assert sorted(actual) == sorted(sorted(header.sop_instance_uid for header in item.headers) for item in expected)


def test_instances_are_read_in_order_of_arrival(node, scan):
    node.store(*(make_nm_dataset(scan, PatientID="BACKLOG") for _ in range(3)))
    node.receive(make_nm_dataset(scan, PatientID="NEW"))
    assert node.map_scans(lambda row: row.patient_id) == ["BACKLOG", "BACKLOG", "BACKLOG", "NEW"]


def test_correction_in_a_backlog_retracts_the_scan_and_its_processed_copy(node, scan):
    wrong = make_nm_dataset(scan, PatientID="WRONG")
    enhanced = copy_dataset(wrong, SOPInstanceUID=uid.generate_uid(), SeriesDescription="WB enhanced")
    node.store(wrong, make_nm_dataset(scan), enhanced)
    assert node.receive(copy_dataset(wrong, PatientID="RIGHT")) == [RETRACTED, QUEUED, RETRACTED, QUEUED]
    assert node.list_audit_actions(1) == ["retracted"]


@pytest.mark.parametrize("has_partner", [False, True])
def test_wait_ends_after_the_instances_that_arrived_in_time_and_before_the_others(node, scan, has_partner):
    anterior, posterior = make_view_datasets(scan)
    node.receive(anterior)
    node.store(make_nm_dataset(scan), posterior if has_partner else make_nm_dataset(scan))
    set_deadline(node, 1, utc_now())
    node.store(make_nm_dataset(scan), make_nm_dataset(scan))
    for _ in range(3):
        node.ingest.process_next()
    assert node.inspect_scan(1, lambda row: (row.state, len(row.inputs))) == (QUEUED, 1 + has_partner)
    with node.database.read() as session:
        assert count_unassigned_instances(session)


def test_wait_is_not_prolonged_by_a_clock_stepped_back(node, scan):
    node.receive(make_view_datasets(scan)[0])
    set_deadline(node, 1, utc_now() + timedelta(hours=1))
    assert node.receive() == [WAITING]
    assert 0 < node.ingest.process_next() <= node.config.node.pair_wait_seconds


def test_raw_original_replaces_its_reported_enhanced_copy(node, scan):
    raw = make_nm_dataset(scan)
    enhanced = copy_dataset(raw, SOPInstanceUID=uid.generate_uid(), SeriesDescription="WB enhanced")
    assert node.receive(enhanced) == [WAITING]
    process_without_waiting(node)
    assert node.receive(raw) == [QUEUED, SKIPPED]
    assert list_input_uids(node) == [get_uids(raw), get_uids(enhanced)]


def test_duplicates_and_own_results_change_nothing(node, scan):
    dataset = make_nm_dataset(scan, PatientName="Doe^John")
    node.process(dataset)
    recoded = copy_dataset(dataset, AccessionNumber="A1", PatientName="DOE^JOHN^A", IssuerOfPatientID="HOSPITAL")
    recoded.compress(uid.RLELossless, generate_instance_uid=False)
    assert node.receive(dataset, recoded, make_nm_dataset(scan, Manufacturer=MANUFACTURER)) == [ANALYSED]
    assert len(list((node.database.directory / OBJECTS).iterdir())) == 1


def test_other_pixels_under_a_known_uid_replace_the_old_ones_for_good(node, scan):
    first = make_nm_dataset(scan)
    second = copy_dataset(first, PixelData=first.PixelData[::-1])
    node.process(first)
    assert node.receive(second) == [QUEUED]
    node.process()
    assert node.receive(first) == [ANALYSED]
    [file] = node.inspect_scan(1, lambda row: [instance.file for instance in row.inputs])
    assert (node.database.directory / file).read_bytes() == encode_dataset(second)


def test_other_patient_and_pixels_under_a_known_uid_make_another_scan(node, scan):
    first = make_nm_dataset(scan)
    other = copy_dataset(first, PatientID="OTHER", PixelData=first.PixelData[::-1])
    assert node.receive(first, other) == [QUEUED, QUEUED]


def test_damaged_copy_replaces_nothing_and_intact_copy_replaces_a_damaged_one(node, scan):
    intact, other = make_nm_dataset(scan), make_nm_dataset(scan)
    node.process(intact, encode_dataset(other)[:-1000])
    assert node.receive(encode_dataset(intact)[:-1000], other) == [ANALYSED, QUEUED, SKIPPED]


def test_corrected_pair_replaces_the_wrong_one_for_good(node, scan):
    wrong = make_view_datasets(scan)
    corrected = [copy_dataset(dataset, PatientID="RIGHT") for dataset in wrong]
    node.process(*wrong)
    assert node.receive(corrected[0]) == [RETRACTED, WAITING]
    assert node.receive(corrected[1], copy_dataset(wrong[0], InstitutionName="The archive")) == [RETRACTED, QUEUED]
    assert node.inspect_scan(2, lambda row: (row.patient_id, row.replaces_id, len(row.inputs))) == ("RIGHT", 1, 2)


def test_processed_copies_are_retracted_with_their_original(node, scan):
    study = replace(scan, study_uid=uid.generate_uid())
    raw = make_nm_dataset(study)
    assert node.receive(raw, *make_view_datasets(study, SeriesDescription="Enhanced")) == [QUEUED, SKIPPED, SKIPPED]
    assert node.receive(copy_dataset(raw, PatientID="RIGHT")) == [*[RETRACTED] * 3, QUEUED]


@pytest.mark.parametrize("correction", [{"PatientID": "RIGHT"}, {"PatientSex": "F"}, {"AccessionNumber": "A2"}])
def test_retraction_blocks_the_study_under_that_identity_only(node, scan, correction):
    anterior, posterior = make_view_datasets(scan, PatientSex="M", AccessionNumber="A1")
    enhanced = copy_dataset(anterior, SOPInstanceUID=uid.generate_uid(), SeriesDescription="WB enhanced")
    node.receive(anterior)
    node.retract(1)
    assert node.receive(posterior, enhanced) == [RETRACTED] * 3
    corrected = [copy_dataset(view, SOPInstanceUID=uid.generate_uid(), **correction) for view in (anterior, posterior)]
    assert node.process(*corrected) == [*[RETRACTED] * 3, ANALYSED]


def make_transcoded_correction(dataset):
    corrected = copy_dataset(dataset, PatientID="RIGHT")
    corrected.compress(uid.RLELossless, generate_instance_uid=False)
    return corrected


def test_one_worker_crash_does_not_lose_a_transcoded_correction(node, scan):
    wrong = make_nm_dataset(scan, PatientID="WRONG")
    node.process(wrong)
    node.crash_count = 1
    assert node.receive(make_transcoded_correction(wrong)) == [RETRACTED, QUEUED]


@pytest.mark.parametrize("fault", ["worker crashes", "pixels do not decode"])
def test_correction_with_equal_pixel_data_needs_no_decoder(node, scan, fault):
    wrong = make_nm_dataset(scan, PatientID="WRONG")
    if fault == "pixels do not decode":
        wrong.PixelData = wrong.PixelData[:5000]
    node.process(wrong)
    node.crash_count = 2 if fault == "worker crashes" else 0
    assert node.receive(copy_dataset(wrong, PatientID="RIGHT")) == [RETRACTED, QUEUED]


@pytest.mark.parametrize("recovery", ["resend", "retry"])
def test_correction_that_cannot_be_compared_fails_and_recovers(node, scan, recovery):
    wrong = make_nm_dataset(scan, PatientID="WRONG")
    corrected = make_transcoded_correction(wrong)
    node.process(wrong)
    node.crash_count = 2
    assert node.receive(corrected) == [ANALYSED, FAILED]
    assert "wrong patient: scan 2" in node.inspect_scan(1, lambda row: row.flag)
    if recovery == "resend":
        assert node.receive(corrected) == [RETRACTED, FAILED, QUEUED]
    node.change_scan(2, retry_scan)
    assert node.receive() == ([RETRACTED, SKIPPED, QUEUED] if recovery == "resend" else [RETRACTED, QUEUED])


def test_instance_that_does_not_parse_is_not_paired(node, scan):
    anterior, posterior = make_view_datasets(scan)
    unterminated_sequence = b"\xfa\xff\xfa\xffSQ\0\0\xff\xff\xff\xff"
    assert node.receive(encode_dataset(anterior) + unterminated_sequence, posterior) == [QUEUED, WAITING]
    assert node.receive(anterior) == [QUEUED, SKIPPED]
    assert list_input_uids(node)[0] == get_uids(anterior, posterior)


def test_ct_slices_share_one_skipped_scan(node, scan):
    first = make_nm_dataset(scan, SOPClassUID=uid.CTImageStorage)
    assert node.receive(first, copy_dataset(first, SOPInstanceUID=uid.generate_uid()), first) == [SKIPPED]
    node.change_scan(1, retry_scan)
    assert node.receive() == [SKIPPED]
    expected = 2, "not a nuclear medicine image (CT Image Storage)"
    assert node.inspect_scan(1, lambda row: (len(row.instances), row.reason)) == expected


def test_retry_of_a_skipped_scan_keeps_its_number(node, scan):
    node.restart(node={"skip_descriptions": ["mibi"]})
    assert node.receive(make_nm_dataset(scan, StudyDescription="Whole body MIBI")) == [SKIPPED]
    node.restart(node={})
    node.change_scan(1, retry_scan)
    node.receive()
    assert node.map_scans(lambda row: (row.id, row.state)) == [(1, QUEUED)]


def test_instance_that_cannot_be_assigned_fails_alone_and_can_be_retried(node, scan, monkeypatch):
    dataset = make_nm_dataset(scan)
    assert node.receive(b"not DICOM") == [QUEUED]
    with monkeypatch.context() as patch:
        patch.setattr(assignment, "pair_instances", lambda *_, **__: 1 / 0)
        node.receive(dataset)
    assert node.receive(make_nm_dataset(scan)) == [QUEUED, FAILED, QUEUED]
    with node.database.read() as session:
        assert not count_unassigned_instances(session)
    node.change_scan(2, retry_scan)
    assert node.receive() == [QUEUED] * 3
    assert node.inspect_scan(2, lambda row: row.patient_id) == dataset.PatientID
