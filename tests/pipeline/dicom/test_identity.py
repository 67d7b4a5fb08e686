from dataclasses import replace
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.dicom.identity import Patient, find_identity_conflict, is_same_patient

JANE = Patient(id="7", issuer="A", name="Doe^Jane", birth_date=date(1960, 1, 1), sex="F")
UNSTATED = {"issuer": "", "name": "", "birth_date": None, "sex": ""}

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
names = st.lists(st.text("abcdeéüøłßıŞ -'", max_size=4), max_size=5).map("^".join)  # noqa: RUF001
patients = st.builds(
    Patient,
    id=st.sampled_from(["7", "7", "7", "8"]),
    issuer=st.sampled_from(["", "A", "B"]),
    name=names | st.text(max_size=8),
    birth_date=st.sampled_from([None, date(1960, 1, 1), date(1960, 1, 2)]),
    sex=st.sampled_from(["", "M", "F", "O"]),
)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"name": "", "birth_date": None}, None),
        ({"issuer": ""}, None),
        ({"sex": "O"}, None),
        ({"sex": ""}, None),
        ({"id": "8"}, "the patient IDs differ"),
        ({"id": ""}, "a patient ID is empty"),
        ({"issuer": "B"}, "the issuers of the patient ID differ"),
        ({"name": "Doe^John"}, "the patient names differ"),
        ({"birth_date": date(1960, 1, 2)}, "the birth dates differ"),
        ({"sex": "M"}, "one patient is male and the other female"),
    ],
)
def test_find_identity_conflict_names_the_attribute(changes, expected):
    other = replace(JANE, **changes)
    assert find_identity_conflict(JANE, other) == expected
    assert is_same_patient(JANE, other) is (expected is None)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("DOE^JOHN", "DOE^JOHN^A", True),
        ("Doe^Jane", "DOE^JANE^MARY^Dr", True),
        ("DOE^JOHN^A.", "Doe^John^Albert", True),
        ("Doe^Jane^^Ms", "Doe^Jane^^Dr", True),
        ("DOE, JOHN", "Doe^John", True),
        ("O'Brien-Smith^Ann", "OBRIEN SMITH^ANN", True),
        ("Muñoz^José", "MUNOZ^JOSE", True),
        ("Müller^Jürgen", "MULLER^JURGEN", True),
        ("Müller^Jürgen", "MUELLER^JUERGEN", True),
        ("Wałęsa^Søren", "WALESA^SOREN", True),
        ("Weiß^İpek", "WEISS^IPEK", True),
        ("Yamada^Tarou=山田^太郎", "YAMADA^TAROU", True),
        ("ﾔﾏﾀﾞ^ﾀﾛｳ", "ヤマダ^タロウ", True),
        ("DOE^JOHN^A", "DOE^JOHN^B", False),
        ("DOE^JOHN", "DOE^JOHNNY", False),
        ("DOE^JOHN", "JOHN^DOE", False),
        ("D^JOHN", "DOE^JOHN", False),
        ("Doe^John^^^Jr", "Doe^John^^^Sr", False),
        ("Case^1", "Case^12", False),
        ("Yamada^Tarou=山田^太郎", "Yamada^Tarou=山田^次郎", False),
        ("王^明", "王^明华", False),
        ("ヤマダ^タロウ", "ヤマタ^タロウ", False),
    ],
)
def test_is_same_patient_compares_name_components(first, second, expected):
    assert is_same_patient(replace(JANE, name=first), replace(JANE, name=second)) is expected


def test_is_same_patient_accepts_empty_ids_only_within_a_study():
    anonymous = replace(JANE, id="")
    assert not is_same_patient(anonymous, anonymous)
    assert is_same_patient(anonymous, anonymous, same_study=True)
    assert not is_same_patient(anonymous, JANE, same_study=True)


@seeded
@given(patients, patients)
def test_is_same_patient_is_reflexive_and_symmetric(first, second):
    assert is_same_patient(first, first)
    assert is_same_patient(first, second) == is_same_patient(second, first)


@seeded
@given(patients, patients, st.sets(st.sampled_from(sorted(UNSTATED))))
def test_is_same_patient_never_finds_a_conflict_in_an_unstated_attribute(first, second, fields):
    reduced = replace(first, **{field: UNSTATED[field] for field in fields})
    assert is_same_patient(first, reduced)
    assert is_same_patient(reduced, second) >= is_same_patient(first, second)


@seeded
@given(names, st.integers(0, 5))
def test_is_same_patient_ignores_case_and_omitted_components(name, component_count):
    shortened = "^".join(name.upper().split("^")[:component_count])
    assert is_same_patient(replace(JANE, name=name), replace(JANE, name=shortened))
