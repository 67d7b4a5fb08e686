"""Excludes instances by their header. No header proves that a scan is of bone: `usability` checks the pixels."""

import re
from datetime import date

from pydicom import Dataset, uid

from pipeline.dicom.attributes import get_date, get_date_candidates, get_integer, get_items, get_text
from pipeline.dicom.layout import find_photopeak_windows, get_stated_spacing_mm

MIN_ADULT_YEARS = 18
MIN_SWEEP_MM = 800
"""Longer than any detector, so that no spot view reaches it."""

_RETIRED_NM_CLASS = "1.2.840.10008.5.1.4.1.1.5"
_NM_CLASSES = (uid.NuclearMedicineImageStorage, _RETIRED_NM_CLASS)
_CAPTURE_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
)
_OTHER_NUCLIDE = re.compile(r"(?<!\d)(67|111|123|131|153|177|201|223)(?!\d)")
_SCREEN_SAVE = re.compile(r"SCREEN ?(SAVE|CAP|SHOT)|SAVE ?SCREEN")
_AGE_UNITS_PER_YEAR = {"D": 365.25, "W": 52.18, "M": 12}


def get_skip_reason(dataset: Dataset) -> str | None:
    """Return why the instance is skipped, or None if it may be an adult's whole-body bone scan, even a damaged one."""
    checks = (_check_sop_class, _check_screen_save, _check_acquisition_type, _check_nuclide, _check_age)
    return next(filter(None, (check(dataset) for check in checks)), None)


def is_labelled_whole_body(dataset: Dataset) -> bool:
    """Return whether the image type is WHOLE BODY. Descriptions are ignored: a study's spot views share them."""
    return bool(re.search("WHOLE.?BODY", _get_image_type(dataset)))


def get_ages_in_years(dataset: Dataset) -> list[float]:
    """Return the patient's age as stated, and by birth date. Zero, like a birth on the study date, means unknown."""
    ages: list[float] = []
    stated = re.fullmatch(r"(\d{1,4}) *([A-Z]?)[A-Z]*", get_text(dataset, "PatientAge").upper())
    if stated and int(stated[1]):
        ages.append(int(stated[1]) / _AGE_UNITS_PER_YEAR.get(stated[2], 1))
    # An ambiguous date gives the greater age, so that no adult is skipped.
    born = min(get_date_candidates(dataset, "PatientBirthDate"), default=None)
    scanned = get_study_date(dataset) or max(get_date_candidates(dataset, "StudyDate"), default=date.today())
    if born and born < scanned:
        ages.append(scanned.year - born.year - ((scanned.month, scanned.day) < (born.month, born.day)))
    return ages


def get_study_date(dataset: Dataset) -> date | None:
    return get_date(dataset, "StudyDate", "AcquisitionDate", "SeriesDate")


def _get_image_type(dataset: Dataset) -> str:
    """Return Image Type, with the attribute that the retired NM class has in place of its third value."""
    return get_text(dataset, "ImageType", "NuclearMedicineSeriesType").upper()


def _check_sop_class(dataset: Dataset) -> str | None:
    file_meta = getattr(dataset, "file_meta", dataset)
    sop_class = get_text(dataset, "SOPClassUID") or get_text(file_meta, "MediaStorageSOPClassUID")
    if sop_class not in (*_NM_CLASSES, *_CAPTURE_CLASSES):
        name = uid.UID(sop_class).name
        return f"not a nuclear medicine image ({'another class of object' if name == sop_class else name})"
    # Xeleris sends scans with Modality OT.
    if sop_class in _CAPTURE_CLASSES and get_text(dataset, "Modality") not in ("NM", "OT", ""):
        return "not a nuclear medicine image (a capture from another modality)"
    return None


def _check_screen_save(dataset: Dataset) -> str | None:
    image_type = _get_image_type(dataset)
    # Some cameras store their counts as Secondary Capture, but then they state the acquisition type.
    is_display_capture = (
        get_text(dataset, "SOPClassUID") in _CAPTURE_CLASSES
        and not is_labelled_whole_body(dataset)
        and ("SECONDARY" in image_type or get_integer(dataset, "BitsAllocated") == 8)
    )
    if (
        is_display_capture
        or _SCREEN_SAVE.search(f"{image_type} {get_text(dataset, 'SeriesDescription').upper()}")
        or get_integer(dataset, "SamplesPerPixel") > 1
        or get_text(dataset, "BurnedInAnnotation") == "YES"
    ):
        return "a screen save, not a camera's counts"
    return None


def _check_acquisition_type(dataset: Dataset) -> str | None:
    if other_type := re.search("TOMO|DYNAMIC|GATED|TRANSMISSION", _get_image_type(dataset)):
        return f"not a whole-body scan (image type {other_type[0]})"
    rows, columns = get_integer(dataset, "Rows"), get_integer(dataset, "Columns")
    # The pixel size may be wrong, so it never overrules the label or the matrix of a sweep.
    if not (rows and columns) or is_labelled_whole_body(dataset) or rows >= 1.5 * columns:
        return None
    spacing_mm = get_stated_spacing_mm(dataset)
    if not spacing_mm:
        return f"not a whole-body scan (the image is {columns} by {rows} pixels)"
    length_mm = rows * spacing_mm[0]
    return f"not a whole-body scan (the image is {length_mm:.0f} mm long)" if length_mm < MIN_SWEEP_MM else None


def _check_nuclide(dataset: Dataset) -> str | None:
    """Check the energy windows, or else the nuclide. The tracer's name is empty or meaningless on many real scans."""
    windows = find_photopeak_windows(dataset)
    if windows is not None:
        return None if windows else "not a bone scan (no energy window holds the peak of technetium-99m)"
    nuclides = [
        get_text(code, "CodeMeaning")
        for tracer in get_items(dataset, "RadiopharmaceuticalInformationSequence")
        for code in get_items(tracer, "RadionuclideCodeSequence")
    ]
    if nuclides and all(map(_OTHER_NUCLIDE.search, nuclides)):
        return "not a bone scan (the nuclide is not technetium-99m)"
    return None


def _check_age(dataset: Dataset) -> str | None:
    is_child = any(years < MIN_ADULT_YEARS for years in get_ages_in_years(dataset))
    return f"the patient is under {MIN_ADULT_YEARS}, and growth plates look like lesions" if is_child else None
