"""A scan to train or evaluate on, its labels, and the split of cases by patient."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Self

from pipeline.analysis import Label, LesionClass
from pipeline.scan import Scan, ViewPosition

NEGATIVE_LABELS: Mapping[ViewPosition, tuple[Label, ...]] = dict.fromkeys(ViewPosition, ())
"""The labels of a scan that is free of metastases in both views."""
_HELD_OUT_FRACTION = 0.2


class TrainingError(Exception):
    """The given data or time limit is insufficient or invalid. The message states the remedy."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """One scan with its ground truth, if any."""

    name: str
    """The identifier in reports and in `--exclude`."""
    patient: str
    read: Callable[[], Scan]
    """Reads the pixels on demand, so that a list of cases stays small. Raises `RefusalError`."""
    labels: Mapping[ViewPosition, tuple[Label, ...]] = field(default_factory=dict)
    """Boxes in stored pixels. A view with no entry is unlabelled; one with an empty entry is free of metastases."""
    split: str = ""
    """`train`, `validation` or `unlabelled`, where the source specifies it."""
    positive: bool | None = None
    """The scan-level label, where the source gives one without boxes."""
    study_uid: str = ""
    study_date: date | None = None
    paths: tuple[Path, ...] = ()
    """The files that `read` reads."""

    def with_scan_label(self, positive: bool) -> Self:
        """Return the case labelled as positive without boxes, or as negative in both views."""
        return replace(self, positive=positive, labels={} if positive else NEGATIVE_LABELS)

    @property
    def cache_key(self) -> str:
        """A digest that changes whenever the scan or its labels do."""
        identity = self.name, self.patient, self.paths, self.labels, self.positive
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]

    @property
    def metastasis_count(self) -> int:
        """The number of boxed metastases over both views."""
        return sum(label.kind is LesionClass.METASTASIS for labels in self.labels.values() for label in labels)

    @property
    def is_labelled(self) -> bool:
        return bool(self.labels) or self.positive is not None

    @property
    def is_positive(self) -> bool:
        return bool(self.positive or self.metastasis_count)

    @property
    def split_hash(self) -> float:
        """A hash of the patient ID in [0, 1). It is stable, so no patient moves from training to testing."""
        return int.from_bytes(hashlib.sha256(self.patient.encode()).digest()[:6]) / 2**48


def select_held_out_patients(cases: Sequence[Case]) -> set[str]:
    """Select the source's validation patients, and a fifth of the patients that have no split.

    That fifth includes unlabelled patients: once they are labelled, they must still be new to the model.
    """
    patients = {case.patient for case in cases if case.split == "validation"}
    patients |= {case.patient for case in cases if not case.split and case.split_hash < _HELD_OUT_FRACTION}
    labelled = [case for case in cases if case.labels]
    if labelled and not any(case.patient in patients for case in labelled):
        patients.add(min(labelled, key=lambda case: case.split_hash).patient)
    return patients


def split_cases(cases: Sequence[Case], held_out_patients: Collection[str]) -> tuple[list[Case], list[Case]]:
    """Split `cases` into those of the other patients, and the labelled ones of `held_out_patients`."""
    training_cases = [case for case in cases if case.patient not in held_out_patients]
    return training_cases, [case for case in cases if case.patient in held_out_patients and case.is_labelled]


def make_folds(cases: Sequence[Case], fold_count: int) -> list[set[str]]:
    """Assign each labelled patient to one of `fold_count` folds, stratified by the patient's label."""
    labelled = [case for case in cases if case.is_labelled]
    positive_patients = {case.patient for case in labelled if case.is_positive}
    ordered = sorted(labelled, key=lambda case: (case.patient in positive_patients, case.split_hash))
    patients = list(dict.fromkeys(case.patient for case in ordered))
    if len(patients) < fold_count:
        raise TrainingError(f"{fold_count} folds need as many labelled patients, and there are {len(patients)}")
    return [set(patients[fold::fold_count]) for fold in range(fold_count)]
