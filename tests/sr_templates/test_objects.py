"""What holds for all objects of a result, however the scan was stored."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.pixels import apply_modality_lut
from pydicom.sr.codedict import codes as standard
from pydicom.uid import SecondaryCaptureImageStorage

from pipeline.analysis import LesionClass, Status
from pipeline.dicom.header import Header
from pipeline.scan import ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import LEFT_RIB, LUMBAR_SPINE, make_phantom
from sr_templates.rendering.view_panel import PANEL_WIDTH
from sr_templates.result import ResultSettings
from tests.reports import (
    SIGNATURE,
    assert_same_boxes,
    build_result,
    find_boxes_in_image,
    find_items,
    get_dciodvfy_errors,
    get_referenced_frame,
    make_review,
    read_gsps_marks,
    run_program,
)
from tests.scans import SHARED, VARIANTS, make_item, needs_shared

INTENSE_RIB = replace(LEFT_RIB, anterior=110, posterior=120)
MULTI_FRAME_CAPTURE = "1.2.840.10008.5.1.4.1.1.7.3"
RETIRED_NM_CLASS = "1.2.840.10008.5.1.4.1.1.5"
VIEW_COLUMNS = np.s_[:, : len(ViewPosition) * PANEL_WIDTH]
LAYOUTS = {name: variant.store for name, variant in VARIANTS.items()} | {
    "plain": lambda scan: [make_nm_dataset(scan)],
    "a Secondary Capture for each view": lambda scan: make_view_datasets(
        scan, SOPClassUID=SecondaryCaptureImageStorage, NumberOfFrames=None
    ),
    "a multi-frame Secondary Capture": lambda scan: [make_nm_dataset(scan, SOPClassUID=MULTI_FRAME_CAPTURE)],
}


def measure_contrast(pixels, box):
    """Return the ratio of the box's centre to its surroundings."""
    x, y = map(round, box.centre)
    return (pixels[y - 2 : y + 2, x - 2 : x + 2].mean() + 1) / (np.median(pixels[y - 20 : y + 20, x - 12 : x + 12]) + 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_result_objects_mark_a_left_lesion_in_stored_pixels_and_name_its_side(layout, tmp_path):
    datasets = LAYOUTS[layout](make_phantom(lesions=[INTENSE_RIB]))
    frames = {
        (dataset.SOPInstanceUID, number): pixels
        for dataset in datasets
        for number, pixels in enumerate(
            apply_modality_lut(dataset.pixel_array, dataset).reshape(-1, dataset.Rows, dataset.Columns), 1
        )
    }
    result = build_result(tmp_path, datasets)
    assert {object_type: len(files) for object_type, files in result.files.items()} == {"sr": 1, "gsps": 1, "sc": 1}
    assert get_dciodvfy_errors(*result.all_files) == []
    assert_same_boxes(result.read("gsps"), result.analysis.to_dict())
    lesion = max(result.analysis.lesions, key=lambda lesion: lesion.score)
    # Tags and pixels that disagree may leave the side unknown, but never make it the wrong one.
    side = "left" if lesion.side else None
    assert side or "mirrored" in layout or layout == "view tags swapped"

    marks = [mark for mark in read_gsps_marks(result.read("gsps")) if mark.label.startswith(f"{lesion.number} ")]
    assert len(marks) == 2
    for mark in marks:
        assert measure_contrast(frames[mark.frame], mark.box) > 3
        assert re.search(f": {'left ' if side else ''}(lower |middle )?rib$", mark.label)

    groups = result.read("sr").content.get_planar_roi_measurement_groups()
    groups = [group for group in groups if group.tracking_identifier == f"Lesion {lesion.number}"]
    assert len(groups) == 2
    for group in groups:
        assert [item.value.meaning for item in find_items(group, standard.SCT.FindingSite)] == ["Rib"]
        lateralities = [item.value.meaning.lower() for item in find_items(group, standard.SCT.Laterality)]
        assert lateralities == ([side] if side else [])
        x, y = group.roi.value.mean(0).astype(int)
        pixels = frames[get_referenced_frame(group.roi.ContentSequence[0].ReferencedSOPSequence[0])]
        assert pixels[y - 2 : y + 2, x - 2 : x + 2].mean() > 0.5 * pixels[y - 9 : y + 9, x - 9 : x + 9].max()

    image = result.read("sc").pixel_array[VIEW_COLUMNS]
    dark_boxes = [box for box in find_boxes_in_image(image, lesion.kind) if measure_contrast(image[..., 1], box) < 0.3]
    if side:
        # The patient's left is towards the middle of the image, in both views.
        anterior_x, posterior_x = (box.centre[0] / PANEL_WIDTH for box in dark_boxes)
        assert 0.55 < anterior_x < 1 < posterior_x < 1.45


@needs_shared
def test_result_objects_are_valid_for_a_real_secondary_capture_with_signed_pixels(tmp_path):
    result = build_result(tmp_path, [dcmread(SHARED / "dicom/bone-scan/ge-millennium-anterior-uncompressed.dcm")])
    assert len(result.all_files) == 3
    assert get_dciodvfy_errors(*result.all_files) == []
    assert run_program("dcmp2pgm", "-p", *result.files["gsps"], *result.sources, tmp_path / "frame.pgm").returncode == 0
    assert "ReferencedFrameNumber" not in result.read("gsps").GraphicAnnotationSequence[0].ReferencedImageSequence[0]


def test_result_objects_reference_a_source_of_the_retired_class(tmp_path):
    source = make_nm_dataset(make_phantom(), SOPClassUID=RETIRED_NM_CLASS)
    result = build_result(tmp_path, [source], settings=ResultSettings(segmentation=True))
    assert list(result.files) == ["sr", "gsps", "sc", "seg"]
    for file in result.all_files:
        classes = {element.value for element in dcmread(file).iterall() if element.keyword == "ReferencedSOPClassUID"}
        assert classes == {RETIRED_NM_CLASS}


def test_result_objects_join_the_study_in_new_series_and_are_recognised_as_own(tmp_path):
    issuer = [make_item(UniversalEntityID="1.2.3", UniversalEntityIDType="ISO")]
    source = make_nm_dataset(
        make_phantom(), AccessionNumber="A7", IssuerOfPatientID="RIS", IssuerOfAccessionNumberSequence=issuer
    )
    files = build_result(tmp_path, [source], settings=ResultSettings(segmentation=True)).all_files
    results = [dcmread(file) for file in files]
    assert len({dataset.SeriesInstanceUID for dataset in [source, *results]}) == 5
    for result in results:
        assert Header.from_dataset(result).own_result
        assert Header.from_dataset(result).patient == Header.from_dataset(source).patient
        assert result.SeriesDescription.startswith("unverified")
        for keyword in ("StudyInstanceUID", "StudyDate", "StudyTime", "AccessionNumber"):
            assert result[keyword].value == source[keyword].value
        assert result.IssuerOfAccessionNumberSequence[0].UniversalEntityID == "1.2.3"


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Jörg"),
        (None, "Müller^Jörg"),
        ("ISO_IR 144", "Иванов^Пётр"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
        ("GB18030", "王^小东"),
    ],
)
def test_result_objects_keep_names_when_the_source_character_set_lacks_the_reader_name(character_set, name, tmp_path):
    review = make_review(signature=replace(SIGNATURE, reader="Skłodowska^Μαρία"))
    source = make_nm_dataset(make_phantom(), SpecificCharacterSet=character_set, PatientName=name)
    result = build_result(tmp_path, [source], review=review)
    assert [dcmread(file).PatientName for file in result.all_files] == [name] * 3
    assert result.read("sr").VerifyingObserverSequence[0].VerifyingObserverName == "Skłodowska^Μαρία"
    assert result.read("sc").SpecificCharacterSet == (character_set or "ISO_IR 100")
    assert get_dciodvfy_errors(*result.all_files) == []


