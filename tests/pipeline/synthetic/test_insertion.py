import numpy as np
import pytest

from pipeline.synthetic.insertion import HotSpot


def test_hot_spot_adds_a_gaussian_to_a_copy():
    counts = np.zeros((60, 40), np.float32)

    result = HotSpot(centre=(12.5, 30.5), peak=100, sigma=(2, 3)).add_to(counts)

    assert (result[30, 12], counts.sum()) == (100, 0)
    assert result.sum() == pytest.approx(100 * 2 * np.pi * 2 * 3, rel=0.001)


@pytest.mark.parametrize(("column", "fraction"), [(0, 0.5), (-50, 0), (90, 0)])
def test_hot_spot_is_clipped_to_the_image(column, fraction):
    result = HotSpot(centre=(column, 30), peak=100, sigma=(2, 2)).add_to(np.zeros((60, 40), np.float32))

    assert result.sum() == pytest.approx(fraction * 100 * 2 * np.pi * 4, rel=0.001)


def test_hot_spot_adds_integer_counts_with_noise():
    result = HotSpot(centre=(20, 30), peak=100).add_to(np.zeros((60, 40), np.float32), np.random.default_rng(0))

    assert (result == result.round()).all()
    assert result.sum() == pytest.approx(100 * 2 * np.pi * 2.5**2, rel=0.1)
