from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.inference.detector import Output
from pipeline.measurement.anatomy import map_anatomy
from pipeline.preprocessing.canvas import prepare_views
from pipeline.scan import ViewPosition
from pipeline.synthetic.phantom import LEFT_RIB, make_phantom
from training.detector.samples import WIDTH, make_sample
from training.shipped.dataset import Record
from training.shipped.model_labels import apply_model_labels, predict_maps, write_model_labels


class PeakFinder(torch.nn.Module):
    """Takes all that is hot for a lesion, with its box offset to the right."""

    def forward(self, channels):
        logits = 4 * (torch.nn.functional.avg_pool2d(channels[:, :1], 4) - 1.6)
        maps = torch.full_like(logits, -9).repeat(1, len(Output), 1, 1)
        maps[:, :4], maps[:, [Output.LESION, Output.EXTENT]] = torch.tensor([0.4, 0, 1, 1])[:, None, None], logits
        return maps


@pytest.fixture(scope="module")
def sample(model):
    """The phantom with a lesion in a rib on each side."""
    lesions = [replace(LEFT_RIB, posterior=150, column=column) for column in (168, 88)]
    sample = make_sample(map_anatomy(prepare_views(make_phantom(lesions=lesions)), model))
    return sample._replace(geometry=np.float32([*sample.geometry[:2], WIDTH]))


def test_predict_maps_cancels_a_bias_to_one_side(sample):
    assert predict_maps([PeakFinder()], sample)[:, Output.OFFSET_X] == pytest.approx(0)


def test_apply_model_labels_overrules_only_the_right_ribs_of_unboxed_views(sample, tmp_path):
    top, bottom, _ = sample.geometry
    record = Record(
        name="1",
        split="train",
        top=top,
        bottom=bottom,
        spots={ViewPosition.ANTERIOR: []},
        right_ribs={ViewPosition.POSTERIOR: False},
    )
    write_model_labels([PeakFinder()], [(record, sample)], tmp_path / "labels.npz")

    (labelled,) = apply_model_labels([(record, sample)], tmp_path / "labels.npz")

    anterior, posterior = labelled.spots
    (kept,) = posterior[(posterior[:, 4] > 0.5) & (np.abs(posterior[:, 0] - WIDTH / 2) > 25) & (posterior[:, 1] < 300)]
    assert kept[0] > WIDTH / 2
    assert not anterior.any()
