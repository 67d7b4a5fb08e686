import json

from pydicom import uid

from node.ingest.rejection_notes import RejectionNote
from pipeline.synthetic.datasets import make_view_datasets
from pipeline.synthetic.phantom import make_phantom
from tests.node.in_process import make_visit
from tests.running_node import RunningNode
from tests.servers import Orthanc

OUT_OF_RESOURCES = 0xA700


def list_rejected_uids(note):
    return [item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in note.ContentSequence]


def test_note_waits_until_the_destination_holds_the_whole_replacement(stub_node, stub_pacs):
    notes = []

    def answer_store(dataset):
        if dataset.SOPClassUID == uid.KeyObjectSelectionDocumentStorage:
            notes.append(dataset)
        return OUT_OF_RESOURCES if dataset.SOPClassUID == refused_class else 0

    stub_pacs.get_response, refused_class = answer_store, None
    stub_node.process(make_visit(2025))
    stub_node.deliver()
    superseded_uids = list(stub_pacs.stored_uids)
    stub_node.sign(1)
    refused_class = uid.GrayscaleSoftcopyPresentationStateStorage
    stub_node.deliver()
    assert notes == []
    refused_class = None
    stub_node.deliver()
    stub_node.deliver()
    assert [list_rejected_uids(note) for note in notes] == [superseded_uids]


def test_orthanc_stores_the_note_after_the_replacement_and_other_destinations_get_none(tmp_path, stub_pacs):
    """Orthanc does not implement Imaging Object Change Management: it stores the note, and hides nothing."""
    anterior, posterior = make_view_datasets(make_phantom())
    with Orthanc(tmp_path / "orthanc") as orthanc:
        destinations = [
            {"name": "orthanc", **orthanc.peer, "objects": ["sr", "gsps", "supersession"]},
            {"name": "other", **stub_pacs.peer, "objects": ["sr", "rejection"]},
        ]
        with RunningNode(tmp_path / "node", node={"pair_wait_seconds": 0}, destinations=destinations) as node:
            node.send(anterior)
            node.wait_until_delivered()
            superseded_uids = {dataset.SOPInstanceUID for dataset in orthanc.read_instances()}
            node.send(posterior)
            [note] = [dataset for dataset in orthanc.wait_for_instances(5) if dataset.Modality == "KO"]
            node.wait_until_delivered()
        changes = json.loads(orthanc.call_rest_api("/changes"))["Changes"]
        last_id = [change["ID"] for change in changes if change["ChangeType"] == "NewInstance"][-1]
        last_tags = json.loads(orthanc.call_rest_api(f"/instances/{last_id}"))["MainDicomTags"]
    assert last_tags["SOPInstanceUID"] == note.SOPInstanceUID
    assert (note.ConceptNameCodeSequence[0].CodeValue, note.StudyInstanceUID) == ("113001", anterior.StudyInstanceUID)
    assert set(list_rejected_uids(note)) == superseded_uids
    assert len(stub_pacs.stored_uids) == 2
    assert RejectionNote.from_dataset(note) == RejectionNote("113001", sorted(superseded_uids))
