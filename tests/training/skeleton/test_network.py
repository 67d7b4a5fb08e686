import torch

from pipeline.inference.bundle import Bundle
from pipeline.inference.model import Model
from pipeline.inference.skeleton import CHANNEL_COUNT, segment_skeleton
from pipeline.measurement.anatomy import map_anatomy
from pipeline.preprocessing.canvas import prepare_views
from pipeline.synthetic.phantom import make_phantom
from tests.altered_scans import map_bones_to_stored_pixels
from tests.scans import SHARED, needs_shared
from training.export import export_network
from training.skeleton.__main__ import train_network
from training.skeleton.masks import SkeletonExample, compute_dice_scores, read_masked_cases
from training.skeleton.network import LABEL_COUNT, compute_balanced_loss


def test_train_network_learns_some_bone_and_exports(model, tmp_path):
    views = prepare_views(make_phantom(lesions=()))
    anatomy = map_anatomy(views, model)[0]
    bones = anatomy.bones
    stored = map_bones_to_stored_pixels(anatomy)

    export_network(
        train_network([SkeletonExample.from_views(*views, stored)], 30),
        tmp_path,
        "skeleton",
        example=torch.zeros(1, CHANNEL_COUNT, 64, 64),
    )
    learned = segment_skeleton(views, Model(Bundle.write_card(tmp_path).directory))[0]

    assert (learned[bones > 0] == bones[bones > 0]).mean() > 0.25


def test_compute_balanced_loss_weighs_a_small_bone_more():
    labels = torch.full((1, 30, 30), 4)
    labels[0, 0] = 6

    def compute_loss_without(row):
        predicted = labels.clone()
        predicted[0, row] = 0
        return compute_balanced_loss(
            10.0 * torch.nn.functional.one_hot(predicted, LABEL_COUNT).permute(0, 3, 1, 2), labels
        )

    assert compute_loss_without(0) > compute_loss_without(1) + 0.05


@needs_shared
def test_read_masked_cases_holds_out_validation_patients():
    trained, held_out = (
        [case for case, _ in read_masked_cases(SHARED / "bs80k", held_out=flag)] for flag in (False, True)
    )

    assert "validation" not in {case.split for case in trained}
    assert {case.patient for case in trained}.isdisjoint(case.patient for case in held_out)


@needs_shared
def test_shipped_network_agrees_with_held_out_masks(model):
    assert compute_dice_scores(SHARED / "bs80k", model)["mean"] >= 0.88
