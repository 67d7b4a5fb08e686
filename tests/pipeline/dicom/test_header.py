import json
import subprocess
import sys
from datetime import date, datetime

import pytest
from pydicom import uid

from pipeline.dicom.header import MANUFACTURER, Header, Processing
from pipeline.dicom.identity import Patient
from pipeline.dicom.layout import find_photopeak_frames, parse_view_position
from pipeline.dicom.objects import read_instance
from pipeline.scan import ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import make_phantom
from tests import scans
from tests.scans import SHARED, make_energy_window, make_item, needs_shared, round_trip_dataset

ANTERIOR, POSTERIOR = ViewPosition
SCAN = make_phantom()
STATIC = ["ORIGINAL", "PRIMARY", "STATIC", "EMISSION"]
CAPTURE = uid.SecondaryCaptureImageStorage


def make_header(**attributes):
    return Header.from_dataset(make_nm_dataset(SCAN, **attributes))


def make_nuclide_attributes(meaning):
    tracer = make_item(RadionuclideCodeSequence=[make_item(CodeMeaning=meaning)])
    return {"RadiopharmaceuticalInformationSequence": [tracer], "EnergyWindowInformationSequence": None}


def test_header_round_trips_through_json():
    dataset = make_nm_dataset(SCAN, PatientName="Müller^Jürgen^^", PatientID="7", IssuerOfPatientID="A")
    header = Header.from_dataset(round_trip_dataset(dataset))
    assert header.patient == Patient(id="7", issuer="A", name="Müller^Jürgen", birth_date=date(1960, 1, 1), sex="O")
    assert Header.from_dict(json.loads(json.dumps(header.to_dict()))) == header


def test_pairing_imports_neither_opencv_nor_onnx_runtime():
    code = "import sys, pipeline.dicom.pairing; print({'cv2', 'onnxruntime'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"AcquisitionTime": "095300.25"}, datetime(2024, 5, 6, 9, 53)),
        ({"AcquisitionTime": "09:53:00"}, datetime(2024, 5, 6, 9, 53)),
        ({"AcquisitionTime": None, "AcquisitionDateTime": "20240506101500+0100"}, datetime(2024, 5, 6, 10, 15)),
        ({"AcquisitionTime": "999999", "SeriesTime": "11"}, datetime(2024, 5, 6, 11)),
        ({"AcquisitionTime": "9:53"}, datetime(2024, 5, 6, 9, 53)),
        ({"AcquisitionTime": None, "AcquisitionDateTime": "2024-05-06T10:15:00"}, datetime(2024, 5, 6, 10, 15)),
        ({"AcquisitionTime": ""}, None),
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_acquisition_start_is_parsed_from_every_format(attributes, expected):
    assert make_header(AcquisitionDate="20240506", **attributes).acquired == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("RT      ANT      LT", ANTERIOR),
        ("LT     POST     RT", POSTERIOR),
        ("ANTERIOR001", ANTERIOR),
        ("POSTERIOR_H2", POSTERIOR),
        ("WB POST", POSTERIOR),
        ("Face postérieure", POSTERIOR),
        ("Ganzkörper ventral", ANTERIOR),
        ("全身前面", ANTERIOR),
        ("WHOLE BODY_E", ANTERIOR),
        ("WHOLE BODY_F", POSTERIOR),
        ("WHOLE BODY_EM", None),
        ("POSTERIOR post injection", POSTERIOR),
        ("WB post-injection", None),
        ("Cuerpo entero post miccional", None),
        ("Bone 3h post", None),
        ("WB post 3h", None),
        ("WB ANT & POST", None),
        ("全身前后位", None),
        ("Transplant posture", None),
        ("Antero-posterior", ANTERIOR),
        ("WB POSTEROANTERIOR", POSTERIOR),
        ("AP", ANTERIOR),
        ("WB PA", POSTERIOR),
        ("WB AP/PA", None),
        ("Anterior/Posterior", None),
    ],
)
def test_parse_view_position_accepts_only_unambiguous_names(name, expected):
    assert parse_view_position(name) is expected


def test_views_are_named_by_siemens_free_text_codes():
    detectors = [
        make_item(ViewCodeSequence=[make_item(CodeValue=name[:16], CodingSchemeDesignator="99NMG", CodeMeaning=name)])
        for name in ("LT     POST     RT", "RT      ANT      LT")
    ]
    assert make_header(DetectorInformationSequence=detectors).views == (POSTERIOR, ANTERIOR)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_views_are_named_by_ge_tags_in_any_private_block(syntax):
    (dataset,) = scans.store_as_xeleris(SCAN)
    dataset.file_meta.TransferSyntaxUID = syntax
    assert Header.from_dataset(round_trip_dataset(dataset)).views == (ANTERIOR, POSTERIOR)


def test_views_are_named_by_a_description_only_if_single():
    attributes = {"DetectorInformationSequence": None, "SeriesDescription": "POSTERIOR_H2"}
    assert Header.from_dataset(make_view_datasets(SCAN, **attributes)[1]).views == (POSTERIOR,)
    assert make_header(**attributes).views == (None, None)


def test_views_count_two_energy_windows_of_one_detector_once():
    dataset = make_nm_dataset(
        SCAN,
        EnergyWindowVector=[1, 2],
        DetectorVector=[1, 1],
        EnergyWindowInformationSequence=[make_energy_window(105, 125), make_energy_window(126, 154)],
    )
    assert Header.from_dataset(dataset).views == (ANTERIOR,)
    assert [tags.frame for tags in find_photopeak_frames(dataset)] == [2]


