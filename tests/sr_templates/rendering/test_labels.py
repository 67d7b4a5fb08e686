"""The layout of labels in a margin."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from sr_templates.rendering.labels import spread_labels


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(-20, 1020), max_size=120))
def test_spread_labels_keeps_labels_apart_in_order_and_in_range(anchor_rows):
    labels = spread_labels(anchor_rows, 20, 1000)
    ordered = [label for _, label in sorted(zip(anchor_rows, labels, strict=True))]
    assert all(0 <= top < bottom <= 1000 + 1e-6 for top, bottom in ordered)
    assert all(bottom <= next_top + 1e-6 for (_, bottom), (next_top, _) in pairwise(ordered))


def test_spread_labels_centres_uncrowded_labels_on_their_anchors():
    assert spread_labels([500, 100], 20, 1000) == [(490, 510), (90, 110)]
