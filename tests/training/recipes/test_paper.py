from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.inference.bundle import Thresholds
from pipeline.inference.model import Model
from pipeline.synthetic.phantom import LEFT_RIB
from tests.labelled import make_phantom_case
from training.recipes.chest import Chest, fuse_views
from training.recipes.examples import Example, ExampleSource
from training.recipes.paper import PaperRecipe, YoloDetector, augment_chest

CASE = make_phantom_case(1, [replace(LEFT_RIB, anterior=150, posterior=150)])


@pytest.fixture
def example(context):
    (scan,) = PaperRecipe().prepare_scans(context, "Reading", [CASE], context.parent_model, time_fraction=1)
    return Example(scan, scan.annotations.labels)


def test_fuse_views_aligns_posterior_with_anterior(model):
    chest = Chest.from_scan(CASE.read(), model)
    (label,) = chest.merge_labels(CASE)
    channels = fuse_views(chest.greys) * 64
    assert channels.mean((1, 2)) == pytest.approx([36.5] * 3, rel=0.3)
    assert channels[:, int(label.box.centre[1]), int(label.box.centre[0])].min() > 200


def test_augment_chest_keeps_box_on_lesion_in_all_channels(example):
    random = np.random.default_rng(0)
    for _ in range(20):
        channels, (spot,) = augment_chest(example, random)
        assert 64 * channels[:, int(spot.box.centre[1]), int(spot.box.centre[0])].min() > 150


def test_paper_recipe_trains_ultralytics_detect_head_with_its_loss(example):
    network = YoloDetector().train()
    PaperRecipe().make_loss([ExampleSource(1, [example])])(network, np.random.default_rng(0)).backward()
    head = network.yolo.model[-1]
    assert (type(head).__name__, type(network.yolo.criterion).__name__) == ("Detect", "v8DetectionLoss")
    assert all(any(branch[-1].weight.grad.any() for branch in branches) for branches in (head.cv2, head.cv3))


def test_write_bundle_exports_yolo_that_matches_torch_at_chest_size(context):
    network, batch = YoloDetector().eval(), torch.rand(1, 3, 160, 160)
    model = Model(PaperRecipe().write_bundle(context, "bundle", network, Thresholds()).directory)
    assert model.run("detector", batch.numpy()) == pytest.approx(network(batch).detach().numpy(), abs=0.05)
