"""Every scan gets a status, and the objects that go with it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from io import BytesIO

import numpy as np
import pytest
from pydicom import dcmread

from node.processing import tasks
from node.processing.tasks import PriorFiles
from node.storage.directory import DataDirectory
from pipeline.analysis import RefusalError, Status
from pipeline.inference.model import Model
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from sr_templates import codes
from sr_templates.result import ObjectType
from tests.reports import build_result, get_dciodvfy_errors, load_shipped_model, run_program, save_datasets
from tests.scans import map_counts


def make_truncated_dataset():
    dataset = make_nm_dataset(make_phantom())
    dataset.PixelData = dataset.PixelData[:5000]
    return dataset


@pytest.mark.parametrize(
    ("make", "status", "description"),
    [
        (lambda: make_nm_dataset(make_phantom(counts=15_000)), Status.NOT_ASSESSABLE, "NOT ASSESSABLE"),
        (make_truncated_dataset, Status.FAILED, "FAILED"),
    ],
)
def test_process_scan_without_a_verdict_gives_only_a_report_with_the_reason(make, status, description, tmp_path):
    source = make()
    result = build_result(tmp_path, [source])
    assert (result.analysis.status, result.analysis.study_uid) == (status, source.StudyInstanceUID)
    assert list(result.files) == ["sr"]
    assert get_dciodvfy_errors(*result.all_files) == []
    report = result.read("sr")
    assert description in report.SeriesDescription
    assert report.PatientID == source.PatientID
    assert report.content.get_image_measurement_groups()[0].finding_type == codes.REFUSALS[status]
    dump = run_program("dsrdump", "+Pl", *result.files["sr"]).stdout
    assert result.analysis.reason in dump
    assert "suspicious" not in dump.lower()
    assert "NUM:" not in dump


def test_process_scan_gives_the_same_result_on_concurrent_threads(tmp_path):
    def process_file(file, model):
        result = tasks.process_scan([file], model)
        return result.analysis, dcmread(BytesIO(result.objects[-1].content)).PixelData

    files = save_datasets(
        tmp_path, [make_nm_dataset(make_phantom(seed=seed), PatientName=f"Number^{seed}") for seed in range(3)]
    )
    alone = [process_file(file, load_shipped_model()) for file in files]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(partial(process_file, model=Model(cores=2)), files * 4)) == alone * 4


def test_process_scan_gives_a_skipped_study_no_object(tmp_path):
    result = build_result(
        tmp_path, [make_nm_dataset(make_phantom(), Modality="CT", ImageType=["ORIGINAL", "PRIMARY", "TOMO"])]
    )
    assert (result.analysis.status, result.files) == (Status.SKIPPED, {})


def test_process_scan_reports_an_internal_error_without_its_message(tmp_path, monkeypatch):
    def raise_error(*_, **__):
        raise ValueError("Phantom^Bone")

    monkeypatch.setattr("pipeline.analyse.analyse_scan", raise_error)
    result = build_result(tmp_path, [make_nm_dataset(make_phantom())])
    assert (result.analysis.status, result.analysis.reason) == (Status.FAILED, "internal error: ValueError")
    assert list(result.files) == ["sr"]


def test_process_scan_fails_a_missing_file_with_no_object(tmp_path):
    result = tasks.process_scan([tmp_path / "gone.dcm"], load_shipped_model())
    assert (result.analysis.status, result.objects) == (Status.FAILED, ())


def test_refuse_scan_names_the_predecessor(tmp_path):
    first = build_result(tmp_path, [make_nm_dataset(make_phantom())])
    crash = RefusalError(Status.FAILED, "the analysis crashed")
    [report] = tasks.refuse_scan(first.sources, crash, "abc", predecessor=first.files["sr"][0]).objects
    assert first.read("sr").SOPInstanceUID.encode() in report.content


@pytest.mark.parametrize(
    ("attributes", "change", "why"),
    [
        ({"PatientID": "8"}, np.copy, "same patient"),
        ({"PatientName": "Other^Person"}, np.copy, "same patient"),
        ({"StudyDate": "20990101"}, np.copy, "later"),
        ({}, np.zeros_like, ""),
    ],
)
def test_process_scan_warns_of_an_unusable_prior(attributes, change, why, tmp_path):
    earlier = make_nm_dataset(
        map_counts(make_phantom(), change), **{"PatientID": "7", "StudyDate": "20200101"} | attributes
    )
    prior = PriorFiles(paths=tuple(save_datasets(tmp_path, [earlier])))
    analysis = build_result(
        tmp_path, [make_nm_dataset(make_phantom(), PatientID="7")], prior=prior, with_objects=False
    ).analysis
    assert (analysis.status, analysis.comparison) == (Status.ANALYSED, None)
    [warning] = [item for item in analysis.warnings if item.startswith("The prior scan was not compared")]
    assert why in warning
    assert warning in analysis.impression


def test_store_rejection_note_names_each_object_under_its_patient(tmp_path):
    scan = make_phantom()
    result = build_result(tmp_path, [make_nm_dataset(scan, PatientName="Wrong^Patiënt")])
    (directory := DataDirectory(tmp_path / "data")).create()
    stored, unreadable = tasks.store_rejection_note(directory, result.all_files, ObjectType.REJECTION)
    file = directory / stored.file
    assert unreadable == []
    assert get_dciodvfy_errors(file) == []
    assert run_program("dsrdump", file).returncode == 0

    note = dcmread(file)
    assert (note.Modality, note.ConceptNameCodeSequence[0].CodeValue) == ("KO", "113037")
    assert (note.PatientName, note.StudyInstanceUID) == ("Wrong^Patiënt", scan.study_uid)
    named = [item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in note.ContentSequence]
    assert named == [dcmread(item).SOPInstanceUID for item in result.all_files]

    other_study = save_datasets(tmp_path, [make_nm_dataset(replace(scan, study_uid="1.2.3"))])
    with pytest.raises(ValueError, match="one study"):
        tasks.store_rejection_note(directory, result.all_files + other_study, ObjectType.REJECTION)
