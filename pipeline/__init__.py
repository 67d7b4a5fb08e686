"""Datasets in, an `Analysis` out. `pipeline.analyse` lists the steps."""
