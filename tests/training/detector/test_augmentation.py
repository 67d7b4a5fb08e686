import numpy as np
import pytest
import torch

from pipeline.inference.detector import STRIDE, make_input
from pipeline.scan import ViewPosition
from training.detector.augmentation import WHOLE_BODY_ROWS, Augmentation, stack_channels
from training.detector.disease import Scene, add_confluent_disease, add_focal_spots
from training.detector.losses import DetectionLoss
from training.detector.samples import INTENSITY_SCALE, Request, Source, make_sample
from training.detector.tensors import RandomTensors


def draw_crops(request, seed, **options):
    loss = DetectionLoss(sources=[Source(1, [request])], augmentation=Augmentation(**options), batch_size=3)
    return loss.draw_crops(np.random.default_rng(seed), torch.device("cpu"))[1]


def test_stack_channels_equals_the_input_for_serving():
    intensity, heights = torch.rand(1, 2, 8, 6), torch.linspace(0, 1, 8)[None]
    anterior, mirrored_posterior = intensity[0].numpy()
    posterior = mirrored_posterior[:, ::-1]

    channels = stack_channels(intensity, heights).numpy()

    assert channels[0] == pytest.approx(make_input(anterior, posterior, heights[0].numpy(), ViewPosition.ANTERIOR))
    expected = make_input(posterior, anterior, heights[0].numpy(), ViewPosition.POSTERIOR)
    assert channels[1, :, :, ::-1] == pytest.approx(expected)


@pytest.mark.parametrize("rows", [128, WHOLE_BODY_ROWS])
def test_augment_batch_keeps_boxes_and_extents_on_their_lesion(sample, rows):
    request = Request.from_sample(sample, [sample.spots[1, 0, 1]])
    crops = draw_crops(request, 0, rows=rows, focal_probability=0, confluent_probability=0)

    for index, posterior in enumerate(crops.inputs[1::2, 0]):
        x, y = crops.scene.spots[index, 1, 0, :2].int().tolist()
        assert posterior[y, x] > 0.9 * posterior[y - 12 : y + 12, x - 12 : x + 12].max()
        assert crops.scene.extent[index, 1, y // STRIDE, x // STRIDE] > 0.5
        assert crops.rightward[index, y // STRIDE, x // STRIDE] < -30


def test_augment_batch_adds_no_disease_to_an_unlabelled_or_positive_scan(views, sample):
    for request in (Request.from_sample(make_sample(views)), Request(lambda: sample, is_positive=True)):
        assert not draw_crops(request, 0, rows=64, focal_probability=1, confluent_probability=1).is_synthetic.any()


@pytest.mark.parametrize("seed", range(3))
def test_synthetic_disease_is_labelled_where_it_raises_the_uptake(sample, seed):
    counts = (torch.from_numpy(sample.intensity[None, :, :512]) / INTENSITY_SCALE) ** 2
    empty = torch.zeros(1, 2, 512 // STRIDE, counts.shape[3] // STRIDE)
    heights = torch.arange(512)[None] / 760
    scene = Scene(counts, torch.from_numpy(sample.bones[None, :, :256]), heights, torch.zeros(1, 2, 1, 7), empty, empty)
    random = RandomTensors(torch.Generator().manual_seed(seed))

    for diseased in (
        add_focal_spots(scene, torch.tensor([12]), random),
        add_confluent_disease(scene, torch.tensor([True]), random),
    ):
        before, after = (torch.nn.functional.avg_pool2d(batch.counts, STRIDE) for batch in (scene, diseased))
        is_lesion = diseased.extent > 0.9
        assert is_lesion.any()
        assert (after / before)[is_lesion].min() > 1.15
        assert (after >= before).all()
