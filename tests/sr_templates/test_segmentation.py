"""The Segmentation, read back by highdicom."""

import pytest
from highdicom.seg import segread
from pydicom.uid import SecondaryCaptureImageStorage

from pipeline.analysis import LesionClass
from pipeline.scan import ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import LEFT_RIB, RIGHT_PELVIS, make_phantom
from sr_templates.result import ResultSettings
from tests.reports import build_result, get_dciodvfy_errors, make_review

SETTINGS = ResultSettings(segmentation=True)
REVIEW = make_review((LesionClass.METASTASIS, LEFT_RIB), (LesionClass.EQUIVOCAL, RIGHT_PELVIS))


def test_segmentation_has_a_segment_for_each_class_on_each_source_frame(tmp_path):
    source = make_nm_dataset(make_phantom())
    [file] = build_result(tmp_path, [source], review=REVIEW, settings=SETTINGS).files["seg"]
    assert get_dciodvfy_errors(file) == []
    segmentation = segread(file)
    assert [segment.SegmentLabel for segment in segmentation.SegmentSequence] == ["Suspicious", "Equivocal"]
    masks = segmentation.get_pixels_by_source_frame(source.SOPInstanceUID, [1, 2])
    for frame_masks, position in zip(masks, ViewPosition, strict=True):
        for index, lesion in enumerate((LEFT_RIB, RIGHT_PELVIS)):
            rows, columns = frame_masks[..., index].nonzero()
            assert 20 < len(rows) < 150
            assert (columns.mean() + 0.5, rows.mean() + 0.5) == pytest.approx(lesion.get_centre(position), abs=1.5)


def test_segmentation_is_valid_for_a_lone_single_frame_source(tmp_path):
    source, _ = make_view_datasets(make_phantom(), SOPClassUID=SecondaryCaptureImageStorage, NumberOfFrames=None)
    assert get_dciodvfy_errors(*build_result(tmp_path, [source], settings=SETTINGS).files["seg"]) == []


@pytest.mark.parametrize(
    ("datasets", "review"),
    [
        ([make_nm_dataset(make_phantom())], make_review()),
        (make_view_datasets(make_phantom()), REVIEW),
        ([make_nm_dataset(make_phantom(), DetectorInformationSequence=None)], REVIEW),
    ],
    ids=["no mark", "two instances", "no detector information"],
)
def test_segmentation_is_omitted_without_a_mark_or_distinct_frame_positions(datasets, review, tmp_path):
    assert list(build_result(tmp_path, datasets, review=review, settings=SETTINGS).files) == ["sr", "gsps", "sc"]