def test_views_count_the_bodies_in_a_wide_frame():
    single_view = scans.replace_views(SCAN, SCAN.views[0])
    assert len(Header.from_dataset(*scans.store_side_by_side(SCAN)).views) == 2
    assert len(Header.from_dataset(*scans.store_padded(single_view)).views) == 1


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"Manufacturer": MANUFACTURER}, "own results"),
        ({"SOPClassUID": uid.EncapsulatedPDFStorage}, "Encapsulated PDF"),
        ({"SOPClassUID": "1.2.840.113619.4.27"}, "not a nuclear medicine image"),
        ({"SOPClassUID": CAPTURE, "Modality": "CT"}, "another modality"),
        ({"SOPClassUID": CAPTURE, "ImageType": ["DERIVED", "SECONDARY"]}, "screen save"),
        ({"SOPClassUID": CAPTURE, "ImageType": None, "BitsAllocated": 8}, "screen save"),
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, "screen save"),
        ({"SamplesPerPixel": 3}, "screen save"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TOMO", "EMISSION"]}, "TOMO"),
        ({"Rows": 256, "ImageType": STATIC}, "579 mm long"),
        ({"Rows": 256, "PixelSpacing": "", "ImageType": None}, "256 by 256"),
        ({"EnergyWindowInformationSequence": [make_energy_window(337, 391)]}, "technetium"),
        (make_nuclide_attributes("^131^Iodine"), "technetium"),
        ({"PatientAge": "017Y"}, "under 18"),
        ({"PatientAge": "030M"}, "under 18"),
        ({"PatientAge": "12 years"}, "under 18"),
        *(
            ({"PatientBirthDate": born, "StudyDate": "2026-03-01"}, "under 18")
            for born in ("2016-01-01", "01/02/2016", "01022016", "2016")
        ),
        ({"PatientBirthDate": "20060507", "StudyDate": "20240506"}, "under 18"),
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_skip_reason_names_the_excluding_attribute(attributes, reason):
    assert reason in make_header(**attributes).skip_reason


@pytest.mark.parametrize(
    "attributes",
    [
        {"SOPClassUID": CAPTURE},
        {"Modality": "OT", "BodyPartExamined": "HEART"},
        {"ImageType": STATIC},
        {"ImageType": STATIC, "PixelSpacing": [0.5, 0.5]},
        {"Rows": 256},
        {
            "SOPClassUID": "1.2.840.10008.5.1.4.1.1.5",
            "Rows": 256,
            "NuclearMedicineSeriesType": "WHOLE BODY",
            "ImageType": "",
        },
        {"PatientBirthDate": "05/07/2006", "StudyDate": "20240601"},
        {"EnergyWindowInformationSequence": [make_energy_window(0, 0)]},
        make_nuclide_attributes("YYYY"),
        {"PatientAge": "018Y"},
        {"PatientAge": "000Y"},
        {"PatientBirthDate": "00000000"},
        {"PatientBirthDate": "20060506", "StudyDate": "20240506"},
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_skip_reason_is_none_for_a_possible_bone_scan(attributes):
    assert make_header(**attributes).skip_reason is None


def test_processing_ignores_compression():
    derived = {"ImageType": ["DERIVED", "PRIMARY", "WHOLE BODY", "EMISSION"]}
    assert make_header(**derived).processing is Processing.DERIVED
    assert make_header(**derived, DerivationDescription="JPEG-LS lossless").processing is Processing.RAW
    assert make_header(SeriesDescription="WB_Enhanced").processing is Processing.ENHANCED
    assert make_header(SeriesDescription="WB unprocessed").processing is Processing.RAW


@needs_shared
def test_skip_reason_excludes_real_studies_of_other_types():
    reasons = [
        Header.from_dataset(read_instance(path)).skip_reason for path in (SHARED / "dicom/not-bone-scan").iterdir()
    ]
    assert len(reasons) == 6
    assert all("not a whole-body scan" in reason for reason in reasons)


@pytest.mark.parametrize(
    "codes",
    [("G-5200", "G-5201"), ("G-5215", "G-5216"), ("399321004", "399001007"), ("399348003", "272479007")],
)
def test_views_are_named_by_standard_codes_in_any_language(codes):
    detectors = [make_item(ViewCodeSequence=[make_item(CodeValue=code, CodeMeaning="Näkymä")]) for code in codes]
    assert make_header(DetectorInformationSequence=detectors).views == (ANTERIOR, POSTERIOR)


def test_header_loads_the_json_of_release_0_1_0():
    record = json.loads(
        """{"sop_instance_uid": "1.2.3", "sop_class_uid": "1.2.840.10008.5.1.4.1.1.20", "study_uid": "1.2",
        "series_uid": "1.2.4", "patient": {"id": "7", "issuer": "", "name": "Doe^Jane", "birth_date": "1960-01-01",
        "sex": "F"}, "accession_number": "A1", "study_date": "2024-05-06", "acquired": "2024-05-06T09:53:00",
        "description": "WB", "camera": "GE", "rows": 1024, "columns": 256, "spacing_mm": [2.26, 2.26],
        "views": ["anterior", null], "repeat": null, "processing": 0, "source_uids": [], "own_result": false,
        "skip_reason": null}"""
    )
    assert Header.from_dict(record | {"damaged": "yes"}).to_dict().items() >= record.items()
