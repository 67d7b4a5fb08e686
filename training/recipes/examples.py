"""Scans that are prepared for training, with a model's detections on them. Pixels stay on disk."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from pipeline.inference.model import Model
from pipeline.scan import ViewPosition
from training.data.cases import Case
from training.detector.samples import Spot

Arrays = Mapping[str, NDArray[Any]]
SpotsByView = Mapping[ViewPosition, Sequence[Spot]]


class ScoredSpot(NamedTuple):
    spot: Spot
    """With the network's own uncalibrated outputs as its targets."""
    score: float


class Annotations(BaseModel, frozen=True):
    """Boxes in the coordinates of the recipe's input."""

    labels: dict[ViewPosition, list[Spot]]
    """A view with no entry is unlabelled."""
    detections: dict[ViewPosition, list[ScoredSpot]]
    """By descending score."""


@dataclass(frozen=True)
class PreparedScan:
    case: Case
    path: Path
    annotations: Annotations

    def load_arrays(self) -> Arrays:
        with np.load(self.path) as arrays:
            return dict(arrays)


@dataclass(frozen=True)
class Example:
    """A prepared scan with the targets to train it on."""

    scan: PreparedScan
    targets: SpotsByView
    """A view with no entry adds nothing to the loss."""
    focus: Sequence[Spot] = ()
    """Each crop contains one of these. Without any, a crop lies anywhere."""
    is_positive: bool = False
    """The strongest spot of the crop, in either view, is a lesion."""
    is_model_labelled: bool = False
    """`targets` are the model's detections, so its lesion outlines are targets too."""


class ExampleSource(NamedTuple):
    weight: float
    """Its weight in sampling a batch, relative to the other sources."""
    examples: Sequence[Example]


def store_scan(
    case: Case, model: Model, directory: Path, prepare: Callable[[Case, Model], tuple[Arrays, Annotations]]
) -> PreparedScan:
    """Prepare the case with `model` and store it in `directory`, unless it is there already."""
    arrays_path, annotations_path = (
        directory / f"{case.cache_key}{suffix}" for suffix in (".npz", f".{model.id}.json")
    )
    try:
        annotations = Annotations.model_validate_json(annotations_path.read_bytes())
    except (FileNotFoundError, ValidationError):
        arrays, annotations = prepare(case, model)
        directory.mkdir(parents=True, exist_ok=True)
        np.savez(directory / "partial.npz", allow_pickle=False, **arrays)
        (directory / "partial.npz").replace(arrays_path)
        annotations_path.write_text(annotations.model_dump_json())
    return PreparedScan(case, arrays_path, annotations)


def focus_on_spots(examples: Iterable[Example], is_selected: Callable[[Spot], bool]) -> list[Example]:
    """Focus each example on its selected targets, and drop those with none.

    A scan stays one example, so that a patient with thirty lesions does not outweigh ten patients with one.
    """
    return [
        Example(example.scan, example.targets, focus, is_model_labelled=example.is_model_labelled)
        for example in examples
        if (focus := [spot for spots in example.targets.values() for spot in spots if is_selected(spot)])
    ]
