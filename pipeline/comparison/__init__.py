"""Compares a scan with a prior."""
