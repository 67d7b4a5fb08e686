from dataclasses import replace

from tests.labelled import make_listed_case, make_phantom_case
from training.evaluation.comparison import Verdict
from training.recipes.run import train_model


def test_train_model_marks_bundle_as_worse_if_safety_check_fails(context, monkeypatch):
    monkeypatch.setattr("training.recipes.run.check_safety", lambda model: ["The safety check failed."])
    result = train_model(replace(context, max_steps=1), [make_listed_case(number) for number in range(2)])
    assert result.bundle.card.measured_worse and result.summary.recommendation == Verdict.WORSE
    assert "The safety check failed." in result.report.read_text()
    assert "Real sensitivity was not measured" in result.report.read_text()


def test_train_model_from_scratch_writes_servable_bundle_with_own_thresholds(context):
    cases = [make_phantom_case(0, split="train"), make_phantom_case(1, (), split="train")]
    cases.append(make_phantom_case(2, split="validation"))
    result = train_model(replace(context, max_steps=4), cases, from_scratch=True)
    assert (result.summary.statistics.step_count, result.bundle.card.thresholds.scan) == (4, None)
    assert result.bundle.card.measured_worse and len(result.summary.comparison.reasons) > 1
