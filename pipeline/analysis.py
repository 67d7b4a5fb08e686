"""What was found in a scan. Its JSON form is the contract of `node analyse --json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter

from pipeline.scan import Box, ViewPosition


class Status(StrEnum):
    ANALYSED = "analysed"
    SKIPPED = "skipped"
    NOT_ASSESSABLE = "not_assessable"
    FAILED = "failed"


class LesionClass(StrEnum):
    """A hot spot's class."""

    METASTASIS = "metastasis"
    EQUIVOCAL = "equivocal"
    BENIGN = "benign"


class Side(StrEnum):
    """Always the patient's."""

    LEFT = "left"
    RIGHT = "right"


class Site(StrEnum):
    """The first twelve are the skeleton network's labels 1 to 12, in order."""

    SKULL = "skull"
    CERVICAL_SPINE = "cervical spine"
    THORACIC_SPINE = "thoracic spine"
    RIB = "rib"
    STERNUM = "sternum"
    CLAVICLE = "clavicle"
    SCAPULA = "scapula"
    HUMERUS = "humerus"
    LUMBAR_SPINE = "lumbar spine"
    SACRUM = "sacrum"
    PELVIS = "pelvis"
    FEMUR = "femur"
    FOREARM_OR_HAND = "forearm or hand"
    LOWER_LEG_OR_FOOT = "lower leg or foot"
    OUTSIDE_SKELETON = "outside skeleton"


class Subsite(StrEnum):
    """A part of a `Site`, or a source of activity that is not bone, in the words of a report."""

    FACE = "face"
    UPPER_CERVICAL_SPINE = "upper cervical spine"
    MIDDLE_CERVICAL_SPINE = "middle cervical spine"
    LOWER_CERVICAL_SPINE = "lower cervical spine"
    UPPER_THORACIC_SPINE = "upper thoracic spine"
    MIDDLE_THORACIC_SPINE = "middle thoracic spine"
    LOWER_THORACIC_SPINE = "lower thoracic spine"
    UPPER_LUMBAR_SPINE = "upper lumbar spine"
    MIDDLE_LUMBAR_SPINE = "middle lumbar spine"
    LOWER_LUMBAR_SPINE = "lower lumbar spine"
    UPPER_RIBS = "upper ribs"
    MIDDLE_RIBS = "middle ribs"
    LOWER_RIBS = "lower ribs"
    ELBOW = "elbow"
    FOREARM = "forearm"
    WRIST = "wrist"
    HAND = "hand"
    ILIUM = "ilium"
    SACROILIAC = "sacroiliac"
    ACETABULUM = "acetabulum"
    ISCHIUM = "ischium"
    PUBIS = "pubis"
    KNEE = "knee"
    TIBIA = "tibia"
    ANKLE = "ankle"
    FOOT = "foot"
    KIDNEY = "kidney"
    BLADDER = "bladder"
    CATHETER = "catheter or urine bag"
    OUTSIDE_BODY = "outside the body"


JOINTS = (Subsite.KNEE, Subsite.ANKLE, Subsite.FOOT, Subsite.ELBOW, Subsite.WRIST, Subsite.HAND)
"""Where arthritis is common and a metastasis is rare."""


class Label(NamedTuple):
    """A labelled box, in the stored pixels of its frame."""

    kind: LesionClass
    box: Box
    site: Site | None = None
    """The reader's correction of the measured site."""
    comment: str = ""


Labels = Mapping[ViewPosition, Sequence[Label]]


class Change(StrEnum):
    """How a lesion relates to the prior scan."""

    NEW = "new"
    PERSISTENT = "persistent"
    NOT_COMPARABLE = "not comparable"
    """Its location was hidden or cut off in the other scan."""
    NO_LONGER_SEEN = "no longer seen"


