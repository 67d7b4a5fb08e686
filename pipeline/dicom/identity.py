"""Decides whether two headers name the same patient, for pairing, duplicates and priors."""

import unicodedata
from dataclasses import dataclass
from datetime import date
from typing import Self

from pydicom import Dataset

from pipeline.dicom.attributes import get_date, get_text

_GIVEN, _MIDDLE, _PREFIX = 1, 2, 3
"""Indices of a person name's components (PS3.5 6.2.1)."""
_BASE_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th"}
    # Latin, Greek and Cyrillic accents only: in other scripts a combining mark makes another letter.
    | dict.fromkeys(map(chr, range(0x300, 0x370)), "")
)
_DIGRAPHS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})
"""How German and Nordic systems write these letters in ASCII."""


@dataclass(frozen=True, kw_only=True)
class Patient:
    """The identifying attributes of one instance. An attribute that is not stated is empty or None."""

    id: str
    issuer: str
    name: str
    birth_date: date | None
    sex: str

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Read the Patient module of `dataset`, which may also be a C-FIND response."""
        return cls(
            id=get_text(dataset, "PatientID"),
            issuer=get_text(dataset, "IssuerOfPatientID"),
            # Empty trailing components are optional, and systems differ in writing them.
            name=get_text(dataset, "PatientName").rstrip("^= "),
            birth_date=get_date(dataset, "PatientBirthDate"),
            sex=get_text(dataset, "PatientSex"),
        )


def is_same_patient(first: Patient, second: Patient, *, same_study: bool = False) -> bool:
    """Return whether the IDs are equal and no attribute that both state conflicts.

    An empty ID identifies a patient only if `same_study` is true. The relation is symmetric but not transitive, so
    compare every pair of instances, and never use a `Patient` as a grouping key.
    """
    return find_identity_conflict(first, second, same_study=same_study) is None


def find_identity_conflict(first: Patient, second: Patient, *, same_study: bool = False) -> str | None:
    """Return why `is_same_patient` is false, in words that quote no patient data, or None if it is true."""
    if not (same_study or (first.id and second.id)):
        return "a patient ID is empty"
    if first.id != second.id:
        return "the patient IDs differ"
    if first.issuer and second.issuer and first.issuer.casefold() != second.issuer.casefold():
        return "the issuers of the patient ID differ"
    if not _are_names_compatible(first.name, second.name):
        return "the patient names differ"
    if first.birth_date and second.birth_date and first.birth_date != second.birth_date:
        return "the birth dates differ"
    if {first.sex[:1].upper(), second.sex[:1].upper()} == {"M", "F"}:
        return "one patient is male and the other female"
    return None


def _are_names_compatible(first: str, second: str) -> bool:
    """Compare each component group (alphabetic, ideographic, phonetic) that both names have."""
    return all(
        any(
            _are_components_compatible(_split_name(first_group, digraphs), _split_name(second_group, digraphs))
            for digraphs in (False, True)
        )
        for first_group, second_group in zip(first.split("="), second.split("="), strict=False)
    )


def _split_name(group: str, digraphs: bool) -> list[list[str]]:
    """Return the words of each component of `group`, without case, accents and punctuation."""
    text = unicodedata.normalize("NFKC", group).casefold()
    text = unicodedata.normalize("NFKD", text.translate(_DIGRAPHS) if digraphs else text).translate(_BASE_LETTERS)
    return [
        "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in component).split()
        for component in text.split("^")
    ]


def _are_components_compatible(first: list[list[str]], second: list[list[str]]) -> bool:
    """Compare two results of `_split_name`. The prefix is a title, which changes, so it is ignored."""
    first_words, second_words = ([word for words in name[:_PREFIX] for word in words] for name in (first, second))
    # Some cameras write the whole name into the family name.
    differ_in_delimiters = first_words == second_words
    for index, components in enumerate(zip(first, second, strict=False)):
        if index == _PREFIX or (index < _PREFIX and differ_in_delimiters):
            continue
        shorter, longer = sorted(map("".join, components), key=len)
        is_initial = index in (_GIVEN, _MIDDLE) and shorter.isascii() and shorter.isalpha() and shorter == longer[:1]
        if shorter and shorter != longer and not is_initial:
            return False
    return True
