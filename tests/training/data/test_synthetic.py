import numpy as np

from pipeline.analysis import LesionClass
from tests.labelled import make_listed_case
from training.data.synthetic import insert_lesions


def test_insert_lesions_adds_counts_in_each_box_reproducibly(model):
    normal = make_listed_case(1)
    case = insert_lesions(normal, model, count=8, contrast=(2, 3))
    assert case.metastasis_count >= 6
    assert case.labels == insert_lesions(normal, model, count=8, contrast=(2, 3)).labels
    for before, after in zip(normal.read().views, case.read().views, strict=True):
        for box in (label.box for label in case.labels[after.aspect] if label.kind is LesionClass.METASTASIS):
            window = np.s_[round(box.y0) : round(box.y1), round(box.x0) : round(box.x1)]
            assert after.counts[window].sum() > 1.1 * before.counts[window].sum()
