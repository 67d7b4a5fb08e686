"""Rebuilds the screening network."""
