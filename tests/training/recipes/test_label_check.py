from dataclasses import replace

from pipeline.synthetic.phantom import LEFT_RIB
from tests.labelled import make_listed_case
from training.data.cases import select_held_out_patients
from training.evaluation.safety import SCENARIOS
from training.progress import Deadline
from training.recipes.label_check import check_normals

CROWDED_LESIONS = SCENARIOS[-1].lesions


def test_check_normals_rejects_only_grossly_abnormal_normal(context):
    mislabelled = make_listed_case(1, CROWDED_LESIONS)
    others = [
        make_listed_case(2, [LEFT_RIB]),
        make_listed_case(3, CROWDED_LESIONS, positive=True),
        make_listed_case(4, CROWDED_LESIONS, split="validation"),
    ]
    accepted, (rejected,) = check_normals(context, [mislabelled, *others])
    assert accepted == others
    assert rejected.name == "A1" and rejected.jpeg.startswith(b"\xff\xd8")
    assert context.reporter.omissions == [f"Left out A1: it is listed as normal, but {rejected.caption}."]


def test_check_normals_keeps_overruled_normal(context):
    cases = [make_listed_case(1, CROWDED_LESIONS)]
    assert check_normals(replace(context, kept_normals=["A1"]), cases) == (cases, [])


def test_check_normals_out_of_time_keeps_patients_to_train_on(context, monkeypatch):
    cases = sorted(map(make_listed_case, range(100)), key=lambda case: case.split_hash)
    remaining_seconds = iter([1] * 15 + [0])
    monkeypatch.setattr(Deadline, "take_fraction", lambda deadline, fraction: deadline)
    monkeypatch.setattr(Deadline, "remaining_seconds", property(lambda deadline: next(remaining_seconds)))
    accepted, _ = check_normals(context, cases)
    assert context.reporter.omissions == ["Checking the normals: time ran out with 85 of 100 not done."]
    assert len({case.patient for case in accepted} - select_held_out_patients(cases)) > len(accepted) / 2
