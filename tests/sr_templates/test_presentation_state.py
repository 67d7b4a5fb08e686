"""The presentation state, as DCMTK checks and renders it."""

from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import SecondaryCaptureImageStorage

from pipeline.analysis import LesionClass
from pipeline.impression import format_location
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import LEFT_RIB, LUMBAR_SPINE, RIGHT_PELVIS, make_phantom
from tests.reports import build_result, get_dciodvfy_errors, make_review, read_gsps_marks, run_program
from tests.scans import map_counts


def add_full_bladder(counts):
    counts = 6 * counts
    counts[428:440, 118:138] = 18_000
    return counts


SOURCES = {
    "plain": lambda scan: make_nm_dataset(scan),
    "six times the counts and a full bladder": lambda scan: make_nm_dataset(map_counts(scan, add_full_bladder)),
    "signed": lambda scan: make_nm_dataset(scan, PixelRepresentation=1),
    "rescaled": lambda scan: make_nm_dataset(
        map_counts(scan, lambda counts: 2 * counts + 100), RescaleSlope=0.5, RescaleIntercept=-50
    ),
    "MONOCHROME1": lambda scan: make_nm_dataset(scan, PhotometricInterpretation="MONOCHROME1"),
    "inverted MONOCHROME1": lambda scan: make_nm_dataset(
        map_counts(scan, lambda counts: 900 - counts), PhotometricInterpretation="MONOCHROME1"
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_presentation_state_window_separates_ribs_and_spine_in_the_source_polarity(name, tmp_path):
    result = build_result(tmp_path, [SOURCES[name](make_phantom(lesions=()))], review=make_review())
    assert "Test passed" in run_program("dcmpschk", *result.files["gsps"]).stderr
    assert result.read("gsps").SoftcopyVOILUTSequence[0].WindowCenterWidthExplanation == "Skeleton"
    output = tmp_path / "posterior.pgm"
    process = run_program("dcmp2pgm", "-p", *result.files["gsps"], "-f", 2, *result.sources, output)
    assert process.returncode == 0, process.stderr
    image = cv2.imread(output, cv2.IMREAD_GRAYSCALE)
    if name == "MONOCHROME1":
        image = 255 - image
    air, ribs, spine = image[950:].mean(), image[230:280, 85:105].mean(), image[220:320, 124:132].mean()
    assert air < 5
    assert 35 < ribs < 130 < spine < 245


def test_presentation_state_distinguishes_classes_by_colour_and_label(tmp_path):
    review = make_review(*zip(LesionClass, (LEFT_RIB, RIGHT_PELVIS, LUMBAR_SPINE), strict=True), comment="Seen")
    result = build_result(tmp_path, [make_nm_dataset(make_phantom())], review=review)
    state = result.read("gsps")
    assert "Test passed" in run_program("dcmpschk", *result.files["gsps"]).stderr
    rib, pelvis, spine = (
        format_location(lesion.site, lesion.side, measured.subsite)
        for lesion, measured in zip((LEFT_RIB, RIGHT_PELVIS, LUMBAR_SPINE), result.analysis.lesions, strict=True)
    )
    assert {(mark.lesion_class, mark.label) for mark in read_gsps_marks(state)} == {
        (LesionClass.METASTASIS, f"1 suspicious: {rib}"),
        (LesionClass.EQUIVOCAL, f"2 equivocal: {pelvis}"),
        (LesionClass.BENIGN, f"3 benign: {spine}"),
    }
    hues = {}
    for layer in state.GraphicLayerSequence:
        _, a, b = np.array(layer.GraphicLayerRecommendedDisplayCIELabValue) - 0x8080
        hues[layer.GraphicLayer] = np.degrees(np.arctan2(b, a))
    assert [hues[lesion_class.name] for lesion_class in LesionClass] == pytest.approx([40, 90, 140], abs=10)


def test_presentation_state_labels_lie_in_the_margin_apart_and_anchored_to_their_boxes(tmp_path):
    lesions = [replace(LEFT_RIB, column=88 + 20 * (index % 4), row=200 + 20 * (index // 4)) for index in range(12)]
    marks = zip([LesionClass.METASTASIS, LesionClass.EQUIVOCAL] * 6, lesions, strict=True)
    source = make_nm_dataset(make_phantom(lesions=lesions))
    state = build_result(tmp_path, [source], review=make_review(*marks)).read("gsps")
    displayed_width = state.DisplayedAreaSelectionSequence[0].DisplayedAreaBottomRightHandCorner[0]
    annotations = state.GraphicAnnotationSequence
    posterior = [item for item in annotations if item.ReferencedImageSequence[0].ReferencedFrameNumber == 2]
    texts = [text for annotation in posterior for text in annotation.TextObjectSequence]
    assert len(texts) == 13
    assert all(text.BoundingBoxTopLeftHandCorner[0] * displayed_width > source.Columns for text in texts)
    rows = sorted((text.BoundingBoxTopLeftHandCorner[1], text.BoundingBoxBottomRightHandCorner[1]) for text in texts)
    assert all(bottom <= next_top + 1e-6 for (_, bottom), (next_top, _) in pairwise(rows))
    boxes = [mark.box for mark in read_gsps_marks(state) if mark.frame[1] == 2]
    np.testing.assert_allclose([text.AnchorPoint for text in texts[:-1]], [(box.x1, box.centre[1]) for box in boxes])


def test_presentation_states_are_separate_for_sources_of_two_classes(tmp_path):
    anterior, posterior = make_view_datasets(make_phantom())
    posterior.SOPClassUID = SecondaryCaptureImageStorage
    result = build_result(tmp_path, [anterior, posterior], review=make_review((LesionClass.METASTASIS, LEFT_RIB)))
    assert get_dciodvfy_errors(*result.all_files) == []
    marked_uids = [[mark.frame[0] for mark in read_gsps_marks(dcmread(file))] for file in result.files["gsps"]]
    assert marked_uids == [[anterior.SOPInstanceUID], [posterior.SOPInstanceUID]]


def test_presentation_state_is_omitted_for_a_palette_source(tmp_path):
    result = build_result(tmp_path, [make_nm_dataset(make_phantom(), PhotometricInterpretation="PALETTE COLOR")])
    assert list(result.files) == ["sr", "sc"]


def test_presentation_state_numbers_frames_of_a_multi_frame_source_in_the_single_frame_class(tmp_path):
    source = make_nm_dataset(make_phantom(), SOPClassUID=SecondaryCaptureImageStorage)
    result = build_result(tmp_path, [source], review=make_review((LesionClass.METASTASIS, LEFT_RIB)))
    assert [mark.frame[1] for mark in read_gsps_marks(result.read("gsps"))] == [1, 2]
