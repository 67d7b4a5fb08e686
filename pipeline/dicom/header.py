"""The attributes that are stored for an instance, so that it can be listed and paired without opening its file."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from enum import IntEnum
from typing import Any, Self

from pydantic import TypeAdapter
from pydicom import Dataset
from pydicom.uid import UncompressedTransferSyntaxes

from pipeline.analysis import RefusalError
from pipeline.dicom import layout, pixels
from pipeline.dicom.attributes import get_acquisition_start, get_integer, get_items, get_text
from pipeline.dicom.eligibility import get_skip_reason, get_study_date
from pipeline.dicom.identity import Patient
from pipeline.scan import ViewPosition

MANUFACTURER = "bonescan-node"
"""Identifies the node's own results, which an archive that routes all NM to it sends back."""

_ENHANCED = re.compile(r"(?<![a-z])(enhanc|evolution|clarity|onco.?flash|pixon|denois|filtered|smooth|processed)", re.I)
_COMPRESSED = re.compile(r"compress|jpeg|lossless|lossy", re.I)


class Processing(IntEnum):
    """How much an instance was processed after acquisition."""

    RAW = 0
    DERIVED = 1
    ENHANCED = 2


@dataclass(frozen=True, kw_only=True)
class Header:
    """The summary of one instance. Its field names are the keys of the stored JSON."""

    sop_instance_uid: str
    sop_class_uid: str
    study_uid: str
    series_uid: str
    patient: Patient
    accession_number: str
    study_date: date | None
    acquired: datetime | None
    description: str
    """Of the study, the series and the protocol."""
    camera: str
    rows: int
    columns: int
    spacing_mm: tuple[float, float]
    views: tuple[ViewPosition | None, ...]
    """The tagged position of each view in the instance."""
    repeat: int | None
    """The number that a workstation gives each repeat, as in ANTERIOR002."""
    processing: Processing
    source_uids: tuple[str, ...]
    """The instances from which it was derived."""
    own_result: bool
    skip_reason: str | None

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Summarise `dataset`. Never raises, and runs no decompressor."""
        names = " ".join([get_text(dataset, "SeriesDescription", "ImageID"), *layout.get_ge_frame_names(dataset)])
        repeat = re.search(r"(?<=[^\W\d])0\d\d(?!\d)", names)
        own_result = get_text(dataset, "Manufacturer") == MANUFACTURER
        reason = "one of this node's own results" if own_result else get_skip_reason(dataset)
        sources = get_items(dataset, "SourceImageSequence")
        return cls(
            sop_instance_uid=get_text(dataset, "SOPInstanceUID"),
            sop_class_uid=get_text(dataset, "SOPClassUID"),
            study_uid=get_text(dataset, "StudyInstanceUID"),
            series_uid=get_text(dataset, "SeriesInstanceUID"),
            patient=Patient.from_dataset(dataset),
            accession_number=get_text(dataset, "AccessionNumber"),
            study_date=get_study_date(dataset),
            acquired=get_acquisition_start(dataset),
            description=_get_description(dataset),
            camera=get_text(dataset, "Manufacturer", "ManufacturerModelName", "StationName"),
            rows=get_integer(dataset, "Rows"),
            columns=get_integer(dataset, "Columns"),
            spacing_mm=layout.get_spacing_mm(dataset),
            views=() if reason else _find_view_positions(dataset),
            repeat=int(repeat[0]) if repeat else None,
            processing=_classify_processing(dataset, names),
            source_uids=tuple(get_text(source, "ReferencedSOPInstanceUID") for source in sources),
            own_result=own_result,
            skip_reason=reason,
        )

    def to_dict(self) -> dict[str, Any]:
        """Serialise to JSON types, for `from_dict`."""
        record: dict[str, Any] = _ADAPTER.dump_python(self, mode="json")
        return record

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Header":
        return _ADAPTER.validate_python(record)


_ADAPTER = TypeAdapter(Header)


def _get_description(dataset: Dataset) -> str:
    parts = (get_text(dataset, keyword) for keyword in ("StudyDescription", "SeriesDescription", "ProtocolName"))
    return " / ".join(dict.fromkeys(filter(None, parts)))


def _find_view_positions(dataset: Dataset) -> tuple[ViewPosition | None, ...]:
    frames = layout.find_photopeak_frames(dataset)
    views = tuple({tags.detector: tags.position for tags in frames}.values())
    if len(views) == 1 and pixels.has_width_for_two_views(dataset):
        # No tag distinguishes two views side by side from one padded view, and only the latter awaits a partner.
        with suppress(RefusalError):
            is_uncompressed = pixels.get_transfer_syntax(dataset) in UncompressedTransferSyntaxes
            if is_uncompressed and pixels.shows_two_bodies(*pixels.decode_frames(dataset, [frames[0].frame])):
                return None, None
    return views


def _classify_processing(dataset: Dataset, names: str) -> Processing:
    derivation = get_text(dataset, "DerivationDescription")
    if _ENHANCED.search(f"{names} {derivation}"):
        return Processing.ENHANCED
    # An archive that compresses an instance also labels it DERIVED.
    is_derived = get_text(dataset, "ImageType").startswith("DERIVED") and not _COMPRESSED.search(derivation)
    return Processing.DERIVED if is_derived else Processing.RAW