def test_result_objects_keep_a_value_that_mixes_katakana_and_latin(tmp_path, caplog):
    source = make_nm_dataset(make_phantom(), SpecificCharacterSet="ISO_IR 13", PatientName="ﾔﾏﾀﾞ^ﾀﾛｳ")
    source.StudyDescription = "ﾎﾈｼﾝ WB1".encode("shift_jis")
    result = build_result(tmp_path, [source], review=make_review(signature=None))
    assert [dcmread(file).StudyDescription for file in result.all_files] == ["ﾎﾈｼﾝ WB1"] * 3
    assert [dcmread(file).PatientName for file in result.all_files] == ["ﾔﾏﾀﾞ^ﾀﾛｳ"] * 3
    assert "Failed to encode" not in caplog.text


def test_result_objects_normalise_invalid_values_and_no_warning_quotes_the_name(tmp_path):
    invalid = {"PatientSex": "U", "PatientBirthDate": "00000000", "StudyDate": "2026.03.01", "StudyTime": "10:15:00"}
    source = make_nm_dataset(make_phantom(), PatientName="Cher", SeriesInstanceUID=None, **invalid)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = build_result(tmp_path, [source])
    assert result.analysis.status is Status.ANALYSED
    assert not [warning for warning in caught if "Cher" in str(warning.message)]
    assert get_dciodvfy_errors(*result.all_files) == []
    assert [result.read("sc")[keyword].value for keyword in invalid] == ["", "", "20260301", "101500"]


@pytest.mark.parametrize(
    ("benign_marks", "comment", "expected_count"), [(False, "", 0), (True, "", 2), (False, "Old fracture", 2)]
)
def test_result_objects_show_a_benign_mark_only_by_the_setting_or_with_a_comment(
    benign_marks, comment, expected_count, tmp_path
):
    review = make_review((LesionClass.METASTASIS, LUMBAR_SPINE), (LesionClass.BENIGN, LEFT_RIB), comment=comment)
    settings = ResultSettings(benign_marks=benign_marks)
    result = build_result(tmp_path, [make_nm_dataset(make_phantom())], review=review, settings=settings)
    assert len(result.analysis.lesions) == 2
    assert len(read_gsps_marks(result.read("gsps"))) == 2 + expected_count
    assert len(result.read("sr").content.get_planar_roi_measurement_groups()) == 2 + expected_count
    boxes = find_boxes_in_image(result.read("sc").pixel_array[58:-40][VIEW_COLUMNS], LesionClass.BENIGN)
    assert len([box for box in boxes if box.width < 20]) == expected_count


def test_result_objects_hold_all_of_a_hundred_lesions(tmp_path):
    lesions = [replace(LEFT_RIB, column=88 + 20 * (index % 5), row=170 + 20 * (index // 5)) for index in range(100)]
    review = make_review(*((LesionClass.METASTASIS, lesion) for lesion in lesions))
    result = build_result(tmp_path, [make_nm_dataset(make_phantom(lesions=lesions))], review=review)
    assert len(result.analysis.lesions) == 100
    assert get_dciodvfy_errors(*result.all_files) == []
    assert run_program("dsrdump", *result.files["sr"]).stdout.count('SCOORD:(,,"Image Region")') == 200
    assert len(read_gsps_marks(result.read("gsps"))) == 200
    assert len(find_boxes_in_image(result.read("sc").pixel_array[VIEW_COLUMNS], LesionClass.METASTASIS)) > 160
