from dataclasses import replace

import pytest
import torch

from pipeline.inference.model import Model
from pipeline.scan import ViewPosition
from pipeline.synthetic.phantom import LEFT_RIB
from tests.labelled import make_listed_case, make_phantom_case
from training.evaluation.metrics import DetectionMetrics
from training.evaluation.scoring import score_case
from training.recipes.fine_tuning import fine_tune, interpolate_weights, label_strongest_spot
from training.recipes.lean import LeanRecipe


def make_port_case(number, peak):
    """Make a normal with tracer in a chest port, an artefact that the shipped model takes for a rib lesion."""
    return make_listed_case(number, [replace(LEFT_RIB, column=98, row=215, anterior=peak, posterior=0, sigma=2.2)])


def test_fine_tune_reduces_false_positives_at_equal_sensitivity(context):
    network, statistics = fine_tune(replace(context, max_steps=50), [make_port_case(n, 60 + 20 * n) for n in range(3)])
    new_model = Model(LeanRecipe().write_bundle(context, "bundle", network, context.parent_model.thresholds).directory)
    lesions = [replace(lesion, anterior=8, posterior=28) for lesion in (LEFT_RIB, replace(LEFT_RIB, column=88))]
    test_cases = [make_port_case(10 + n, peak) for n, peak in enumerate((70, 90, 110))]
    test_cases += [make_listed_case(20 + n, [lesion], positive=True) for n, lesion in enumerate(lesions)]

    def count_false_positives(model):
        metrics = DetectionMetrics([score_case(case, model) for case in test_cases])
        return metrics.get_false_positives_per_scan(metrics.find_patient_threshold(1))

    assert len(statistics.mined_negatives) >= 3
    assert count_false_positives(new_model) <= count_false_positives(context.parent_model) / 2 > 0


def test_fine_tune_with_step_limit_is_reproduced_by_seed(context, tmp_path):
    def train_weights(name, seed):
        run_context = replace(context, directory=tmp_path / name, max_steps=1, seed=seed)
        network, _ = fine_tune(run_context, [make_port_case(0, 90)])
        return torch.cat([parameter.flatten() for parameter in network.parameters()])

    first = train_weights("first", seed=1)
    assert torch.equal(first, train_weights("second", seed=1))
    assert not torch.equal(first, train_weights("third", seed=2))


def test_label_strongest_spot_makes_one_lesion_in_brighter_view(prepare_scans):
    lesion = replace(LEFT_RIB, anterior=0, posterior=60)
    scan, boxed = prepare_scans(make_listed_case(1, [lesion], positive=True), make_phantom_case(1, [lesion]))
    example = label_strongest_spot(scan)
    ((position, spot),) = [(view, s) for view, spots in example.targets.items() for s in spots if s.metastasis == 1]
    assert position is ViewPosition.POSTERIOR and example.is_positive
    assert spot.box.centre == pytest.approx(boxed.annotations.labels[position][0].box.centre, abs=3)
    assert [focus.box for focus in example.focus] == [spot.box]


def test_interpolate_weights_takes_weighted_mean():
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    assert torch.allclose(interpolate_weights(first, second, 0.25).weight, 0.25 * first.weight + 0.75 * second.weight)
