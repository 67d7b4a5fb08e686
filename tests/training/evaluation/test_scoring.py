from pipeline.analysis import Label, LesionClass
from pipeline.scan import Box
from tests.labelled import make_phantom_case
from training.evaluation.scoring import ScoredView, make_outcome, match_detections

BOX, DISTANT_BOX = Box(0, 0, 10, 10), Box(50, 50, 60, 60)
METASTASIS = [Label(LesionClass.METASTASIS, BOX)]


def test_match_detections_counts_second_detection_of_lesion_as_false():
    assert match_detections([(BOX, 0.4), (Box(1, 1, 11, 11), 0.9)], METASTASIS) == ([0.9], [0.4])


def test_match_detections_is_false_on_benign_box_and_ignored_on_equivocal():
    labels = [Label(LesionClass.BENIGN, BOX), Label(LesionClass.EQUIVOCAL, DISTANT_BOX)]
    assert match_detections([(BOX, 0.9), (DISTANT_BOX, 0.8)], labels) == ([], [0.9])


def test_match_detections_misses_below_iou_threshold():
    assert match_detections([(Box(6, 0, 16, 10), 0.9)], METASTASIS) == ([0], [0.9])


def test_make_outcome_ignores_unlabelled_view():
    views = [ScoredView(0.1, [], []), ScoredView(0.9, [(BOX, 0.9)], None)]
    outcome = make_outcome(make_phantom_case(1), views, score=0.9, suspicious=True)
    assert (outcome.false_positive_scores, outcome.positive, outcome.labelled_fraction) == ((), None, 0.5)
