import subprocess

import pytest
from pydicom import config as pydicom_config

from node.logs import describe_error
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.network_trace import NetworkTrace
from tests.running_node import NODE_COMMAND, RunningNode
from tests.servers import LOOPBACK, StoreScp

PATIENT = {"PatientName": "Secretname^Ann", "PatientID": "SECRETID", "AccessionNumber": "SECRETACCESSION"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_serve_connects_only_to_its_destination_and_logs_no_patient(tmp_path):
    with pydicom_config.disable_value_validation():
        odd = {"PatientName": "Secretname" * 10, "PatientAge": "SECRET", "PatientSex": "secret", "PixelData": bytes(8)}
        sources = [
            make_nm_dataset(make_phantom(), **PATIENT | changes)
            for changes in ({}, odd, {"PatientBirthDate": "20200101"})
        ]
    sources.append(make_nm_dataset(make_phantom(), **PATIENT))
    sources[-1].update({"PatientID": "SECRETCORRECTED", "SOPInstanceUID": sources[0].SOPInstanceUID})
    trace = NetworkTrace(tmp_path)
    with StoreScp(tmp_path / "pacs") as pacs:
        how = {"prefix": trace.prefix, "environment": trace.environment}
        with RunningNode(tmp_path / "node", destinations=[{"name": "pacs", **pacs.peer}], **how) as node:
            node.send(*sources)
            assert [scan.state for scan in node.wait_until_delivered()] == [
                "retracted",
                "failed",
                "skipped",
                "analysed",
            ]
    assert trace.get_addresses() == {(LOOPBACK, pacs.port)}
    assert "scan 4: analysed" in node.log
    assert "secret" not in node.log.lower()


def test_analyse_connects_to_nothing(tmp_path):
    make_nm_dataset(make_phantom()).save_as(tmp_path / "scan.dcm")
    trace = NetworkTrace(tmp_path)
    command = [*trace.prefix, *NODE_COMMAND, "analyse", "scan.dcm", "--out", "out"]
    subprocess.run(command, cwd=tmp_path, env=trace.environment, check=True)
    assert list((tmp_path / "out").rglob("*.png"))
    assert trace.get_addresses() == set()


def test_an_unexpected_error_is_logged_without_its_message():
    assert describe_error(ValueError("Secretname^Ann")) == "ValueError"
