"""Rebuilds the shipped detector."""
