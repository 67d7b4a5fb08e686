"""The rejection notes."""

import pytest
from pydicom import dcmread

from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from sr_templates.rejection_note import build_rejection_note
from sr_templates.result import ObjectType
from tests.reports import build_result, get_dciodvfy_errors, make_review


@pytest.mark.parametrize(
    ("note_type", "title"), [(ObjectType.REJECTION, "113037"), (ObjectType.SUPERSESSION, "113001")]
)
def test_rejection_note_references_the_results_under_the_title_of_its_type(note_type, title, tmp_path):
    files = build_result(tmp_path, [make_nm_dataset(make_phantom())], review=make_review()).all_files
    rejected = [dcmread(file) for file in files]
    note = build_rejection_note(rejected, note_type)
    (path := tmp_path / "note.dcm").write_bytes(note.content)
    assert get_dciodvfy_errors(path) == []
    dataset = dcmread(path)
    assert (note.type, dataset.ConceptNameCodeSequence[0].CodeValue) == (note_type, title)
    assert dataset.PatientID == rejected[0].PatientID
    referenced_uids = [item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in dataset.ContentSequence]
    assert referenced_uids == [instance.SOPInstanceUID for instance in rejected]


def test_rejection_note_refuses_instances_of_two_studies():
    with pytest.raises(ValueError, match="belong to 2"):
        build_rejection_note([make_nm_dataset(make_phantom()) for _ in range(2)])
