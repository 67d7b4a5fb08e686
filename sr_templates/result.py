"""The types that the node exchanges with this package. Importing this module loads no imaging library."""

from dataclasses import dataclass, field
from datetime import date, datetime
from enum import StrEnum
from platform import node as get_host_name
from uuid import NAMESPACE_DNS, getnode, uuid5


class ObjectType(StrEnum):
    """The values of a destination's `objects`."""

    SR = "sr"
    GSPS = "gsps"
    SC = "sc"
    SEG = "seg"
    REJECTION = "rejection"
    """A rejection note for patient safety reasons: the result was retracted."""
    SUPERSESSION = "supersession"
    """A rejection note for quality reasons: a later result replaces this one."""


@dataclass(frozen=True, kw_only=True)
class ResultObject:
    """An encoded DICOM instance and its UIDs."""

    type: ObjectType
    sop_class_uid: str
    sop_instance_uid: str
    series_instance_uid: str
    content: bytes
    """A DICOM file in explicit VR little endian."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    """A reader's verification of a result, which makes its SR VERIFIED."""

    reader: str
    organization: str
    time: datetime


def derive_host_device_uid() -> str:
    """Derive a Device Observer UID from the host's name and hardware address, for use without a data directory."""
    return f"2.25.{uuid5(NAMESPACE_DNS, f'{getnode()}.{get_host_name()}').int}"


@dataclass(frozen=True, kw_only=True)
class ResultSettings:
    """The installation's choices for the content of a result."""

    device_uid: str = field(default_factory=derive_host_device_uid)
    benign_marks: bool = False
    """Whether the objects show the marks of the benign class."""
    prostate_criteria: bool = True
    """Whether the impression states the Soloway grade and the CHAARTED criterion, unless the patient is female."""
    segmentation: bool = False
    """Whether to build the Segmentation."""


@dataclass(frozen=True)
class BurdenPoint:
    """The skeletal involvement that was reported for one of the patient's earlier scans."""

    study_date: date
    involvement_percent: float
    model_id: str
