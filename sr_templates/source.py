"""References to source instances, and the patient and study attributes that a result copies from them.

highdicom raises on an absent type 2 attribute, on sex U and on the date 00000000. It also quotes an unusual name in a
warning, which would reach the log. So it is given anonymous stubs, and `copy_patient_and_study` runs afterwards.
"""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress

from pydicom import Dataset, config
from pydicom.charset import convert_encodings, decode_bytes, encode_string, python_encoding
from pydicom.uid import NuclearMedicineImageStorage, SecondaryCaptureImageStorage, generate_uid
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, TM

from pipeline.dicom.attributes import get_date, get_integer, get_text, get_values

STUB_CLASS = NuclearMedicineImageStorage
"""The class that highdicom is told for every source image, until `correct_references` runs.

highdicom looks the class up. It raises on a retired one, and on a frame number for a single-frame one.
"""
_UTF_8 = "ISO_IR 192"
_TYPE_2_KEYWORDS = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
_OPTIONAL_KEYWORDS = (
    "IssuerOfPatientID",
    "IssuerOfPatientIDQualifiersSequence",
    "IssuerOfAccessionNumberSequence",
    "StudyDescription",
)


def make_stub(source: Dataset) -> Dataset:
    """Make a dataset with the UIDs and dimensions of `source`, and with empty patient and study attributes."""
    stub = Dataset()
    for keyword in _TYPE_2_KEYWORDS:
        setattr(stub, keyword, None)
    for keyword in ("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID"):
        stub.add(source[keyword])
    stub.SeriesInstanceUID = get_text(source, "SeriesInstanceUID") or generate_uid(entropy_srcs=[stub.SOPInstanceUID])
    # highdicom distinguishes an image from a document by its dimensions.
    if "Rows" in source:
        for keyword in ("Rows", "Columns", "SamplesPerPixel", "NumberOfFrames"):
            setattr(stub, keyword, get_integer(source, keyword, 1))
    return stub


def make_image_stub(source: Dataset) -> Dataset:
    """Make a stub of `source` with the class `STUB_CLASS`."""
    stub = make_stub(source)
    stub.add_new("SOPClassUID", "UI", STUB_CLASS)
    return stub


def correct_references(result: Dataset, sources: Mapping[str, Dataset]) -> None:
    """Give each reference in `result` its source's real class, and no frame number if that has a single frame."""
    if source := sources.get(result.get("ReferencedSOPInstanceUID", "")):
        result.ReferencedSOPClassUID = source.SOPClassUID
        # Some cameras store several frames in the single-frame class. Without a number, a mark would be on them all.
        if source.SOPClassUID == SecondaryCaptureImageStorage and get_integer(source, "NumberOfFrames") <= 1:
            result.pop("ReferencedFrameNumber", None)
    for element in result:
        if element.VR == "SQ":
            for item in element.value:
                correct_references(item, sources)


def copy_patient_and_study(result: Dataset, source: Dataset, *, added_text: str = "") -> None:
    """Copy the patient and study attributes of `source`, and choose a character set that also holds `added_text`.

    A date, time or sex that the standard forbids is normalised or left empty.
    """
    copied = Dataset()
    for keyword in (*_TYPE_2_KEYWORDS, *_OPTIONAL_KEYWORDS):
        with suppress(ValueError):
            if get_text(source, keyword) and (value := _get_valid_value(source, keyword)):
                setattr(copied, keyword, value)
    result.update(copied)
    # The source's own character set is preferred, because an archive may match names byte by byte.
    terms = get_values(source, "SpecificCharacterSet")
    if terms in ([], ["ISO_IR 6"]):
        # pydicom decodes the stray accents of such an instance as Latin-1.
        terms = ["ISO_IR 100"]
    result.SpecificCharacterSet = terms if added_text.isascii() and _can_encode(copied, terms) else _UTF_8


def _get_valid_value(source: Dataset, keyword: str) -> object:
    """Return the attribute's value in the standard's form. Returns None or raises ValueError if it has none."""
    text = get_text(source, keyword)
    match keyword:
        case "PatientBirthDate" | "StudyDate":
            day = get_date(source, keyword)
            return day and day.isoformat().replace("-", "")
        case "StudyTime":
            return str(TM(text.replace(":", "")) or "")
        case "PatientSex":
            return text.upper() if text.upper() in ("M", "F", "O") else None
    return source[keyword].value


def _can_encode(dataset: Dataset, terms: list[str]) -> bool:
    """Return whether all text of `dataset` survives pydicom's encoding in the character set that `terms` name.

    It does not for ISO_IR 13 if one value mixes katakana with Latin letters, for example.
    """
    if not all(term in python_encoding for term in terms):
        return False
    encodings = convert_encodings(terms)
    values = (str(element.value) for element in dataset.iterall() if element.VR in CUSTOMIZABLE_CHARSET_VR)
    components = [component for value in values for component in re.split(r"[=^]", value) if not component.isascii()]
    # pydicom reports a failure as a warning and a log record, which would be misleading for this trial.
    was_disabled, config.logger.disabled = config.logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            return all(decode_bytes(encode_string(text, encodings), encodings, set()) == text for text in components)
    except UnicodeError:
        return False
    finally:
        config.logger.disabled = was_disabled
