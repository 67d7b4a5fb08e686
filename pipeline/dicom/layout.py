"""Reads the layout of an instance's frames from its tags: energy windows, view positions and pixel spacing."""

import math
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from pydicom import Dataset

from pipeline.dicom.attributes import get_integer, get_items, get_numbers, get_text, get_values
from pipeline.scan import ViewPosition

MAX_FRAMES = 16
PHOTOPEAK_KEV = 140.5
DEFAULT_SPACING_MM = 2.26
"""For a frame of 1024 rows."""

_GE_CREATOR = "GEMS_GENIE_1"
_GE_CREATOR_TAGS = frozenset(range(0x0011_0010, 0x0011_0100))
_GE_DATASET_NAME, _GE_PICTURE_NAME, _GE_ORIENTATION = 0x12, 0x30, 0x1F
_NEUTRAL_WORDS = "(lt|rt|wb|whole|body|bone|view|projection)"
_POSITION_PATTERNS = {
    ViewPosition.ANTERIOR: re.compile(
        r"\b(ant|ant[eé]rieure?|anteriore?|ventral\w*|front|frente|vorne?|rvl|voor|prz[oó]d|передн\w+|спереди)\b"
        rf"|前[面位]|^\s*({_NEUTRAL_WORDS} )*ap( {_NEUTRAL_WORDS})*\s*$"
    ),
    ViewPosition.POSTERIOR: re.compile(
        r"\b(post[eé]rieure?|posteriore?|dorsal\w*|hinten|ldr|achter|tył|задн\w+|сзади)\b|(?<!前)[後后][面位]"
        # "Post" also means "after" in many languages, so it counts only among neutral words.
        rf"|^\s*({_NEUTRAL_WORDS} )*(post|pa)( {_NEUTRAL_WORDS})*\s*$"
    ),
}
_VIEW_CODES = {
    # Anterior, antero-posterior and anterior projection (PS3.16 CID 26), in SNOMED CT and in the older SRT and SNM3.
    **dict.fromkeys(
        ("255549009", "R-404CC", "399348003", "R-10206", "G-5200", "399321004", "G-5215"), ViewPosition.ANTERIOR
    ),
    **dict.fromkeys(
        ("255551008", "R-404CE", "272479007", "R-40888", "G-5201", "399001007", "G-5216"), ViewPosition.POSTERIOR
    ),
}

Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class FrameTags:
    """What the tags state about one frame. The pixels may overrule it."""

    frame: int
    detector: int
    position: ViewPosition | None = None
    has_mirror_flag: bool = False
    """GE's flag, which may refer to the pixels or only to their display."""
    oriented_as: ViewPosition | None = None
    """The view position whose left and right match the stated orientation."""