class RefusalError(Exception):
    """The objects get no verdict, for a reason that a user can read and that names no patient."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A mark on one view, in the stored pixels of its frame."""

    lesion: int | None = None
    """The number of its `Lesion`; None for a faint candidate."""
    kind: Annotated[LesionClass, Field(alias="class")]
    score: float
    """Suspicion of metastasis, 0 to 1, whatever the class."""
    focal_score: float | None = None
    """The detector's probability that this is a focal lesion of any cause. None in a result of release 0.1.0."""
    certainty: float
    """Confidence in `kind`, 0 to 1."""
    box: Box
    site: Site | None = None
    subsite: Subsite | None = None
    side: Side | None = None
    outline: tuple[tuple[float, float], ...] = ()
    """Column, row; the first point is not repeated."""


@dataclass(frozen=True, kw_only=True)
class ViewAnalysis:
    aspect: Annotated[ViewPosition, Field(alias="view")]
    sop_instance_uid: str
    frame: int
    score: float
    """Its highest focal score."""
    findings: tuple[Finding, ...]
    faint: tuple[Finding, ...] = ()
    """Candidates too weak to be marked."""


@dataclass(frozen=True, kw_only=True)
class Lesion:
    """One hot spot in the body, marked on one view or on both."""

    number: int
    tracking_uid: str
    kind: Annotated[LesionClass, Field(alias="class")]
    score: float
    site: Site
    subsite: Subsite | None = None
    """None for a site that is not subdivided, and for a lesion that spans several parts."""
    side: Side | None
    area_mm2: float
    uptake_ratio: float
    """Its mean counts over those of normal bone."""
    change: Change | None = None
    prior_area_mm2: float | None = None
    prior_uptake_ratio: float | None = None
    """Both are None unless the lesion was also marked in the prior."""
    comment: str = ""
    """The reader's."""


@dataclass(frozen=True, kw_only=True)
class Burden:
    """How much disease the suspicious lesions amount to."""

    lesions_by_site: dict[Site, int]
    involvement_percent: float
    extent_grade: int
    """Soloway's extent of disease, 0 to 4."""
    high_volume: bool
    """The bone criterion of CHAARTED."""


@dataclass(frozen=True, kw_only=True)
class PriorMark:
    """A suspicious or equivocal mark on the prior scan, in the stored pixels of the prior's frame."""

    view: ViewPosition
    lesion: int | None
    """The number of the same lesion in the current scan; None if it is not marked there."""
    kind: Annotated[LesionClass, Field(alias="class")]
    box: Box


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The change since a prior scan. Each present lesion has its own `change`."""

    prior_study_uid: str
    prior_date: date | None
    prior_involvement_percent: float | None = None
    involvement_change_percent: float | None
    """In percentage points. Both are None where either scan is a superscan."""
    no_longer_seen: tuple[Lesion, ...]
    """The prior's suspicious lesions that have gone, as they were measured then."""
    not_marked_now: tuple[Lesion, ...] = ()
    """Those with no suspicious or equivocal mark now, though they still show or their location is hidden."""
    prior_marks: tuple[PriorMark, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Analysis:
    study_uid: str
    status: Status
    reason: str | None = None
    model: str
    threshold: float | None = None
    """The score from which a spot was a metastasis. A site may set its own, which leaves the model's id as it is."""
    score: float | None = None
    suspicious: bool | None = None
    warnings: tuple[str, ...] = ()
    views: tuple[ViewAnalysis, ...] = ()
    lesions: tuple[Lesion, ...] = ()
    superscan: bool | None = None
    burden: Burden | None = None
    comparison: Comparison | None = None
    impression: str = ""

    @property
    def made_by(self) -> str:
        return f"model {self.model}" + (f", threshold {self.threshold:g}" if self.threshold else "")

    def to_dict(self) -> dict[str, Any]:
        """Convert it to JSON types; `from_dict` reads it back."""
        record: dict[str, Any] = _ADAPTER.dump_python(self, mode="json", by_alias=True)
        return record

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Analysis":
        return _ADAPTER.validate_python(record)


_ADAPTER = TypeAdapter(Analysis)


def make_refusal(study_uid: str, error: RefusalError, model_id: str) -> Analysis:
    """Return the analysis of a scan that gets no verdict."""
    return Analysis(study_uid=study_uid, status=error.status, reason=error.reason, model=model_id)
