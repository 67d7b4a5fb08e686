import socket
import time
from contextlib import closing
from datetime import date

import pytest
from pydicom import dcmread
from pydicom.uid import CTImageStorage, RLELossless, SecondaryCaptureImageStorage, generate_uid

from node.archive.priors import fetch_prior
from node.archive.retrieval import MAX_CONSECUTIVE_FAILURES, StudyRetriever
from node.config import Config
from node.errors import NodeError
from node.storage.database import Database
from node.storage.database.scans import ScanRow, ScanState
from pipeline.dicom.header import Header
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import make_phantom
from tests.faulty_peers import ABORT, HANG, FaultyArchive, run_slow_link
from tests.servers import LOOPBACK, DcmQrScp, Orthanc, find_free_port
from training.data.study_list import StudyReference

SCAN = make_phantom()
MOVE = {"ae_title": "FETCH", "port": find_free_port()}
MARCH = (date(2026, 3, 1), date(2026, 3, 31))


def make_identity(accession, day="20260310", study_time="090000", **attributes):
    when = {"StudyDate": day, "AcquisitionDate": day, "StudyTime": study_time}
    return {
        "StudyInstanceUID": generate_uid(),
        "AccessionNumber": accession,
        "PatientID": accession,
        **when,
        **attributes,
    }


def make_bone_scan(accession, *when, **attributes):
    return make_nm_dataset(SCAN, **make_identity(accession, *when, **attributes))


def make_config(directory, peer, *, node=None, **keys):
    archive = {**peer, "studies_per_minute": 60_000, **keys}
    sections = {"node": {"data_dir": directory / "data", **(node or {})}, "retention": {"min_free_megabytes": 0}}
    return Config.model_validate({**sections, "archive": archive})


def make_references(*numbers):
    return [StudyReference(accession=number) for number in numbers]


def get_accessions(retrieved):
    return [study.accession for study in retrieved.studies]


def get_reasons(retrieved):
    return {item.name: item.reason for item in retrieved.missing}


@pytest.fixture(scope="module")
def archived_datasets():
    pair = make_identity("PAIR", study_time="100000")
    other_series = pair | {"SeriesInstanceUID": generate_uid()}
    return [
        make_bone_scan("A1"),
        *make_view_datasets(SCAN, **pair),
        make_nm_dataset(SCAN, **other_series, Modality="CT", SOPClassUID=CTImageStorage),
        make_nm_dataset(SCAN, **pair, Manufacturer="bonescan-node", SOPClassUID=SecondaryCaptureImageStorage),
        make_bone_scan("XELERIS", study_time="110000", Modality="OT"),
        make_bone_scan("000123", study_time="120000"),
        make_bone_scan("HEART", study_time="130000", ImageType=["ORIGINAL", "PRIMARY", "TOMO", "EMISSION"]),
        make_bone_scan("TWICE", "20260301", PatientID="one"),
        make_bone_scan("TWICE", "20260331", PatientID="another"),
        make_bone_scan("APRIL", "20260401"),
        make_bone_scan("OLD", "20240101", PatientID="P"),
        make_bone_scan("PRIOR", "20250101", PatientID="P"),
        make_bone_scan("NAMESAKE", "20250601", PatientID="P", PatientBirthDate="19700707"),
        make_bone_scan("LATER", "20261201", PatientID="P"),
    ]


@pytest.fixture(scope="module", params=["orthanc", "dcmqrscp"])
def archive(request, tmp_path_factory, archived_datasets):
    directory, move_destinations = tmp_path_factory.mktemp("archive"), {"FETCH": MOVE["port"]}
    if request.param == "orthanc":
        server = Orthanc(directory, move_destinations=move_destinations, settings={"LimitFindResults": 3})
    else:
        server = DcmQrScp(directory, move_destinations=move_destinations)
    with server:
        server.store(*archived_datasets)
        yield server


