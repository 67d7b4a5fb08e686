"""Labelled and unlabelled scans in, a model bundle and its report out."""
