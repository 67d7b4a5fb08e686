import numpy as np
import pytest

from pipeline.inference.screening import THUMBNAIL_COLUMNS, THUMBNAIL_ROWS
from pipeline.synthetic.phantom import make_phantom
from training.screening.bodies import Body
from training.screening.examples import make_example


def test_make_example_returns_thumbnails_of_every_class():
    rng, bodies = np.random.default_rng(0), [Body.from_view(view) for view in make_phantom().views]
    thumbnails, labels = zip(*(make_example(body, rng) for body in bodies * 100), strict=True)
    assert np.shape(thumbnails) == (200, THUMBNAIL_ROWS, THUMBNAIL_COLUMNS)
    assert 0 <= np.min(thumbnails) < np.max(thumbnails) <= 3.001
    assert len(set(labels)) == 8


def test_train_network_learns_to_recognise_a_skeleton():
    torch = pytest.importorskip("torch")
    from training.screening.__main__ import train_network

    rng, bodies = np.random.default_rng(1), [Body.from_view(view) for view in make_phantom().views]
    network = train_network(bodies, step_count=20)
    thumbnails, labels = zip(*(make_example(body, rng) for body in bodies * 50), strict=True)
    skeleton = network(torch.from_numpy(np.stack(thumbnails)[:, None]))[:, 0].detach().numpy()
    assert np.mean((skeleton > 0) == np.array(labels)[:, 0]) > 0.7
