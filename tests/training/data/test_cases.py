import pytest

from tests.labelled import make_phantom_case
from training.data.cases import NEGATIVE_LABELS, make_folds, select_held_out_patients, split_cases


@pytest.mark.parametrize("patient_count", [2, 5, 200])
def test_split_cases_keeps_each_patient_on_one_side(patient_count):
    cases = [
        make_phantom_case(n, patient=f"P{n % patient_count}", labels=NEGATIVE_LABELS if n < 2 * patient_count else {})
        for n in range(3 * patient_count)
    ]
    training_cases, test_cases = split_cases(cases, select_held_out_patients(cases))
    assert training_cases and test_cases
    assert not {case.patient for case in training_cases} & {case.patient for case in test_cases}


def test_make_folds_assigns_each_patient_once_and_stratifies():
    cases = [make_phantom_case(n) for n in range(6)] + [make_phantom_case(n, ()) for n in range(6, 20)]
    folds = make_folds(cases, 3)
    assert sorted(patient for fold in folds for patient in fold) == sorted(case.patient for case in cases)
    assert [sum(case.patient in fold for case in cases[:6]) for fold in folds] == [2, 2, 2]
