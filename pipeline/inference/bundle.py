"""A model bundle: a directory of networks, and a card with their description, thresholds and hashes."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

SHIPPED_BUNDLE = Path(__file__).parents[1] / "shipped"
CARD_FILE_NAME = "card.json"
PREPROCESSING_VERSION = 1
"""Increment it when a change to preprocessing would mislead networks that were trained before."""

FileName = Annotated[str, StringConstraints(pattern=r"^[a-z]+\.(onnx|safetensors)$")]
Score = Annotated[float, Field(ge=0, le=1)]


class BundleError(Exception):
    """The directory is not a complete bundle that this release can run."""


class ScanCalibration(BaseModel, frozen=True):
    """The parameters of the scan's score. `pipeline.measurement.classification` has the formula."""

    slope: Annotated[float, Field(gt=0)]
    intercept: float


class Thresholds(BaseModel, frozen=True):
    """How the detector's outputs become scores, and scores become classes."""

    calibration: tuple[float, float] = (1.0, 0.0)
    """The slope and intercept that map the detector's lesion logit to the logit of a spot's focal score."""
    metastasis: Score = 0.5
    """The score from which a spot is a metastasis."""
    equivocal: Score = 0.3
    """The focal score from which any other spot is equivocal."""
    benign: Score = 0.4
    """The benign output from which a spot of neither class is marked."""
    scan: ScanCalibration | None = None
    """None for a model that was not calibrated on patients labelled for metastases: its spots are judged singly."""

    def shift_scores(self, offset: float) -> Self:
        """Return thresholds under which the logit of every score is higher by `offset`."""
        slope, intercept = self.calibration
        scan = self.scan and self.scan.model_copy(update={"intercept": round(self.scan.intercept + offset, 3)})
        return self.model_copy(update={"calibration": (slope, round(intercept + offset, 3)), "scan": scan})


class DetectorDescription(BaseModel, frozen=True):
    """What training needs to rebuild the detector around its weights. The defaults describe release 0.1.0's."""

    architecture: Literal["small"] = "small"
    has_segmentation: bool = False


class NetworkRecord(BaseModel, frozen=True):
    """The origin and the measured figures of one network."""

    data: str
    command: str
    figures: dict[str, Any] = {}


class Card(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    created: datetime
    parent: str | None = None
    """The model that training started from."""
    preprocessing_version: int = PREPROCESSING_VERSION
    recipe: Literal["lean", "paper"] = "lean"
    """Which input the detector takes."""
    detector: DetectorDescription = DetectorDescription()
    thresholds: Thresholds = Thresholds()
    measured_worse: bool = False
    """Its training report found it worse than `parent`."""
    networks: dict[str, NetworkRecord] = {}
    sha256: dict[FileName, str] = {}

    @property
    def id(self) -> str:
        """A hash of all that decides a result. Fields that are None are left out, so a new one changes no older ID."""
        fields = {"preprocessing_version", "recipe", "thresholds", "sha256"}
        return hashlib.sha256(self.model_dump_json(include=fields, exclude_none=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Bundle:
    directory: Path
    card: Card

    @classmethod
    def open(cls, directory: Path = SHIPPED_BUNDLE) -> Self:
        """Read the card, and verify each file's hash."""
        try:
            card = Card.model_validate_json((directory / CARD_FILE_NAME).read_bytes())
            changed = [name for name, digest in card.sha256.items() if _hash_file(directory / name) != digest]
        except OSError as error:
            raise BundleError(f"{directory} is not a whole model bundle: {error}") from error
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(map(str, first["loc"])) or "contents"
            raise BundleError(f"{directory / CARD_FILE_NAME} is damaged: {location}: {first['msg']}") from error
        if changed:
            raise BundleError(f"{directory} is damaged: {', '.join(changed)} does not match the card")
        if card.preprocessing_version != PREPROCESSING_VERSION:
            raise BundleError(
                f"{directory} needs preprocessing version {card.preprocessing_version}; "
                f"this release has {PREPROCESSING_VERSION}"
            )
        return cls(directory, card)

    @classmethod
    def write_card(cls, directory: Path, *, networks: dict[str, NetworkRecord] | None = None, **changes: Any) -> Self:
        """Write the card for the files now in `directory`. An existing card supplies the fields not in `changes`."""
        path = directory / CARD_FILE_NAME
        fields = dict(Card.model_validate_json(path.read_bytes())) if path.exists() else {"networks": {}}
        files = sorted(file for file in directory.iterdir() if file.suffix in (".onnx", ".safetensors"))
        fields |= changes | {
            "created": datetime.now(UTC).replace(microsecond=0),
            "networks": fields["networks"] | (networks or {}),
            "sha256": {file.name: _hash_file(file) for file in files},
        }
        card = Card.model_validate(fields)
        path.write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")
        return cls(directory, card)


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