@pytest.mark.parametrize("method", [{}, {"move": MOVE}], ids=["get", "move"])
def test_retrieve_listed_returns_bone_scans_and_names_the_missing(archive, archived_datasets, tmp_path, method):
    config = make_config(tmp_path, archive.peer, **method)
    by_uid = StudyReference(study_uid=archived_datasets[0].StudyInstanceUID)
    retrieved = StudyRetriever(config).retrieve_listed(
        [by_uid, *make_references("PAIR", "XELERIS", "123", "HEART", "TWICE")]
    )

    assert get_accessions(retrieved) == ["A1", "PAIR", "XELERIS"]
    assert retrieved.studies[0].reference is by_uid
    objects = [[dcmread(file) for file in study.directory.iterdir()] for study in retrieved.studies]
    assert objects[0][0].PixelData == archived_datasets[0].PixelData
    assert {item.SOPInstanceUID for item in objects[1]} == {item.SOPInstanceUID for item in archived_datasets[1:3]}
    reasons = get_reasons(retrieved)
    assert list(reasons) == ["123", "HEART", "TWICE"]
    assert (
        "zeros" in reasons["123"]
        and "no whole-body bone scan" in reasons["HEART"]
        and "several patients" in reasons["TWICE"]
    )
    with closing(Database.open(config)) as database, database.read() as session:
        assert session.query(ScanRow).count() == 0


def test_retrieve_period_finds_every_bone_scan_past_a_cap(archive, tmp_path):
    retrieved = StudyRetriever(make_config(tmp_path, archive.peer)).retrieve_period(*MARCH)
    assert get_accessions(retrieved) == ["TWICE", "000123", "XELERIS", "PAIR", "A1", "TWICE"]
    assert not retrieved.missing


def test_move_to_an_unknown_destination_is_explained(archive, tmp_path):
    config = make_config(tmp_path, archive.peer, move=MOVE | {"ae_title": "STRANGER"})
    assert "must know STRANGER" in get_reasons(StudyRetriever(config).retrieve_listed(make_references("A1")))["A1"]


def test_fetch_prior_returns_the_latest_earlier_scan_unless_retracted(archive, tmp_path):
    config = make_config(tmp_path, archive.peer)
    current = Header.from_dataset(make_bone_scan("NOW", PatientID="P"))
    with closing(Database.open(config)) as database:
        conflicting, prior = map(dcmread, fetch_prior(config, database, current))
        assert (conflicting.AccessionNumber, prior.AccessionNumber) == ("NAMESAKE", "PRIOR")
        with database.write() as session:
            session.add(ScanRow(state=ScanState.RETRACTED, study_uid=prior.StudyInstanceUID, patient_id="P"))
        assert [dcmread(file).AccessionNumber for file in fetch_prior(config, database, current)] == ["NAMESAKE", "OLD"]
        for patient in ("unknown", "*", ""):
            assert fetch_prior(config, database, Header.from_dataset(make_bone_scan("NOW", PatientID=patient))) == {}


def test_get_receives_a_compressed_instance(tmp_path):
    dataset = make_bone_scan("RLE")
    dataset.compress(RLELossless)
    with Orthanc(tmp_path / "orthanc") as orthanc:
        orthanc.store(dataset)
        (study,) = StudyRetriever(make_config(tmp_path, orthanc.peer)).retrieve_listed(make_references("RLE")).studies
    assert (dcmread(next(study.directory.iterdir())).pixel_array == dataset.pixel_array).all()


def test_retrieval_retries_once_and_a_second_run_fetches_only_the_rest(tmp_path):
    faults = {"STALLS": [HANG], "ABORTS": [ABORT, ABORT], "BUSY": [0xA702]}
    listed = make_references("STALLS", "ABORTS", "BUSY", "FINE")
    with FaultyArchive([make_bone_scan(item.name) for item in listed], faults=faults).serve() as archive:
        config = make_config(tmp_path, archive.peer, timeout_seconds=3)
        first = StudyRetriever(config).retrieve_listed(listed)
        archive.retrieved_accessions.clear()
        second = StudyRetriever(config).retrieve_listed(listed)
    assert get_accessions(first) == ["STALLS", "FINE"]
    assert "aborted" in get_reasons(first)["ABORTS"] and "A702" in get_reasons(first)["BUSY"]
    assert archive.retrieved_accessions == ["ABORTS", "BUSY"]
    assert len(second.studies) == len(list((config.node.data_dir / "retrieved").iterdir())) == 4


