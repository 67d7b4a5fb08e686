import pytest
import torch

from pipeline.inference.bundle import SHIPPED_BUNDLE
from training.recipes.context import TrainingContext
from training.recipes.lean import LeanRecipe

torch.set_num_threads(1)


@pytest.fixture
def context(tmp_path):
    return TrainingContext(parent=SHIPPED_BUNDLE, directory=tmp_path)


@pytest.fixture
def prepare_scans(context):
    return lambda *cases: LeanRecipe().prepare_scans(context, "Reading", cases, context.parent_model, time_fraction=1)
