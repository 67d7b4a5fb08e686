"""Metrics, thresholds and the report."""
