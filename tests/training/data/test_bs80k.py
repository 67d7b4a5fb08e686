import pytest

from pipeline.scan import ViewPosition
from pipeline.synthetic.phantom import LEFT_RIB
from tests.labelled import make_phantom_case, write_image_set
from training.data import paraguay
from training.data.bs80k import read_cases
from training.data.cases import NEGATIVE_LABELS, TrainingError

POSTERIOR_LABELS = {ViewPosition.POSTERIOR: make_phantom_case(1, [LEFT_RIB]).labels[ViewPosition.POSTERIOR]}


@pytest.fixture
def directory(tmp_path):
    return write_image_set(tmp_path, [make_phantom_case(1, [LEFT_RIB], labels=POSTERIOR_LABELS)])


def assert_posterior_labels(case):
    ((position, (label,)),) = case.labels.items()
    assert label.box == pytest.approx(POSTERIOR_LABELS[position][0].box)


def test_read_cases_leaves_view_without_boxes_unlabelled(directory):
    assert_posterior_labels(*read_cases(directory))


def test_read_cases_accepts_table_saved_by_spreadsheet(directory):
    table = directory / "views.csv"
    text = table.read_text().replace(",", ";").replace(";posterior", ";Posterior").replace("/", "\\")
    table.write_text("Our views\n\n" + text.replace("has_boxes", "Has Boxes"), encoding="utf-8-sig")
    assert_posterior_labels(*read_cases(directory))


@pytest.mark.parametrize(
    ("file_name", "old", "new", "message"),
    [
        ("boxes.json", "P1_posterior", "P1_post", "line 3: .* does not list it"),
        ("boxes.json", '"abnormal"', '"tumour"', "category 'tumour'"),
        ("boxes.json", '"bbox"', '"box"', "annotations.0.bbox"),
        ("views.csv", "P1,posterior,", ",posterior,", "line 3: the patient is missing"),
        ("views.csv", ",posterior,", ",lateral,", "line 3: view is 'lateral'"),
    ],
)
def test_read_cases_names_invalid_value(directory, file_name, old, new, message):
    path = directory / file_name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(TrainingError, match=message):
        read_cases(directory)


@pytest.mark.parametrize(("cell", "positive", "labels"), [("1", True, {}), ("0", False, NEGATIVE_LABELS)])
def test_paraguay_read_cases_gives_scan_level_label(directory, cell, positive, labels):
    (directory / "views.csv").write_text(f"patient,view,file,metastases\n1,anterior,images/P1_anterior.png,{cell}")
    (case,) = paraguay.read_cases(directory)
    assert (case.positive, case.labels, case.read().views[0].spacing_mm) == (positive, labels, (2.6, 2.6))
