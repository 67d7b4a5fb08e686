"""The settings and the patient's history reach the objects that a running node sends."""

import cv2
import numpy as np

from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from sr_templates.rendering.style import DARK_GREY
from sr_templates.rendering.view_panel import PANEL_WIDTH
from tests.running_node import RunningNode
from tests.servers import StoreScp


def test_serve_sends_a_segmentation_the_device_uid_and_a_follow_up_summary(tmp_path):
    sources = [
        make_nm_dataset(make_phantom(seed=year), PatientID="7", StudyDate=f"{year}0301") for year in (2024, 2025, 2026)
    ]
    with StoreScp(tmp_path / "pacs") as pacs:
        destinations = [{"name": "pacs", **pacs.peer, "objects": ["sr", "sc", "seg"]}]
        with RunningNode(tmp_path / "node", results={"prostate_criteria": False}, destinations=destinations) as node:
            node.send(*sources)
            received = pacs.wait_for_instances(9)
            device_uid = (node.config.node.data_dir / "device.uid").read_text().strip()
    latest = {item.Modality: item for item in received if item.StudyInstanceUID == sources[-1].StudyInstanceUID}
    assert set(latest) == {"SR", "OT", "SEG"}
    values = [str(element.value) for element in latest["SR"].iterall() if element.keyword in ("UID", "TextValue")]
    assert device_uid in values
    [impression] = [value for value in values if "involvement since 2025-03-01" in value]
    assert "grade" not in impression
    # Each point of the chart is a filled disc, and nothing else in the report's column is as solid in that colour.
    mask = (latest["OT"].pixel_array[58:, 4 * PANEL_WIDTH :] == DARK_GREY).all(2).astype(np.uint8)
    assert cv2.connectedComponents(cv2.erode(mask, np.ones((5, 5))))[0] - 1 == len(sources)