def test_deadline_ends_a_stalled_transfer(tmp_path):
    with FaultyArchive([make_bone_scan("A"), make_bone_scan("B")], faults={"A": [HANG]}).serve() as archive:
        config = make_config(tmp_path, archive.peer, timeout_seconds=3600)
        retrieved = StudyRetriever(config, deadline=time.monotonic() + 2).retrieve_listed(make_references("A", "B"))
    assert get_reasons(retrieved) == {"A": "time ran out", "B": "time ran out"}


def test_throttle_delays_the_next_study(tmp_path):
    with FaultyArchive([make_bone_scan("A"), make_bone_scan("B")]).serve() as archive:
        config = make_config(tmp_path, archive.peer, studies_per_minute=0.1)
        retrieved = StudyRetriever(config, deadline=time.monotonic() + 300).retrieve_listed(make_references("A", "B"))
    assert archive.retrieved_accessions == ["A"]
    assert get_reasons(retrieved) == {"B": "time ran out"}


def test_retrieval_stops_after_consecutive_failures(tmp_path):
    listed = make_references(*(f"A{number}" for number in range(MAX_CONSECUTIVE_FAILURES + 3)))
    faults = {item.name: [0xA702] for item in listed}
    with FaultyArchive([make_bone_scan(item.name) for item in listed], faults=faults).serve() as archive:
        retrieved = StudyRetriever(make_config(tmp_path, archive.peer)).retrieve_listed(listed)
    assert len(archive.retrieved_accessions) == MAX_CONSECUTIVE_FAILURES
    assert list(get_reasons(retrieved)) == [item.name for item in listed]


def test_move_accepts_another_allowed_ae_title(tmp_path):
    with FaultyArchive([make_bone_scan("A")], store_ae_title="PACS_OUT", move_port=MOVE["port"]).serve() as archive:
        strict = make_config(tmp_path, archive.peer, move=MOVE)
        assert "node.allowed_callers" in get_reasons(StudyRetriever(strict).retrieve_listed(make_references("A")))["A"]
        allowing = make_config(tmp_path, archive.peer, move=MOVE, node={"allowed_callers": ["PACS_OUT"]})
        assert get_accessions(StudyRetriever(allowing).retrieve_listed(make_references("A"))) == ["A"]


def test_move_names_a_busy_port(tmp_path):
    with FaultyArchive([make_bone_scan("A")]).serve() as archive, socket.create_server((LOOPBACK, MOVE["port"])):
        config = make_config(tmp_path, archive.peer, move=MOVE, timeout_seconds=2)
        assert get_reasons(StudyRetriever(config).retrieve_listed(make_references("A")))["A"].startswith(
            "archive.move.host, archive.move.port: cannot listen"
        )


def test_unreachable_archive_leaves_every_study_missing(tmp_path):
    retrieval = StudyRetriever(make_config(tmp_path, {"ae_title": "PACS", "host": LOOPBACK, "port": find_free_port()}))
    assert list(get_reasons(retrieval.retrieve_listed(make_references("A", "B")))) == ["A", "B"]
    assert "refused" in get_reasons(retrieval.retrieve_period(*MARCH))["other studies from 2026-03-01 to 2026-03-31"]


def test_retrieval_requires_an_archive_and_a_distinct_move_port(tmp_path):
    with pytest.raises(NodeError, match="archive"):
        StudyRetriever(Config())
    with pytest.raises(ValueError, match="port of its own"):
        make_config(tmp_path, {"ae_title": "PACS", "host": LOOPBACK, "port": 104}, move=MOVE | {"port": 11112})


def test_get_outlasts_the_timeout_on_a_slow_steady_link(tmp_path):
    with FaultyArchive([make_bone_scan("A")]).serve() as archive, run_slow_link(archive.port, 350_000) as port:
        config = make_config(tmp_path, archive.peer, port=port, timeout_seconds=2)
        assert get_accessions(StudyRetriever(config).retrieve_listed(make_references("A"))) == ["A"]
    assert archive.retrieved_accessions == ["A"]


def test_move_outlasts_the_timeout_on_a_slow_steady_link(tmp_path):
    with (
        run_slow_link(MOVE["port"], 350_000) as port,
        FaultyArchive([make_bone_scan("A")], move_port=port).serve() as archive,
    ):
        config = make_config(tmp_path, archive.peer, move=MOVE, timeout_seconds=2)
        assert get_accessions(StudyRetriever(config).retrieve_listed(make_references("A"))) == ["A"]
    assert archive.retrieved_accessions == ["A"]