def find_photopeak_frames(dataset: Dataset) -> list[FrameTags]:
    """Return the frames in technetium's energy window, or all frames if the windows are not described."""
    frame_count = min(get_frame_count(dataset), MAX_FRAMES)
    detector_count = get_integer(dataset, "NumberOfDetectors")
    windows = _get_vector(dataset, "EnergyWindowVector", frame_count)
    detectors = _get_vector(dataset, "DetectorVector", frame_count)
    if frame_count == get_integer(dataset, "NumberOfEnergyWindows") * detector_count:
        # Frames are ordered by energy window, then by detector (PS3.3 C.8.4.8).
        windows = windows or [index // detector_count + 1 for index in range(frame_count)]
        detectors = detectors or [index % detector_count + 1 for index in range(frame_count)]
    detectors = detectors or list(range(1, frame_count + 1))
    photopeak_windows = find_photopeak_windows(dataset) or []
    indices = [index for index, window in enumerate(windows) if window in photopeak_windows] or range(frame_count)
    is_single_view = len({detectors[index] for index in indices}) == 1
    return [_read_frame_tags(dataset, index, detectors[index], is_single_view=is_single_view) for index in indices]


def get_frame_count(dataset: Dataset) -> int:
    return max(1, get_integer(dataset, "NumberOfFrames"))


def find_photopeak_windows(dataset: Dataset) -> list[int] | None:
    """Return the numbers of the energy windows that contain `PHOTOPEAK_KEV`, or None if the tags do not tell."""
    windows = get_items(dataset, "EnergyWindowInformationSequence")
    matches, are_all_described = [], len(windows) >= max(1, get_integer(dataset, "NumberOfEnergyWindows"))
    for number, window in enumerate(windows, 1):
        limits = [
            get_numbers(item, "EnergyWindowLowerLimit") + get_numbers(item, "EnergyWindowUpperLimit")
            for item in get_items(window, "EnergyWindowRangeSequence")
        ]
        # Zeros, and units other than keV, describe nothing.
        ranges_kev = [pair for pair in limits if len(pair) == 2 and 20 < pair[0] < pair[1] < 700]
        are_all_described &= bool(ranges_kev)
        if any(lower < PHOTOPEAK_KEV < upper for lower, upper in ranges_kev):
            matches.append(number)
    return matches if matches or are_all_described else None


def get_stated_spacing_mm(dataset: Dataset) -> tuple[float, float] | None:
    """Return Pixel Spacing if it is valid. A single value is taken for both axes."""
    spacing_mm = get_numbers(dataset, "PixelSpacing")
    return (spacing_mm[0], spacing_mm[-1]) if len(spacing_mm) in (1, 2) and min(spacing_mm) > 0 else None


def get_spacing_mm(dataset: Dataset) -> tuple[float, float]:
    """Return Pixel Spacing, or else the usual one for the row count: every camera sweeps about the same length."""
    default_mm = DEFAULT_SPACING_MM * 2.0 ** round(math.log2(1024 / max(1, get_integer(dataset, "Rows"))))
    return get_stated_spacing_mm(dataset) or (default_mm, default_mm)


def get_ge_frame_names(dataset: Dataset) -> list[str]:
    """Return the name of each frame from GE's private tags, if the instance has them."""
    names = _get_ge_values(dataset, _GE_DATASET_NAME) or _get_ge_values(dataset, _GE_PICTURE_NAME)
    return [str(name).strip() for name in names]


def parse_view_position(name: str) -> ViewPosition | None:
    """Return the view position in the free text `name`, if it names exactly one."""
    if suffix := re.search(r"_([EF])$", name):
        return ViewPosition.ANTERIOR if suffix[1] == "E" else ViewPosition.POSTERIOR
    words = re.sub(r"[\W\d_]+", " ", name.casefold())
    # A compound is named for its first part: antero-posterior is the anterior view.
    words = re.sub(r"\b(ant|post)[eé]ro ?(ant|post)[eé]ri\w+", r"\1erior", words)
    positions = [position for position, pattern in _POSITION_PATTERNS.items() if pattern.search(words)]
    # "ANT & POST" names a series. An unnamed view is still paired, but two views with the same name are not.
    names_both = positions == [ViewPosition.ANTERIOR] and re.search(r"\bpo?st?\b", words)
    return positions[0] if len(positions) == 1 and not names_both else None


def _read_frame_tags(dataset: Dataset, index: int, detector: int, *, is_single_view: bool) -> FrameTags:
    detector_item = _get_or_none(get_items(dataset, "DetectorInformationSequence"), detector - 1) or Dataset()
    # Attributes of the whole instance describe a view only if it holds no other.
    instance = dataset if is_single_view else Dataset()
    positions = [parse_view_position(_get_or_none(get_ge_frame_names(dataset), index) or "")]
    for code in get_items(detector_item, "ViewCodeSequence") + get_items(instance, "ViewCodeSequence"):
        positions += _VIEW_CODES.get(get_text(code, "CodeValue")), parse_view_position(get_text(code, "CodeMeaning"))
    for keyword in ("ViewPosition", "ImageID", "SeriesDescription"):
        positions.append(parse_view_position(get_text(instance, keyword)))
    return FrameTags(
        frame=index + 1,
        detector=detector,
        position=next(filter(None, positions), None),
        has_mirror_flag=_get_or_none(_get_ge_values(dataset, _GE_ORIENTATION), index) == 1,
        oriented_as=_parse_orientation(detector_item, get_text(instance, "PatientOrientation")),
    )


def _parse_orientation(detector_item: Dataset, patient_orientation: str) -> ViewPosition | None:
    """Return the view position that the row direction implies: an anterior's rows run to the patient's left, +x."""
    row_cosine = _get_or_none(get_numbers(detector_item, "ImageOrientationPatient"), 0)
    row_cosine = row_cosine or {"L": 1, "R": -1}.get(patient_orientation[:1], 0)
    if abs(row_cosine) < 0.5:
        return None
    return ViewPosition.ANTERIOR if row_cosine > 0 else ViewPosition.POSTERIOR


def _get_vector(dataset: Dataset, keyword: str, frame_count: int) -> list[int]:
    vector = [int(number) for number in get_numbers(dataset, keyword)]
    return vector if len(vector) == frame_count else []


def _get_ge_values(dataset: Dataset, element_offset: int) -> list[Any]:
    """Return the values of an element in GE's private block, whose number varies."""
    for tag in _GE_CREATOR_TAGS.intersection(map(int, dataset.keys())):
        if get_values(dataset, tag) == [_GE_CREATOR]:
            return get_values(dataset, 0x0011_0000 | (tag & 0xFF) << 8 | element_offset)
    return []


def _get_or_none(items: list[Item], index: int) -> Item | None:
    return items[index] if 0 <= index < len(items) else None
