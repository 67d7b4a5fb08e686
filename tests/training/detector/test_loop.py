import pytest
import torch

from pipeline.inference.bundle import DetectorDescription
from training.detector import loop
from training.detector.augmentation import Augmentation
from training.detector.loop import Schedule, fit_network
from training.detector.losses import DetectionLoss
from training.detector.network import Detector, restore_detector
from training.detector.samples import Request, Source


def train_detector(sample, schedule, **options):
    torch.manual_seed(0)
    network = Detector()
    sources = [Source(1, [Request.from_sample(sample)])]
    loss = DetectionLoss(sources=sources, augmentation=Augmentation(rows=32), batch_size=1)
    return network, fit_network(network, loss, schedule, **options)


def test_fit_network_is_reproduced_by_its_seed(sample):
    first, second, other = (train_detector(sample, Schedule(steps=2, seed=seed))[0].state_dict() for seed in (1, 1, 2))

    assert all(torch.equal(first[key], second[key]) for key in first)
    assert not all(torch.equal(first[key], other[key]) for key in first)


def test_fit_network_resumes_from_its_checkpoint(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)

    def interrupt(progress):
        if progress > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_detector(sample, Schedule(steps=4), checkpoint=tmp_path / "checkpoint", on_progress=interrupt)
    seen = []
    _, step_count = train_detector(
        sample, Schedule(steps=4), checkpoint=tmp_path / "checkpoint", on_progress=seen.append
    )

    assert (step_count, seen) == (4, [0.75, 1])


@pytest.mark.parametrize("has_segmentation", [False, True])
def test_restore_detector_rebuilds_the_network_of_each_release(has_segmentation):
    description = DetectorDescription(has_segmentation=has_segmentation)

    network = restore_detector(Detector(description=description).state_dict()).eval()

    assert network.description == description
    assert network(torch.zeros(1, 6, 64, 96)).shape == (1, 7 + has_segmentation, 16, 24)
