import pytest

from pipeline.analysis import LesionClass
from pipeline.measurement.anatomy import map_anatomy
from pipeline.preprocessing.canvas import prepare_views
from pipeline.scan import Box
from pipeline.synthetic.phantom import LEFT_RIB, make_phantom
from training.detector.samples import Spot, label_sample, make_sample


@pytest.fixture(scope="session")
def views(model):
    return map_anatomy(prepare_views(make_phantom(lesions=[LEFT_RIB])), model)


@pytest.fixture(scope="session")
def sample(views):
    """The phantom with one rib lesion, boxed in both views."""
    boxes = {
        view.aspect: view.view.transform.map_box(Box.from_centre(*LEFT_RIB.get_centre(view.aspect), 11, 11))
        for view in views
    }
    spots = {aspect: [Spot.from_class(LesionClass.METASTASIS, box)] for aspect, box in boxes.items()}
    return label_sample(make_sample(views), spots)
