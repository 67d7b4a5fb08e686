"""docs/conformance.md says what the code does."""

import re
from io import BytesIO
from pathlib import Path

import pytest
from pydicom import dcmread
from pydicom.uid import UID

from node.config import Destination, NodeSection
from node.delivery.outbox import MAX_BACKOFF_SECONDS
from node.dicom.connection import MAX_PDU_BYTES
from node.dicom.entity import make_application_entity
from node.dicom.scp.negotiation import ANALYSED_CLASSES, VERIFICATION
from node.dicom.scp.server import MAX_ASSOCIATIONS
from node.dicom.scu import services
from node.dicom.verification import SOP_CLASSES
from node.processing.tasks import process_scan
from pipeline.dicom.objects import TRANSFER_SYNTAXES
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from sr_templates.result import ObjectType

STATEMENT = (Path(__file__).parents[3] / "docs" / "conformance.md").read_text(encoding="utf-8")


def read_table(heading):
    """Return the cells of each table row under `heading`."""
    section = re.split(r"^#+ ", STATEMENT.partition(f"# {heading}\n")[2], flags=re.MULTILINE)[0]
    rows = [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in section.splitlines() if "|" in line]
    return rows[2:]


@pytest.mark.parametrize(
    ("heading", "uids"),
    [
        ("Classes received", [VERIFICATION, *ANALYSED_CLASSES]),
        ("Transfer syntaxes received", TRANSFER_SYNTAXES),
        ("Sending", SOP_CLASSES.values()),
        ("Query and retrieval", [context.sop_class for context in (services.FIND, services.GET, services.MOVE)]),
    ],
)
def test_statement_tables_list_exactly_the_uids_in_use(heading, uids):
    assert {uid: name for name, uid, *_ in read_table(heading)} == {uid: UID(uid).name for uid in uids}


def test_statement_gives_the_actual_identity_and_limits():
    node, entity = NodeSection(), make_application_entity("BONESCAN")
    assert dict(read_table("Identity and limits")) == {
        "AE title and port": f"{node.ae_title}, {node.port}",
        "Implementation class UID": entity.implementation_class_uid,
        "Implementation version name": entity.implementation_version_name,
        "Maximum PDU received": f"{MAX_PDU_BYTES:,} bytes",
        "Maximum instance received": f"{node.max_object_megabytes} MB",
        "Concurrent associations accepted": str(MAX_ASSOCIATIONS),
        "Inactivity timeout as acceptor": f"{node.idle_timeout_seconds} s",
        "Inactivity timeout as requestor": f"{Destination.model_fields['timeout_seconds'].default} s",
        "Maximum retry interval": f"{MAX_BACKOFF_SECONDS} s",
    }


def test_results_have_the_stated_classes_and_syntax(tmp_path, model):
    make_nm_dataset(make_phantom()).save_as(tmp_path / "scan.dcm", enforce_file_format=True)
    objects = process_scan([tmp_path / "scan.dcm"], model).objects
    stated = {ObjectType(key): uid for _, uid, key in read_table("Sending")}
    assert stated == SOP_CLASSES
    assert len(objects) == 3
    for result_object in objects:
        meta = dcmread(BytesIO(result_object.content)).file_meta
        assert (meta.MediaStorageSOPClassUID, meta.TransferSyntaxUID) == (
            stated[result_object.type],
            services.UNCOMPRESSED_SYNTAXES[0],
        )
