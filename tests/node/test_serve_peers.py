"""Faulty destinations, an archive and a promotion, against the real process."""

import json
import shutil
from contextlib import ExitStack

from pydicom.uid import generate_uid

from node.dicom.verification import SOP_CLASSES
from node.models.registry import ModelRegistry
from pipeline.inference.bundle import SHIPPED_BUNDLE, Bundle, Thresholds
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from sr_templates.result import ObjectType
from tests.faulty_peers import ABORT, HANG, FaultyPacs
from tests.running_node import RunningNode
from tests.servers import Orthanc, wait_until

GSPS = SOP_CLASSES[ObjectType.GSPS]


def make_pacs_failing_on_gsps(fault):
    return FaultyPacs(lambda dataset: fault if dataset.SOPClassUID == GSPS else 0)


def test_serve_delivers_accepted_classes_to_faulty_destinations_and_reports_the_rest(tmp_path):
    transient_faults = {"no answer": HANG, "aborted": ABORT, "A700": 0xA700}
    with ExitStack() as stack:
        peers = {
            error: stack.enter_context(make_pacs_failing_on_gsps(fault).serve())
            for error, fault in transient_faults.items()
        }
        peers["does not accept"] = stack.enter_context(FaultyPacs().serve(rejected_class=GSPS))
        destinations = [{"name": f"pacs{n}", **item.peer} for n, item in enumerate(peers.values())]
        destinations[0]["timeout_seconds"] = 5
        node = stack.enter_context(RunningNode(tmp_path, destinations=destinations))
        node.send(make_nm_dataset(make_phantom()))

        wait_until(lambda: all(len(item.stored_uids) == 2 for item in peers.values()))
        status = node.run_command("status").stdout
        assert [error for error in peers if error not in status] == []

        for error in transient_faults:
            peers[error].get_response = lambda dataset: 0
        wait_until(lambda: all(len(set(peers[error].stored_uids)) == 3 for error in transient_faults))


def test_serve_uses_an_archive_prior_and_a_promotion_without_restart(tmp_path):
    def make_scan(day):
        when = {"StudyDate": day, "AcquisitionDate": day}
        return make_nm_dataset(make_phantom(seed=int(day)), StudyInstanceUID=generate_uid(), PatientID="P", **when)

    shutil.copytree(SHIPPED_BUNDLE, tmp_path / "newer")
    newer = Bundle.write_card(tmp_path / "newer", thresholds=Thresholds(metastasis=0.51))
    with Orthanc(tmp_path / "orthanc") as orthanc, RunningNode(tmp_path, archive=orthanc.peer) as node:
        orthanc.store(make_scan("20250101"))
        node.send(make_scan("20260101"))
        node.wait_until_processed()
        registry = ModelRegistry(node.config.node.data_dir)
        registry.promote(registry.add(newer.directory).id)
        node.send(make_scan("20260601"))
        (first,), (second,) = (item.results for item in node.wait_until_processed())

    assert "2025-01-01" in json.dumps(first.analysis["comparison"])
    assert (first.model_id, second.model_id) == (Bundle.open().card.id, newer.card.id)
