"""The training recipes, and the run that trains a model and judges it."""
