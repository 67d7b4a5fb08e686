import shutil
from dataclasses import replace

import pytest

from node.errors import NodeError
from node.retraining.sources import CaseSources, LabelledStudies, remove_duplicate_studies
from node.retraining.train import TrainingRequest, gather_cases
from node.retraining.validation_set import ValidationSet
from node.storage.database.base import utc_now
from node.storage.database.reviews import ReviewRow
from node.storage.database.scans import ScanRow, ScanState
from pipeline.inference.bundle import SHIPPED_BUNDLE
from pipeline.scan import ViewPosition
from pipeline.synthetic.phantom import LEFT_RIB
from tests.labelled import make_phantom_case, write_coco, write_dicom_cases
from training.data.cases import NEGATIVE_LABELS, TrainingError
from training.progress import ProgressReporter

RIB_CASE = make_phantom_case(1, [LEFT_RIB])
(POSTERIOR_LABEL,) = RIB_CASE.labels[ViewPosition.POSTERIOR]


@pytest.fixture
def reporter():
    return ProgressReporter()


@pytest.fixture
def sources(config, reporter):
    return CaseSources(config, SHIPPED_BUNDLE, reporter)


@pytest.fixture
def directory(tmp_path):
    return write_dicom_cases(tmp_path / "set", [RIB_CASE])


def test_read_boxed_set_attaches_coco_boxes_to_their_frame(directory, sources):
    write_coco(directory, [({"file_name": "A1.dcm", "frame": 2}, [POSTERIOR_LABEL])])
    (case,) = sources.read_boxed_set(directory)
    ((position, (label,)),) = case.labels.items()
    assert (case.name, case.patient, position) == ("A1", "P1", ViewPosition.POSTERIOR)
    assert label.box == pytest.approx(POSTERIOR_LABEL.box)


def test_read_boxed_set_requires_frame_for_file_with_two_views(directory, sources):
    write_coco(directory, [({"file_name": "A1.dcm"}, [POSTERIOR_LABEL])])
    with pytest.raises(TrainingError, match="frame"):
        sources.read_boxed_set(directory)


def test_remove_duplicate_studies_keeps_label_of_first_source(directory, sources):
    normals = sources.read_labelled_studies(LabelledStudies(normals=[directory]))
    (case,) = remove_duplicate_studies([normals, sources.read_directory(directory)])
    assert case.labels == NEGATIVE_LABELS


def test_read_labelled_studies_refuses_study_with_both_labels(directory, sources):
    with pytest.raises(NodeError, match="'A1' is given both as positive and as negative"):
        sources.read_labelled_studies(LabelledStudies(normals=[directory], positives=[directory]))


def test_gather_cases_validates_on_patient_until_released(config, database, directory, sources, reporter):
    studies = LabelledStudies(positives=[directory])
    cases = sources.read_labelled_studies(studies)
    ValidationSet(config.node.data_dir).add_cases(cases)

    def gather_splits():
        gathered = gather_cases(config, TrainingRequest(studies=studies), sources, reporter)
        return [(case.split, case.positive) for case in gathered]

    assert gather_splits() == [("validation", True)]
    assert ValidationSet(config.node.data_dir).release_patients([make_phantom_case(2)]) == 0
    assert ValidationSet(config.node.data_dir).release_patients(cases) == 1
    assert gather_splits() == [("", True)]


def test_read_validation_set_names_study_whose_files_are_gone(config, database, directory, sources, reporter):
    validation_set = ValidationSet(config.node.data_dir)
    validation_set.add_cases(sources.read_labelled_studies(LabelledStudies(normals=[directory])))
    shutil.rmtree(directory)
    assert sources.read_validation_set(validation_set) == []
    assert reporter.omissions == [f"Left out the validation study A1: its files in {directory} are gone."]


def test_gather_cases_omits_withheld_studies_but_keeps_signed_resend(config, database, sources, reporter, monkeypatch):
    cases = [make_phantom_case(number, study_uid=f"1.{number}") for number in range(4)]
    review = {"revision": 1, "changed_by": "reader", "changed_at": utc_now(), "superscan": False, "amended": False}
    with database.write() as session:
        for number, state in enumerate([ScanState.RETRACTED, *[ScanState.ANALYSED] * 3]):
            session.add(ScanRow(id=number + 1, state=state, study_uid=f"1.{number}"))
        session.flush()
        for scan_id, excluded, superscan in ((2, True, None), (3, False, True), (4, False, False)):
            session.add(ReviewRow(scan_id=scan_id, excluded=excluded, signed_superscan=superscan, marks=[], **review))
    resent = replace(cases[0], patient="corrected")
    monkeypatch.setattr(sources, "read_signed_scans", lambda: [resent])
    monkeypatch.setattr(sources, "read_directory", lambda _: cases)

    assert gather_cases(config, TrainingRequest(unlabelled=["directory"]), sources, reporter) == [resent, cases[3]]
    assert [text.partition(":")[0] for text in reporter.omissions] == ["Left out A0", "Left out A1", "Left out A2"]
