"""The studies on which a site validates. Training is judged on them, and never learns from their patients."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from node.errors import NodeError
from training.data.cases import Case

PATIENTS_FILE_NAME = "kept-out-of-training.txt"
STUDIES_FILE_NAME = "validation-studies.json"


class ValidationStudy(BaseModel, frozen=True):
    name: str
    study_uid: str
    patient_digest: str
    positive: bool
    paths: tuple[Path, ...]
    """Where the study's files were when it was validated."""


_STUDIES_ADAPTER = TypeAdapter(list[ValidationStudy])


class ValidationSet:
    """Two files in the data directory: the SHA-256 of each patient ID, and the studies with their labels."""

    def __init__(self, data_directory: Path) -> None:
        self._patients_path = data_directory / PATIENTS_FILE_NAME
        self._studies_path = data_directory / STUDIES_FILE_NAME
        self._patient_digests = set(self._patients_path.read_text().split()) if self._patients_path.exists() else set()
        try:
            content = self._studies_path.read_bytes() if self._studies_path.exists() else b"[]"
            self.studies = _STUDIES_ADAPTER.validate_json(content)
        except ValidationError as error:
            raise NodeError(f"{self._studies_path} is damaged; delete it, and run `node evaluate` again") from error

    def contains_patient(self, case: Case) -> bool:
        return _hash_patient(case) in self._patient_digests

    def add_cases(self, cases: Sequence[Case]) -> None:
        """Record cases that have a scan-level label. A study that is already recorded takes its new label."""
        added: dict[str, ValidationStudy] = {}
        for case in cases:
            other_paths = added[case.study_uid].paths if case.study_uid in added else ()
            added[case.study_uid] = ValidationStudy(
                name=case.name,
                study_uid=case.study_uid,
                patient_digest=_hash_patient(case),
                positive=case.is_positive,
                paths=(*other_paths, *case.paths),
            )
        self._patient_digests |= set(map(_hash_patient, cases))
        self.studies = [study for study in self.studies if study.study_uid not in added] + list(added.values())
        self._save()

    def release_patients(self, cases: Collection[Case] | None) -> int:
        """Remove the patients of `cases`, or all patients if None. Returns the number removed."""
        released = self._patient_digests if cases is None else self._patient_digests & set(map(_hash_patient, cases))
        self._patient_digests = self._patient_digests - released
        self.studies = [study for study in self.studies if study.patient_digest in self._patient_digests]
        self._save()
        return len(released)

    def _save(self) -> None:
        contents = {
            self._patients_path: "".join(f"{digest}\n" for digest in sorted(self._patient_digests)).encode(),
            self._studies_path: _STUDIES_ADAPTER.dump_json(self.studies, indent=1),
        }
        for path, content in contents.items():
            path.with_suffix(".partial").write_bytes(content)
            path.with_suffix(".partial").replace(path)


def _hash_patient(case: Case) -> str:
    return hashlib.sha256(case.patient.encode()).hexdigest()
