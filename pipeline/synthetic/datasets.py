"""Wraps a scan's pixels as the NM instances that a camera would send."""

from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import (
    PYDICOM_IMPLEMENTATION_UID,
    UID,
    ExplicitVRLittleEndian,
    NuclearMedicineImageStorage,
    generate_uid,
)

from pipeline.scan import Scan, View, ViewPosition

_VIEW_CODES = {ViewPosition.ANTERIOR: ("255549009", "Anterior"), ViewPosition.POSTERIOR: ("255551008", "Posterior")}


def make_nm_dataset(scan: Scan, **attributes: Any) -> Dataset:
    """Make one NM instance with a frame for each view. `attributes` are set by keyword, or removed if None.

    It joins the scan's study, or starts one if the scan's `study_uid` is no UID.
    """
    dataset = _make_item(
        **_make_study_attributes(scan), **_make_acquisition_attributes(scan), **_make_pixel_attributes(scan)
    )
    for keyword, value in attributes.items():
        if value is None:
            dataset.pop(keyword, None)
        else:
            setattr(dataset, keyword, value)
    dataset.preamble = bytes(128)
    dataset.file_meta = FileMetaDataset(
        _make_item(
            FileMetaInformationGroupLength=0,
            FileMetaInformationVersion=b"\0\1",
            ImplementationClassUID=PYDICOM_IMPLEMENTATION_UID,
            MediaStorageSOPClassUID=dataset.get("SOPClassUID"),
            MediaStorageSOPInstanceUID=dataset.get("SOPInstanceUID"),
            TransferSyntaxUID=ExplicitVRLittleEndian,
        )
    )
    return dataset


def make_view_datasets(scan: Scan, **attributes: Any) -> list[Dataset]:
    """Make one NM instance for each view, in one series."""
    shared_attributes = _make_study_attributes(scan) | attributes
    return [
        make_nm_dataset(replace(scan, views=(view,)), **{"InstanceNumber": number, **shared_attributes})
        for number, view in enumerate(scan.views, 1)
    ]


def _make_item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def _make_study_attributes(scan: Scan) -> dict[str, Any]:
    now = datetime.now()
    today, time = f"{now:%Y%m%d}", f"{now:%H%M%S}"
    is_uid = "." in scan.study_uid and UID(scan.study_uid, validation_mode=0).is_valid
    study_uid = scan.study_uid if is_uid else generate_uid(prefix=None)
    return {
        "SpecificCharacterSet": "ISO_IR 192",
        "PatientName": "Phantom^Bone",
        # Scans of one patient are compared, so each study is another patient's unless the caller says otherwise.
        "PatientID": f"PHANTOM-{study_uid[-8:]}",
        "PatientBirthDate": "19600101",
        "PatientSex": "O",
        "StudyInstanceUID": study_uid,
        "StudyDate": today,
        "StudyTime": time,
        "StudyID": "1",
        "StudyDescription": "Whole-body bone scan",
        "AccessionNumber": "",
        "ReferringPhysicianName": "",
        "SeriesInstanceUID": generate_uid(prefix=None),
        "SeriesNumber": 1,
        "AcquisitionDate": today,
        "AcquisitionTime": time,
    }


def _make_acquisition_attributes(scan: Scan) -> dict[str, Any]:
    technetium = _make_item(CodeValue="72454006", CodingSchemeDesignator="SCT", CodeMeaning="^99m^Technetium")
    photopeak = _make_item(EnergyWindowLowerLimit=126, EnergyWindowUpperLimit=154)
    return {
        "SOPClassUID": NuclearMedicineImageStorage,
        "SOPInstanceUID": generate_uid(prefix=None),
        "InstanceNumber": 1,
        "Modality": "NM",
        "Manufacturer": "Phantom",
        "ImageType": ["ORIGINAL", "PRIMARY", "WHOLE BODY", "EMISSION"],
        "BodyPartExamined": "WHOLEBODY",
        "PatientOrientationCodeSequence": [],
        "PatientGantryRelationshipCodeSequence": [],
        "CountsAccumulated": "",
        "ActualFrameDuration": 900_000,
        "ScanVelocity": "",
        "ScanLength": "",
        "FrameIncrementPointer": [Tag("EnergyWindowVector"), Tag("DetectorVector")],
        "EnergyWindowVector": [1] * len(scan.views),
        "NumberOfEnergyWindows": 1,
        "EnergyWindowInformationSequence": [_make_item(EnergyWindowRangeSequence=[photopeak])],
        "RadiopharmaceuticalInformationSequence": [_make_item(RadionuclideCodeSequence=[technetium])],
        "DetectorVector": list(range(1, len(scan.views) + 1)),
        "NumberOfDetectors": len(scan.views),
        "DetectorInformationSequence": [_make_detector_item(view) for view in scan.views],
    }


def _make_detector_item(view: View) -> Dataset:
    value, meaning = _VIEW_CODES[view.aspect]
    runs_to_left = (view.aspect is ViewPosition.ANTERIOR) != view.mirrored
    return _make_item(
        CollimatorType="PARA",
        FocalDistance="",
        ImagePositionPatient="",
        ImageOrientationPatient=[1 if runs_to_left else -1, 0, 0, 0, 0, -1],
        ViewCodeSequence=[_make_item(CodeValue=value, CodingSchemeDesignator="SCT", CodeMeaning=meaning)],
    )


def _make_pixel_attributes(scan: Scan) -> dict[str, Any]:
    frames = np.rint(np.array([view.counts for view in scan.views], np.float32)).clip(0, 65535).astype("<u2")
    return {
        "NumberOfFrames": len(frames),
        "Rows": frames.shape[1],
        "Columns": frames.shape[2],
        "PixelSpacing": [f"{spacing:.6g}" for spacing in scan.views[0].spacing_mm],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        "PixelData": frames.tobytes(),
    }
