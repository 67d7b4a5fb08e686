"""Orients, aligns and normalises the views of a scan."""
