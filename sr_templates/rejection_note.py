"""The rejection note of IHE's Imaging Object Change Management, which asks an archive to hide instances."""

from collections.abc import Sequence

from highdicom import ko
from pydicom import Dataset

from sr_templates import codes
from sr_templates.result import ObjectType, ResultObject
from sr_templates.series import encode_object, get_result_number, make_series_arguments
from sr_templates.source import copy_patient_and_study, make_stub

_TITLES_AND_DESCRIPTIONS = {
    ObjectType.REJECTION: (codes.REJECTED_FOR_SAFETY, "withdrawn bone scan results"),
    ObjectType.SUPERSESSION: (codes.REJECTED_FOR_QUALITY, "superseded bone scan results"),
}


def build_rejection_note(rejected: Sequence[Dataset], note_type: ObjectType = ObjectType.REJECTION) -> ResultObject:
    """Build the note that rejects result objects, in their study and under the patient that they were sent with."""
    study_count = len({instance.StudyInstanceUID for instance in rejected})
    if study_count != 1:
        raise ValueError(f"a rejection note covers one study, but the rejected instances belong to {study_count}")
    title, description = _TITLES_AND_DESCRIPTIONS[note_type]
    evidence = [make_stub(instance) for instance in rejected]
    series_arguments = make_series_arguments(note_type, description, max(map(get_result_number, rejected)))
    note = ko.KeyObjectSelectionDocument(evidence, ko.KeyObjectSelection(title, evidence), **series_arguments)
    # TID 2010 forbids the purpose of reference that highdicom gives each instance.
    for reference in note.ContentSequence:
        del reference.ConceptNameCodeSequence
    copy_patient_and_study(note, rejected[0])
    return encode_object(note, note_type)
