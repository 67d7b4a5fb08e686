"""Converts DICOM datasets to a `Scan`."""
