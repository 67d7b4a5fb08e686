from dataclasses import replace

import numpy as np

from pipeline.scan import ViewPosition
from pipeline.synthetic.phantom import LEFT_RIB
from tests.altered_scans import simulate_superscan
from tests.labelled import make_listed_case, make_phantom_case
from training.data.cases import NEGATIVE_LABELS
from training.recipes.lean import LeanRecipe
from training.recipes.mining import mine_negatives, select_pseudo_negatives

HOT_RIB = replace(LEFT_RIB, anterior=120, posterior=120)


def test_mine_negatives_uses_only_labelled_views_outside_boxes(prepare_scans):
    def get_mined_views(**fields):
        (scan,) = prepare_scans(make_phantom_case(1, [HOT_RIB], **fields))
        return {negative.position for negative in mine_negatives(scan) if negative.score > 0.5}

    assert get_mined_views(labels=NEGATIVE_LABELS) == set(ViewPosition)
    assert get_mined_views(labels={ViewPosition.ANTERIOR: ()}) == {ViewPosition.ANTERIOR}
    assert get_mined_views() == set()


def test_select_pseudo_negatives_rejects_any_sign_of_disease(context, prepare_scans):
    superscan = simulate_superscan(make_phantom_case(4, ()).read(), context.parent_model, 4, np.random.default_rng(0))
    scans = prepare_scans(
        make_phantom_case(1, labels={}),
        make_phantom_case(2, (), labels={}),
        make_listed_case(3, positive=True),
        make_phantom_case(4, labels={}, read=lambda: superscan),
    )
    assert [scan.case.name for scan in select_pseudo_negatives(context, scans, context.parent_model)] == ["A2"]


def test_prepare_scans_puts_boxes_on_their_lesion_in_both_views(prepare_scans):
    (scan,) = prepare_scans(make_phantom_case(1, [HOT_RIB]))
    assert scan.annotations.labels.keys() == set(ViewPosition)
    for position, (spot,) in scan.annotations.labels.items():
        counts, box = LeanRecipe().locate_box(scan.load_arrays(), position, spot.box)
        column, row = map(int, box.centre)
        assert counts[row, column] > 3 * counts[row, -column] > 0


def test_prepare_scans_does_not_read_stored_case_again(prepare_scans):
    first, second = prepare_scans(make_phantom_case(1), make_phantom_case(1, read=None))
    assert first.annotations.labels and second.annotations == first.annotations
