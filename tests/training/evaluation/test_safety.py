from pipeline.inference.model import Model
from training.evaluation.safety import SCENARIOS, check_safety


def test_check_safety_passes_shipped_model(model):
    assert check_safety(model) == []


def test_check_safety_names_each_scenario_that_insensitive_model_fails():
    model = Model()
    model.thresholds = model.thresholds.shift_scores(-60)
    failures = check_safety(model)
    assert [scenario.name for scenario in SCENARIOS] == ["faint", "intense", "large", "crowded"]
    assert all(scenario.name in failure for scenario, failure in zip(SCENARIOS, failures, strict=True))
