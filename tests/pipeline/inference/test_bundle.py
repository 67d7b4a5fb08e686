from math import log

import pytest

from pipeline.analyse import analyse_scan
from pipeline.inference.bundle import Card, DetectorDescription
from pipeline.inference.detector import compute_sigmoid
from pipeline.inference.model import Model
from pipeline.synthetic.phantom import LUMBAR_SPINE, make_phantom

FIRST_RELEASE_CARD = {
    "format": 1,
    "created": "2027-01-07T11:10:38Z",
    "preprocessing_version": 1,
    "recipe": "lean",
    "thresholds": {"calibration": [2.014, -1.737], "metastasis": 0.25, "equivocal": 0.125, "benign": 0.4},
    "sha256": {
        "detector.onnx": "ddfa050d32b3c952584a1e06a67f1c178fc1f6926e04f8d6c440133ede42c55b",
        "detector.safetensors": "4615c94603b4d8f55465228227249d0a1c20b77e9515a1203bc73c5f893a62af",
        "screening.onnx": "723738fd210816545059ae3a93cdb8bb9d8acb53d2c7809d7feb137aa5520964",
        "screening.safetensors": "cf464ec3fb860a5564dc7b8f6b9b3370e84d1df9e6fa9463f41b1faafd0dca6f",
        "skeleton.onnx": "a4d63a6c70203f27c4f72029841265645d2a43fb45cf55ced6c6b173b381766b",
        "skeleton.safetensors": "43c40ea0bcceac4782b73c60f8857e8ac948d04048b0876fbd748eb1d5b76c2e",
    },
}


def test_card_of_the_first_release_keeps_its_id_and_describes_its_network():
    card = Card.model_validate(FIRST_RELEASE_CARD)

    assert card.id == "cbcd98e659d7"
    assert card.detector == DetectorDescription(architecture="small", has_segmentation=False)


def test_shift_scores_moves_the_logit_of_the_scan_score():
    model, scan = Model(), make_phantom(lesions=[LUMBAR_SPINE])
    before = analyse_scan(scan, model).score

    model.thresholds = model.thresholds.shift_scores(-0.7)

    assert analyse_scan(scan, model).score == pytest.approx(compute_sigmoid(log(before / (1 - before)) - 0.7), abs=0.01)
