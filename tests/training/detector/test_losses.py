import numpy as np
import pytest
import torch

from pipeline.inference.bundle import Thresholds
from pipeline.inference.detector import Output, decode_maps
from training.detector.augmentation import WHOLE_BODY_ROWS, Augmentation
from training.detector.losses import DetectionLoss, compute_dense_loss, compute_weak_loss, make_targets
from training.detector.samples import Request, Source, make_sample


def draw_plain_crops(request):
    augmentation = Augmentation(rows=WHOLE_BODY_ROWS, focal_probability=0, confluent_probability=0)
    loss = DetectionLoss(sources=[Source(1, [request])], augmentation=augmentation, batch_size=1)
    return loss.draw_crops(np.random.default_rng(0), torch.device("cpu"))


def make_maps(crops, lesion_cell=None):
    maps = torch.full((2, len(Output), *crops.scene.extent.shape[2:]), -12.0)
    if lesion_cell:
        maps[(0, Output.LESION, *lesion_cell)] = 6
    return maps


def test_make_targets_decodes_to_its_boxes():
    spots = torch.tensor([[[41.0, 22.5, 12, 9, 1, 0, 0], [90, 70, 20, 16, 0, 1, 0], [500, 0, 9, 9, 1, 0, 0]]])
    targets, _ = make_targets(spots, torch.zeros(32, 32))
    targets[:, 4:] = targets[:, 4:].logit(1e-4)

    lesion, benign = (
        candidate for candidate in decode_maps(targets[0].numpy(), Thresholds()).candidates if candidate.marked
    )

    assert lesion.box == pytest.approx((35, 18, 47, 27), abs=0.01)
    assert benign.box == pytest.approx((80, 62, 100, 78), abs=0.01)
    assert (lesion.kind, benign.kind) == ("metastasis", "benign")


def test_dense_loss_ignores_an_unlabelled_view(views, sample):
    for scan, is_penalised in ((make_sample(views), False), (sample, True)):
        batch, crops = draw_plain_crops(Request.from_sample(scan))
        assert (compute_dense_loss(make_maps(crops, (150, 20)), crops, batch) > 1) == is_penalised


@pytest.mark.parametrize(
    ("label", "expected"), [(1, (True, False, True)), (0, (False, True, False)), (-1, (False,) * 3)]
)
def test_weak_loss_follows_the_label_of_the_right_ribs(views, label, expected):
    batch, crops = draw_plain_crops(Request.from_sample(make_sample(views)._replace(ribs=np.int8([label, -1]))))
    row = int((crops.scene.heights[0, ::4] - 0.27).abs().argmin())
    right, left = ((row, int((crops.rightward[0, row] - x).abs().argmin())) for x in (40, -40))

    losses = (compute_weak_loss(make_maps(crops, cell), crops, batch) for cell in (None, right, left))

    assert tuple(bool(loss > 1) for loss in losses) == expected


def test_weak_loss_needs_one_spot_in_a_positive_patient(views):
    batch, crops = draw_plain_crops(Request(lambda: make_sample(views), is_positive=True))

    assert compute_weak_loss(make_maps(crops), crops, batch) > 1
    assert compute_weak_loss(make_maps(crops, (80, 30)), crops, batch) < 0.01
