import pytest
from pydicom import uid

from node.storage.database.scans import ScanState
from pipeline.dicom.header import MANUFACTURER
from tests.node.in_process import copy_dataset, make_rejection_note, make_visit

ANALYSED, SKIPPED, RETRACTED = ScanState.ANALYSED, ScanState.SKIPPED, ScanState.RETRACTED


@pytest.mark.parametrize(
    ("code", "state", "actions"),
    [
        ("113037", RETRACTED, ["retracted"]),
        ("113038", RETRACTED, ["retracted"]),
        ("113001", ANALYSED, ["flagged"]),
        ("113039", ANALYSED, []),
    ],
)
def test_note_acts_by_its_title(stub_node, code, state, actions):
    source = make_visit(2025)
    stub_node.process(source)
    assert stub_node.process(make_rejection_note(code, source)) == [state, SKIPPED]
    assert stub_node.list_audit_actions(1) == actions
    assert bool(stub_node.inspect_scan(1, lambda scan: scan.flag)) == (code == "113001")


def test_own_note_and_note_about_a_ct_change_nothing(stub_node):
    source = make_visit(2025)
    ct_slice = copy_dataset(source, SOPClassUID=uid.CTImageStorage, SOPInstanceUID=uid.generate_uid())
    own_note = copy_dataset(make_rejection_note("113037", source), Manufacturer=MANUFACTURER)
    states = stub_node.process(source, ct_slice, own_note, make_rejection_note("113037", ct_slice))
    assert states == [ANALYSED, SKIPPED, SKIPPED]


def test_note_that_arrives_first_blocks_its_instance(stub_node):
    source = make_visit(2025)
    assert stub_node.process(make_rejection_note("113038", source), source) == [SKIPPED, RETRACTED]


@pytest.mark.parametrize("is_note_first", [False, True])
def test_note_spares_the_corrected_version_with_the_same_uid(stub_node, is_note_first):
    wrong = make_visit(2025)
    events = [copy_dataset(wrong, PatientID="RIGHT"), make_rejection_note("113038", wrong)]
    states = stub_node.process(wrong, *(reversed(events) if is_note_first else events))
    assert states[0] is RETRACTED and set(states[1:]) == {ANALYSED, SKIPPED}
